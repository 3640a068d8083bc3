"""A scene's own numbers on the grid of a cell. Fill never bleeds into a valid pixel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from landgauge.archive.patches import Calibration, Patch, stored_type
from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, Window
from landgauge.raster.loop import run_blocks
from landgauge.raster.resample import is_finer, resample, smooth
from landgauge.sensors.bands import Band
from landgauge.sensors.scene import Scene

Cut = Callable[[], Patch | None]
"""Makes a cell's patch, on any thread; None if the scene has nothing there."""

_PROBED_BANDS = 5
_PROBE_SLACK = 0.05
_MOST_BROAD_BANDS = 40


def archived_bands(scene: Scene) -> list[Band]:
    names = [name for detector in scene.detectors for name in detector]
    if not names:
        return list(scene.bands)
    if missing := [file for name, file in scene.missing_files if name in names]:
        raise LandgaugeError(f"{scene} lacks the file {missing[0]}, whose band an archive keeps. Download it again.")
    by_name = {band.name: band for band in scene.bands}
    return [by_name[name] for name in names]


class Cutter:
    def __init__(self, scene: Scene, bands: Sequence[Band], threads: int | None = None) -> None:
        # Rasters that declare no fill still have it, as zeros in every band.
        undeclared = scene.joint_fill is None and len(bands) > 1
        self.scene = replace(scene, joint_fill=0) if undeclared else scene
        self.bands, self.threads = bands, threads
        radiance = tuple(band.radiance_scale for band in bands if band.radiance_scale)
        self.calibration = Calibration(tuple(b.scale for b in bands), tuple(b.offset for b in bands), radiance)

    def cuts(self, grids: Sequence[Grid], least: Sequence[float]) -> list[Cut | None]:
        """None where it is already plain that no more than the `least` share of a grid is valid."""
        if self.scene.detectors:
            return self._band_by_band(grids, least)
        return [partial(self._cell_by_cell, grid) for grid in grids]

    def cache_bytes(self, grid: Grid) -> int:
        """Room for the stored blocks under one row of cells."""
        if self.scene.detectors:
            return 0
        files = self.scene.files_for([band.name for band in self.bands])
        return sum(file.row_bytes(window.height) for file in files if (window := file.grid.window_of(grid)))

    @cached_property
    def _dtype(self) -> str:
        examples = self.bands[:1] if self.scene.detectors else self.bands
        return stored_type({band.file.header.bands[band.index - 1].dtype for band in examples})

    def _cell_by_cell(self, grid: Grid) -> Patch | None:
        living = np.zeros(len(self.bands), bool)

        def read(window: Window) -> np.ndarray:
            numbers = self.scene.read_numbers(self.bands, window)
            missing = np.isnan(numbers)
            # Bands that are fill throughout, as EnMAP's water-vapour bands are, must not empty the others.
            dead = missing.all(axis=(1, 2)) & (len(self.bands) > _MOST_BROAD_BANDS)
            living[~dead] = True
            numbers[dead] = 0
            np.copyto(numbers, np.nan, where=missing[~dead].any(axis=0) | dead.all())
            return numbers

        values = resample(read, len(self.bands), self.scene.grid, grid)
        values[~living] = np.nan
        return None if np.isnan(values).all() else Patch.rounded(values, self._dtype, self.calibration)

    def _band_by_band(self, grids: Sequence[Grid], least: Sequence[float]) -> list[Cut | None]:
        """A zipped band can only be inflated whole, so each is read once and dealt out to all the cells."""
        spread = np.linspace(0, len(self.bands) - 1, _PROBED_BANDS).astype(int)
        probes = dict(zip(spread, run_blocks(self._whole, list(spread), threads=self.threads), strict=True))
        seen = np.logical_or.reduce([layer != self.scene.joint_fill for layer in probes.values()])
        whole = self.scene.grid.window
        crops: dict[int, tuple[Window, Window, np.ndarray]] = {}
        for position, (grid, share) in enumerate(zip(grids, least, strict=True)):
            needed = self.scene.grid.window_of(grid)
            inside = needed and needed.intersection(whole)
            if needed and inside and inside.view(seen, whole).sum() > max(share - _PROBE_SLACK, 0) * needed.area:
                held = needed.padded(2)
                numbers = np.zeros((len(self.bands), *held.shape), self._dtype)
                crops[position] = held, held.intersection(whole) or inside, numbers

        def deal(band: int) -> None:
            layer = probes[band] if band in probes else self._whole(band)
            for held, inside, numbers in crops.values():
                inside.view(numbers[band], held)[:] = inside.view(layer, whole)

        for _ in run_blocks(deal, range(len(self.bands) if crops else 0), threads=self.threads):
            pass
        cuts = {at: partial(self._from_crop, numbers, held, grids[at]) for at, (held, _, numbers) in crops.items()}
        return [cuts.get(position) for position in range(len(grids))]

    def _whole(self, band: int) -> np.ndarray:
        file = self.bands[band].file
        layer = file.read_whole()
        if layer.shape != self.scene.grid.shape:
            raise LandgaugeError(f"{file} differs in size from the other bands. Download the product again.")
        return layer

    def _from_crop(self, numbers: np.ndarray, held: Window, grid: Grid) -> Patch | None:
        # The detectors' strips do not quite coincide, and a pixel needs both.
        ends = np.cumsum([len(detector) for detector in self.scene.detectors])
        valid = np.logical_and.reduce([(part != 0).any(axis=0) for part in np.split(numbers, ends[:-1])])
        source = self.scene.grid
        values, usable = smooth(numbers, valid, source[held], grid, finer=is_finer(source, grid))
        return Patch.rounded(values, self._dtype, self.calibration) if usable.any() else None
