"""A user's zones: their names, and their outlines on a map's grid."""

from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, crs_name
from landgauge.vector.areas import shape_areas_ha
from landgauge.vector.features import Features, clipped, in_pixels, read_polygons
from landgauge.vector.layers import MAX_EXACT_FLOAT
from landgauge.vector.tables import as_text

MOST_ZONES = 200_000
_NAME_FIELDS = ("zone", "name", "parcel", "parcel_id", "stand", "stand_id", "id")


@dataclass(frozen=True)
class Zones:
    source: str
    names: list[str]
    shapes: np.ndarray
    crs: CRS
    outlines: np.ndarray
    """In the map's pixels: each zone, and last their union."""
    off_map_ha: np.ndarray
    """For each of `outlines`, the area that lies beyond the map's edges."""
    notes: list[str]


def read_zones(source: str, id_field: str | None, grid: Grid, map_name: object) -> Zones:
    features = read_polygons(source, with_fields=True)
    if len(features.shapes) > MOST_ZONES:
        raise LandgaugeError(f"{source} has {len(features.shapes):,} zones; the limit is {MOST_ZONES:,}. Split it.")
    everything = np.append(features.shapes, shapely.disjoint_subset_union_all(features.shapes))
    outlines = in_pixels(everything, features.crs, grid)
    on_map = clipped(outlines, grid.window.bounds)
    if not on_map[-1].area:
        west, south, east, north = shapely.total_bounds(features.shapes)
        raise LandgaugeError(
            f"No zone of {source} (x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g} in "
            f"{crs_name(features.crs)}) lies on {map_name} ({grid.describe()}). Check the CRS of each."
        )

    off_map = np.zeros(len(outlines))
    bounds = shapely.bounds(outlines)
    leaves = ~((bounds[:, :2] >= -1e-6) & (bounds[:, 2:] <= (grid.width + 1e-6, grid.height + 1e-6))).all(axis=1)
    if leaves.any():
        assert grid.crs is not None
        inside = shapely.transform(on_map[leaves], lambda points: grid.coordinates(*points.T).T)
        whole = shape_areas_ha(everything[leaves], features.crs)
        off_map[leaves] = np.maximum(whole - shape_areas_ha(inside, grid.crs), 0)
    return Zones(
        source,
        _names(features, id_field, source),
        features.shapes,
        features.crs,
        outlines,
        off_map,
        features.notes,
    )


def _names(features: Features, id_field: str | None, source: str) -> list[str]:
    """Name zones by the chosen field, else the first usual one that is filled in, the primary key, or position."""
    fields = features.key | features.fields
    lowered = {name.lower(): values for name, values in fields.items()}
    if id_field and id_field.lower() not in lowered:
        raise LandgaugeError(
            f"{source} has no field {id_field!r} for --id-field. It has {', '.join(fields) or 'none'}."
        )
    for field in [id_field] if id_field else [*_NAME_FIELDS, *features.key]:
        values = lowered[field.lower()].tolist() if field.lower() in lowered else []
        if any(isinstance(value, float) and abs(value) > MAX_EXACT_FLOAT for value in values):
            raise LandgaugeError(
                f"The field {field!r} of {source} holds numbers too long to keep their last digits. "
                "Store the ids as text, or choose another field with --id-field."
            )
        names = [as_text(value) for value in values]
        if id_field or any(names):
            return [name or f"(feature {position})" for position, name in enumerate(names, 1)]
    return [str(position) for position in range(1, len(features.shapes) + 1)]
