"""What raster and polygon labels have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from landgauge.tasks.description import Colour, Kind
from landgauge.tasks.stamps import Stamp

_PROBED_CELLS = 24


class Label(NamedTuple):
    """One cell's label at one time."""

    values: np.ndarray | None
    """The labels' own codes, or numbers. None where classes overlap, which one raster cannot hold."""
    counts: dict[int, int]
    """Pixels of each code."""
    labelled: int


class Source(Protocol):
    """Labels in parts (files, or polygons of one date). Parts of one time are read together, as tiles."""

    name: str
    stamps: list[Stamp]
    reach: list[np.ndarray]
    """The cells that each part may label."""
    names: Mapping[int, str]
    colours: Mapping[int, Colour]
    kind: Kind
    fill: float
    unit: str | None
    dated_by_field: bool
    """Whether the times are in the data, and not guessed from the files' names."""
    nodata: float | None
    """What the files declare."""

    @property
    def notes(self) -> list[str]:
        """The guesses made in reading them."""

    def share_ground(self, first: int, second: int) -> bool:
        """Return whether two parts overlap, as two maps do and two tiles of one map do not."""

    def read(self, cell: int, layers: Sequence[Sequence[int]]) -> Iterator[Label]:
        """A label for each group of parts."""

    def extent(self) -> str: ...


def counted(values: np.ndarray, fill: float) -> Label:
    if values.dtype.kind == "f":
        return Label(values, {}, int(np.isfinite(values).sum()))
    if values.dtype == np.uint8:
        codes = np.flatnonzero(pixels := np.bincount(values.ravel()))
        pixels = pixels[codes]
    else:
        codes, pixels = np.unique(values, return_counts=True)
    counts = dict(zip(codes.tolist(), pixels.tolist(), strict=True))
    return Label(values, counts, values.size - counts.pop(int(fill), 0))


def probes(reach: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """A few parts and cells, well spread, from which to tell what kind of labels these are."""
    pairs = [(part, int(cell)) for part, cells in enumerate(reach) for cell in cells[:: len(cells) // 100 + 1]]
    return pairs[:: len(pairs) // _PROBED_CELLS + 1]


def named(files: Sequence[object]) -> str:
    return f"{files[0]}{f' (and {len(files) - 1} more)' * (len(files) > 1)}"
