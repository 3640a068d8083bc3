"""The one map writer. The thread that computed a block also compresses it and builds its overviews."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from landgauge.outputs import atomic, flushing, scratch_beside, write_whole
from landgauge.raster.checksums import seal
from landgauge.raster.geotiff import TILE, Encoded, GeoTiffContainer, Statistics, encode_codes, encode_tile, halve, thin
from landgauge.raster.grid import Window, round_up

_HALF = TILE // 2
_Quarters = dict[tuple[int, int], list[np.ndarray]]


class MapWriter:
    """Takes each block of a map once, from any thread. Blocks start on multiples of `TILE`."""

    def __init__(self, container: GeoTiffContainer, file: BinaryIO) -> None:
        self.index = container.empty_index()
        self.statistics = [Statistics(of_classes=bool(container.classes)) for _ in container.bands]
        self._file = file
        self._encode: Callable[[np.ndarray], Encoded] = encode_tile
        self._halve = thin if container.classes else halve
        if container.classes:
            codes = [*(each.code for each in container.classes), np.iinfo(container.dtype).max]
            self._encode = partial(encode_codes, codes=np.array(codes, container.dtype))
        self._lock = threading.Lock()
        self._waiting: dict[tuple[int, int, int], _Quarters] = {}

    def write(self, window: Window, layers: Sequence[np.ndarray]) -> None:
        """Compress one block, append its tiles, and pass it on to the overviews."""
        statistics = [Statistics.of(layer) for layer in layers]
        with self._lock:
            self.statistics = [old + new for old, new in zip(self.statistics, statistics, strict=True)]
        self._write_level(0, window.row // TILE, window.col // TILE, [_whole_tiles(layer) for layer in layers])

    def _write_level(self, level: int, top: int, left: int, layers: Sequence[np.ndarray]) -> None:
        places = list(np.ndindex(layers[0].shape[0] // TILE, layers[0].shape[1] // TILE))
        tiles = {
            (band, top + row, left + col): self._encode(_square(layer, row, col, TILE))
            for row, col in places
            for band, layer in enumerate(layers)
        }
        with self._lock:
            offset = self._file.tell()
            for place, tile in tiles.items():
                self.index[level][place] = offset, len(tile)
                offset += len(tile)
            self._file.writelines(tiles.values())
        if level + 1 < len(self.index):
            halves = [self._halve(layer) for layer in layers]
            for row, col in places:
                self._pass_up(level, top + row, left + col, [_square(half, row, col, _HALF) for half in halves])

    def _pass_up(self, level: int, row: int, col: int, quarter: list[np.ndarray]) -> None:
        """Hand a halved tile to its overview tile, and write that one once it has all of its quarters."""
        top = row // 2
        left = col // 2
        siblings = self.index[level][0, 2 * top : 2 * top + 2, 2 * left : 2 * left + 2, 0].size
        with self._lock:
            quarters = self._waiting.setdefault((level, top, left), {})
            quarters[row % 2, col % 2] = quarter
            if len(quarters) < siblings:
                return
            del self._waiting[level, top, left]
        parent = np.full((len(quarter), TILE, TILE), np.nan, np.float32)
        for place, layers in quarters.items():
            for target, layer in zip(parent, layers, strict=True):
                _square(target, *place, _HALF)[:] = layer
        self._write_level(level + 1, top, left, list(parent))


@contextmanager
def write_map(path: Path, container: GeoTiffContainer, *, cog: bool = False) -> Iterator[MapWriter]:
    """Yield a writer. The map, with its statistics, appears at `path` only if the block succeeds."""
    with atomic(path) as finished, scratch_beside(path) as unordered:
        first = unordered if cog else finished
        container.create(first)
        with first.open("ab") as file, nullcontext() if cog else flushing(finished):
            writer = MapWriter(container, file)
            yield writer
        container = _with_statistics(container, writer.statistics)
        if cog:
            container.create(finished)
            with flushing(finished):
                _copy_smallest_first(unordered, finished, writer.index)
        else:
            container.write_metadata(finished)
        container.write_index(finished, writer.index)
        seal(finished)
    # QGIS would lay the old map's statistics and overviews over this one.
    path.with_name(f"{path.name}.ovr").unlink(missing_ok=True)
    sidecar = path.with_name(f"{path.name}.aux.xml")
    legend = container.category_names()
    if legend:
        write_whole(sidecar, legend)
    else:
        sidecar.unlink(missing_ok=True)


def _with_statistics(container: GeoTiffContainer, statistics: Sequence[Statistics]) -> GeoTiffContainer:
    bands = []
    for band, found in zip(container.bands, statistics, strict=True):
        summary = found.summary(container.grid.window.area)
        tags = {f"STATISTICS_{name.upper()}": value for name, value in summary.items()}
        bands.append(replace(band, tags={**band.tags, **tags}))
    return replace(container, bands=bands)


def _copy_smallest_first(source: Path, target: Path, index: Sequence[np.ndarray]) -> None:
    """Copy compressed tiles in the order that a cloud-optimised GeoTIFF needs, and update `index`."""
    with source.open("rb") as old, target.open("ab") as new:
        for level in reversed(index):
            for row, col in np.ndindex(level.shape[1:3]):
                for entry in level[:, row, col]:
                    old.seek(entry[0])
                    entry[0] = new.tell()
                    new.write(old.read(entry[1]))


def _square(layer: np.ndarray, row: int, col: int, side: int) -> np.ndarray:
    return layer[row * side : (row + 1) * side, col * side : (col + 1) * side]


def _whole_tiles(layer: np.ndarray) -> np.ndarray:
    layer = np.ascontiguousarray(layer, np.float32)
    padding = [(0, round_up(length, TILE) - length) for length in layer.shape]
    if not any(after for _, after in padding):
        return layer
    return np.pad(layer, padding, constant_values=np.nan)
