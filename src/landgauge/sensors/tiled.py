"""An image that its vendor cut into several files, read as one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Window
from landgauge.raster.header import Header


class TiledFile(RasterFile):
    def __init__(self, tiles: Sequence[RasterFile]) -> None:
        super().__init__(tiles[0].uri)
        places = [self._place(tile, tiles[0]) for tile in tiles]
        self._whole = reduce(Window.union, places)
        self._tiles = [
            (tile, Window(place.row - self._whole.row, place.col - self._whole.col, *place.shape))
            for tile, place in zip(tiles, places, strict=True)
        ]

    def __str__(self) -> str:
        return str(self._tiles[0][0])

    @cached_property
    def header(self) -> Header:
        first = self._tiles[0][0].header
        files = tuple(tile.uri for tile, _ in self._tiles)
        return replace(first, grid=first.grid[self._whole], files=files, has_mask_band=False)

    def read(self, indexes: Sequence[int], window: Window) -> np.ndarray:
        numbers = np.zeros((len(indexes), *window.shape), self.header.bands[0].dtype)
        for tile, place in self._tiles:
            if part := window.intersection(place):
                inside = Window(part.row - place.row, part.col - place.col, *part.shape)
                part.view(numbers, window)[:] = tile.read(indexes, inside)
        return numbers

    @staticmethod
    def _place(tile: RasterFile, first: RasterFile) -> Window:
        place = first.grid.aligned_window(tile.grid)
        if place is None or len(tile.header.bands) != len(first.header.bands):
            raise LandgaugeError(f"{tile} differs from {first} in its grid or its bands. Download the product again.")
        return place
