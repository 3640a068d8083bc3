"""A task in numbers and in one picture: each split's size and classes, a map of the splits, and some samples."""

import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from landgauge.archive.cells import Cell, CellGrid
from landgauge.errors import LandgaugeError
from landgauge.host import ignoring_warnings
from landgauge.outputs import atomic
from landgauge.results import SplitCounts, TaskInfo
from landgauge.tasks.definition import IGNORE
from landgauge.tasks.task import Sample, Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

_SPLIT_COLOURS = ("#0072b2", "#e69f00", "#d55e00", "#cc79a7", "#009e73", "#56b4e9", "#555555")
_UNLABELLED = (235, 235, 235)
_SHEET_COLUMNS = 8
_MAX_CLASSES_DRAWN = 40
_MAX_OUTLINES = 5000


def summarise_task(task: Task, picture: Path | None) -> TaskInfo:
    """Count a task's samples and classes by split. With `picture`, also draw them there."""
    description = task.description
    notes = list(description.notes)
    fractions = class_fractions(task, notes)
    notes += [f"{split} has no {'; '.join(names)}." for split, names in missing_classes(task, fractions).items()]
    if picture:
        _draw(task, fractions, picture, notes)
    return {
        "kind": "task",
        "path": str(task.path),
        "name": description.name,
        "task": description.kind,
        "horizon": description.horizon,
        "frames": description.frames,
        "product": description.product,
        "unit": description.unit,
        "separation": description.separation.model_dump(mode="json") if description.separation else None,
        "splits": {split: _counts(_rows(task, split)) for split in task.splits},
        "classes": [
            {
                "name": each.name,
                "code": each.code,
                "shares": {split: float(fractions[split][place]) for split in fractions},
            }
            for place, each in enumerate(description.classes)
        ],
        "dropped": description.dropped,
        "picture": str(picture) if picture else None,
        "notes": notes,
    }


def class_fractions(task: Task, notes: list[str]) -> dict[str, np.ndarray]:
    """Return each class's fraction of each split's labelled pixels, or for multi-label of its samples."""
    try:
        return {split: _fractions_in(task, split) for split in task.splits if task.description.classes}
    except LandgaugeError as error:
        notes.append(f"Classes were not counted. {error.message}")
        return {}


def missing_classes(task: Task, fractions: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """Name, for each split, the classes that only other splits have."""
    anywhere = np.any(list(fractions.values()), axis=0)
    lacking = {split: np.flatnonzero(anywhere & (found == 0)) for split, found in fractions.items()}
    return {
        split: [task.description.classes[at].name for at in places] for split, places in lacking.items() if len(places)
    }


def _fractions_in(task: Task, split: str) -> np.ndarray:
    count = len(task.description.classes)
    is_multilabel = task.description.kind == "multilabel"
    table = _rows(task, split)
    column = "label" if is_multilabel else "class_pixels"
    if column in table.column_names:
        firsts = np.unique(table["sample"].to_numpy(), return_index=True)[1]
        amounts = pc.list_flatten(table[column].take(firsts)).to_numpy().reshape(-1, count)
    else:
        labels = map(task.label, task.listed_samples(split))
        amounts = np.array(
            [each if is_multilabel else np.bincount(each.ravel(), minlength=count)[:count] for each in labels]
        )
    return amounts.sum(axis=0) / (len(amounts) if is_multilabel else max(amounts.sum(), 1))


def _rows(task: Task, split: str) -> pa.Table:
    return task.table.filter(pc.equal(task.table["split"], split))


def _counts(table: pa.Table) -> SplitCounts:
    samples, locations, images = (pc.count_distinct(table[name]).as_py() for name in ("sample", "uid", "path"))
    first, last = (str(date) for date in pc.min_max(table["date"]).as_py().values())
    return {"samples": samples, "locations": locations, "images": images, "first": first, "last": last}


def _draw(task: Task, fractions: dict[str, np.ndarray], picture: Path, notes: list[str]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    description = task.description
    colours = {split: _SPLIT_COLOURS[place % len(_SPLIT_COLOURS)] for place, split in enumerate(task.splits)}
    heights = [max(4, 0.28 * min(len(description.classes), _MAX_CLASSES_DRAWN)), 1.8 * len(task.splits)]
    # Class names are the user's text: no dollar sign starts a formula, and a letter that the font lacks is no fault.
    with rc_context({"text.parse_math": False, "font.size": 9}), ignoring_warnings():
        figure = Figure(figsize=(13, sum(heights) + 0.4), layout="constrained")
        figure.suptitle(f"{description.name}: {description.kind}, {description.horizon} horizon", size=12)
        top, sheet = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
        left, right = top.subplots(1, 2)
        _draw_fractions(left, task, fractions, colours)
        _draw_map(right, task, colours)
        try:
            _draw_sheet(sheet, task, colours)
        except LandgaugeError as error:
            notes.append(f"No samples were drawn. {error.message}")
            sheet.clear()
        with atomic(picture) as scratch:
            figure.savefig(scratch, format="png", dpi=110)


def _draw_fractions(axes: Axes, task: Task, fractions: dict[str, np.ndarray], colours: dict[str, str]) -> None:
    description = task.description
    if description.kind == "regression":
        finite = []
        for split in colours:
            values = np.stack([task.label(sample) for sample in _spread(task.listed_samples(split), 100)])
            finite.append(values[np.isfinite(values)])
        axes.hist(finite, 40, density=True, histtype="step", color=list(colours.values()))
        axes.set(title="Labels", xlabel=description.unit or "", ylabel="density")
        return
    if not fractions:
        axes.set_axis_off()
        return
    totals = np.sum(list(fractions.values()), axis=0)
    shown = np.sort(np.argsort(-totals)[:_MAX_CLASSES_DRAWN])
    classes = [description.classes[place] for place in shown]
    rows = np.arange(len(shown))
    height = 0.8 / len(fractions)
    for place, (split, found) in enumerate(fractions.items()):
        axes.barh(rows - 0.4 + (place + 0.5) * height, 100 * found[shown], height, color=colours[split], label=split)
    axes.set_yticks(rows, [each.name[:36] for each in classes])
    of = "samples" if description.kind == "multilabel" else "labelled pixels"
    axes.set(title="Class shares", xlabel=f"% of each split's {of}", ylim=(len(rows) - 0.5, -0.5))
    if description.kind != "multilabel":
        swatches = np.array([each.colour for each in classes]) / 255
        at_edge: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "clip_on": False}
        axes.scatter(np.full(len(rows), -0.025), rows, 90, swatches, marker="s", edgecolors="0.3", **at_edge)
        axes.tick_params(axis="y", length=0, pad=20)


def _draw_map(axes: Axes, task: Task, colours: dict[str, str]) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    axes.legend(handles=[Patch(color=c, label=s) for s, c in colours.items()], loc="upper left", bbox_to_anchor=(1, 1))
    if not task.is_on_cells:
        axes.set_axis_off()
        return
    places = task.table.group_by(["uid", "split"], use_threads=False).aggregate([])
    epsgs, cols, rows = np.array([Cell.parse(uid) for uid in places["uid"].to_pylist()]).T
    fills = [colours[split] for split in places["split"].to_pylist()]
    cells = CellGrid(task.description.size, task.description.resolution)
    few = len(fills) <= _MAX_OUTLINES
    points = shapely.get_coordinates(cells.footprints(epsgs, cols, rows)).T if few else cells.centres(epsgs, cols, rows)
    lons, lats = points.reshape(2, len(fills), -1)
    if np.ptp(lons % 360) < np.ptp(lons) - 90:  # across the antimeridian
        lons = lons % 360
    if not few or np.ptp(lons) + np.ptp(lats) > 300 * np.ptp(lats[0]):
        axes.scatter(lons[:, 0], lats[:, 0], 3, fills, marker="s", linewidths=0)
    else:
        axes.add_collection(PolyCollection(list(np.dstack([lons, lats])), fc=fills, ec="white", lw=0.3))
        axes.autoscale_view()
    axes.set_aspect(1 / np.cos(np.radians(lats.mean())), "datalim")
    axes.ticklabel_format(useOffset=False)
    axes.set(title="Splits", xlabel="longitude", ylabel="latitude")


def _draw_sheet(sheet: SubFigure, task: Task, colours: dict[str, str]) -> None:
    """Draw each sample's image, or its first and last, and then its label."""
    width = 2 if task.description.horizon == "static" else 3
    count = math.ceil(_SHEET_COLUMNS / width)
    chosen = {split: _spread(task.samples(split), count) for split in colours}
    labels = {sample: task.label(sample) for samples in chosen.values() for sample in samples}
    panels = sheet.subplots(len(colours), count * width, squeeze=False)
    for row, (split, samples) in zip(panels, chosen.items(), strict=True):
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(split, color=colours[split], weight="bold")
        for (*images, last), sample in zip(row.reshape(count, width), samples, strict=False):
            frames = task.frames(sample, task.description.frames)
            for axes, frame in zip(images, (frames[0], frames[-1]), strict=False):
                axes.imshow(task.archive.picture(sample.paths[frame]), interpolation="nearest")
                axes.set_title(str(sample.dates[frame]), size=8)
            _draw_label(last, task, labels[sample], list(labels.values()))
            last.set_title(sample.uid, size=8)


def _draw_label(axes: Axes, task: Task, label: np.ndarray, others: list[np.ndarray]) -> None:
    classes = task.description.classes
    if task.description.kind == "multilabel":
        names = ", ".join(classes[place].name for place in np.flatnonzero(label))
        axes.text(0, 1, textwrap.fill(names, 30, max_lines=12, placeholder=" ..."), size=6, va="top", clip_on=True)
    elif task.description.kind == "regression":
        axes.imshow(label, vmin=np.nanmin(others), vmax=np.nanmax(others), interpolation="nearest")
    else:
        palette = np.full((IGNORE + 1, 3), _UNLABELLED, np.uint8)
        palette[: len(classes)] = [each.colour for each in classes]
        axes.imshow(palette[label], interpolation="nearest")


def _spread(samples: list[Sample], count: int) -> list[Sample]:
    count = min(count, len(samples))
    return [samples[(2 * place + 1) * len(samples) // (2 * count)] for place in range(count)]
