"""The held-out blocks, kept in memory and predicted exactly as a map would be."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from landgauge.mapping.prediction import Predictor
from landgauge.models.description import BANDS, Description
from landgauge.raster.blocks import block_ids, ground_positions
from landgauge.raster.grid import Grid, Window
from landgauge.training.ground import Cell
from landgauge.training.metrics import Scores
from landgauge.training.targets import scored_values

_MOST_PIXELS, _MOST_VALUES = 1 << 21, 1 << 28


class Piece(NamedTuple):
    grid: Grid
    window: Window
    image: np.ndarray
    held: Window
    true: dict[str, np.ndarray]

    def read(self, window: Window) -> np.ndarray:
        return window.view(self.image, self.held)


def validation_pieces(cells: Sequence[Cell], predictor: Predictor) -> list[Piece]:
    """Up to two million pixels of the validation blocks, from cells taken in a fixed random order."""
    description: Description = predictor.description
    pieces: list[Piece] = []
    pixels = 0
    for position in np.random.default_rng(0).permutation(len(cells)).tolist():
        cell = cells[position]
        ids = block_ids(ground_positions(cell.grid[cell.window]), description.split.block_m)
        held_out = np.isin(ids, description.split.validation)
        if not held_out.any():
            continue
        rows, cols = (np.flatnonzero(held_out.any(axis=axis)).tolist() for axis in (1, 0))
        window = Window(
            cell.window.row + rows[0], cell.window.col + cols[0], rows[-1] - rows[0] + 1, cols[-1] - cols[0] + 1
        )
        held = predictor.context(window)
        image, measured = cell.read(held, predictor.biomass, description.architecture.encoding)
        labels = np.where(window.view(held_out, cell.window), window.view(measured, held), np.nan)
        true = scored_values(
            predictor.variables,
            window.view(image[: len(BANDS)], held),
            dict(zip(cell.pair.measured, labels, strict=True)),
            description.inputs.nominal_scale,
        )
        pieces.append(Piece(cell.grid, window, image, held, true))
        if (pixels := pixels + held.area) > min(_MOST_PIXELS, _MOST_VALUES // len(image)):
            break
    return pieces


def predict_piece(piece: Piece, predictor: Predictor) -> dict[str, np.ndarray]:
    return predictor.finish(predictor.predict(piece.read, piece.grid, piece.window), piece.grid[piece.window])


def score_pieces(pieces: Sequence[Piece], predictor: Predictor) -> Scores:
    scores = Scores()
    for piece in pieces:
        scores.add(predict_piece(piece, predictor), piece.true, np.ones(piece.window.shape, bool))
    return scores
