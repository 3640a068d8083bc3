"""Resampling a scene's own numbers onto the grids of cells. Fill never bleeds into a valid pixel."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from landgauge.archive.cells import Cell, CellGrid
from landgauge.archive.patches import Calibration, Patch, stored_type
from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.parallel import run_blocks
from landgauge.raster.resample import is_finer, resample, smooth
from landgauge.sensors.scene import Band, Scene

Cut = Callable[[], Patch | None]
"""Makes a cell's patch, on any thread; None if the scene has nothing there."""

_PROBED_BANDS = 5
_PROBE_SLACK = 0.05
_MAX_BROAD_BANDS = 40
_SMALL_CELL_VALUES = 40_000
_BLOCK_VALUES = 500_000  # small cells are resampled together, since setting that up costs more than doing it
_MAX_READ_VALUES = 32_000_000
_MAX_CROP_VALUES = 1_000_000_000


def archived_bands(scene: Scene) -> list[Band]:
    """Return the bands of a scene that an archive keeps: those of its detectors, or else all."""
    names = [name for detector in scene.detectors for name in detector]
    if not names:
        return list(scene.bands)
    if missing := [file for name, file in scene.missing_files if name in names]:
        raise LandgaugeError(f"{scene} lacks the file {missing[0]}, whose band an archive keeps. Download it again.")
    by_name = {band.name: band for band in scene.bands}
    return [by_name[name] for name in names]


class PatchCutter:
    """Cuts the patches of one scene, for any of the cells of one zone."""

    def __init__(self, scene: Scene, bands: Sequence[Band], cells: CellGrid, epsg: int, threads: int | None) -> None:
        self.scene = scene
        self.bands = bands
        self.cells = cells
        self.epsg = epsg
        self.threads = threads
        self.cell_values = cells.size**2 * len(bands)
        self.is_small = self.cell_values < _SMALL_CELL_VALUES
        together = self.is_small and len(bands) <= _MAX_BROAD_BANDS
        self._span = math.isqrt(_BLOCK_VALUES // self.cell_values) if together else 1
        radiance = tuple(band.radiance_scale for band in bands if band.radiance_scale)
        self.calibration = Calibration(tuple(b.scale for b in bands), tuple(b.offset for b in bands), radiance)

    def reaches(self, cell: Cell) -> bool:
        """Tell whether the scene's extent reaches into a cell."""
        return self.cells.window(cell).intersection(self._reach) is not None

    def in_order(self, cells: Sequence[Cell]) -> list[Cell]:
        """Sort cells block by block, which is the order in which `cuts` are cheapest to make."""
        return sorted(cells, key=lambda cell: (-cell.row // self._span, cell.col // self._span))

    def cuts(self, cells: Sequence[Cell], min_valid: Sequence[float]) -> list[Cut | None]:
        """Return each cell's cut, or None where it is plain that no more than `min_valid` of it is valid."""
        reached = [position for position, cell in enumerate(cells) if self.reaches(cell)]
        if self.scene.detectors:
            grids = [self.cells.grid(cells[at]) for at in reached]
            cuts = self._band_by_band(grids, [min_valid[at] for at in reached])
        else:
            blocks = lru_cache(maxsize=1)(self._block) if self._span > 1 else self._block
            cuts = [partial(self._from_block, cells[at], blocks) for at in reached]
        by_position = dict(zip(reached, cuts, strict=True))
        return [by_position.get(position) for position in range(len(cells))]

    def cache_bytes(self, cell: Cell) -> int:
        """Return the room that GDAL's cache needs for what the files store under one row of blocks."""
        if self.scene.detectors:
            return 0
        grid = self.cells.grid(cell)
        total = 0
        for file in self.scene.files_for([band.name for band in self.bands]):
            if window := file.grid.window_of(grid):
                total += file.row_bytes(self._span * window.height)
        return total

    @cached_property
    def _origin(self) -> Grid:
        return self.cells.grid(Cell(self.epsg, 0, 0))

    @cached_property
    def _reach(self) -> PixelWindow:
        return (self._origin.window_of(self.scene.grid) or PixelWindow(0, 0, 0, 0)).snapped(self.cells.size)

    @cached_property
    def _dtype(self) -> str:
        examples = self.bands[:1] if self.scene.detectors else self.bands
        return stored_type({band.file.header.bands[band.index - 1].dtype for band in examples})

    def _from_block(self, cell: Cell, blocks: Callable[[PixelWindow], np.ndarray]) -> Patch | None:
        # Blocks are fixed in the zone, so that a patch is the same whichever other cells are cut.
        window = self.cells.window(cell)
        block = window.snapped(self._span * self.cells.size).intersection(self._reach) or window
        patch = Patch(window.view(blocks(block), block), self.calibration)
        return patch if patch.valid.any() else None

    def _block(self, block: PixelWindow) -> np.ndarray:
        """Resample a block of cells, in parts where a much finer scene of many bands would not fit in memory."""
        finer = self.cells.resolution / self.scene.grid.pixel_side_m
        side = max(int(math.sqrt(_MAX_READ_VALUES / len(self.bands)) / finer), 1)
        numbers = np.empty((len(self.bands), *block.shape), self._dtype)
        for part in block.split(side, side):
            values = self._resampled(self._origin[part])
            part.view(numbers, block)[:] = Patch.rounded(values, self._dtype, self.calibration).numbers
        return numbers

    def _resampled(self, grid: Grid) -> np.ndarray:
        has_values = np.zeros(len(self.bands), bool)

        def read(window: PixelWindow) -> np.ndarray:
            numbers = self.scene.read_numbers(self.bands, window)
            missing = np.isnan(numbers)
            # Bands that are fill throughout, as EnMAP's water-vapour bands are, must not empty the others.
            is_empty = missing.all(axis=(1, 2)) & (len(self.bands) > _MAX_BROAD_BANDS)
            has_values[~is_empty] = True
            numbers[is_empty] = 0
            np.copyto(numbers, np.nan, where=missing[~is_empty].any(axis=0) | is_empty.all())
            return numbers

        values = resample(read, len(self.bands), self.scene.grid, grid)
        values[~has_values] = np.nan
        return values

    def _band_by_band(self, grids: Sequence[Grid], min_valid: Sequence[float]) -> list[Cut | None]:
        """Read each band once and share it among all the cells, since a zipped band is inflated whole."""
        if not grids:
            return []
        spread = np.linspace(0, len(self.bands) - 1, _PROBED_BANDS).astype(int)
        probes = dict(zip(spread, run_blocks(self._whole, list(spread), threads=self.threads), strict=True))
        seen = np.zeros(self.scene.grid.shape, bool)
        for layer in probes.values():
            seen |= layer != 0
        whole = self.scene.grid.window
        crops: dict[int, tuple[PixelWindow, PixelWindow, np.ndarray]] = {}
        for position, (grid, fraction) in enumerate(zip(grids, min_valid, strict=True)):
            needed = self.scene.grid.window_of(grid)
            inside = needed and needed.intersection(whole)
            if not (needed and inside):
                continue
            if np.count_nonzero(inside.view(seen, whole)) <= max(fraction - _PROBE_SLACK, 0) * needed.area:
                continue
            padded = needed.padded(2)
            if padded.area * len(self.bands) > _MAX_CROP_VALUES:
                raise LandgaugeError(
                    f"One cell would take over {_MAX_CROP_VALUES:,} numbers of {self.scene}. "
                    "Lower --size or --resolution."
                )
            numbers = np.zeros((len(self.bands), *padded.shape), self._dtype)
            crops[position] = padded, padded.intersection(whole) or inside, numbers

        def distribute(band: int) -> None:
            layer = probes[band] if band in probes else self._whole(band)
            for padded, inside, numbers in crops.values():
                inside.view(numbers[band], padded)[:] = inside.view(layer, whole)

        for _ in run_blocks(distribute, range(len(self.bands) if crops else 0), threads=self.threads):
            pass
        cuts = {at: partial(self._from_crop, numbers, padded, grids[at]) for at, (padded, _, numbers) in crops.items()}
        return [cuts.get(position) for position in range(len(grids))]

    def _whole(self, band: int) -> np.ndarray:
        file = self.bands[band].file
        layer = file.read_whole()
        if layer.shape != self.scene.grid.shape:
            raise LandgaugeError(f"{file} differs in size from the other bands. Download the product again.")
        return layer

    def _from_crop(self, numbers: np.ndarray, padded: PixelWindow, grid: Grid) -> Patch | None:
        # The detectors' strips do not quite coincide, and a pixel needs both.
        ends = np.cumsum([len(detector) for detector in self.scene.detectors])
        valid = np.logical_and.reduce([(part != 0).any(axis=0) for part in np.split(numbers, ends[:-1])])
        source = self.scene.grid
        values, usable = smooth(numbers, valid, source[padded], grid, finer=is_finer(source, grid))
        return Patch.rounded(values, self._dtype, self.calibration) if usable.any() else None
