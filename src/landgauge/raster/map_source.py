"""MERGED: rewrite this docstring."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from landgauge.physics.variables import Variable
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Window


class MapSource(Protocol):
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
