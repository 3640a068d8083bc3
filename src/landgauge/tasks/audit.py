"""MERGED: rewrite this docstring.

Looking for leaks in a task's table. It shares no code with the splitter, so that a fault there shows here.

`landgauge audit`.
"""

import re
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from pyproj import Transformer
from scipy.spatial import KDTree

from landgauge.errors import LandgaugeError
from landgauge.options.per_command import AuditOptions
from landgauge.tasks.definition import TaskDefinition, in_order
from landgauge.tasks.summary import class_shares, missing_classes
from landgauge.tasks.task import Task

_LEARNED_FROM = ("train", "val")
_LATER = ("ood_temp_test", "ood_all_test")
_UID = re.compile(r"(32[67](?:0[1-9]|[1-5]\d|60)):(-?\d+):(-?\d+)")
_NAMED_CELL = r"(?P<uid>32[67]\d\d[:_]-?\d+[:_]-?\d+)"
_IN_PATH = {"path": _NAMED_CELL + r"_(?P<day>\d{7})[^/]*$", "label_path": _NAMED_CELL + "/"}
_RADIUS_M = 6_371_000
_GROUND_PER_GRID = 0.96  # at the least: a buffer is laid out in UTM, whose metres shrink away from the meridian
_MIN_OVERLAP_M2 = 25


@dataclass(frozen=True)
class _Split:
    cells: np.ndarray
    """Positions among the footprints."""
    centres: KDTree
    sightings: np.ndarray
    """Each frame's cell and day."""
    scenes: set[tuple[str, Any]] | None
    years: np.ndarray


def find_leaks(description: TaskDefinition, table: pa.Table, source: object) -> dict[str, Any]:
    """Every pair of splits of which one is learned from. Test sets may share ground among themselves."""
    side = description.size * description.resolution
    uids = table["uid"].combine_chunks().dictionary_encode()
    corners = _footprints(uids.dictionary.to_pylist(), side, source)
    names = in_order(set(pc.unique(table["split"]).to_pylist()))
    splits = {name: _split(table, name, uids.indices.to_numpy(), corners) for name in names}
    pairs, leaks = [], []
    notes: list[str] = []
    for first, second in combinations(names, 2):
        if first in _LEARNED_FROM:
            pairs.append({"splits": [first, second], **_compare(splits[first], splits[second], corners, side)})
            is_later = splits[second].years.min() > splits[first].years.max()
            if second in _LATER and not is_later:
                leaks.append(f"{second} has frames no later than those of {first}.")
            # The paper does not say that its temporal test set is on new ground.
            by_design = description.separation is None and second == "ood_temp_test" and is_later
            (notes if by_design else leaks).extend(_faults(pairs[-1], description))
    if strays := _strays(table):
        leaks.append(f"{strays} row(s) name a file of another cell or day than their own.")
    late = _late_frames(table) if description.horizon == "long" else 0
    if late:
        leaks.append(f"{late} frame(s) are from the year that their sample must forecast, or later.")
    notes += [f"There is no {name} split." for name in ("train", "val", "test") if name not in names]
    if description.separation and description.separation.cut:
        notes.append(f"{' and '.join(description.separation.cut)}: cut out of swaths, so shared scenes are expected.")
    if description.separation and not description.separation.buffer_m:
        margin = description.separation.margin * description.resolution
        notes.append(f"The task has no buffer between cells{f'; labels keep {margin:g} m apart' * bool(margin)}.")
    return {"passed": not leaks, "leaks": leaks, "pairs": pairs, "late_frames": late, "notes": notes}


def _footprints(uids: list[str], side: float, source: object) -> np.ndarray:
    """(cell, corner, xyz) in metres from the Earth's centre."""
    found = [_UID.fullmatch(uid) for uid in uids]
    if None in found:
        raise LandgaugeError(f"{source}: {uids[found.index(None)]!r} is not a cell's UID. Write it as EPSG:column:row.")
    zones, cols, rows = np.array([match.groups() for match in found if match], np.int64).T
    xs, ys = (cols[:, None] + [0, 1, 1, 0]) * side, (rows[:, None] - [0, 0, 1, 1]) * side
    corners = np.empty((len(uids), 4, 3))
    for zone in np.unique(zones).tolist():
        here = zones == zone
        utm = f"+proj=utm +zone={zone % 100}{' +south' * (zone > 32700)} +ellps=WGS84"
        solid = Transformer.from_pipeline(f"+proj=pipeline +step +inv {utm} +step +proj=cart +ellps=WGS84")
        corners[here] = np.stack(solid.transform(xs[here], ys[here], np.zeros_like(xs[here])), axis=-1)
    if (lost := ~np.isfinite(corners).all(axis=(1, 2))).any():
        raise LandgaugeError(f"{source}: the cell {uids[lost.argmax()]} is nowhere on Earth. Check the table.")
    return corners


def _split(table: pa.Table, name: str, cells: np.ndarray, corners: np.ndarray) -> _Split:
    chosen = pc.equal(table["split"], name)
    cells, dates = cells[chosen.to_numpy()], table["date"].filter(chosen).cast(pa.date32())
    scenes = None
    if "scenes" in table.column_names:
        lists = table["scenes"].filter(chosen).combine_chunks()
        seen = pa.table({"scene": pc.list_flatten(lists), "date": dates.take(pc.list_parent_indices(lists))})
        scenes = {(row["scene"], row["date"]) for row in seen.group_by(["scene", "date"]).aggregate([]).to_pylist()}
    distinct = np.unique(cells)
    sightings = np.stack([cells, dates.to_numpy().astype(np.int64)])
    return _Split(distinct, KDTree(corners[distinct].mean(axis=1)), sightings, scenes, pc.year(dates).to_numpy())


def _compare(first: _Split, second: _Split, corners: np.ndarray, side: float) -> dict[str, Any]:
    # Edges are between one side and one diagonal nearer than centres, so only these pairs can be nearest or overlap.
    nearest = first.centres.query(second.centres.data)[0].min()
    close = first.centres.sparse_distance_matrix(second.centres, max(nearest, side) + 0.5 * side, output_type="ndarray")
    ones, others = first.cells[close["i"]], second.cells[close["j"]]
    outlines = _flattened(corners[ones], corners[others])
    chords = shapely.distance(*outlines)
    touching = (chords == 0) & (ones != others)
    overlapping = shapely.area(shapely.intersection(*outlines[:, touching])) > _MIN_OVERLAP_M2
    return {
        "shared_cells": len(np.intersect1d(first.cells, second.cells)),
        "overlapping_cells": len(np.unique(others[touching][overlapping])),
        "shared_scenes": _shared_scenes(first, second, corners, side),
        "distance_m": round(2 * _RADIUS_M * float(np.arcsin(min(chords.min() / 2 / _RADIUS_M, 1))), 1),
    }


def _flattened(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each pair of footprints as polygons on the plane that is level midway between them."""
    up = ones.mean(axis=1) + others.mean(axis=1)
    east = np.cross([0, 0, 1], up)
    axes = np.stack([east, np.cross(up, east)], axis=-1)
    return shapely.polygons(np.stack([ones, others]) @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)))


def _shared_scenes(first: _Split, second: _Split, corners: np.ndarray, side: float) -> int:
    """Where a table names no scenes, the days on which both splits saw neighbouring cells."""
    if first.scenes is not None and second.scenes is not None:
        return len(first.scenes & second.scenes)
    ones, others = (
        np.column_stack([corners[cells].mean(axis=1), days * 10.0 * side])
        for cells, days in (first.sightings, second.sightings)
    )
    beside = np.isfinite(KDTree(ones).query(others, distance_upper_bound=1.5 * side)[0])
    return len(np.unique(second.sightings[1, beside]))


def _faults(pair: dict[str, Any], description: TaskDefinition) -> list[str]:
    promise, both = description.separation, " and ".join(pair["splits"])
    faults = []
    if pair["shared_cells"]:
        faults.append(f"{both} share {pair['shared_cells']} cell(s).")
    if pair["overlapping_cells"]:
        faults.append(f"{both} overlap on the ground in {pair['overlapping_cells']} cell(s) of different UTM zones.")
    if promise and not faults and pair["distance_m"] < _GROUND_PER_GRID * promise.buffer_m:
        faults.append(f"{both} come within {pair['distance_m']:.0f} m, inside the buffer of {promise.buffer_m:g} m.")
    if pair["shared_scenes"] and not (promise and set(promise.cut) & set(pair["splits"])):
        faults.append(f"{both} share {pair['shared_scenes']} scene(s).")
    return faults


def _strays(table: pa.Table) -> int:
    """Everything else is judged by the rows' cells and dates, so their files' names have to agree with those."""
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


def audit_task(options: AuditOptions) -> dict[str, Any]:
    """Check that a task's splits share no ground and that no forecast sees its future. `passed` gives the verdict."""
    opened = Task(options.task)
    if opened.description.origin == "spectralearth":
        raise LandgaugeError(
            f"{options.task} is not on the cell grid, so it has no footprints to audit. Use it as it is."
        )
    result = find_leaks(opened.description, opened.stored_table, options.task)
    missing = missing_classes(opened, class_shares(opened, result["notes"]))
    return {"path": str(options.task), **result, "missing_classes": missing}
