"""The `map` command: it chooses the variables and their source, and writes them block by block."""
