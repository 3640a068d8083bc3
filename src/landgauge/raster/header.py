"""What a raster file says about itself and its bands."""

import os
from dataclasses import dataclass
from pathlib import Path

import rasterio
from rasterio.crs import CRS
from rasterio.enums import MaskFlags
from rasterio.errors import CRSError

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
    colour: str
    """GDAL's colour interpretation in lower case, such as `red`, `alpha`, `palette`, `gray` or `undefined`."""

    @property
    def is_alpha(self) -> bool:
        """Whether the band is transparency."""
        return self.colour == "alpha"


@dataclass(frozen=True)
class Header:
    """What a raster file says about itself, short of its pixels."""

    driver: str
    grid: Grid
    bands: tuple[BandHeader, ...]
    tags: dict[str, str]
    block_shape: tuple[int, int]
    has_mask_band: bool
    files: tuple[str, ...]


def read_header(source: rasterio.DatasetReader, name: object) -> Header:
    """Return the header of an open dataset. `name` is what messages call it."""
    crs = None if source.transform.is_identity else source.crs or _sidecar_crs(source)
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
            colour.name.lower(),
        )
        for index, description, dtype, nodata, scale, offset, unit, colour in properties
    )
    if not bands:
        raise LandgaugeError(f"{name} holds no raster bands. Export the bands you want as a GeoTIFF.")
    return Header(
        source.driver,
        Grid(crs, source.transform, source.height, source.width),
        bands,
        source.tags(),
        _stored_block_shape(source),
        source.mask_flag_enums[0] == [MaskFlags.per_dataset],
        tuple(source.files),
    )


def require_georeferencing(grid: Grid, name: object) -> None:
    """Refuse a raster that does not say where it lies."""
    if grid.crs is None:
        raise LandgaugeError(
            f"{name} is not on a map grid: it has no CRS or no pixel size. Assign them (gdal_edit, or a world file "
            "and a .prj of the same name), or orthorectify it from its control points (gdalwarp)."
        )


def _sidecar_crs(source: rasterio.DatasetReader) -> CRS | None:
    """Return the CRS in the `.prj` beside a raster. GDAL reads a TIFF's world file, but not its `.prj`."""
    stem = os.path.splitext(source.name)[0]  # noqa: PTH122, since Path would fold the // of a name inside a zip
    for sidecar in (f"{stem}.prj", f"{stem}.PRJ", f"{source.name}.prj"):
        if not (sidecar.startswith("/vsi") or Path(sidecar).is_file()):
            continue
        try:
            crs = CRS.from_user_input(sidecar if sidecar.startswith("/vsi") else str(Path(sidecar).absolute()))
        except CRSError as error:
            if sidecar.startswith("/vsi"):
                continue
            raise LandgaugeError(
                f"{sidecar} does not hold a CRS. Export it again, or assign the raster's CRS (gdal_edit -a_srs)."
            ) from error
        # ESRI's wording has no EPSG code, without which it would not equal the same CRS in another file.
        code = crs.to_epsg(confidence_threshold=100)
        return CRS.from_epsg(code) if code else crs
    return None


def _stored_block_shape(source: rasterio.DatasetReader) -> tuple[int, int]:
    """Return the shape of what must be decoded at once. For a VRT, that is its first source's block."""
    sources = [name for name in source.files[1:] if name.lower().endswith((".tif", ".tiff", ".jp2"))]
    if source.driver == "VRT" and sources and Path(sources[0]).is_file():
        with rasterio.open(sources[0]) as first:
            return first.block_shapes[0]
    return source.block_shapes[0]
