"""MERGED: rewrite this docstring.

A task's model over whole scenes. They pass through a scratch archive, so it sees what it saw in training.

Writing what a task's model says of some scenes: a class map, each class's probability, or a regression's values.
"""

import datetime as dt
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from landgauge import __version__
from landgauge.archive.archive import Archive, evenly_spaced, unseen_pixels
from landgauge.archive.catalog import EPOCH
from landgauge.archive.cells import Cell, zone_of
from landgauge.archive.ingest import Ingestion
from landgauge.archive.manifest import ArchiveManifest, read_manifest
from landgauge.archive.patches import Patch
from landgauge.archive.store import Store
from landgauge.errors import LandgaugeError
from landgauge.height.predict import one_window_a_core
from landgauge.mapping.mapper import write_blocks
from landgauge.models.device import autocast, choose_device, choose_precision, within_device_memory
from landgauge.models.fusion import FrameDates
from landgauge.models.spec import Target, TaskModelSpec, checksum
from landgauge.models.storage import load_series_model
from landgauge.models.temporal_networks import FrameBatch, TaskNetwork
from landgauge.outputs import scratch_beside
from landgauge.physics.variables import Unit
from landgauge.raster.geotiff import TILE, GeoTiffContainer, MapBand, MapClass, Statistics
from landgauge.raster.grid import Grid, Window, round_up
from landgauge.raster.resample import resample
from landgauge.sensors.checks import require_like_training
from landgauge.sensors.composite import median
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.quality import dilate
from landgauge.sensors.scene import Scene
from landgauge.vector.aoi import Outline

_CACHE_BYTES = 256 << 20
_BATCH_PIXELS = 1 << 16
_MIN_CLEAR = 0.9  # of the clearest date's valid pixels, as an archive keeps patches that are 90% valid
_MAX_COARSER = 1.6
_BLOCK_CELLS, _PROBED_BANDS = 8, 3


@contextmanager
def scratch_archive(scenes: Sequence[Scene], model: TaskModelSpec, ground: Grid, beside: Path) -> Iterator[Archive]:
    required = ArchiveManifest.model_validate(model.sensing.model_dump() | {"max_nodata": 1})
    with scratch_beside(beside) as folder:
        folder.mkdir()
        store = Store(folder.absolute())
        job = Ingestion(store, required.cells, 1, Overrides(), required=required, ground=ground)
        fitted = [_fitted(scene, model) for scene in scenes]
        for scene in fitted:
            if failures := job(scene).failures:
                raise LandgaugeError(failures[0])
        sensing = model.sensing
        names = [band.name for band in sensing.bands]
        require_like_training(
            fitted, names, sensing.mean, sensing.deviation, sensing.unit, f"of {model.target.name}", seasonal=True
        )
        if read_manifest(store.root) is None:
            raise LandgaugeError(f"{scenes[0]} is all cloud or nodata on this ground. Give another scene or area.")
        yield Archive(store.root)


def _fitted(scene: Scene, model: TaskModelSpec) -> Scene:
    if scene.grid.pixel_side_m > _MAX_COARSER * model.sensing.resolution:
        raise LandgaugeError(
            f"{scene} has {scene.grid.pixel_side_m:.3g} m pixels, but the model was trained on "
            f"{model.sensing.resolution:g} m. Train a model at this pixel size."
        )
    if model.sensing.unit is Unit.RADIANCE and all(band.radiance_scale for band in scene.bands):
        bands = tuple(replace(band, scale=band.radiance_scale or 1, offset=0) for band in scene.bands)
        scene = replace(scene, bands=bands, unit=Unit.RADIANCE)
    return replace(scene, acquired=EPOCH) if model.target.horizon == "static" and not scene.acquired else scene


@dataclass
class SeriesPredictor:
    """Windows of a cell's size overlap by half and are blended, so that cells leave no seams."""

    network: TaskNetwork
    archive: Archive
    ground: Grid
    device: torch.device
    precision: torch.dtype
    day: dt.date | None = None
    """The day to ask the model about. By default it is that of each window's last frame."""

    def __post_init__(self) -> None:
        self.target, self.size = self.network.target, self.archive.cells.size
        self._epsg = zone_of(self.ground)
        self.origin = self.archive.cells.grid(Cell(self._epsg, 0, 0))
        self.dates: list[dt.date] = sorted(set(self.archive.catalog["date"].to_pylist()))
        if self.target.horizon == "change" and len(self.dates) != 2:
            raise LandgaugeError(f"A change model compares two dates, and the scenes have {len(self.dates)}. Give two.")

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_patch"}

    def __call__(self, grid: Grid) -> np.ndarray:
        """(class, row, column) of probabilities, or one layer of a regression's values; NaN where nothing was seen."""
        reached = self.origin.window_of(grid)
        assert reached is not None
        held = reached.padded(3)

        def read(window: Window) -> np.ndarray:
            return self._predict(Window(held.row + window.row, held.col + window.col, *window.shape))

        return resample(read, len(self.target.classes) or 1, self.origin[held], grid)

    def _predict(self, window: Window) -> np.ndarray:
        step = self.size if self.target.kind == "multilabel" else self.size // 2
        held = window.snapped(step).padded(self.size - step)
        starts = [
            range(first, first + length - self.size + 1, step)
            for first, length in zip(held[:2], held.shape, strict=True)
        ]
        parts = [Window(row, col, self.size, self.size) for row in starts[0] for col in starts[1]]
        ramp = np.minimum(np.arange(1, self.size + 1), np.arange(self.size, 0, -1)).astype(np.float32) ** 2
        sums = np.zeros((1 + (len(self.target.classes) or 1), *held.shape), np.float32)
        weight = np.outer(ramp, ramp)
        for batch in self._batches(parts):
            for (part, frames), output in zip(batch.items(), self._run(list(batch.values())), strict=True):
                unseen = unseen_pixels(frames.images[0].numpy(), self.target.horizon)
                # One pixel further, since resampling there and back loses some at the edge of the data.
                weights = weight * dilate(np.pad(~unseen, 1), 1) if unseen.any() else weight
                total = part.view(sums, held)
                total[0] += weights
                total[1:] += weights * output
        core = window.view(sums, held)
        return core[1:] / np.where(core[0] > 0, core[0], np.nan)

    def _batches(self, windows: Sequence[Window]) -> Iterator[dict[Window, FrameBatch]]:
        """Small windows that follow one another go through the network together, if they have as many dates."""
        seen = ((window, frames) for window in windows if (frames := self.frames(window)))
        for count, alike in groupby(seen, lambda each: each[1].images.shape[1]):
            while batch := dict(islice(alike, max(_BATCH_PIXELS // (count * self.size**2), 1))):
                yield batch

    @torch.inference_mode()
    def _run(self, batch: Sequence[FrameBatch]) -> np.ndarray:
        dates = FrameDates(*map(torch.cat, zip(*(each.dates for each in batch), strict=True)))
        with within_device_memory(self.device), autocast(self.device, self.precision):
            output = self.network(FrameBatch(torch.cat([each.images for each in batch]), dates).to(self.device))
            if self.target.kind == "multilabel":
                output = output.sigmoid()[..., None, None]
            elif self.target.kind != "regression":
                output = output.softmax(1)
            return output.cpu().numpy()

    def frames(self, window: Window) -> FrameBatch | None:
        """The dates that the model takes for a window, chosen as evaluation chooses them."""
        cells = {
            part: {
                row["date"]: row
                for row in self._rows.get(Cell(self._epsg, part.col // self.size, -part.row // self.size).uid, ())
            }
            for part in window.snapped(self.size).split(self.size, self.size)
        }
        clear = {day: sum(rows[day]["valid"] for rows in cells.values() if day in rows) for day in self.dates}
        if not (best := max(clear.values())):
            return None
        days = self.dates
        if self.target.horizon != "change":
            least = _MIN_CLEAR * best if self.target.horizon != "static" else 1e-9
            days = [day for day in days if clear[day] >= least]
        if self.target.horizon == "long":
            days = days[-self.target.frames :]
        elif self.target.horizon == "short":
            days = self._spaced(days)
        images = np.full((len(days), len(self.archive.description.bands), *window.shape), np.nan, np.float32)
        for part, rows in cells.items():
            inside = part.intersection(window)
            assert inside is not None
            for image, day in zip(images, days, strict=True):
                if day in rows:
                    patch = self._patch(rows[day]["path"])
                    inside.view(image, window)[:] = replace(patch, numbers=inside.view(patch.numbers, part)).values()
        if self.target.horizon == "static":
            images, days = median(list(images))[None], days[-1:]
        target = self.day or days[-1]
        numbers = torch.tensor([[(day - EPOCH).days for day in (*days, target)]])
        return FrameBatch(
            torch.from_numpy(images)[None],
            FrameDates(torch.ones(1, len(days), dtype=torch.bool), numbers[:, :-1], numbers[:, -1]),
        )

    def _spaced(self, days: list[dt.date]) -> list[dt.date]:
        """Thin the days evenly. As in evaluation, a frame of the target day replaces the nearest of those chosen."""
        chosen = evenly_spaced(len(days), self.target.frames)
        if self.day in days:
            own = days.index(self.day)
            nearest = min(chosen, key=lambda position: abs(position - own))
            chosen[chosen.index(nearest)] = own
        return [days[position] for position in chosen]

    @cached_property
    def _rows(self) -> dict[str, list[dict[str, Any]]]:
        rows = self.archive.catalog.select(["date", "path", "valid"]).to_pylist()
        return {uid: rows[span.start : span.stop] for uid, span in self.archive.sequences.items()}

    @cached_property
    def _patch(self) -> Callable[[str], Patch]:
        return lru_cache(max(_CACHE_BYTES // (2 * len(self.archive.description.bands) * self.size**2), 4))(
            self.archive.patch
        )


def map_task(
    scenes: Sequence[Scene],
    grid: Grid,
    outline: Outline | None,
    model: Path,
    output: Path,
    *,
    day: dt.date | None,
    device: str | None,
    precision: str | None,
    cog: bool,
    scheduler: str | None,
) -> dict[str, Statistics]:
    network, description = load_series_model(model)
    assert isinstance(network, TaskNetwork) and isinstance(description, TaskModelSpec)
    whole, where, target = outline.window if outline else grid.window, choose_device(device), description.target
    with scratch_archive(scenes, description, grid[whole], output) as archive:
        sensing = description.sensing
        with within_device_memory(where):
            network.to(where)
        predictor = SeriesPredictor(network, archive, grid[whole], where, choose_precision(where, precision), day)
        tags: dict[str, object] = {"landgauge_version": __version__, "scenes": [scene.path.name for scene in scenes]}
        tags |= {"model": model.name, "model_sha256": checksum(model), "model_validation": description.validation}
        tags["task"] = target.name
        if target.horizon != "static":
            tags["describes"] = str(day or predictor.dates[-1])
        has_codes = target.kind in ("segmentation", "change")
        classes = [MapClass(each.code, each.name, each.colour) for each in target.classes] if has_codes else []
        container = GeoTiffContainer(grid[whole], _bands(target), tags, classes)
        block = _Block(predictor, scenes, grid, outline, has_codes)
        shape = (_BLOCK_CELLS * round_up(sensing.size, TILE // _BLOCK_CELLS),) * 2
        with one_window_a_core() as threads:
            return write_blocks(output, container, whole, block, shape, threads=threads, cog=cog, scheduler=scheduler)


@dataclass(frozen=True)
class _Block:
    predictor: SeriesPredictor
    scenes: Sequence[Scene]
    grid: Grid
    outline: Outline | None
    picks_a_class: bool

    def __call__(self, window: Window) -> tuple[list[np.ndarray], None]:
        layers = self.predictor(self.grid[window])
        if self.picks_a_class:
            layers = np.where(np.isnan(layers[0]), np.nan, layers.argmax(0))[None]
        unseen = ~np.isnan(layers[0])
        for scene in self.scenes:
            if unseen.any():
                probes = [scene.bands[at].name for at in evenly_spaced(len(scene.bands), _PROBED_BANDS)]
                unseen &= np.isnan(scene.read_onto(probes, self.grid[window])).all(axis=0)
        np.copyto(layers, np.nan, where=unseen | ~self.outline.touches(window) if self.outline else unseen)
        return list(layers), None


def _bands(target: Target) -> list[MapBand]:
    if target.kind == "multilabel":
        return [MapBand(each.name, "probability") for each in target.classes]
    return [MapBand(target.name, target.unit or "") if target.kind == "regression" else MapBand("class")]
