"""MERGED: rewrite this docstring.

The layers that a height model's encoder reads: every band, and each date uncomposited.

Whether imagery is what a model was trained on, and the grid on which the model should see it.
"""

from collections import defaultdict
from functools import partial

import numpy as np

from landgauge.archive.catalog import EPOCH
from landgauge.archive.manifest import ArchiveBand, ArchiveManifest
from landgauge.errors import LandgaugeError
from landgauge.models.spec import EncoderBackboneSpec, HeightModelSpec, InputSpec
from landgauge.raster.grid import Grid
from landgauge.raster.resample import resample
from landgauge.sensors.checks import require_like_training
from landgauge.sensors.composite import Composite, Imagery, median, read_clear, scenes_of, solar_day
from landgauge.sensors.scene import Scene

_SAME_SIZE = 1.1
_MAX_COARSER, _MAX_FINER = 1.6, 20.0


def require_frames(imagery: Imagery, encoding: EncoderBackboneSpec, model: object) -> None:
    for scene in scenes_of(imagery):
        require_bands(scene, encoding.sensing, f"the model {model}")
        if encoding.temporal and scene.date is None:
            raise LandgaugeError(
                f"{scene} has no date, which a temporal model needs. Put it in the name, as YYYY-MM-DD."
            )


def has_other_dates(imagery: Imagery, description: HeightModelSpec) -> bool:
    """Whether a temporal model is given another number of dates than it learned from."""
    encoding = description.architecture.encoding
    usual = (encoding.frames, len(description.inputs.dates)) if encoding and encoding.temporal else None
    return usual is not None and len(scenes_by_day(imagery)) not in usual


def require_bands(scene: Scene, sensing: InputSpec, holder: str) -> None:
    """The unit is not judged here."""
    own = [
        ArchiveBand(name=band.name, wavelength_nm=band.wavelength_nm, width_nm=band.width_nm) for band in scene.bands
    ]
    ArchiveManifest.model_validate(sensing.model_dump()).positions_in(own, sensing.unit, scene, holder)


def scenes_by_day(imagery: Imagery) -> dict[int, list[Scene]]:
    """In order, with days counted from 1970."""
    days = defaultdict(list)
    for scene in scenes_of(imagery):
        days[((solar_day(scene) or EPOCH) - EPOCH).days].append(scene)
    return dict(sorted(days.items()))


def with_frames(broad: np.ndarray, imagery: Imagery, encoding: EncoderBackboneSpec | None, grid: Grid) -> np.ndarray:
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


def require_compatible(imagery: Imagery, description: HeightModelSpec, model: object) -> None:
    inputs = description.inputs
    imagery.require(inputs.bands, f"the model {model}")
    if not imagery.unit.matches(inputs.unit):
        if inputs.unit.is_reflectance and not imagery.unit.is_reflectance:
            remedy = "Give the --scale (and --offset) that turn its numbers into reflectance"
        else:
            remedy = "Use imagery like the training imagery, with the same --scale or none"
        raise LandgaugeError(
            f"{imagery} is {imagery.unit}, but the model {model} was trained on {inputs.unit} values. "
            f"{remedy}, or train a model on this kind of imagery."
        )
    scenes = scenes_of(imagery)
    if encoding := description.architecture.encoding:
        require_frames(imagery, encoding, model)
    require_like_training(scenes, inputs.bands, inputs.mean, inputs.deviation, inputs.unit, model)
    if encoding:
        sensing = encoding.sensing
        names = [band.name for band in sensing.bands]
        require_like_training(scenes, names, sensing.mean, sensing.deviation, sensing.unit, model)
    size = imagery.grid.pixel_side_m
    if not 1 / _MAX_FINER <= size / inputs.pixel_size_m <= _MAX_COARSER:
        raise LandgaugeError(
            f"{imagery} has {size:.3g} m pixels, but the model {model} was trained on {inputs.pixel_size_m:.3g} m and "
            f"takes {inputs.pixel_size_m / _MAX_FINER:.2g} to {inputs.pixel_size_m * _MAX_COARSER:.3g} m. "
            "Train a model at this pixel size."
        )


def grid_at(grid: Grid, size_m: float) -> Grid:
    """The grid itself if its pixels are near this size on the ground, else a rescaled one."""
    factors = [size_m / side for side in grid.pixel_size_m]
    # Whole pixels average without blur, and a projection's scale keeps the factor from being exactly whole.
    across, down = (round(factor) if abs(round(factor) / factor - 1) < 0.02 else factor for factor in factors)
    return grid if max(across, down, 1 / across, 1 / down) <= _SAME_SIZE else grid.rescaled(across, down)
