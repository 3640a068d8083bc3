"""The real data sets as archives and tasks, each made once under benchmarks/work/real."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import rasterio
import shapely
from affine import Affine
from rasterio import warp

import landgauge
from benchmarks.measure import WORK

DATA, REAL = Path(__file__).parents[2] / "shared/data", WORK / "real"
NOMINAL = {"crs": "EPSG:32636", "transform": Affine(30, 0, 480_000, 0, -30, 4_416_000)}  # on the corner of a cell


def read(path: Path) -> np.ndarray:
    with rasterio.open(path) as source:
        return source.read()


def write(path: Path, values: np.ndarray, descriptions: Iterable[str] = (), **placing: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with rasterio.open(path, "w", **layout, dtype=values.dtype, **placing) as target:
        target.write(values)
        target.descriptions = tuple(descriptions) or target.descriptions
    return path


def write_polygons(path: Path, crs: object, shapes: Iterable[tuple[shapely.Geometry, dict[str, str]]]) -> Path:
    features = [
        {"type": "Feature", "properties": fields, "geometry": warp.transform_geom(crs, "EPSG:4326", shape)}
        for shape, fields in shapes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def wavelengths(path: Path, table: Path, column: int) -> Path:
    with table.open() as file:
        path.write_text("\n".join(row[column] for row in list(csv.reader(file))[1:]))
    return path


def jiamusi() -> Path:
    """Each site's dates get one transform. The labels of 2015-09-15 stand for all 24 dates; J2 is the test area."""
    folder, source = REAL / "jiamusi", DATA / "series-jiamusi"
    if not (folder / "task").exists():
        for site in ("J1", "J2"):
            with rasterio.open(source / f"{site}/images/{site}_2015-09-15.tif") as one:
                placing, names, bounds = {"crs": one.crs, "transform": one.transform}, one.descriptions, one.bounds
            for image in source.glob(f"{site}/images/*.tif"):
                write(folder / "images" / image.name, read(image), names, **placing)
            labels = read(source / f"{site}/labels/{site}_2015-09-15.tif")
            write(folder / f"labels/{site}.tif", labels, **placing)
        area = write_polygons(folder / "J2.geojson", placing["crs"], [(shapely.box(*bounds), {})])
        (folder / "classes.csv").write_text(
            "value,name\n1,cropland\n2,forest\n3,built-up\n4,ignore\n5,ignore\n6,water\n"
        )
        landgauge.ingest(folder / "images", folder / "archive", size=32)
        labelling = {"labels": folder / "labels", "classes": folder / "classes.csv", "match": "any", "test_area": area}
        landgauge.task(folder / "archive", output=folder / "task", horizon="short", frames=8, **labelling)
    return folder


def ankara() -> Path:
    """Pixels get a nominal 30.48 m, so that each 63-pixel tile becomes exactly one cell of 64 pixels at 30 m."""
    folder, source = REAL / "ankara", DATA / "hyperion-ankara"
    if not (folder / "task").exists():
        placed = NOMINAL["transform"] @ Affine.scale(64 / 63)
        cube = np.concatenate([read(part) for part in sorted(source.glob("*.tif"))], axis=1)
        image = write(folder / "ankara_2015-08-18.tif", cube, crs=NOMINAL["crs"], transform=placed)
        with (source / "tiles.csv").open() as file:
            rows = list(csv.DictReader(file))
        corners = [placed @ (int(row["col_off"]), int(row["mosaic_row_off"]) - 189) for row in rows]
        tiles = [
            (shapely.box(x + 1, y - 1919, x + 1919, y - 1), {"cover": row["land_cover"]})
            for (x, y), row in zip(corners, rows, strict=True)
        ]
        labels = write_polygons(folder / "tiles.geojson", NOMINAL["crs"], tiles)
        bands = wavelengths(folder / "wavelengths.txt", source / "bands.csv", 2)
        landgauge.ingest(image, folder / "archive", size=64, wavelengths=bands)
        landgauge.task(folder / "archive", labels=labels, output=folder / "task", field="cover", kind="multilabel")
    return folder


def indian_pines() -> Path:
    """Its 20 m pixels are taken as they are."""
    folder, source = REAL / "pines", DATA / "aviris-indian-pines"
    if not (folder / "task").exists():
        placing = NOMINAL | {"transform": NOMINAL["transform"] @ Affine.scale(2 / 3)}
        image = write(folder / "pines_1992-06-12.tif", read(source / "image.tif"), **placing)
        labels = write(folder / "labels.tif", read(source / "labels.tif"), nodata=0, **placing)
        with rasterio.open(source / "image.tif") as tagged:
            (folder / "wavelengths.txt").write_text("\n".join(tagged.tags(n)["wavelength"] for n in tagged.indexes))
        landgauge.ingest(image, folder / "archive", size=16, resolution=20, wavelengths=folder / "wavelengths.txt")
        landgauge.task(folder / "archive", labels=labels, output=folder / "task", classes=source / "classes.csv")
    return folder


def landsat_cdl() -> Path:
    folder, source = REAL / "cdl", DATA / "landsat-cdl"
    if not (folder / "task").exists():
        landgauge.ingest(source / "image.tif", folder / "archive", size=64, date="2015-09-02")
        landgauge.task(
            folder / "archive", labels=source / "labels.tif", output=folder / "task", classes=source / "classes.csv"
        )
    return folder


def taizhou() -> Path:
    folder, source = REAL / "taizhou", DATA / "change-taizhou"
    if not (folder / "task").exists():
        landgauge.ingest(source, folder / "archive", size=32)
        landgauge.task(folder / "archive", labels=source / "labels.tif", output=folder / "task", horizon="change")
    return folder
