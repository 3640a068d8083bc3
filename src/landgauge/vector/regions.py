"""The nine regions of the ChronoEarth archive, after the search outlines that its authors published."""

from functools import cache
from pathlib import Path

import numpy as np
import shapely

from landgauge import parsing
from landgauge.errors import LandgaugeError

REGIONS = {
    "AF": "Africa",
    "NA": "North America",
    "SWA": "Southwest Asia",
    "LA": "Latin America",
    "EA": "East Asia",
    "OC": "Oceania",
    "EU": "Europe",
    "AC": "Arctic",
    "SEA": "Southeast Asia",
}


@cache
def outlines() -> dict[str, shapely.Geometry]:
    """Return each region's outline in degrees, cut at the antimeridian. They overlap in places and leave gaps."""
    lines = Path(__file__).with_suffix(".txt").read_text("ascii").splitlines()
    rings: dict[str, list[shapely.Geometry]] = {code: [] for code in REGIONS}
    for line in lines:
        if line.startswith("#"):
            continue
        code, *vertices = line.split()
        points = np.array([vertex.split(",") for vertex in vertices], float)
        rings[code] += [shapely.make_valid(shapely.Polygon(points - (shift, 0))) for shift in (0, 360)]
    return {code: shapely.union_all(parts) & shapely.box(-180, -90, 180, 90) for code, parts in rings.items()}


def regions_at(lons: np.ndarray, lats: np.ndarray) -> np.ndarray:
    """Return the code of the first region that holds each point, or else the nearest."""
    points = shapely.points((np.asarray(lons) + 180) % 360 - 180, lats)
    distances = [shapely.distance(outline, points) for outline in outlines().values()]
    return np.array(list(REGIONS))[np.argmin(distances, axis=0)]


def parse_regions(value: parsing.SomeWords) -> list[str]:
    """Return the codes of regions that are given by code or name, in any letter case. `all` is all nine."""
    known = {label.lower(): [code] for code, name in REGIONS.items() for label in (code, name)}
    known["all"] = list(REGIONS)
    words = parsing.words(value)
    if not words or any(word.lower() not in known for word in words):
        raise LandgaugeError(f"The region is {value!r}. Choose from {', '.join(REGIONS)}, or all.")
    return list(dict.fromkeys(code for word in words for code in known[word.lower()]))
