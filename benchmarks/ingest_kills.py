"""kill -9 at random moments of an ingest, each followed by a rerun that must give the undisturbed archive."""

import datetime as dt
import random
import shutil
import subprocess
import time
from pathlib import Path

from benchmarks.measure import LANDGAUGE, WORK
from landgauge.simulation.time_series import SimulatedLand, product_grid, save_product

KILLS = 20


def contents(folder: Path) -> dict[Path, bytes | bool]:
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


if __name__ == "__main__":
    products, archive, land = WORK / "overlapping", WORK / "archive", SimulatedLand.simulate((130, 130), 0)
    for year in () if products.exists() else (2004, 2005):
        for row in (26, 27):  # these share cells
            grid = product_grid((130, 130), north=5_400_000 - 3000 * (row - 26))
            save_product(land, grid, dt.date(year, 6, 1), products, row=row)
    command = [*LANDGAUGE, "ingest", products, "-o", archive, "--size", "32"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    shutil.rmtree(archive, ignore_errors=True)
    started = time.time()
    subprocess.run(command, check=True, **quiet)
    seconds, expected, moments = time.time() - started, contents(archive), random.Random(0)
    killed = same = 0
    while killed < KILLS:
        shutil.rmtree(archive)
        process = subprocess.Popen(command, **quiet)
        while not archive.exists():
            time.sleep(0.002)
        time.sleep(moments.uniform(0, seconds))
        process.kill()
        if process.wait():
            subprocess.run(command, check=True, **quiet)
            killed, same = killed + 1, same + (contents(archive) == expected)
    print(f"{same} of {killed} reruns gave the same {len(expected)} files and folders, byte for byte")
