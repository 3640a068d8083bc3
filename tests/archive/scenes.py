"""Small dated scenes whose corner is that of the cell 32631:1000:10000, for cells of 16 pixels at 30 m."""

import numpy as np

import landgauge
from tests.rasters import placed, write_scene

WEST, NORTH = 480_000, 4_800_000


def scene(folder, name="a_2020-06-01", values=None, *, value=1000, shape=(32, 32), col=0, row=0, **options):
    values = np.full((4, *shape), value, "uint16") if values is None else values
    options = {"transform": placed(30, WEST + 30 * col, NORTH - 30 * row), **options}
    return write_scene(folder / f"{name}.tif", values, **options)


def ingest(scenes, output, **options):
    landgauge.ingest(scenes, output, **{"size": 16, **options})
    return landgauge.Archive(output)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
