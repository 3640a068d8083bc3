"""Archives that are only a catalog, and labels on their grid. Cells are 8 pixels of 30 m."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from landgauge.archive.catalog import SCHEMA
from landgauge.archive.manifest import ArchiveBand, ArchiveManifest
from tests.rasters import placed, write

SIZE, SIDE, ZONE, COL, ROW = 8, 240, 32631, 2000, 20_000
DAY = "2015-06-01"


def swath(across=0, down=0, width=2, height=2, *, dates=(DAY,), zone=ZONE, region="EU", origin=(COL, ROW)):
    """Catalog rows of a rectangle of cells, counted from the origin; one scene for each date."""
    cells = [(origin[0] + across + x, origin[1] - down - y) for y in range(height) for x in range(width)]
    return [
        {"uid": f"{zone}:{col}:{row}", "epsg": zone, "col": col, "row": row, "region": region, "valid": 1, "lon": 0}
        | {"lat": 0, "date": dt.date.fromisoformat(date), "path": f"{zone}_{col}_{row}_{date}"}
        | {"scenes": [f"{zone} {cells[0]} {cells[-1]}"]}
        for col, row in cells
        for date in dates
    ]


def three_swaths(**options):
    return [row for across in (0, 4, 8) for row in swath(across, **options)]


def write_archive(folder, rows):
    folder.mkdir(parents=True)
    description = ArchiveManifest(
        sensor="test", unit="uncalibrated", bands=[ArchiveBand(name="red")], size=SIZE, resolution=30
    )
    (folder / "archive.json").write_text(description.model_dump_json())
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), folder / "metadata.parquet")
    return folder


def stripes(*codes, dtype="uint8"):
    """One cell, in equal columns."""
    return np.tile(np.repeat(np.array(codes, dtype), SIZE // len(codes)), (SIZE, 1))


def write_labels(path, cell, cells=(2, 10), across=0, **options):
    """The same pixels in each cell of a rectangle."""
    path.parent.mkdir(exist_ok=True)
    return write(path, np.tile(cell, cells), transform=placed(30, (COL + across) * SIDE, ROW * SIDE), **options)


def box(across, down, width, height):
    """In cells from the origin."""
    return shapely.box(
        (COL + across) * SIDE, (ROW - down - height) * SIDE, (COL + across + width) * SIDE, (ROW - down) * SIDE
    )


def everything(task):
    return [sample for split in task.splits for sample in task.samples(split)]


def sample_at(task, across, down=0):
    return next(each for each in everything(task) if each.uid == f"{ZONE}:{COL + across}:{ROW - down}")


def places(task):
    return {sample.uid: sample.split for sample in everything(task)}
