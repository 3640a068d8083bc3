"""Writing what a task's model says of some scenes: a class map, each class's probability, or a regression's values."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from landgauge import __version__
from landgauge.archive.frames import evenly_spaced
from landgauge.mapping.mapper import write_blocks
from landgauge.mapping.prediction import one_window_a_core
from landgauge.mapping.series import SeriesPredictor, scratch_archive
from landgauge.models.description import checksum
from landgauge.models.hardware import choose_device, choose_precision, within_device_memory
from landgauge.models.series import TaskNetwork
from landgauge.models.series_description import Target, TaskModelDescription
from landgauge.models.storage import load_series_model
from landgauge.raster.container import Container, MapBand, MapClass
from landgauge.raster.grid import Grid, Window, round_up
from landgauge.raster.tiles import TILE, Statistics
from landgauge.sensors.scene import Scene
from landgauge.vector.aoi import Outline

_BLOCK_CELLS, _PROBED_BANDS = 8, 3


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
    assert isinstance(network, TaskNetwork) and isinstance(description, TaskModelDescription)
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
        container = Container(grid[whole], _bands(target), tags, classes)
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
