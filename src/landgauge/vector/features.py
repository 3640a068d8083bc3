"""Features from a vector file, and their move to another CRS."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce

import numpy as np
import shapely
from pyproj import Transformer
from pyproj.exceptions import ProjError
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.inputs import located
from landgauge.raster.grid import Grid
from landgauge.vector.layers import read_layers

MAX_CLOSING_GAP = 0.01
"""A line is closed if its ends lie no further apart than this fraction of its length, as a drawn or walked one's do."""
MAX_BOUNDARY_GAP = 0.35
"""Up to this, an open line is likely to be a boundary. A square that lacks its last side has a gap of a third."""
_LONGEST_EDGE_DEGREES, _LONGEST_EDGE_UNITS = 0.01, 1000.0
_MAX_ADDED_POINTS = 5_000_000
_FARTHEST_UNITS = 1e9  # several times round the Earth, even in feet


@dataclass(frozen=True)
class Features:
    shapes: np.ndarray
    crs: CRS
    fields: dict[str, np.ndarray]
    key: dict[str, np.ndarray] = field(default_factory=dict)
    """The primary key by its name, if the file stores one. It identifies features, and says nothing about them."""
    notes: list[str] = field(default_factory=list)


def read_features(
    source: str, *, with_fields: bool = True, areas_only: bool = False, limit: int | None = None
) -> Features:
    """Read flat shapes of any type, None where a feature has none. A closed line becomes the polygon that it bounds.

    Reading stops after `limit` features of a layer.
    """
    with located(source) as (file, name):
        layers = read_layers(source, file, name, with_fields=with_fields, areas_only=areas_only, limit=limit)
    layers = [layer for layer in layers if layer.shapes is not None and len(layer.shapes)]
    if not layers:
        raise LandgaugeError(f"{source} holds no features with a geometry. Give a layer that has some.")
    shapes = np.concatenate([layer.shapes for layer in layers if layer.shapes is not None])
    crs = _crs(source, layers[0].crs, shapes)
    notes = [note for layer in layers for note in layer.notes]
    closed = 0
    for position in np.flatnonzero(shapely.get_dimensions(shapes) == 1):
        if area := _enclosed(shapes[position]):
            shapes[position] = area
            closed += 1
    if closed:
        notes.append(f"Closed lines in {source} were read as polygons ({closed:,} of {len(shapes):,} features).")
    shared = [name for name in layers[0].fields if all(name in layer.fields for layer in layers)]
    fields = {name: np.concatenate([layer.fields[name] for layer in layers]) for name in shared}
    return Features(shapes, crs, fields, layers[0].key if len(layers) == 1 else {}, notes)


def read_polygons(source: str, *, with_fields: bool = False) -> Features:
    """Read one valid shape for each feature, empty where it has no area."""
    features = read_features(source, with_fields=with_fields, areas_only=True)
    dimensions = shapely.get_dimensions(features.shapes)
    for position in np.flatnonzero(dimensions == 1):
        if any(MAX_CLOSING_GAP < _gap(line) <= MAX_BOUNDARY_GAP for line in _lines(features.shapes[position])):
            x, y = shapely.get_coordinates(features.shapes[position])[0]
            raise LandgaugeError(
                f"{source}: feature {position + 1}, which starts at {x:.9g}, {y:.9g}, is a line that does not close. "
                "Join its ends if it is a boundary, or else remove it."
            )
    shapes = repaired(features.shapes)
    kinds = {0: "points", 1: "open lines"}
    counts = Counter(kinds.get(each, "empty shapes") for each in dimensions[shapely.is_empty(shapes)].tolist())
    found = ", ".join(f"{kind}: {count:,}" for kind, count in counts.items())
    if counts.total() == len(shapes):
        raise LandgaugeError(f"{source} holds no polygons ({found}). Give polygons, or lines that close.")
    notes = [f"Some features of {source} are not polygons and have no area ({found})."] if counts else []
    return replace(features, shapes=shapes, notes=features.notes + notes)


def _enclosed(shape: shapely.Geometry) -> shapely.Geometry | None:
    """Return the area inside a feature's lines, if all of them are closed. A ring inside another is a hole."""
    lines = _lines(shape)
    if not len(lines) or any(_gap(line) > MAX_CLOSING_GAP or len(line.coords) < 4 for line in lines):
        return None
    areas = repaired(np.array([shapely.Polygon(line.coords) for line in lines]))
    return reduce(shapely.symmetric_difference, areas)


def _lines(shape: shapely.Geometry) -> np.ndarray:
    """Return a feature's lines, with those that meet end to end joined."""
    return shapely.get_parts(shapely.line_merge(shape))


def _gap(line: shapely.LineString) -> float:
    """Return the distance between a line's ends, as a fraction of its length."""
    points = shapely.get_coordinates(line)
    return float(np.hypot(*(points[0] - points[-1]))) / line.length


def repaired(shapes: np.ndarray) -> np.ndarray:
    """Valid polygons: crossed rings are untangled, overlapping parts joined, and stray lines dropped."""
    shapes = np.where(shapely.get_dimensions(shapes) == 2, shapes, shapely.Polygon())
    invalid = ~shapely.is_valid(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    return _only_areas(shapes)


def clipped(shapes: np.ndarray, bounds: tuple[float, float, float, float]) -> np.ndarray:
    """Return the part of each polygon that lies in a box. Only those that leave the box are cut, which is slow."""
    own = shapely.bounds(shapes)
    leaves = (own[:, :2] < bounds[:2]).any(axis=1) | (own[:, 2:] > bounds[2:]).any(axis=1)
    shapes = shapes.copy()
    shapes[leaves] = shapely.intersection(shapes[leaves], shapely.box(*bounds))
    return _only_areas(shapes)


def _only_areas(shapes: np.ndarray) -> np.ndarray:
    shapes = np.where(shapely.get_dimensions(shapes) == 2, shapes, shapely.Polygon())
    for position in np.flatnonzero(shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION):
        parts = shapely.get_parts(shapes[position])
        shapes[position] = shapely.union_all([shapely.Polygon(), *parts[shapely.get_dimensions(parts) == 2]])
    return shapes


def in_pixels(shapes: np.ndarray, crs: CRS | None, grid: Grid) -> np.ndarray:
    """Polygons with x as the column and y as the row of a grid. No `crs` means the grid's own."""
    moved = reproject(shapes, crs, grid.crs) if crs else shapes
    return repaired(shapely.transform(moved, lambda points: grid.pixels_of(points[:, 0], points[:, 1], grid.crs).T))


def reproject(shapes: np.ndarray, source: CRS, target: CRS | None) -> np.ndarray:
    """Long edges are subdivided first, since they bend. Shapes that `target` cannot express come back empty."""
    if target is None or source == target:
        return shapes
    dense = subdivided(shapes, source)
    points, owners = shapely.get_coordinates(dense, return_index=True)
    try:
        moved = move_points(source, target, *points.T).T
    except ProjError:
        moved = np.full_like(points, np.nan)
    lost = ~np.isfinite(moved).all(axis=1)
    result = shapely.set_coordinates(dense.copy(), np.where(lost[:, None], 0, moved))
    result[owners[lost]] = shapely.Polygon()
    return result


def subdivided(shapes: np.ndarray, crs: CRS) -> np.ndarray:
    """With edges of about a kilometre at most, or longer ones where that would take too many points."""
    step = _LONGEST_EDGE_DEGREES if crs.is_geographic else _LONGEST_EDGE_UNITS
    return shapely.segmentize(shapes, max(step, np.nansum(shapely.length(shapes)) / _MAX_ADDED_POINTS))


def move_points(source: CRS, target: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """x and y, stacked. pyproj fails point by point, where rasterio would fail for all because of one."""
    return np.array(_transformer(source.to_wkt(), target.to_wkt()).transform(xs.tolist(), ys.tolist()))


@lru_cache(maxsize=64)
def _transformer(source: str, target: str) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)


def _crs(source: str, declared: str | None, shapes: np.ndarray) -> CRS:
    try:
        crs = CRS.from_user_input(declared) if declared else None
    except ValueError:
        crs = None
    if crs is None or not (crs.is_geographic or crs.is_projected) or "undefined" in crs.to_wkt()[:40].lower():
        raise LandgaugeError(f"{source} has no CRS. Assign one (ogr2ogr -a_srs), or restore a Shapefile's .prj file.")
    reach = np.abs(shapely.get_coordinates(shapes))
    if crs.is_geographic and (reach > (540, 90)).any():
        raise LandgaugeError(
            f"{source} is declared in degrees, but its coordinates are not. Assign its real CRS (ogr2ogr -a_srs)."
        )
    if (reach > _FARTHEST_UNITS).any():
        raise LandgaugeError(f"{source} has a coordinate of {np.nanmax(reach):g}, which is off the Earth. Correct it.")
    return crs
