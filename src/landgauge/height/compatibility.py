"""Imagery set against what a height model was trained on.

Imagery that the model cannot take is refused. The rest is brought to the model's pixel size and layers, and is
flagged where it is unfamiliar, or remote from the training area and dates.
"""

import datetime as dt
from collections import defaultdict
from functools import partial

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.models.spec import BroadBandInputs, EncoderBackboneSpec, Familiarity, HeightModelSpec, InputSpec
from landgauge.physics.uncertainty import SAME_SEASON
from landgauge.raster.earth_blocks import block_lonlats, distance_to_nearest_m, pixel_lonlats
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import resample
from landgauge.sensors.checks import require_like_training
from landgauge.sensors.composite import Composite, Imagery, median, read_clear, scenes_of, solar_day
from landgauge.sensors.scene import Scene

_EPOCH = dt.date(1970, 1, 1)
_SAME_SIZE = 1.1
_MAX_COARSER = 1.6
_MAX_FINER = 20.0

PATCH = 8
"""The side, in pixels, of the patches whose familiarity is judged."""
_EXAMPLES = 256
_FAMILIAR_FRACTION = 0.99
_REMOTE_CELL = 32
_REMOTE_BLOCKS = 0.25  # validation speaks for land one block from training; errors 100 m on were a new site's
_OTHER_DATE_REMOTENESS = 0.5


def require_compatible(imagery: Imagery, description: HeightModelSpec, model: object) -> None:
    """Raise unless the imagery has the bands, unit, range of values and pixel size that the model needs."""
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
    encoding = description.architecture.encoding
    if encoding:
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


def require_frames(imagery: Imagery, encoding: EncoderBackboneSpec, model: object) -> None:
    """Raise unless every scene has the bands of the model's encoder and, if that is temporal, a date."""
    for scene in scenes_of(imagery):
        require_bands(scene, encoding.sensing, f"the model {model}")
        if encoding.temporal and scene.date is None:
            raise LandgaugeError(
                f"{scene} has no date, which a temporal model needs. Put it in the name, as YYYY-MM-DD."
            )


def require_bands(scene: Scene, sensing: InputSpec, holder: str) -> None:
    """Raise unless the scene has every band that an encoder reads, in whatever unit."""
    from landgauge.archive.manifest import ArchiveBand, ArchiveManifest  # only models with an encoder need these

    own = [
        ArchiveBand(name=band.name, wavelength_nm=band.wavelength_nm, width_nm=band.width_nm) for band in scene.bands
    ]
    ArchiveManifest.model_validate(sensing.model_dump()).positions_in(own, sensing.unit, scene, holder)


def grid_at(grid: Grid, size_m: float) -> Grid:
    """Return the grid itself if its pixels are near this size, and otherwise a rescaled one."""
    factors = []
    for side_m in grid.pixel_size_m:
        factor = size_m / side_m
        # Whole pixels average without blur, and a projection's scale keeps the factor from being exactly whole.
        is_nearly_whole = abs(round(factor) / factor - 1) < 0.02
        factors.append(round(factor) if is_nearly_whole else factor)
    across, down = factors
    if max(across, down, 1 / across, 1 / down) <= _SAME_SIZE:
        return grid
    return grid.rescaled(across, down)


def scenes_by_day(imagery: Imagery) -> dict[int, list[Scene]]:
    """Group the scenes by their day, counted from 1970, from the earliest."""
    days = defaultdict(list)
    for scene in scenes_of(imagery):
        date = solar_day(scene) or _EPOCH
        days[(date - _EPOCH).days].append(scene)
    return dict(sorted(days.items()))


def with_frames(broad: np.ndarray, imagery: Imagery, encoding: EncoderBackboneSpec | None, grid: Grid) -> np.ndarray:
    """Return the network's whole input on a grid: the broad bands given, then whatever its encoder reads.

    Dates are dealt, in order, into as many runs as there are frames. A pixel takes the first clear date of each, and
    one with no whole frame is NaN in every layer.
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
    frame_days = layers[-encoding.frames :]
    scenes = scenes_by_day(imagery)
    buffer_m = imagery.cloud_buffer_m if isinstance(imagery, Composite) else 0.0
    runs = np.array_split(list(scenes), encoding.frames)
    for frame, days, run in zip(frames, frame_days, runs, strict=True):
        for day in run:
            unfilled = np.isnan(days)
            if not unfilled.any():
                break
            overlapping = [scene for scene in scenes[day] if grid.overlap(scene.grid)]
            if overlapping:
                values = median([read_clear(scene, names, grid, buffer_m) for scene in overlapping])
                taken = unfilled & ~np.isnan(values[0])
                np.copyto(frame, values, where=taken)
                days[taken] = day
    np.copyto(layers, np.nan, where=np.isnan(frame_days).all(axis=0))
    return layers


def has_other_dates(imagery: Imagery, description: HeightModelSpec) -> bool:
    """Return whether a temporal model is given another number of dates than it learned from."""
    encoding = description.architecture.encoding
    if not (encoding and encoding.temporal):
        return False
    return len(scenes_by_day(imagery)) not in (encoding.frames, len(description.inputs.dates))


def remoteness_of_dates(imagery: Imagery, description: HeightModelSpec) -> float:
    """Return the remoteness that the imagery's dates give to all of it. Undated imagery cannot be judged.

    Another season or year is partly new to the model, even in the same place.
    """
    dates = [scene.date for scene in scenes_of(imagery) if scene.date]
    gaps = [abs(date - trained) for date in dates for trained in description.inputs.dates]
    is_other_season = bool(gaps) and min(gaps) > SAME_SEASON
    return _OTHER_DATE_REMOTENESS if is_other_season or has_other_dates(imagery, description) else 0.0


def remoteness(grid: Grid, window: PixelWindow, description: HeightModelSpec, minimum: float) -> np.ndarray:
    """Return each pixel's remoteness, from `minimum` beside the training area towards 1 far from it."""
    split = description.split
    cells = window.snapped(_REMOTE_CELL)
    lonlats = pixel_lonlats(grid[cells].rescaled(_REMOTE_CELL, _REMOTE_CELL))
    distance_m = distance_to_nearest_m(lonlats, block_lonlats(np.array(split.training), split.block_m))
    blocks_beyond = np.maximum(distance_m / split.block_m - 1, 0)
    remote = np.maximum(1 - np.exp(-blocks_beyond / _REMOTE_BLOCKS), minimum)
    rounded = np.round(remote * 64).astype(np.float32) / 64
    return window.view(rounded.repeat(_REMOTE_CELL, 0).repeat(_REMOTE_CELL, 1), cells)


def unfamiliar(image: np.ndarray, extent: PixelWindow, window: PixelWindow, description: HeightModelSpec) -> np.ndarray:
    """Return 1 on the pixels of `window` whose patch is unlike the training imagery. `image` covers `extent`."""
    familiarity = description.uncertainty and description.uncertainty.familiarity
    if not familiarity:
        return np.zeros(window.shape, np.float32)
    patches = window.snapped(PATCH)
    features = patch_features(patches.view(image, extent), description.inputs)
    points = features / np.array(familiarity.scale, np.float32)
    flags = _nearest_distances(points, np.array(familiarity.examples, np.float32)) > familiarity.reach
    return window.view(flags.astype(np.float32).repeat(PATCH, 0).repeat(PATCH, 1), patches)


def patch_features(image: np.ndarray, inputs: BroadBandInputs) -> np.ndarray:
    """Return (row, column, feature) of each patch: band means, two colour ratios and two textures, or NaN."""
    means = _patch_means(image)
    red, green, blue, nir = means
    floor = 0.01 * np.array(inputs.deviation, np.float32)[:, None, None]
    red_and_nir = image[::3]
    variances = np.maximum(_patch_means(red_and_nir * red_and_nir) - means[::3] ** 2, 0)
    textures = np.log(np.sqrt(variances) + floor[::3])
    ratios = [(a - b) / (np.abs(a) + np.abs(b) + floor[0]) for a, b in ((nir, red), (green, blue))]
    return np.stack([*means, *ratios, *textures], axis=-1)


def fit_familiarity(training: np.ndarray, validation: np.ndarray) -> Familiarity | None:
    """Spread examples over the features of the training patches, each as far as possible from those before it.

    A patch is unfamiliar if it is further from every example than 99% of validation patches, and than any
    training patch.
    """
    if not len(training):
        return None
    std = training.std(axis=0)
    varies = std > 1e-6 * np.abs(training).max(axis=0)
    scale = np.where(varies, std, 1)
    points = training / scale
    chosen = []
    distances = np.full(len(points), np.inf)
    for _ in range(_EXAMPLES):
        chosen.append(points[distances.argmax()])
        distances = np.minimum(distances, np.linalg.norm(points - chosen[-1], axis=1))
    usual = 0.0
    if len(validation):
        usual = np.quantile(_nearest_distances(validation / scale, np.array(chosen)), _FAMILIAR_FRACTION)
    examples = np.round(np.array(chosen, float), 3).tolist()
    return Familiarity(scale=scale.tolist(), examples=examples, reach=max(usual, distances.max(), 0.1))


def _patch_means(layers: np.ndarray) -> np.ndarray:
    count, height, width = layers.shape
    rows = layers.reshape(count, height // PATCH, PATCH, width).sum(axis=2)
    return np.einsum("...k->...", rows.reshape(count, -1, width // PATCH, PATCH)) / PATCH**2


def _nearest_distances(points: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Return each point's distance to its nearest example, through one matrix product."""
    centre = examples.mean(axis=0)
    examples = examples - centre
    flat = points.reshape(-1, points.shape[-1]) - centre
    closeness = examples @ flat.T
    closeness -= np.square(examples).sum(axis=1, keepdims=True) / 2
    squared = np.square(flat).sum(axis=1) - 2 * closeness.max(axis=0)
    return np.sqrt(np.maximum(squared, 0)).reshape(points.shape[:-1])
