"""The files of rasters or of points that a user's files, folders and wildcards stand for."""

from pathlib import Path

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.raster.file import RASTER_SUFFIXES, RasterFile
from landgauge.vector import height_points
from landgauge.vector.features import split_layer

_GRANULES = (".h5", ".hdf5", ".zip")  # beside these, a folder's tables are their metadata


def raster_paths(value: parsing.SomePaths) -> list[Path]:
    """The rasters in these files, folders and wildcards. A VRT stands for its own sources."""
    found = []
    for path in _without_sidecars(value):
        if not path.is_dir():
            found.append(path)
            continue
        files = sorted(f for f in path.rglob("*") if f.suffix.lower() in RASTER_SUFFIXES and not f.name.startswith("."))
        if not files:
            raise LandgaugeError(f"{path} holds no rasters. Give a GeoTIFF, or a folder of them.")
        mosaics = [RasterFile(file) for file in files if file.suffix.lower() == ".vrt"]
        sources = {source.resolve() for mosaic in mosaics for source in mosaic.paths[1:]}
        found += [file for file in files if file.resolve() not in sources]
    return list({path.resolve(): path for path in found}.values())


def point_sources(value: parsing.SomePaths) -> list[str]:
    """The files of scattered heights among these. A folder that holds a raster stands for its rasters alone."""
    points, others = [], []
    layers = [path for path in parsing.paths(value) if split_layer(str(path))[1]]
    for path in layers + _without_sidecars([path for path in parsing.paths(value) if path not in layers]):
        files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
        found = [str(file) for file in files if split_layer(str(file))[0].suffix.lower() in height_points.SUFFIXES]
        if found and not any(file.suffix.lower() in RASTER_SUFFIXES for file in files):
            points += [file for file in found if file.lower().endswith(_GRANULES)] or found
        else:
            others.append(path)
    if points and others:
        raise LandgaugeError(
            f"--height has points ({points[0]}) and a raster ({others[0]}), which are different kinds of height. "
            "Train on one, then adapt to the other with --from."
        )
    return list(dict.fromkeys(points))


def _without_sidecars(value: parsing.SomePaths) -> list[Path]:
    """A wildcard that matches rasters stands for them alone, as their folder would."""
    found = []
    for named in parsing.paths(value):
        matches = parsing.expanded(named)
        rasters = [path for path in matches if path.suffix.lower() in RASTER_SUFFIXES]
        found += rasters + [path for path in matches if path.is_dir() and path not in rasters] if rasters else matches
    return found
