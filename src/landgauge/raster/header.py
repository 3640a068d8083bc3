"""What a raster file says about itself and its bands."""

from dataclasses import dataclass
from pathlib import Path

import rasterio
from rasterio.enums import ColorInterp, MaskFlags

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid


@dataclass(frozen=True)
class BandHeader:
    """What a file says about one of its bands."""

    index: int
    description: str
    dtype: str
    nodata: float | None
    scale: float
    offset: float
    unit: str
    tags: dict[str, str]
    is_alpha: bool


@dataclass(frozen=True)
class Header:
    driver: str
    grid: Grid
    bands: tuple[BandHeader, ...]
    tags: dict[str, str]
    block_shape: tuple[int, int]
    has_mask_band: bool
    files: tuple[str, ...]


def read_header(source: rasterio.DatasetReader, name: object) -> Header:
    """Return the header of an open dataset. `name` is what messages call it."""
    located = source.crs and not source.transform.is_identity
    properties = zip(
        source.indexes,
        source.descriptions,
        source.dtypes,
        source.nodatavals,
        source.scales,
        source.offsets,
        source.units,
        source.colorinterp,
        strict=True,
    )
    bands = tuple(
        BandHeader(
            index,
            description or "",
            dtype,
            nodata,
            scale,
            offset,
            unit or "",
            {**source.tags(index, ns="IMAGERY"), **source.tags(index)},
            colour == ColorInterp.alpha,
        )
        for index, description, dtype, nodata, scale, offset, unit, colour in properties
    )
    if not bands:
        raise LandgaugeError(f"{name} holds no raster bands. Export the bands you want as a GeoTIFF.")
    return Header(
        source.driver,
        Grid(source.crs if located else None, source.transform, source.height, source.width),
        bands,
        source.tags(),
        _stored_block_shape(source),
        source.mask_flag_enums[0] == [MaskFlags.per_dataset],
        tuple(source.files),
    )


def require_georeferencing(grid: Grid, name: object) -> None:
    if grid.crs is None:
        raise LandgaugeError(
            f"{name} is not on a map grid: it has no CRS or no pixel size. Assign them (gdal_edit), "
            "or orthorectify it from its control points (gdalwarp)."
        )


def _stored_block_shape(source: rasterio.DatasetReader) -> tuple[int, int]:
    """A VRT's own blocks say nothing of what must be decoded; its first source's do."""
    sources = [name for name in source.files[1:] if name.lower().endswith((".tif", ".tiff", ".jp2"))]
    if source.driver == "VRT" and sources and Path(sources[0]).is_file():
        with rasterio.open(sources[0]) as first:
            return first.block_shapes[0]
    return source.block_shapes[0]
