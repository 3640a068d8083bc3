"""`landgauge task`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.archive.catalog import in_period
from landgauge.errors import LandgaugeError
from landgauge.inputs import is_vector
from landgauge.models.records import MOST_FRAMES
from landgauge.outputs import atomic_folder, claim_folder, command, explained
from landgauge.raster.file import reading
from landgauge.reporting.task_summary import summarise_task
from landgauge.tasks.builder import Builder
from landgauge.tasks.class_table import read_class_table
from landgauge.tasks.description import DEFAULT_FRAMES, Horizon, Kind
from landgauge.tasks.filters import Filters
from landgauge.tasks.finding import find_labels
from landgauge.tasks.folder import check_folder
from landgauge.tasks.ground import Ground
from landgauge.tasks.horizons import Match, Rule, default_match, settle_times, stamps_of_year
from landgauge.tasks.polygons import PolygonLabels
from landgauge.tasks.products import Product, find_product
from landgauge.tasks.rasters import RasterLabels
from landgauge.tasks.settings import SplitOptions
from landgauge.tasks.sources import Source
from landgauge.tasks.task import Task
from landgauge.vector.aoi import Area

_LABEL_CACHE_BYTES = 128 << 20  # a few rows of cells of a continent stored in strips
_RARE = 0.01
_WIDEST_BUFFER_M = 1_000_000


@command
def task(
    archive: parsing.SomePath,
    labels: parsing.SomePaths,
    output: parsing.SomePath,
    *,
    product: str | None = None,
    horizon: str | None = None,
    frames: int | None = None,
    test_area: parsing.SomePath | Sequence[float] | None = None,
    kind: str | None = None,
    classes: parsing.SomePath | None = None,
    field: str | None = None,
    unit: str | None = None,
    year: int | None = None,
    match: str | None = None,
    dates: str | tuple[parsing.SomeDate, parsing.SomeDate] | None = None,
    min_class_share: float | None = None,
    max_background: float | None = None,
    min_entropy: float | None = None,
    min_change: float | None = None,
    buffer: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Put labels on an archive's cells, and split the samples so that no ground is shared."""
    target = parsing.path(output)
    declared = find_product(product) if product else None
    chosen_horizon, chosen_kind = _setting(horizon, kind, declared)
    chosen_match = _choice(match, Match, "--match")
    if declared and (classes or min_class_share is not None):
        raise LandgaugeError(f"{declared.name} has the paper's classes. Leave out --product to choose your own.")
    if classes and chosen_kind == "regression":
        raise LandgaugeError("A regression has no classes. Leave out --classes or --kind.")
    _check_numbers(0, math.inf, seed=seed)
    _check_numbers(0, _WIDEST_BUFFER_M, buffer=buffer)
    _check_numbers(1900, 2200, year=year)
    frames = _frames(frames, chosen_horizon)
    limits = {"min_class_share": min_class_share, "max_background": max_background}
    limits |= {"min_entropy": min_entropy, "min_change": min_change}
    _check_numbers(0, 1, **limits)
    filters = (
        Filters(0, declared.max_background, declared.min_entropy, declared.min_change) if declared else Filters(_RARE)
    )
    filters = replace(filters, **{name: limit for name, limit in limits.items() if limit is not None})

    opened = Archive(archive)
    files = find_labels(labels, declared)
    with explained(target):
        check_folder(target, overwrite=overwrite, inputs=[opened.root, *files])
        claim_folder(target, overwrite=overwrite, inputs=files)
    table = read_class_table(parsing.path(classes)) if classes else None
    area = None if test_area is None else Area.parse(test_area, "--test-area")
    if not len(usable := np.flatnonzero(in_period(opened.catalog, parsing.period(dates)))):
        raise LandgaugeError(f"{opened} has no imagery{' within --dates' * bool(dates)}. See `landgauge info`.")
    days = set(np.unique(opened.catalog["date"].to_numpy()[usable]).tolist())
    ground, owners = Ground.of(opened.catalog, opened.cells)
    with reading(_LABEL_CACHE_BYTES):
        source: Source
        if is_vector(files[0]):
            source = PolygonLabels(files, ground, chosen_kind, declared, field, table)
        elif field:
            raise LandgaugeError(f"--field names a field of polygons, but {files[0]} is a raster. Leave it out.")
        else:
            source = RasterLabels(files, ground, chosen_kind or ("segmentation" if table else None), declared)
        source.unit = unit or source.unit
        notes: list[str] = []
        if not chosen_kind and source.kind != "segmentation":
            notes.append(f"The labels look like a {source.kind} task. --kind chooses another.")
        stamps = source.stamps if year is None else stamps_of_year(source, year, chosen_horizon, notes)
        rule = Rule(chosen_horizon, chosen_match or default_match(stamps, days, chosen_horizon), declared)
        stamps = settle_times(source, stamps, days, rule, notes, is_stated=year is not None)
        name = declared.name if declared else re.sub(r"[^\w.-]+", "_", target.resolve().name)[:80]
        builder = Builder(name, opened.root, opened.catalog, ground, owners, source, rule, table, filters, notes)
        options = SplitOptions(seed, buffer, area, declared, has_pixels=builder.kind != "multilabel")
        with atomic_folder(target) as folder:
            builder.build(folder, target, stamps, usable, frames, options)
    return {"output": str(target), **summarise_task(Task(target), None)}


def _choice(value: str | None, choices: Any, option: str) -> Any:
    word = value and value.lower().replace("-", "")
    if value is not None and word not in get_args(choices):
        raise LandgaugeError(f"{option} is {value!r}. Choose from {', '.join(get_args(choices))}.")
    return word


def _setting(horizon: str | None, kind: str | None, product: Product | None) -> tuple[Horizon, Kind | None]:
    chosen_kind = _choice(kind, Kind, "--kind") or (product.kind if product else None)
    chosen: Horizon = _choice(horizon, Horizon, "--horizon") or ("change" if chosen_kind == "change" else "static")
    if product and chosen_kind != product.kind and {chosen_kind, product.kind} != {"segmentation", "multilabel"}:
        raise LandgaugeError(f"{product.name} cannot make a {chosen_kind} task. Leave out --kind.")
    if chosen_kind and (chosen == "change") != (chosen_kind == "change"):
        raise LandgaugeError(
            f"--horizon {chosen} does not go with {product.name if product else chosen_kind} labels. "
            "--horizon change takes a change mask or gfc, and those take no other horizon."
        )
    return chosen, "change" if chosen == "change" else chosen_kind


def _frames(frames: int | None, horizon: Horizon) -> int:
    _check_numbers(1, MOST_FRAMES, frames=frames)
    if horizon in ("static", "change") and frames not in (None, DEFAULT_FRAMES[horizon]):
        raise LandgaugeError(
            f"A {horizon} task has {DEFAULT_FRAMES[horizon]} frame(s). "
            "Leave out --frames, or pass --horizon short or long."
        )
    return frames or DEFAULT_FRAMES[horizon]


def _check_numbers(least: float, most: float, **options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not (least <= value <= most and math.isfinite(value)):
            allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise LandgaugeError(f"--{name.replace('_', '-')} is {value}. Give a number {allowed}.")
