"""Objects in place of paths: tables, shapes and arrays are staged as temporary files for the length of a call.

Every rule for reading a file then holds for an object too. Each file is named after what it stands for, as in
`the GeoDataFrame given as zones.parquet`, and `host.name_objects` leaves only that name in what the user sees. No
library is imported to recognise its objects: if it has not been imported, there are none.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack
from enum import Flag, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge import host
from landgauge.errors import LandgaugeError
from landgauge.results import ReportResult

if TYPE_CHECKING:
    import pyarrow as pa
    from rasterio.crs import CRS

    from landgauge.raster.arrays import ArrayFile

logger = logging.getLogger(__name__)


class ObjectKind(Flag):
    """The kinds of object that a parameter can take."""

    SHAPES = auto()
    TABLE = auto()
    ARRAY = auto()


ACCEPTED = {
    "zones": ObjectKind.SHAPES,
    "aoi": ObjectKind.SHAPES,
    "test_area": ObjectKind.SHAPES,
    "mask": ObjectKind.SHAPES | ObjectKind.ARRAY,
    "stable": ObjectKind.SHAPES | ObjectKind.ARRAY,
    "labels": ObjectKind.SHAPES | ObjectKind.ARRAY,
    "plots": ObjectKind.SHAPES | ObjectKind.TABLE,
    "height": ObjectKind.SHAPES | ObjectKind.TABLE | ObjectKind.ARRAY,
    "scenes": ObjectKind.ARRAY,
    "image": ObjectKind.ARRAY,
    "path": ObjectKind.ARRAY,
    "target": ObjectKind.ARRAY,
    "forest_type": ObjectKind.ARRAY,
}
"""What each parameter of the public functions takes besides paths."""

_KIND_NAMES = {
    ObjectKind.SHAPES: "a GeoDataFrame, a GeoSeries or shapely shapes",
    ObjectKind.TABLE: "a DataFrame",
    ObjectKind.ARRAY: "a DataArray with x and y coordinates and a CRS",
}
_TAKE_SEVERAL_DATES = ("scenes", "image", "labels")
_MAX_LONGITUDE = 180
_MAX_LATITUDE = 90
_TILE = 256
_LAYOUT = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "interleave": "band", "photometric": "minisblack"}
_BLOCK_VALUES = 1 << 24  # computed at once, unless one of the array's own chunks holds more
_UNSTAGED_TAGS = ("bidx", "ns", "_FillValue", "missing_value", "scale_factor", "add_offset", "scales", "offsets")


def call[Result](run: Callable[[dict[str, Any]], Result], arguments: Mapping[str, Any]) -> Result:
    """Call `run` with the arguments of a public function, each object among them replaced by a temporary file.

    The result and any error name the objects, and every file that the call opened is closed.
    """
    with ExitStack() as cleanup:
        stage = _Stage(arguments, cleanup)
        try:
            with host.closing_files():
                result = run(stage.replace_objects())
        except LandgaugeError as error:
            error.args = tuple(_with_names(each) for each in error.args)
            raise
        if stage.is_used and isinstance(result, dict):
            notes = list(result.get("notes", ()))
            unreported = [note for note in stage.notes.values() if note not in notes]
            if unreported:
                result["notes"] = unreported + notes
            _with_names(result)
        if isinstance(result, ReportResult) and _is_instance(arguments.get("zones"), "pandas", "DataFrame", "Series"):
            result.index = arguments["zones"].index
        return result


def _with_names(value: Any) -> Any:
    """Name the objects in a text, or in every text inside dictionaries and lists, which are changed in place."""
    if isinstance(value, str):
        return host.name_objects(value)
    if isinstance(value, dict):
        for key in value.keys() - {"zones"}:  # a report's rows are many, and name no file
            value[key] = _with_names(value[key])
    elif isinstance(value, list):
        value[:] = [_with_names(item) for item in value]
    return value


def _is_instance(value: object, module: str, *classes: str) -> bool:
    imported = sys.modules.get(module)
    return imported is not None and isinstance(value, tuple(getattr(imported, name) for name in classes))


def _is_shape(value: object) -> bool:
    return _is_instance(value, "shapely", "Geometry")


def _are_shapes(values: Any) -> bool:
    """Say whether a collection holds shapes, and besides them only None for those that are missing."""
    present = [value for value in values if value is not None]
    return bool(present) and all(map(_is_shape, present))


class _Stage:
    """The temporary files of one call, and the notes on how its objects were read."""

    def __init__(self, arguments: Mapping[str, Any], cleanup: ExitStack) -> None:
        self.notes: dict[str, str] = {}
        self._arguments = dict(arguments)
        self._cleanup = cleanup
        self._folder: Path | None = None

    @property
    def is_used(self) -> bool:
        return self._folder is not None

    def replace_objects(self) -> dict[str, Any]:
        """Return the arguments with paths in place of objects."""
        # Imagery goes first, since shapes with no CRS take theirs from it.
        parameters = sorted(self._arguments.keys() & ACCEPTED, key=lambda name: name not in ("scenes", "image"))
        for parameter in parameters:
            value = self._arguments[parameter]
            if parameter == "target" and _is_instance(value, "xarray", "DataArray"):
                if not isinstance(value.name, str):
                    raise LandgaugeError("The DataArray given as target has no name. Pass target={'cover': array}.")
                value = {value.name: value}
            self._arguments[parameter] = self._replace(value, parameter, parameter)
        return self._arguments

    def _replace(self, value: Any, parameter: str, role: str) -> Any:
        """Return a value with paths in place of its objects. `role` is the parameter, with any index into it."""
        if isinstance(value, Iterator | Set):
            value = list(value)
        if _is_instance(value, "numpy", "ndarray") and value.ndim == 1 and not _is_vector_of_pixels(value, parameter):
            value = value.tolist()  # such as shapes, or a GeoDataFrame's total_bounds
        if isinstance(value, Mapping) and not _is_instance(value, "xarray", "Dataset"):
            return {key: self._replace(item, parameter, f"{role}[{_word(key)}]") for key, item in value.items()}
        if isinstance(value, list | tuple) and not _are_shapes(value):
            items: list[Any] = []
            for position, item in enumerate(value):
                replaced = self._replace(item, parameter, f"{role}[{position}]")
                is_split = isinstance(replaced, list) and not isinstance(item, list | tuple)
                items += replaced if is_split else [replaced]
            return tuple(items) if isinstance(value, tuple) else items
        return self._stage(value, parameter, role)

    def _stage(self, value: Any, parameter: str, role: str) -> Any:
        """Return the file or files that stand for an object, and any other value as it is."""
        name = f"the {type(value).__name__} given as {role}"
        if _is_instance(value, "xarray", "DataArray", "Dataset"):
            _require_accepted(ObjectKind.ARRAY, name, parameter)
            if parameter == "height":
                value = self._with_trusted_unit(value, name)
            return self._stage_array(value, name, parameter)
        if _is_instance(value, "numpy", "ndarray") or _is_instance(value, "torch", "Tensor"):
            raise LandgaugeError(f"{name} does not say where it lies. {_remedy(parameter)}")
        frame = _as_frame(value)
        if frame is not None:
            return self._stage_frame(frame, name, parameter)
        if _is_shape(value) or isinstance(value, list | tuple):
            _require_accepted(ObjectKind.SHAPES, name, parameter)
            shapes = [value] if _is_shape(value) else list(value)
            return self._write_table({}, shapes, self._crs_of_bare_shapes(shapes, name), name)
        return value

    def _with_trusted_unit(self, heights: Any, name: str) -> Any:
        """Return heights whose `units` can be believed. Arithmetic keeps that attribute, as when feet become metres."""
        from landgauge.measurements.height_values import metres_in

        unit = heights.attrs.get("units")
        if not isinstance(unit, str) or metres_in(unit) in (None, 1):
            return heights
        if self._arguments.get("height_unit"):
            return heights.assign_attrs(units=self._arguments["height_unit"])
        # Arithmetic drops the encoding, unless it is done in place. Reading a scaled array shows any arithmetic.
        is_computed = "AREA_OR_POINT" in heights.attrs and "source" not in heights.encoding
        if is_computed and heights.attrs.get("scale_factor", 1) == 1:
            raise LandgaugeError(
                f"{name} has been computed from a file in {unit}, and may have been converted since. "
                "Pass --height-unit with the unit that it is in now."
            )
        self.notes[name] = (
            f"The heights were converted from {unit}, as the attribute `units` of {name} says. "
            "If you have converted them already, pass --height-unit m."
        )
        return heights

    def _stage_frame(self, frame: Any, name: str, parameter: str) -> Path:
        if frame.columns.has_duplicates:
            repeated = frame.columns[frame.columns.duplicated()][0]
            raise LandgaugeError(f"{name} has two columns named {repeated}. Drop or rename one.")
        shape_columns = [heading for heading in frame.columns if _holds_shapes(frame[heading])]
        fields = {}
        for level in frame.index.names:
            if level is not None and level not in frame.columns:
                fields[str(level)] = _arrow_column(frame.index.get_level_values(level))
        for heading in frame.columns:
            if heading not in shape_columns:
                fields[str(heading)] = _arrow_column(frame[heading])
        if not shape_columns:
            _require_accepted(ObjectKind.TABLE, name, parameter)
            _require_coordinates(list(fields), name)
            return self._write_table(fields, None, None, name)

        _require_accepted(ObjectKind.SHAPES, name, parameter)
        column = frame[getattr(frame, "active_geometry_name", None) or shape_columns[0]]
        shapes = [shape if _is_shape(shape) else None for shape in column]
        if not hasattr(column.array, "crs"):
            return self._write_table(fields, shapes, self._crs_of_bare_shapes(shapes, name), name)
        if column.array.crs is None:
            raise LandgaugeError(f"{name} has no CRS. State the one that it is in, as with .set_crs('EPSG:32631').")
        return self._write_table(fields, shapes, column.array.crs.to_wkt(), name)

    def _write_table(self, fields: dict[str, pa.Array], shapes: list[Any] | None, crs: str | None, name: str) -> Path:
        """Write GeoParquet, or with no shapes plain Parquet. Either keeps every digit of a long identifier."""
        import pyarrow as pa
        import shapely
        from pyarrow import parquet

        from landgauge.outputs import explained

        metadata = {"landgauge_note": self.notes[name]} if name in self.notes else {}
        if shapes is not None:
            geometry = "geometry"
            while geometry in fields:
                geometry += "_"
            fields = fields | {geometry: pa.array(shapely.to_wkb(shapes), pa.binary())}
            columns: dict[str, object] = {geometry: {"encoding": "WKB", "geometry_types": [], "crs": crs}}
            metadata["geo"] = json.dumps({"version": "1.1.0", "primary_column": geometry, "columns": columns})
        path = self._new_path(f"{name}.parquet")
        with explained(path, "Set TMPDIR"):
            parquet.write_table(pa.table(fields, metadata=metadata), path)
        return path

    def _crs_of_bare_shapes(self, shapes: list[Any], name: str) -> str:
        """Choose as for the box of `--aoi`: degrees where the numbers can be, and else the raster's CRS."""
        import numpy as np
        import shapely

        from landgauge.raster.grid import LONLAT, crs_name

        remedy = "Give a GeoSeries with a CRS, as in geopandas.GeoSeries(shapes, crs='EPSG:32631')."
        if (np.abs(shapely.get_coordinates(shapes)) <= (_MAX_LONGITUDE, _MAX_LATITUDE)).all():
            crs = LONLAT
            reading = "as longitude and latitude"
        else:
            systems = self._systems_of_rasters()
            if len(systems) != 1 or any(each.is_geographic for each in systems):
                raise LandgaugeError(
                    f"{name} has no CRS, is not in degrees, and has no one projected CRS of imagery to take. {remedy}"
                )
            crs = systems[0]
            reading = f"in the raster's CRS, {crs_name(crs)}"
        self.notes[name] = f"{name[0].upper()}{name[1:]} has no CRS, so it was read {reading}."
        return str(crs.to_wkt())

    def _systems_of_rasters(self) -> list[CRS]:
        """Return the distinct CRSs of the map, the imagery or the archive that the call works on."""
        from landgauge import parsing

        arguments = self._arguments
        imagery = arguments.get("scenes") or arguments.get("image")
        if arguments.get("map"):
            from landgauge.raster.file import RasterFile

            systems = [RasterFile(parsing.path(arguments["map"])).grid.crs]
        elif imagery:
            from landgauge.sensors.opening import open_scenes
            from landgauge.sensors.overrides import Overrides

            systems = [scene.grid.crs for scene in open_scenes(imagery, Overrides())]
        elif arguments.get("archive") is not None:
            from landgauge.archive.archive import Archive
            from landgauge.archive.cells import Cell, zone_crs

            archive = arguments["archive"]
            cells = (archive if isinstance(archive, Archive) else Archive(archive)).sequences
            systems = [zone_crs(epsg) for epsg in {Cell.parse(uid).epsg for uid in cells}]
        else:
            systems = []
        distinct: list[CRS] = []
        for crs in systems:
            if crs is not None and crs not in distinct:
                distinct.append(crs)
        return distinct

    def _stage_array(self, data: Any, name: str, parameter: str) -> Path | list[Path]:
        from landgauge.raster.arrays import ArrayFile

        paths = []
        for part, part_name in _by_date(data, name) if parameter in _TAKE_SEVERAL_DATES else [(data, name)]:
            path = self._new_path(f"{part_name}.tif")
            if path.exists():
                raise LandgaugeError(f"{name} has the same time twice. Merge or drop the repeats.")
            logger.info("Writing %s to a temporary file", part_name)
            _write_geotiff(ArrayFile.of(part, part_name), path)
            paths.append(path)
        return paths[0] if len(paths) == 1 else paths

    def _new_path(self, file_name: str) -> Path:
        if self._folder is None:
            import tempfile

            folder = tempfile.TemporaryDirectory(prefix=host.STAGING_PREFIX, ignore_cleanup_errors=True)
            self._folder = Path(self._cleanup.enter_context(folder))
        return self._folder / file_name


def _is_vector_of_pixels(array: Any, parameter: str) -> bool:
    """Say whether a flat array holds numbers that are not the four of a box."""
    return array.dtype.kind in "biuf" and parameter not in ("aoi", "test_area")


def _word(key: object) -> str:
    return "".join(character if character.isalnum() else "_" for character in str(key))


def _remedy(parameter: str) -> str:
    return f"Give a path, or {', or '.join(_KIND_NAMES[kind] for kind in ACCEPTED[parameter])}."


def _require_accepted(kind: ObjectKind, name: str, parameter: str) -> None:
    if kind not in ACCEPTED[parameter]:
        lacks_shapes = kind is ObjectKind.TABLE and ObjectKind.SHAPES in ACCEPTED[parameter]
        cause = "has no shapes" if lacks_shapes else "is the wrong kind of object"
        raise LandgaugeError(f"{name} {cause}. {_remedy(parameter)}")


def _require_coordinates(headings: list[str], name: str) -> None:
    from landgauge.measurements.coordinates import has_coordinates

    if not has_coordinates(headings):
        raise LandgaugeError(f"{name} has no columns named lon and lat, or x and y. Rename them, or give it shapes.")


def _as_frame(value: Any) -> Any:
    """Return any of the containers of pandas and GeoPandas as a frame, and None for anything else."""
    if _is_instance(value, "pandas", "DataFrame"):
        return value
    if _is_instance(value, "geopandas.array", "GeometryArray"):
        return sys.modules["pandas"].DataFrame({"geometry": value})
    if _is_instance(value, "pandas", "Series") and _holds_shapes(value):
        return value.to_frame("geometry")
    return None


def _holds_shapes(column: Any) -> bool:
    return column.dtype.name == "geometry" or (column.dtype == object and _are_shapes(column.dropna()))


def _arrow_column(column: Any) -> pa.Array:
    """Return a column as numbers, dates or text. Anything else, such as a mixture, becomes text."""
    import pyarrow as pa

    try:
        values = pa.array(column, from_pandas=True)
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
    except pa.ArrowException, OverflowError:
        values = None
    plain_types = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_timestamp)
    if values is not None and any(is_plain(values.type) for is_plain in (*plain_types, pa.types.is_date)):
        return values
    texts = [None if is_missing else str(value) for value, is_missing in zip(column, column.isna(), strict=True)]
    return pa.array(texts, pa.string())


def _by_date(data: Any, name: str) -> list[tuple[Any, str]]:
    """Split an array along its times or years, and name each part for its own."""
    from landgauge.raster.arrays import is_time

    dimensions = [each for each in data.dims if each == "year" or is_time(data, str(each))]
    if not dimensions:
        is_annual = "year" in data.coords and data["year"].size == 1
        return [(data, f"{name} at {data['year'].item()}" if is_annual else name)]
    dimension = dimensions[0]
    stamps = data[dimension].to_numpy()
    if dimension not in data.coords or stamps.dtype.kind not in "Miu" or not len(stamps):
        if len(stamps) == 1:
            return [(data, name)]
        raise LandgaugeError(f"{name} has no dates along {dimension}. Give it a coordinate of datetimes or of years.")
    parts = []
    for position, stamp in enumerate(stamps):
        text = str(stamp.astype("datetime64[s]") if stamps.dtype.kind == "M" else stamp)
        part = data.isel({dimension: position})
        parts.append((part, f"{name} at {text.removesuffix('T00:00:00').replace(':', '')}"))
    return parts


def _write_geotiff(file: ArrayFile, path: Path) -> None:
    """Copy an array to an uncompressed GeoTIFF block by block, with all that its header says."""
    import numpy as np
    import rasterio

    from landgauge.outputs import explained
    from landgauge.raster.file import reading
    from landgauge.raster.grid import round_up

    grid = file.grid
    bands = file.header.bands
    indexes = [band.index for band in bands]
    dtype, nodata = _common_type(file)
    # Whole chunks are read, so that a lazy array computes few of them twice.
    rows = round_up(min(file.header.block_shape[0], grid.height), _TILE)
    cols = round_up(min(file.header.block_shape[1], grid.width), _TILE)
    if file.is_striped:
        cols = min(cols, round_up(max(_BLOCK_VALUES // (rows * len(bands)), 1), _TILE))
    profile = {"count": len(bands), "dtype": dtype, "nodata": nodata, "crs": grid.crs, "transform": grid.transform}
    with (
        explained(path, "Set TMPDIR"),
        reading(),
        rasterio.open(path, "w", "GTiff", grid.width, grid.height, **profile, **_LAYOUT) as target,
    ):
        target.update_tags(**_staged_tags(file.header.tags))
        target.descriptions = [band.description for band in bands]
        target.units = [band.unit for band in bands]
        target.scales = [band.scale for band in bands]
        target.offsets = [band.offset for band in bands]
        for band in bands:
            target.update_tags(band.index, **_staged_tags(band.tags))
        for window in grid.window.split(rows, cols):
            values = file.read(indexes, window).astype(dtype, copy=False)
            for layer, band in zip(values, bands, strict=True):
                if band.nodata is not None and band.nodata != nodata and dtype.kind == "f":
                    layer[layer == band.nodata] = np.nan
            target.write(values, window=window.ranges)
    # GDAL only logs a disk that fills as it closes the file.
    padded_pixels = round_up(grid.height, _TILE) * round_up(grid.width, _TILE)
    if path.stat().st_size < padded_pixels * len(bands) * dtype.itemsize:
        raise LandgaugeError(f"There is no room for {file} in {path.parents[1]}. Set TMPDIR to a larger disk.")


def _common_type(file: ArrayFile) -> tuple[Any, float | None]:
    """Return one type and one nodata for all bands. Where their nodata differs, it becomes NaN among floats."""
    import numpy as np

    bands = file.header.bands
    dtype = np.result_type(*(band.dtype for band in bands))
    if len({str(band.nodata) for band in bands}) > 1:
        return np.promote_types(dtype, np.float32), np.nan
    nodata = bands[0].nodata
    if dtype.kind == "f":
        dtype = np.promote_types(dtype, np.float32)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    # A change of type keeps the attributes, with a nodata that the new type may not hold.
    if nodata is not None and not float(limits.min) <= nodata <= float(limits.max):
        nodata = np.nan if dtype.kind == "f" else None
    return dtype, nodata


def _staged_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Leave out the attributes that the band's own header now states, and those that rasterio cannot write."""
    return {str(key): value for key, value in tags.items() if key not in _UNSTAGED_TAGS}
