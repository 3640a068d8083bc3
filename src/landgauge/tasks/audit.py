"""`landgauge audit`: looking for leaks between the splits of a task.

It shares no code with the splitter, so that a fault there shows here.
"""

import re
from dataclasses import dataclass
from itertools import combinations
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from pyproj import Transformer
from scipy.spatial import KDTree

from landgauge.errors import LandgaugeError
from landgauge.options.per_command import AuditOptions
from landgauge.results import AuditResult, SplitPairAudit
from landgauge.tasks.definition import TaskDefinition, in_order
from landgauge.tasks.summary import class_fractions, missing_classes
from landgauge.tasks.task import Task

_LEARNED_FROM = ("train", "val")
_LATER = ("ood_temp_test", "ood_all_test")
_UID = re.compile(r"(32[67](?:0[1-9]|[1-5]\d|60)):(-?\d+):(-?\d+)")
_NAMED_CELL = r"(?P<uid>32[67]\d\d[:_]-?\d+[:_]-?\d+)"
_IN_PATH = {"path": _NAMED_CELL + r"_(?P<day>\d{7})[^/]*$", "label_path": _NAMED_CELL + "/"}
_RADIUS_M = 6_371_000
_MIN_UTM_SCALE = 0.96  # a buffer is laid out in UTM, whose metres shrink away from the meridian
_MIN_OVERLAP_M2 = 25


@dataclass(frozen=True)
class _SplitCells:
    """Where and when the frames of one split were taken."""

    name: str
    cells: np.ndarray
    """Positions among the footprints."""
    centres: KDTree
    sightings: np.ndarray
    """Each frame's cell and day."""
    scenes: set[tuple[str, Any]] | None
    years: np.ndarray


class LeakReport(TypedDict):
    """What `find_leaks` finds, under the keys of the audit's result."""

    passed: bool
    leaks: list[str]
    pairs: list[SplitPairAudit]
    late_frames: int
    notes: list[str]


def audit_task(options: AuditOptions) -> AuditResult:
    """Check that a task's splits share no area and that no forecast sees its future. `passed` gives the verdict."""
    task = Task(options.task)
    if not task.is_on_cells:
        raise LandgaugeError(
            f"{options.task} is not on the cell grid, so it has no footprints to audit. Use it as it is."
        )
    report = find_leaks(task.description, task.stored_table, options.task)
    missing = missing_classes(task, class_fractions(task, report["notes"]))
    return {"path": str(options.task), **report, "missing_classes": missing}


def find_leaks(description: TaskDefinition, table: pa.Table, source: object) -> LeakReport:
    """Compare every pair of splits of which one is learned from. Test sets may share an area among themselves."""
    side = description.size * description.resolution
    uids = table["uid"].combine_chunks().dictionary_encode()
    corners = _footprints(uids.dictionary.to_pylist(), side, source)
    names = in_order(set(pc.unique(table["split"]).to_pylist()))
    splits = {name: _split(table, name, uids.indices.to_numpy(), corners) for name in names}
    pairs = []
    leaks = []
    notes = []
    for first, second in combinations(names, 2):
        if first not in _LEARNED_FROM:
            continue
        pair = _compare(splits[first], splits[second], corners, side)
        pairs.append(pair)
        is_later = splits[second].years.min() > splits[first].years.max()
        if second in _LATER and not is_later:
            leaks.append(f"{second} has frames no later than those of {first}.")
        # The paper does not say that its temporal test set is on new ground.
        if description.separation is None and second == "ood_temp_test" and is_later:
            notes += _faults(pair, description)
        else:
            leaks += _faults(pair, description)
    if strays := _strays(table):
        leaks.append(f"{strays} row(s) name a file of another cell or day than their own.")
    late = _late_frames(table) if description.horizon == "long" else 0
    if late:
        leaks.append(f"{late} frame(s) are from the year that their sample must forecast, or later.")
    notes += [f"There is no {name} split." for name in ("train", "val", "test") if name not in names]
    notes += _separation_notes(description)
    return {"passed": not leaks, "leaks": leaks, "pairs": pairs, "late_frames": late, "notes": notes}


def _separation_notes(description: TaskDefinition) -> list[str]:
    separation = description.separation
    notes = []
    if separation and separation.cut:
        notes.append(f"{' and '.join(separation.cut)}: cut out of swaths, so shared scenes are expected.")
    if separation and not separation.buffer_m:
        margin_m = separation.margin * description.resolution
        margin = f"; labels keep {margin_m:g} m apart" if margin_m else ""
        notes.append(f"The task has no buffer between cells{margin}.")
    return notes


def _footprints(uids: list[str], side: float, source: object) -> np.ndarray:
    """Return the cells' corners as (cell, corner, xyz), in metres from the Earth's centre."""
    found = [_UID.fullmatch(uid) for uid in uids]
    if None in found:
        raise LandgaugeError(f"{source}: {uids[found.index(None)]!r} is not a cell's UID. Write it as EPSG:column:row.")
    zones, cols, rows = np.array([match.groups() for match in found if match], np.int64).T
    xs = (cols[:, None] + [0, 1, 1, 0]) * side
    ys = (rows[:, None] - [0, 0, 1, 1]) * side
    corners = np.empty((len(uids), 4, 3))
    for zone in np.unique(zones).tolist():
        here = zones == zone
        south = " +south" if zone > 32700 else ""
        utm = f"+proj=utm +zone={zone % 100}{south} +ellps=WGS84"
        solid = Transformer.from_pipeline(f"+proj=pipeline +step +inv {utm} +step +proj=cart +ellps=WGS84")
        corners[here] = np.stack(solid.transform(xs[here], ys[here], np.zeros_like(xs[here])), axis=-1)
    lost = ~np.isfinite(corners).all(axis=(1, 2))
    if lost.any():
        raise LandgaugeError(f"{source}: the cell {uids[lost.argmax()]} is nowhere on Earth. Check the table.")
    return corners


def _split(table: pa.Table, name: str, cells: np.ndarray, corners: np.ndarray) -> _SplitCells:
    chosen = pc.equal(table["split"], name)
    cells = cells[chosen.to_numpy()]
    dates = table["date"].filter(chosen).cast(pa.date32())
    scenes = None
    if "scenes" in table.column_names:
        lists = table["scenes"].filter(chosen).combine_chunks()
        seen = pa.table({"scene": pc.list_flatten(lists), "date": dates.take(pc.list_parent_indices(lists))})
        scenes = {(row["scene"], row["date"]) for row in seen.group_by(["scene", "date"]).aggregate([]).to_pylist()}
    distinct = np.unique(cells)
    sightings = np.stack([cells, dates.to_numpy().astype(np.int64)])
    centres = KDTree(corners[distinct].mean(axis=1))
    return _SplitCells(name, distinct, centres, sightings, scenes, pc.year(dates).to_numpy())


def _compare(first: _SplitCells, second: _SplitCells, corners: np.ndarray, side: float) -> SplitPairAudit:
    # Edges are between one side and one diagonal nearer than centres, so only these pairs can be nearest or overlap.
    nearest = first.centres.query(second.centres.data)[0].min()
    close = first.centres.sparse_distance_matrix(second.centres, max(nearest, side) + 0.5 * side, output_type="ndarray")
    ones, others = first.cells[close["i"]], second.cells[close["j"]]
    outlines = _flattened(corners[ones], corners[others])
    chords = shapely.distance(*outlines)
    touching = (chords == 0) & (ones != others)
    overlapping = shapely.area(shapely.intersection(*outlines[:, touching])) > _MIN_OVERLAP_M2
    angle = 2 * float(np.arcsin(min(chords.min() / 2 / _RADIUS_M, 1)))
    return {
        "splits": [first.name, second.name],
        "shared_cells": len(np.intersect1d(first.cells, second.cells)),
        "overlapping_cells": len(np.unique(others[touching][overlapping])),
        "shared_scenes": _shared_scenes(first, second, corners, side),
        "distance_m": round(_RADIUS_M * angle, 1),
    }


def _flattened(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return each pair of footprints as polygons on the plane that is level midway between them."""
    up = ones.mean(axis=1) + others.mean(axis=1)
    east = np.cross([0, 0, 1], up)
    axes = np.stack([east, np.cross(up, east)], axis=-1)
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    return shapely.polygons(np.stack([ones, others]) @ axes)


def _shared_scenes(first: _SplitCells, second: _SplitCells, corners: np.ndarray, side: float) -> int:
    """Count shared scenes or, where a table names none, the days on which both splits saw neighbouring cells."""
    if first.scenes is not None and second.scenes is not None:
        return len(first.scenes & second.scenes)
    ones, others = (
        np.column_stack([corners[cells].mean(axis=1), days * 10.0 * side])
        for cells, days in (first.sightings, second.sightings)
    )
    distances, _ = KDTree(ones).query(others, distance_upper_bound=1.5 * side)
    beside = np.isfinite(distances)
    return len(np.unique(second.sightings[1, beside]))


def _faults(pair: SplitPairAudit, description: TaskDefinition) -> list[str]:
    separation = description.separation
    both = " and ".join(pair["splits"])
    faults = []
    if pair["shared_cells"]:
        faults.append(f"{both} share {pair['shared_cells']} cell(s).")
    if pair["overlapping_cells"]:
        faults.append(f"{both} overlap on the ground in {pair['overlapping_cells']} cell(s) of different UTM zones.")
    if separation and not faults and pair["distance_m"] < _MIN_UTM_SCALE * separation.buffer_m:
        faults.append(f"{both} come within {pair['distance_m']:.0f} m, inside the buffer of {separation.buffer_m:g} m.")
    if pair["shared_scenes"] and not (separation and set(separation.cut) & set(pair["splits"])):
        faults.append(f"{both} share {pair['shared_scenes']} scene(s).")
    return faults


def _strays(table: pa.Table) -> int:
    """Count the rows whose files are named after another cell or day, since all else is judged by the rows' own."""
    stray = np.zeros(len(table), bool)
    days = pc.add(pc.multiply(pc.year(table["date"]), 1000), pc.day_of_year(table["date"]))
    for column in {"path", "label_path"}.intersection(table.column_names):
        named = pc.extract_regex(table[column].cast(pa.string()), _IN_PATH[column])
        differs = pc.not_equal(pc.replace_substring(pc.struct_field(named, "uid"), "_", ":"), table["uid"])
        if column == "path":
            differs = pc.or_(differs, pc.not_equal(pc.struct_field(named, "day").cast(pa.int64()), days))
        stray |= differs.fill_null(False).to_numpy()
    return int(stray.sum())


def _late_frames(table: pa.Table) -> int:
    return pc.sum(pc.greater_equal(pc.year(table["date"]), pc.year(table["label_date"]))).as_py()
