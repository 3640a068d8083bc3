"""Splitting and auditing 500,000 patches: swaths all over the world, and one continuous region.

python -m benchmarks.splits
"""

import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from landgauge.archive.cells import CellGeometry, CellGrid
from landgauge.tasks.audit import find_leaks
from landgauge.tasks.definition import SPLITS, TaskDefinition
from landgauge.tasks.split import SplitSamples, SplitSettings, assign_splits, swath_members

PATCHES, CLASSES, SWATH = 500_000, 16, (2, 25)


def catalog(zones: np.ndarray, cols: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> pa.Table:
    """A swath at each corner given, each on a day of its own choosing."""
    across, along = np.indices(SWATH).reshape(2, -1)
    swaths = np.repeat(np.arange(len(zones)), len(across))
    cell = {"epsg": zones[swaths], "col": (cols[:, None] + across).ravel(), "row": (rows[:, None] + along).ravel()}
    uids = pc.binary_join_element_wise(*(pa.array(part).cast(pa.string()) for part in cell.values()), ":")
    dates = np.datetime64("2001-05-01") + rng.integers(5800, size=len(zones))[swaths]
    scenes = pa.ListArray.from_arrays(np.arange(len(swaths) + 1), pa.array(swaths).cast(pa.string()))
    return pa.table({**cell, "uid": uids, "date": dates, "scenes": scenes})


def measure(name: str, table: pa.Table, rng: np.random.Generator) -> None:
    classes = rng.dirichlet(np.full(CLASSES, 0.2), len(table))
    started = time.perf_counter()
    ground, owners = CellGeometry.of(table, CellGrid())
    rows, swaths = swath_members(table)
    samples = SplitSamples(owners, pc.year(table["date"]).to_numpy(), np.full(len(table), "NA"), classes)
    splits, separation = assign_splits(ground, np.stack([owners[rows], swaths]), samples, SplitSettings(), name, [])
    split = time.perf_counter()
    description = TaskDefinition(name=name, kind="segmentation", horizon="static", frames=1, separation=separation)
    result = find_leaks(
        description, table.append_column("split", pa.array(splits)).filter(np.isin(splits, SPLITS)), name
    )
    audited = time.perf_counter()
    shares = ", ".join(f"{each} {(splits == each).mean():.0%}" for each in SPLITS[:3])
    print(
        f"{name}: {len(table):,} patches at {len(ground):,} cells, by {separation.method} ({shares}). "
        f"Split {split - started:.1f} s, audit {audited - split:.1f} s, {'no leak' if result['passed'] else 'LEAKS'}."
    )


def main() -> None:
    rng = np.random.default_rng(0)
    count = PATCHES // np.prod(SWATH)
    sites = rng.integers(count // 3, size=count)  # most places are seen several times
    zones, cols, rows = (rng.integers(*ends, count // 3)[sites] for ends in ((32601, 32661), (55, 205), (50, 1700)))
    measure("World", catalog(zones, cols + rng.integers(2, size=count), rows + rng.integers(8, size=count), rng), rng)
    zones, cols, rows = (rng.integers(*ends, count) for ends in ((32612, 32616), (60, 200), (900, 1230)))
    measure("One region", catalog(zones, cols, rows, rng), rng)


if __name__ == "__main__":
    main()
