from landgauge.cli import main

main()
