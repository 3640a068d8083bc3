"""Overlapping rectangles laid on as few sheets as they need, so that a mosaic costs its depth and not its number."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from landgauge.raster.grid import Window


class Sheets:
    """No two windows on one sheet overlap."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        starts, sizes = np.split(np.array(windows), 2, axis=1)
        ends, numbers = starts + sizes, np.zeros(len(windows), int)
        for at in range(1, len(windows)):
            taken = numbers[:at][((starts[:at] < ends[at]) & (ends[:at] > starts[at])).all(axis=1)]
            numbers[at] = np.bincount(taken, minlength=at + 1).argmin()
        self._sheets = [np.flatnonzero(numbers == number).tolist() for number in range(numbers.max() + 1)]

    def __len__(self) -> int:
        return len(self._sheets)

    def fill(self, read: Callable[[int, Window], np.ndarray], window: Window, layers: int) -> Iterator[np.ndarray]:
        """Yield each sheet's values on `window`, NaN where bare. `read` takes a rectangle's number and a part."""
        for sheet in self._sheets:
            pieces = [(at, piece) for at in sheet if (piece := self._windows[at].intersection(window))]
            if pieces and pieces[0][1] == window:
                yield read(*pieces[0])
                continue
            filled = np.full((layers, *window.shape), np.nan, np.float32)
            for at, piece in pieces:
                piece.view(filled, window)[:] = read(at, piece)
            yield filled
