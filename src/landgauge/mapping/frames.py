"""The layers that a height model's encoder reads: every band, and each date uncomposited."""

from collections import defaultdict
from functools import partial

import numpy as np

from landgauge.archive.catalog import EPOCH
from landgauge.archive.description import ArchiveBand, ArchiveDescription
from landgauge.errors import LandgaugeError
from landgauge.models.description import Description, Encoding
from landgauge.models.records import Sensing
from landgauge.raster.grid import Grid
from landgauge.raster.resample import resample
from landgauge.sensors.composite import Composite, Imagery, median, read_clear, scenes_of, solar_day
from landgauge.sensors.scene import Scene


def require_frames(imagery: Imagery, encoding: Encoding, model: object) -> None:
    for scene in scenes_of(imagery):
        require_bands(scene, encoding.sensing, f"the model {model}")
        if encoding.temporal and scene.date is None:
            raise LandgaugeError(
                f"{scene} has no date, which a temporal model needs. Put it in the name, as YYYY-MM-DD."
            )


def has_other_dates(imagery: Imagery, description: Description) -> bool:
    """Whether a temporal model is given another number of dates than it learned from."""
    encoding = description.architecture.encoding
    usual = (encoding.frames, len(description.inputs.dates)) if encoding and encoding.temporal else None
    return usual is not None and len(scenes_by_day(imagery)) not in usual


def require_bands(scene: Scene, sensing: Sensing, holder: str) -> None:
    """The unit is not judged here."""
    own = [
        ArchiveBand(name=band.name, wavelength_nm=band.wavelength_nm, width_nm=band.width_nm) for band in scene.bands
    ]
    ArchiveDescription.model_validate(sensing.model_dump()).positions_in(own, sensing.unit, scene, holder)


def scenes_by_day(imagery: Imagery) -> dict[int, list[Scene]]:
    """In order, with days counted from 1970."""
    days = defaultdict(list)
    for scene in scenes_of(imagery):
        days[((solar_day(scene) or EPOCH) - EPOCH).days].append(scene)
    return dict(sorted(days.items()))


def with_frames(broad: np.ndarray, imagery: Imagery, encoding: Encoding | None, grid: Grid) -> np.ndarray:
    """The network's whole input on a grid, given the broad bands there. A pixel with no whole frame has nothing.

    Dates are dealt, in order, into as many runs as there are frames. A pixel takes the first clear date of each.
    """
    if not encoding:
        return broad
    names = [band.name for band in encoding.sensing.bands]
    if not encoding.temporal:
        bands = resample(partial(imagery.read_window, names), len(names), imagery.grid, grid)
        return np.where(np.isnan(bands).any(axis=0), np.nan, np.concatenate([broad, bands]))
    layers = np.full((len(broad) + encoding.layers, *grid.shape), np.nan, np.float32)
    layers[: len(broad)] = broad
    frames = layers[len(broad) : -encoding.frames].reshape(encoding.frames, len(names), *grid.shape)
    scenes = scenes_by_day(imagery)
    buffer_m = imagery.cloud_buffer_m if isinstance(imagery, Composite) else 0.0
    runs = np.array_split(list(scenes), encoding.frames)
    for frame, days, run in zip(frames, layers[-encoding.frames :], runs, strict=True):
        for day in run:
            if (wanted := np.isnan(days)).any() and (here := [s for s in scenes[day] if grid.overlap(s.grid)]):
                values = median([read_clear(scene, names, grid, buffer_m) for scene in here])
                wanted &= ~np.isnan(values[0])
                np.copyto(frame, values, where=wanted)
                days[wanted] = day
    np.copyto(layers, np.nan, where=np.isnan(layers[-encoding.frames :]).all(axis=0))
    return layers
