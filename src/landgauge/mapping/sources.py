"""Where the variables that no band formula gives come from: measured heights here, or a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from landgauge.mapping.biomass import Biomass
from landgauge.mapping.heights import HeightRaster
from landgauge.physics.variables import STRUCTURE_NAMES, Variable
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, Window
from landgauge.sensors.folders import file_name


class Source(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """The variables that it gives."""

    @property
    def added(self) -> Sequence[Variable]:
        """Those of them that are not built in."""

    @property
    def bands(self) -> Sequence[str]:
        """The bands that it needs, in order."""

    @property
    def files(self) -> Sequence[RasterFile]: ...

    @property
    def block_shape(self) -> tuple[int, int] | None: ...

    @property
    def tags(self) -> Mapping[str, object]: ...

    def running(self) -> AbstractContextManager[int | None]:
        """Set up for a run of blocks, and yield the number of threads that suits it."""

    def reach(self, window: Window) -> Window:
        """The part of the imagery that `layers` will read for this window."""

    def layers(self, window: Window, read: Callable[[Window], np.ndarray]) -> dict[str, np.ndarray]: ...

    def evidence(self) -> np.ndarray | None:
        """What `verify` needs to know of the blocks read since the last call, perhaps in another process."""

    def verify(self, evidence: Sequence[np.ndarray | None]) -> None:
        """A last check, once every block has been read."""


@dataclass(frozen=True)
class MeasuredHeights:
    heights: HeightRaster
    biomass: Biomass
    grid: Grid
    names = STRUCTURE_NAMES
    added = ()
    bands = ()
    block_shape = None

    @property
    def files(self) -> Sequence[RasterFile]:
        return [self.heights.file, *filter(None, [self.biomass.types])]

    @property
    def tags(self) -> Mapping[str, object]:
        source = {"heights": file_name(self.heights.file), "heights_unit": self.heights.unit}
        source |= {"heights_pixel_m": f"{self.heights.file.grid.pixel_side_m:.4g}"}
        source |= {"heights_date": str(self.heights.date)} if self.heights.date else {}
        return {**source, "coefficients": self.biomass.record()}

    def running(self) -> AbstractContextManager[int | None]:
        return nullcontext()

    def reach(self, window: Window) -> Window:
        return window

    def layers(self, window: Window, read: Callable[[Window], np.ndarray]) -> dict[str, np.ndarray]:
        return self.heights.read_onto(self.grid[window], self.biomass)

    def evidence(self) -> np.ndarray:
        return self.heights.new_counts()

    def verify(self, evidence: Sequence[np.ndarray | None]) -> None:
        self.heights.verify(np.sum([counts for counts in evidence if counts is not None], axis=0))
