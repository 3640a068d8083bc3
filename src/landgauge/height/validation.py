"""Validation of a height model: which blocks of land are held out, and what the model's errors on them are.

The held-out blocks are kept in memory, and are predicted exactly as a map would be.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from landgauge.errors import LandgaugeError
from landgauge.height.compatibility import PATCH, fit_familiarity, patch_features
from landgauge.height.metrics import RegressionScores
from landgauge.height.pairs import lonlat_box
from landgauge.height.predict import Predictor, quantiles_of
from landgauge.height.samples import CropSampler, TrainingWindow, scored_values
from landgauge.models.spec import BANDS, BlockSplit, BroadBandInputs, TrainingFootprint, Uncertainty
from landgauge.physics.uncertainty import TREE_M, ErrorModel, ErrorPatch, Stretch, fit_errors
from landgauge.raster.earth_blocks import block_ids, ground_positions
from landgauge.raster.grid import Grid, PixelWindow

_BLOCK_PIXELS = 128
_MIN_BLOCK_PIXELS = 16
_MIN_BLOCKS = 30
_MAX_BLOCKS = 4000
_HELD_OUT_ONE_IN = 7
_MAX_PIXELS = 1 << 21
_MAX_VALUES = 1 << 28
_FAMILIARITY_PIXELS = 1 << 20
_SCATTER_BINS = 24


def split_blocks(
    positions: np.ndarray,
    heights: np.ndarray,
    pixel_size_m: float,
    grids: list[Grid],
    name: object,
    avoided: np.ndarray | None = None,
) -> BlockSplit:
    """Hold out one block in seven, spread evenly from the lowest vegetation to the tallest. No seed enters it.

    Blocks that hold an `avoided` pixel are held out only if all do.
    """
    block_m = _block_size_m(positions, pixel_size_m)
    ids, owners, sizes = np.unique(block_ids(positions, block_m), return_inverse=True, return_counts=True)
    if len(ids) < 2:
        raise LandgaugeError(f"{name} has too little valid ground to both train and validate on. Give more heights.")
    by_height = np.argsort(np.bincount(owners, heights) / sizes, kind="stable")
    eligible = by_height[sizes[by_height] >= np.median(sizes) / 2]  # a sliver is all edge, and tests nothing
    count = max(round(len(eligible) / _HELD_OUT_ONE_IN), 1)
    if avoided is not None:
        unseen = eligible[np.bincount(owners, avoided)[eligible] == 0]
        if len(unseen):
            eligible = unseen
            count = min(count, len(unseen))
    ranks = (np.arange(count) + 0.5) * len(eligible) / count
    held_out = ids[eligible[ranks.astype(int)]]
    return _block_split(block_m, np.setdiff1d(ids, held_out), held_out, grids, [None] * len(grids))


def split_as_published(
    positions: np.ndarray,
    in_training: np.ndarray,
    pixel_size_m: float,
    grids: list[Grid],
    held_out: Sequence[bool],
    name: object,
) -> BlockSplit:
    """Record a data set's own split, in which each grid is wholly on one side.

    A block may then be on both sides, so the footprints tell them apart.
    """
    if in_training.all() or not in_training.any():
        raise LandgaugeError(f"{name} has no valid pixel in its training or its validation tiles. Download it again.")
    block_m = _block_size_m(positions, pixel_size_m)
    ids = block_ids(positions, block_m)
    return _block_split(block_m, ids[in_training], ids[~in_training], grids, held_out)


def _block_size_m(positions: np.ndarray, pixel_size_m: float) -> float:
    def count_blocks(side_m: float) -> int:
        return len(np.unique(block_ids(positions, side_m)))

    block_m = _BLOCK_PIXELS * pixel_size_m
    while count_blocks(block_m) > _MAX_BLOCKS:
        block_m *= 2
    while block_m > _MIN_BLOCK_PIXELS * pixel_size_m and count_blocks(block_m) < _MIN_BLOCKS:
        block_m /= 2
    return block_m


def _block_split(
    block_m: float, training: np.ndarray, validation: np.ndarray, grids: list[Grid], held_out: Sequence[bool | None]
) -> BlockSplit:
    crss = list(dict.fromkeys(grid.crs for grid in grids if grid.crs))
    return BlockSplit(
        block_m=block_m,
        training=tuple(np.unique(training).tolist()),
        validation=tuple(np.unique(validation).tolist()),
        crss=tuple(crs.to_wkt() for crs in crss),
        footprints=tuple(
            TrainingFootprint(crs=crss.index(grid.crs), transform=grid.transform[:6], shape=grid.shape, held_out=side)
            for grid, side in zip(grids, held_out, strict=True)
        ),
    )


class SeenPixels:
    """A model's split, laid on any other grid."""

    def __init__(self, split: BlockSplit) -> None:
        self._split = split

    def masks(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels of the grid that the model was trained on, and those that it was validated on."""
        trained = np.zeros(grid.shape, bool)
        validated = np.zeros(grid.shape, bool)
        for position in self._index.query(lonlat_box(grid)):
            overlap = grid.overlap(self._footprints[position])
            held_out = self._split.footprints[position].held_out  # None where the blocks alone decide
            if overlap and held_out is not True:
                overlap.view(trained, grid.window)[:] = True
            if overlap and held_out is not False:
                overlap.view(validated, grid.window)[:] = True
        if trained.any() or validated.any():
            ids = block_ids(ground_positions(grid), self._split.block_m)
            trained &= np.isin(ids, self._split.training)
            validated &= np.isin(ids, self._split.validation)
        return trained, validated

    @cached_property
    def _footprints(self) -> list[Grid]:
        crss = [CRS.from_wkt(text) for text in self._split.crss]
        return [Grid(crss[part.crs], Affine(*part.transform), *part.shape) for part in self._split.footprints]

    @cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree([lonlat_box(grid) for grid in self._footprints])


class ValidationWindow(NamedTuple):
    """The held-out part of one cell: its true values on `window`, and the network's input on the wider `context`."""

    grid: Grid
    window: PixelWindow
    image: np.ndarray
    context: PixelWindow
    true: dict[str, np.ndarray]

    def read(self, window: PixelWindow) -> np.ndarray:
        """Return the network's input on a window within the context."""
        return window.view(self.image, self.context)


def validation_windows(cells: Sequence[TrainingWindow], predictor: Predictor) -> list[ValidationWindow]:
    """Read up to two million pixels of the validation blocks, from cells taken in a fixed random order."""
    description = predictor.description
    pieces: list[ValidationWindow] = []
    pixels = 0
    for position in np.random.default_rng(0).permutation(len(cells)).tolist():
        cell = cells[position]
        ids = block_ids(ground_positions(cell.grid[cell.window]), description.split.block_m)
        held_out = np.isin(ids, description.split.validation)
        if not held_out.any():
            continue
        rows = np.flatnonzero(held_out.any(axis=1)).tolist()
        cols = np.flatnonzero(held_out.any(axis=0)).tolist()
        window = PixelWindow(
            cell.window.row + rows[0], cell.window.col + cols[0], rows[-1] - rows[0] + 1, cols[-1] - cols[0] + 1
        )
        context = predictor.context(window)
        image, measured = cell.read(context, predictor.biomass, description.architecture.encoding)
        labels = np.where(window.view(held_out, cell.window), window.view(measured, context), np.nan)
        true = scored_values(
            predictor.variables,
            window.view(image[: len(BANDS)], context),
            dict(zip(cell.pair.measured, labels, strict=True)),
            description.inputs.nominal_scale,
        )
        pieces.append(ValidationWindow(cell.grid, window, image, context, true))
        pixels += context.area
        if pixels > min(_MAX_PIXELS, _MAX_VALUES // len(image)):
            break
    return pieces


def score_windows(pieces: Sequence[ValidationWindow], predictor: Predictor) -> RegressionScores:
    """Predict the validation windows, and return the sums of their errors."""
    scores = RegressionScores()
    for piece in pieces:
        layers = predictor.predict(piece.read, piece.grid, piece.window)
        predicted = predictor.finish(layers, piece.grid[piece.window])
        scores.add(predicted, piece.true, np.ones(piece.window.shape, bool))
    return scores


def measure_uncertainty(predictor: Predictor, pieces: Sequence[ValidationWindow], crops: CropSampler) -> Uncertainty:
    """Calibrate a trained model's intervals on its validation windows, and record what imagery is familiar to it."""
    inputs = predictor.description.inputs
    outputs = [predictor.predict(piece.read, piece.grid, piece.window) for piece in pieces]
    labelled = [~np.isnan(piece.true["height"]) for piece in pieces]
    true = np.concatenate([piece.true["height"][keep] for piece, keep in zip(pieces, labelled, strict=True)])
    each_piece = [quantiles_of(layers)[:, keep] for layers, keep in zip(outputs, labelled, strict=True)]
    quantiles = np.concatenate(each_piece, axis=1)

    training_features, training_heights = _survey_crops(crops, inputs)
    validation_features = [
        _labelled_features(piece.read(piece.window), piece.true["height"], inputs) for piece in pieces
    ]
    tallest = max(_top_height_m(true), _top_height_m(training_heights))
    scatter = np.histogram2d(true, quantiles[1], _SCATTER_BINS, [[0, tallest], [0, tallest]])[0]
    uncertainty = Uncertainty(
        # Biomass needs a distribution that is right given the prediction; an interval must also hold on the
        # pixels that turn out to be trees, which are the few that matter and the ones a model misses.
        distribution=Stretch.fit(quantiles, true, quantiles[2] >= TREE_M),
        interval=Stretch.fit(quantiles, true, true >= 0, true >= TREE_M),
        biomass=None,
        familiarity=fit_familiarity(training_features, np.concatenate(validation_features)),
        scatter_top_m=tallest,
        scatter=scatter.astype(int).tolist(),
    )
    calibrated = replace(predictor, description=predictor.description.model_copy(update={"uncertainty": uncertainty}))
    return uncertainty.model_copy(update={"biomass": _biomass_errors(calibrated, pieces, outputs)})


def _survey_crops(crops: CropSampler, inputs: BroadBandInputs) -> tuple[np.ndarray, np.ndarray]:
    """Return the patch features and the heights of the first million pixels that training drew."""
    features = []
    heights = []
    batch_pixels = crops.recipe.batch_size * crops.recipe.crop**2
    for step in range(_FAMILIARITY_PIXELS // batch_pixels + 1):
        batch = crops[step]
        for image, labels in zip(batch.image.numpy(), batch.targets["height"].numpy(), strict=True):
            features.append(_labelled_features(image, labels, inputs))
            heights.append(labels.ravel())
    return np.concatenate(features), np.concatenate(heights)


def _biomass_errors(
    predictor: Predictor, pieces: Sequence[ValidationWindow], outputs: Sequence[dict[str, np.ndarray]]
) -> ErrorModel | None:
    """Fit the size and spatial correlation of errors in biomass, with no widening for novelty."""
    patches = []
    for piece, layers in zip(pieces, outputs, strict=True):
        zeros = np.zeros(piece.window.shape, np.float32)
        mapped = predictor.finish(layers | {"unfamiliar": zeros, "remoteness": zeros}, piece.grid[piece.window])
        patches.append(ErrorPatch(mapped["agb"], piece.true["agb"], mapped["agb_sd"]))
    size_m = predictor.description.inputs.pixel_size_m
    return fit_errors(patches, (size_m, size_m))


def _top_height_m(heights: np.ndarray) -> float:
    """Return the height that one tree pixel in a thousand exceeds. It sets the ceiling of the model's maps."""
    trees = heights[heights >= TREE_M]
    return float(np.ceil(np.quantile(trees, 0.999))) if len(trees) else TREE_M


def _labelled_features(image: np.ndarray, heights: np.ndarray, inputs: BroadBandInputs) -> np.ndarray:
    """Return (patch, feature) of the patches that are well labelled. Roofs that never were stay unfamiliar."""
    rows, cols = (length // PATCH * PATCH for length in heights.shape)
    if not rows or not cols:
        return np.empty((0, 8), np.float32)
    features = patch_features(image[: len(inputs.bands), :rows, :cols], inputs)
    labelled = ~np.isnan(heights[:rows, :cols])
    counts = labelled.reshape(rows // PATCH, PATCH, -1, PATCH).sum(axis=(1, 3))
    usual = np.median(counts[counts > 0]) if counts.any() else 1  # few pixels of a patch, where heights are points
    return features[(2 * counts >= usual) & ~np.isnan(features.sum(axis=-1))]
