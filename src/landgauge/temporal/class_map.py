"""A task's model, or a pretrained encoder, over whole scenes: classes, probabilities, values or features.

The scenes are first cut into a temporary archive. The network then sees exactly what it saw in training, with the
tiles of a day merged, and products whose bands can only be read whole are read once.
"""

import datetime as dt
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import batched, groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from landgauge.archive.archive import Archive, evenly_spaced, unseen_pixels
from landgauge.archive.catalog import EPOCH
from landgauge.archive.cells import Cell, zone_of
from landgauge.archive.ingest import Ingestion
from landgauge.archive.manifest import ArchiveManifest, read_manifest
from landgauge.archive.patches import Patch
from landgauge.archive.store import Store
from landgauge.errors import LandgaugeError
from landgauge.models.device import autocast, torch_threads, within_device_memory
from landgauge.models.fusion import FrameDates
from landgauge.models.spec import InputSpec, Target, TaskModelSpec, TemporalSpec
from landgauge.models.temporal_networks import Forecaster, FrameBatch, MaskedModel, TaskNetwork
from landgauge.outputs import scratch_beside
from landgauge.physics.variables import Unit, Variable
from landgauge.raster.geotiff import TILE, MapClass
from landgauge.raster.grid import Grid, PixelWindow, round_up
from landgauge.raster.resample import resample
from landgauge.sensors.checks import require_like_training
from landgauge.sensors.composite import median
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.quality import dilate
from landgauge.sensors.scene import Scene

_LOG = logging.getLogger(__name__)
_CACHE_BYTES = 256 << 20
_BATCH_PIXELS = 1 << 16
_MIN_CLEAR = 0.9  # of the clearest date's valid pixels, as an archive keeps patches that are 90% valid
_MAX_COARSER = 1.6
_BLOCK_CELLS = 8
_PROBED_BANDS = 3
_RESAMPLING_REACH = 3
_KINDS_WITH_CODES = ("segmentation", "change")
_FEATURES = Target(name="features", kind="regression", horizon="static", frames=1)
"""An encoder's features are predicted as a static task's values are."""


@dataclass(frozen=True)
class PredictedTask:
    """A task's model or an encoder as the `MapSource` of a map."""

    predictor: SeriesPredictor
    description: TemporalSpec
    scenes: Sequence[Scene]
    grid: Grid
    file_tags: Mapping[str, str]
    """The name and checksum of the model's file."""
    threads: int
    bands = ()
    files = ()
    reads_scenes = True

    @cached_property
    def added(self) -> Sequence[Variable]:
        if isinstance(self.description, TaskModelSpec):
            return task_variables(self.description.target)
        return [Variable(f"feature_{position}", "") for position in range(self.predictor.layer_count)]

    @property
    def names(self) -> Sequence[str]:
        return [variable.name for variable in self.added]

    @property
    def classes(self) -> Sequence[MapClass]:
        target = self.predictor.target
        if target.kind not in _KINDS_WITH_CODES:
            return []
        return [MapClass(each.code, each.name, each.colour) for each in target.classes]

    @property
    def block_shape(self) -> tuple[int, int]:
        if not isinstance(self.description, TaskModelSpec):  # hundreds of layers
            return TILE, TILE
        side = _BLOCK_CELLS * round_up(self.description.sensing.size, TILE // _BLOCK_CELLS)
        return side, side

    @property
    def tags(self) -> Mapping[str, object]:
        target = self.predictor.target
        tags = {
            "scenes": [scene.path.name for scene in self.scenes],
            **self.file_tags,
            "model_validation": self.description.validation,
            "task": target.name,
        }
        if target.horizon != "static":
            tags["describes"] = str(self.predictor.day or self.predictor.dates[-1])
        return tags

    def reach(self, window: PixelWindow) -> PixelWindow:
        """Return the window itself, since the context comes from the archive."""
        return window

    def layers(self, window: PixelWindow, read: Callable[[PixelWindow], np.ndarray]) -> dict[str, np.ndarray]:
        """Predict a window, with NaN where no scene has data. A class is given by its position in `classes`."""
        grid = self.grid[window]
        layers = self.predictor(grid)
        if self.classes:
            layers = np.where(np.isnan(layers[0]), np.nan, layers.argmax(0))[None]
        # Blending reaches a little beyond the data, so the scenes themselves say where it ends.
        unseen = ~np.isnan(layers[0])
        for scene in self.scenes:
            if unseen.any():
                probes = [scene.bands[position].name for position in evenly_spaced(len(scene.bands), _PROBED_BANDS)]
                unseen &= np.isnan(scene.read_onto(probes, grid)).all(axis=0)
        np.copyto(layers, np.nan, where=unseen)
        return dict(zip(self.names, layers, strict=True))


def task_variables(target: Target) -> list[Variable]:
    """Return the bands of a task's map: one of classes, each class's probability, or a regression's values."""
    if target.kind == "multilabel":
        return [Variable(each.name, "", "probability") for each in target.classes]
    if target.kind == "regression":
        return [Variable(target.name, "", target.unit or "")]
    return [Variable("class", "")]


@contextmanager
def scratch_archive(
    scenes: Sequence[Scene], description: TemporalSpec, area: Grid, beside: Path | None
) -> Iterator[Archive]:
    """Yield the cells around `area` as an archive, which is deleted afterwards.

    It lies on the disk of the file `beside`, which a cluster's workers can reach, or else in the temporary folder.
    """
    sensing = description.sensing
    target = description.target if isinstance(description, TaskModelSpec) else _FEATURES
    scenes = [_as_trained(scene, sensing, target) for scene in scenes]
    manifest = ArchiveManifest.model_validate(sensing.model_dump() | {"max_nodata": 1})
    with ExitStack() as cleanup:
        if beside:
            folder = cleanup.enter_context(scratch_beside(beside))
            folder.mkdir()
        else:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="landgauge-")))
        store = Store(folder.absolute())
        ingest = Ingestion(store, manifest.cells, 1, Overrides(), required=manifest, ground=area)
        for number, scene in enumerate(scenes, 1):
            _LOG.info("Cutting scene %d of %d into the model's cells.", number, len(scenes))
            failures = ingest(scene).failures
            if failures:
                raise LandgaugeError(failures[0])
        names = [band.name for band in sensing.bands]
        require_like_training(
            scenes, names, sensing.mean, sensing.deviation, sensing.unit, f"of {target.name}", seasonal=True
        )
        if read_manifest(store.root) is None:
            raise LandgaugeError(f"{scenes[0]} is all cloud or nodata on this ground. Give another scene or area.")
        yield Archive(store.root)


def _as_trained(scene: Scene, sensing: InputSpec, target: Target) -> Scene:
    """Return the scene in the model's unit, with a stand-in date if it has none and needs none."""
    if scene.grid.pixel_side_m > _MAX_COARSER * sensing.resolution:
        raise LandgaugeError(
            f"{scene} has {scene.grid.pixel_side_m:.3g} m pixels, but the model was trained on "
            f"{sensing.resolution:g} m. Train a model at this pixel size."
        )
    if sensing.unit is Unit.RADIANCE and all(band.radiance_scale for band in scene.bands):
        bands = tuple(replace(band, scale=band.radiance_scale or 1, offset=0) for band in scene.bands)
        scene = replace(scene, bands=bands, unit=Unit.RADIANCE)
    if target.horizon == "static" and not scene.acquired:
        scene = replace(scene, acquired=EPOCH)
    return scene


class EncoderFeatures(nn.Module):
    """A pretrained encoder that gives each pixel of one frame the token of its patch."""

    target = _FEATURES

    def __init__(self, pretrained: MaskedModel | Forecaster) -> None:
        super().__init__()
        self.normaliser = pretrained.normaliser
        self.encoder = pretrained.encoder

    def forward(self, frames: FrameBatch) -> torch.Tensor:
        """Return (batch, feature, row, column)."""
        image, _ = self.normaliser(frames.images[:, 0])
        rows, cols = image.shape[-2:]
        patch = self.encoder.patch
        whole_patches = nn.functional.pad(image, (0, -cols % patch, 0, -rows % patch))
        tokens = self.encoder(whole_patches).grid.permute(0, 3, 1, 2).float()
        return tokens.repeat_interleave(patch, 2).repeat_interleave(patch, 3)[..., :rows, :cols]


@dataclass
class SeriesPredictor:
    """A network run over an archive. Windows of a cell's size overlap by half and are blended, to leave no seams."""

    network: TaskNetwork | EncoderFeatures
    archive: Archive
    area: Grid
    device: torch.device
    precision: torch.dtype
    day: dt.date | None = None
    """The day to ask the model about. By default it is that of each window's last frame."""
    threads: int = 1
    """How many of torch's threads work on each window."""

    def __post_init__(self) -> None:
        self.target = self.network.target
        self.size = self.archive.cells.size
        self._epsg = zone_of(self.area)
        self._origin = self.archive.cells.grid(Cell(self._epsg, 0, 0))
        self.dates: list[dt.date] = sorted(set(self.archive.catalog["date"].to_pylist()))
        if self.target.horizon == "change" and len(self.dates) != 2:
            raise LandgaugeError(f"A change model compares two dates, and the scenes have {len(self.dates)}. Give two.")
        with within_device_memory(self.device):
            self.network.to(self.device).eval()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_patch"}

    @property
    def layer_count(self) -> int:
        """How many layers the network gives."""
        if isinstance(self.network, EncoderFeatures):
            return self.network.encoder.width
        return len(self.target.classes) or 1

    def __call__(self, grid: Grid) -> np.ndarray:
        """Return (layer, row, column) of probabilities, values or features on a grid; NaN where nothing was seen."""
        reached = self._origin.window_of(grid)
        assert reached is not None
        extent = reached.padded(_RESAMPLING_REACH)

        def read(window: PixelWindow) -> np.ndarray:
            return self._blend(PixelWindow(extent.row + window.row, extent.col + window.col, *window.shape))

        with torch_threads(self.threads):
            return resample(read, self.layer_count, self._origin[extent], grid)

    def frames(self, window: PixelWindow) -> FrameBatch | None:
        """Return the network's input for a window of the archive's zone, or None if no date has data there."""
        patches = {cell: self._patches_of(cell) for cell in window.snapped(self.size).split(self.size, self.size)}
        clear = {day: sum(rows[day]["valid"] for rows in patches.values() if day in rows) for day in self.dates}
        if not any(clear.values()):
            return None
        days = self._choose_days(clear)
        images = np.full((len(days), len(self.archive.description.bands), *window.shape), np.nan, np.float32)
        for cell, rows in patches.items():
            inside = cell.intersection(window)
            assert inside is not None
            for image, day in zip(images, days, strict=True):
                if day in rows:
                    patch = self._patch(rows[day]["path"])
                    inside.view(image, window)[:] = replace(patch, numbers=inside.view(patch.numbers, cell)).values()
        if self.target.horizon == "static":
            images = median(list(images))[None]
            days = days[-1:]
        present = torch.ones(1, len(days), dtype=torch.bool)
        frame_days = torch.tensor([[(day - EPOCH).days for day in days]])
        target_day = torch.tensor([((self.day or days[-1]) - EPOCH).days])
        return FrameBatch(torch.from_numpy(images)[None], FrameDates(present, frame_days, target_day))

    def _blend(self, window: PixelWindow) -> np.ndarray:
        """Predict a window of the archive's zone, as the weighted mean of the cell-sized windows that cover it."""
        step = self.size if self.target.kind == "multilabel" else self.size // 2
        extent = window.snapped(step).padded(self.size - step)
        rows = range(extent.row, extent.row + extent.height - self.size + 1, step)
        cols = range(extent.col, extent.col + extent.width - self.size + 1, step)
        parts = [PixelWindow(row, col, self.size, self.size) for row, col in product(rows, cols)]
        rising = np.arange(1, self.size + 1, dtype=np.float32)
        ramp = np.minimum(rising, rising[::-1]) ** 2
        taper = np.outer(ramp, ramp)

        sums = np.zeros((self.layer_count, *extent.shape), np.float32)
        weight_sums = np.zeros(extent.shape, np.float32)
        for batch in self._batches(parts):
            outputs = self._run(list(batch.values()))
            for (part, frames), output in zip(batch.items(), outputs, strict=True):
                weights = taper
                unseen = unseen_pixels(frames.images[0].numpy(), self.target.horizon)
                if unseen.any():
                    # One pixel further, since resampling there and back loses some at the edge of the data.
                    weights = taper * dilate(np.pad(~unseen, 1), 1)
                part.view(sums, extent)[:] += weights * output
                part.view(weight_sums, extent)[:] += weights
        divisors = window.view(weight_sums, extent)
        return window.view(sums, extent) / np.where(divisors > 0, divisors, np.nan)

    def _batches(self, windows: Sequence[PixelWindow]) -> Iterator[dict[PixelWindow, FrameBatch]]:
        """Group small windows that follow one another, if they have as many dates, to run together."""

        def with_data() -> Iterator[tuple[PixelWindow, FrameBatch]]:
            for window in windows:
                frames = self.frames(window)
                if frames is not None:
                    yield window, frames

        for count, alike in groupby(with_data(), lambda each: each[1].images.shape[1]):
            batch_size = max(_BATCH_PIXELS // (count * self.size**2), 1)
            for batch in batched(alike, batch_size, strict=False):
                yield dict(batch)

    @torch.inference_mode()
    def _run(self, batch: Sequence[FrameBatch]) -> np.ndarray:
        images = torch.cat([each.images for each in batch])
        dates = FrameDates(*map(torch.cat, zip(*(each.dates for each in batch), strict=True)))
        with within_device_memory(self.device), autocast(self.device, self.precision):
            output = self.network(FrameBatch(images, dates).to(self.device))
            if self.target.kind == "multilabel":
                output = output.sigmoid()[..., None, None]
            elif self.target.kind in _KINDS_WITH_CODES:
                output = output.softmax(1)
            return output.cpu().numpy()

    def _choose_days(self, clear: Mapping[dt.date, float]) -> list[dt.date]:
        """Choose a window's dates as evaluation does, from how much of it is valid on each."""
        if self.target.horizon == "change":
            return self.dates
        if self.target.horizon == "static":
            return [day for day in self.dates if clear[day]]
        enough = _MIN_CLEAR * max(clear.values())
        days = [day for day in self.dates if clear[day] >= enough]
        if self.target.horizon == "long":
            return days[-self.target.frames :]
        chosen = evenly_spaced(len(days), self.target.frames)
        if self.day in days:  # a frame of the target day replaces the nearest of those chosen
            own = days.index(self.day)
            nearest = min(chosen, key=lambda position: abs(position - own))
            chosen[chosen.index(nearest)] = own
        return [days[position] for position in chosen]

    def _patches_of(self, window: PixelWindow) -> dict[dt.date, dict[str, Any]]:
        """Return, by date, the catalog's rows for the cell that is this window of the zone."""
        cell = Cell(self._epsg, window.col // self.size, -window.row // self.size)
        return {row["date"]: row for row in self._rows.get(cell.uid, ())}

    @cached_property
    def _rows(self) -> dict[str, list[dict[str, Any]]]:
        rows = self.archive.catalog.select(["date", "path", "valid"]).to_pylist()
        return {uid: rows[span.start : span.stop] for uid, span in self.archive.sequences.items()}

    @cached_property
    def _patch(self) -> Callable[[str], Patch]:
        patch_bytes = 2 * len(self.archive.description.bands) * self.size**2
        return lru_cache(max(_CACHE_BYTES // patch_bytes, 4))(self.archive.patch)
