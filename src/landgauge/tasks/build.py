"""MERGED: rewrite this docstring.

Whether a task may be written to a folder.

From an archive and labels to a task's folder: match, align, filter, split, write.

`landgauge task`.
"""

import datetime as dt
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.archive.catalog import in_period
from landgauge.errors import LandgaugeError
from landgauge.inputs import is_vector
from landgauge.models.spec import MAX_FRAMES
from landgauge.options.per_command import TaskOptions
from landgauge.outputs import atomic_folder, claim_folder, explained, guarded
from landgauge.raster.file import reading
from landgauge.raster.parallel import run_blocks
from landgauge.tasks.cell_geometry import CellGeometry, swath_members
from landgauge.tasks.classes import MIN_PRESENCE, NO_LABEL, Classifier, ClassTable, Filters, read_class_table
from landgauge.tasks.definition import (
    DEFAULT_FRAMES,
    DESCRIPTION_FILE,
    SPLITS,
    TABLE_SUFFIXES,
    Horizon,
    Kind,
    TaskDefinition,
)
from landgauge.tasks.horizons import (
    Match,
    PairingRule,
    default_match,
    is_day,
    resolve_label_times,
    span,
    stamps_of_year,
)
from landgauge.tasks.label_polygons import PolygonLabels
from landgauge.tasks.label_rasters import RasterLabels
from landgauge.tasks.labels import Label, LabelSource, Stamp, find_labels, format_stamp, write_label
from landgauge.tasks.products import LabelProduct, find_product
from landgauge.tasks.split import SplitSamples, SplitSettings, assign_splits
from landgauge.tasks.summary import summarise_task
from landgauge.tasks.task import Task
from landgauge.vector.aoi import AreaOfInterest

_OWN_LABEL = re.compile(r"labels/\d{5}_-?\d+_-?\d+/[^/]+\.tif(\.aux\.xml)?")
_BROWSER_FILE = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini")  # left by looking at a folder
_CELLS_AT_ONCE = 32
_MAX_PAIRS = 10_000_000
_LABEL_CACHE_BYTES = 128 << 20  # a few rows of cells of a continent stored in strips
_RARE = 0.01
_WIDEST_BUFFER_M = 1_000_000


def check_folder(path: Path, *, overwrite: bool, inputs: Iterable[Path]) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (path / DESCRIPTION_FILE).is_file():
        raise LandgaugeError(f"{path} exists and is not a task. Give -o the name of a new folder.")
    if any(source.resolve().is_relative_to(path.resolve()) for source in inputs):
        raise LandgaugeError(f"{path} holds one of the inputs. Give -o another name.")
    if not overwrite:
        raise LandgaugeError(f"{path} already exists. Pass --overwrite to replace it, or choose another name.")
    ours = (DESCRIPTION_FILE, "labels", "overview.png")
    others = [each.name for each in path.iterdir() if each.name not in ours and not _is_table(each)]
    inner = (each.relative_to(path).as_posix() for each in (path / "labels").rglob("*") if each.is_file())
    others += [name for name in inner if not _OWN_LABEL.fullmatch(name)]
    if others := [name for name in others if not _BROWSER_FILE.fullmatch(Path(name).name)]:
        raise LandgaugeError(f"{path} also holds {others[0]}, which --overwrite would delete. Move it out first.")


def _is_table(path: Path) -> bool:
    return path.name.endswith(tuple(f"_{suffix}.parquet" for suffix in TABLE_SUFFIXES.values()))


class Draft(NamedTuple):
    cell: int
    rows: list[int]
    """Its frames in the catalog."""
    dates: list[dt.date]
    stamp: Stamp
    label_date: dt.date


@dataclass
class TaskBuilder:
    name: str
    archive: Path
    catalog: pa.Table
    """The archive's, whole, so that its split is the same for every task."""
    ground: CellGeometry
    owners: np.ndarray
    """The cell of each row of the catalog."""
    source: LabelSource
    rule: PairingRule
    table: ClassTable | None
    filters: Filters
    notes: list[str]
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def kind(self) -> Kind:
        return "change" if self.rule.horizon == "change" else self.source.kind

    def build(
        self, folder: Path, home: Path, stamps: Sequence[Stamp], usable: np.ndarray, frames: int, options: SplitSettings
    ) -> TaskDefinition:
        """Fill `folder`, which will be moved to `home`, from the `usable` rows of the catalog."""
        layers: dict[int, dict[Stamp, list[int]]] = defaultdict(lambda: defaultdict(list))
        for part, (stamp, cells) in enumerate(zip(stamps, self.source.reach, strict=True)):
            for cell in cells.tolist():
                layers[cell][stamp].append(part)
        drafts = self._match(layers, usable)
        labels = self._align(folder, drafts, layers)
        found, area = [labels[draft.cell, draft.stamp] for draft in drafts], self.ground.cells.size**2
        if not any(label.labelled for label in found):
            raise LandgaugeError(
                f"{self.source.name} labels no pixel of {self.archive}: it is nodata on all that ground. "
                "Check the labels' CRS and nodata value."
            )
        self.notes += self.source.notes
        classifier = Classifier(self.source, self.kind, self.rule, self.table, self.filters, self.notes)
        classes, shares = classifier.classify(found, [draft.dates for draft in drafts], area)
        kept = self._filter(shares, np.array([label.labelled for label in found]) / area)
        drafts, shares = list(compress(drafts, kept)), shares[kept]
        if self.kind == "multilabel":
            shares = (shares > MIN_PRESENCE).astype(np.float32)

        last = [draft.rows[-1] for draft in drafts]
        years = np.array([draft.dates[-1].year for draft in drafts])
        samples = SplitSamples(self.owners[last], years, self.catalog["region"].take(last).to_numpy(), shares)
        rows, swaths = swath_members(self.catalog)
        members = np.stack([self.owners[rows], swaths])
        splits, separation = assign_splits(self.ground, members, samples, options, self.archive, self.notes)
        kept = np.isin(splits, SPLITS)
        self.dropped.update(splits[~kept].tolist())
        drafts = list(compress(drafts, kept))

        product = self.rule.product
        description = TaskDefinition(
            name=self.name,
            kind=self.kind,
            horizon=self.rule.horizon,
            frames=frames,
            classes=classes,
            unit=self.source.unit if self.kind == "regression" else None,
            product=product.name if product else None,
            dated=all(is_day(draft.stamp) for draft in drafts),
            event_epoch=product.event_epoch if product else None,
            size=self.ground.cells.size,
            resolution=self.ground.cells.resolution,
            archive=_ways_to(self.archive, home),
            separation=separation,
            dropped=dict(self.dropped),
            notes=tuple(self.notes),
        )
        pq.write_table(
            self._table(folder, drafts, splits[kept], shares[kept]),
            folder / description.table_name,
            write_page_checksum=True,
        )
        (folder / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=1), "utf-8")
        for key in labels.keys() - {(draft.cell, draft.stamp) for draft in drafts}:
            with suppress(OSError):  # an empty label was never written, and a folder may hold others
                (path := folder / self._label_path(*key)).unlink()
                path.parent.rmdir()
        return description

    def _match(self, layers: dict[int, dict[Stamp, list[int]]], usable: np.ndarray) -> list[Draft]:
        if not layers:
            (west, east), (south, north) = np.percentile(self.ground.lonlat, [0, 100], axis=1).T
            raise LandgaugeError(
                f"{self.source.name} ({self.source.extent()}) does not overlap {self.archive} (longitude {west:.2f} to "
                f"{east:.2f}, latitude {south:.2f} to {north:.2f}). Check the labels' CRS, or give this ground's."
            )
        days = self.catalog["date"].to_numpy()
        order = usable[np.lexsort((days[usable], self.owners[usable]))]
        sequences = np.split(order, np.flatnonzero(np.diff(self.owners[order])) + 1)
        if self.kind == "change":
            self._require_few_pairs((days[rows].tolist(), layers.get(self.owners[rows[0]], {})) for rows in sequences)
        drafts = []
        for rows in sequences:
            cell, dates = int(self.owners[rows[0]]), days[rows].tolist()
            if cell not in layers:
                self.dropped["outside the labels"] += len(rows) if self.rule.horizon == "static" else 1
                continue
            if self.kind == "change" and not self.rule.product and () in layers[cell] and len(dates) > 2:
                raise LandgaugeError(
                    f"Cannot tell which two dates {self.source.name} compares: {self.archive} has {len(dates)} of that "
                    f"ground. Put both in the file's name, as in change_{dates[0]}_{dates[-1]}.tif, or narrow --dates."
                )
            for frames, stamp, label_date in self.rule.pair(dates, sorted(layers[cell]), self.dropped):
                drafts.append(Draft(cell, rows[frames].tolist(), [dates[at] for at in frames], stamp, label_date))
        if not drafts:
            times = sorted({format_stamp(stamp) for stamps in layers.values() for stamp in stamps})
            needs = {
                "static": "an image of a label's time. Check --year, or pass --match year or any",
                "short": "two images of a label's time. Check --year, pass --match any, or use --horizon static",
                "long": "two images before a label's year, one of them in the year before. Give labels of a later year",
                "change": "an image before and one after the change (for gfc, with a whole mapped year between)",
            }
            raise LandgaugeError(
                f"{self.source.name} is of {', '.join(times[:6])}{' and later' * (len(times) > 6)}, and {self.archive} "
                f"of {span([day.year for day in days[usable].tolist()])}. No cell has {needs[self.rule.horizon]}."
            )
        return drafts

    def _require_few_pairs(self, locations: Iterable[tuple[list[dt.date], Iterable[Stamp]]]) -> None:
        """They grow with the square of a location's dates."""
        spans = (self.rule.changes(dates, stamp) for dates, stamps in locations for stamp in stamps)
        if any(total > _MAX_PAIRS for total in accumulate(len(afters) for each in spans for _, afters in each)):
            raise LandgaugeError(
                f"{self.archive} has over {_MAX_PAIRS:,} pairs of images on the ground of {self.source.name}. "
                "Narrow --dates, or ingest fewer dates."
            )

    def _align(
        self, folder: Path, drafts: Sequence[Draft], layers: dict[int, dict[Stamp, list[int]]]
    ) -> dict[tuple[int, Stamp], Label]:
        """Write each label once, and keep only its counts."""
        wanted: dict[int, set[Stamp]] = defaultdict(set)
        for draft in drafts:
            wanted[draft.cell].add(draft.stamp)

        def align(cells: Sequence[int]) -> dict[tuple[int, Stamp], Label]:
            found = {}
            for cell in cells:
                stamps = sorted(wanted[cell])
                for stamp, label in zip(stamps, self.source.read(cell, [layers[cell][s] for s in stamps]), strict=True):
                    if label.values is not None and label.labelled:
                        path = folder / self._label_path(cell, stamp)
                        write_label(path, label.values, self.source.fill, self.ground[cell], self.ground.cells)
                    found[cell, stamp] = label._replace(values=None)
            return found

        cells = list(wanted)
        batches = [cells[start : start + _CELLS_AT_ONCE] for start in range(0, len(cells), _CELLS_AT_ONCE)]
        return {key: each for found in run_blocks(align, batches, label="Labels") for key, each in found.items()}

    def _filter(self, shares: np.ndarray, labelled: np.ndarray) -> np.ndarray:
        kept = np.ones(len(shares), bool)
        for step, fails in self.filters.failures(shares, labelled, self.kind).items():
            self.dropped[step] += int((kept & fails).sum())
            kept &= ~fails
        if not kept.any():
            counts = ", ".join(f"{step}: {count}" for step, count in self.dropped.items() if count)
            remedy = "Check the classes" if self.dropped[NO_LABEL] == len(kept) else "Loosen the filter that drops them"
            raise LandgaugeError(
                f"No sample of {self.source.name} passes the filters ({counts}). {remedy}: see --max-background, "
                "--min-entropy, --min-change and --min-class-share."
            )
        if self.kind in ("segmentation", "change") and shares[kept].any(axis=0).sum() < 2:
            raise LandgaugeError(
                f"{self.source.name} leaves one class on this ground, so there is nothing to tell apart. Label the "
                "other ground too, check the nodata value, or lower --min-class-share."
            )
        return kept

    def _label_path(self, cell: int, stamp: Stamp) -> str:
        return f"labels/{self.ground[cell].name}/{self.name}_{format_stamp(stamp)}.tif"

    def _table(self, folder: Path, drafts: Sequence[Draft], splits: np.ndarray, shares: np.ndarray) -> pa.Table:
        """One row for each frame of each sample, as in the paper."""
        columns = {"sample": np.arange(len(drafts)), "split": splits, "label_date": [d.label_date for d in drafts]}
        if (folder / "labels").exists():
            columns["label_path"] = [self._label_path(draft.cell, draft.stamp) for draft in drafts]
        if self.kind == "multilabel":
            columns["label"] = list(shares.astype(np.uint8))
        elif self.kind != "regression":
            columns["class_pixels"] = list(np.rint(shares * self.ground.cells.size**2).astype(np.int32))
        samples = pa.table(columns).take(np.repeat(np.arange(len(drafts)), [len(draft.rows) for draft in drafts]))
        frames = self.catalog.select(["uid", "region", "date", "path", "scenes"])
        frames = frames.take([row for draft in drafts for row in draft.rows])
        return pa.table([*frames.columns, *samples.columns], [*frames.column_names, *samples.column_names])


def _ways_to(archive: Path, task: Path) -> tuple[str, ...]:
    archive = archive.resolve()
    with suppress(ValueError):  # on another Windows drive
        return Path(os.path.relpath(archive, task.resolve())).as_posix(), str(archive)
    return (str(archive),)


@guarded
def build_task(options: TaskOptions) -> dict[str, Any]:
    """Put labels on an archive's cells, and split the samples so that no ground is shared."""
    frames = options.frames
    target = parsing.path(options.output)
    declared = find_product(options.product) if options.product else None
    chosen_horizon, chosen_kind = _setting(options.horizon, options.kind, declared)
    chosen_match = _choice(options.match, Match, "--match")
    if declared and (options.classes or options.min_class_share is not None):
        raise LandgaugeError(f"{declared.name} has the paper's classes. Leave out --product to choose your own.")
    if options.classes and chosen_kind == "regression":
        raise LandgaugeError("A regression has no classes. Leave out --classes or --kind.")
    _check_numbers(0, math.inf, seed=options.seed)
    _check_numbers(0, _WIDEST_BUFFER_M, buffer=options.buffer)
    _check_numbers(1900, 2200, year=options.year)
    frames = _frames(frames, chosen_horizon)
    limits = {"min_class_share": options.min_class_share, "max_background": options.max_background}
    limits |= {"min_entropy": options.min_entropy, "min_change": options.min_change}
    _check_numbers(0, 1, **limits)
    filters = (
        Filters(0, declared.max_background, declared.min_entropy, declared.min_change) if declared else Filters(_RARE)
    )
    filters = replace(filters, **{name: limit for name, limit in limits.items() if limit is not None})

    opened = Archive(options.archive)
    files = find_labels(options.labels, declared)
    with explained(target):
        check_folder(target, overwrite=options.overwrite, inputs=[opened.root, *files])
        claim_folder(target, overwrite=options.overwrite, inputs=files)
    table = read_class_table(parsing.path(options.classes)) if options.classes else None
    area = None if options.test_area is None else AreaOfInterest.parse(options.test_area, "--test-area")
    if not len(usable := np.flatnonzero(in_period(opened.catalog, parsing.period(options.dates)))):
        raise LandgaugeError(f"{opened} has no imagery{' within --dates' * bool(options.dates)}. See `landgauge info`.")
    days = set(np.unique(opened.catalog["date"].to_numpy()[usable]).tolist())
    ground, owners = CellGeometry.of(opened.catalog, opened.cells)
    with reading(_LABEL_CACHE_BYTES):
        source: LabelSource
        if is_vector(files[0]):
            source = PolygonLabels(files, ground, chosen_kind, declared, options.field, table)
        elif options.field:
            raise LandgaugeError(f"--field names a field of polygons, but {files[0]} is a raster. Leave it out.")
        else:
            source = RasterLabels(files, ground, chosen_kind or ("segmentation" if table else None), declared)
        source.unit = options.unit or source.unit
        notes: list[str] = []
        if not chosen_kind and source.kind != "segmentation":
            notes.append(f"The labels look like a {source.kind} task. --kind chooses another.")
        stamps = source.stamps if options.year is None else stamps_of_year(source, options.year, chosen_horizon, notes)
        rule = PairingRule(chosen_horizon, chosen_match or default_match(stamps, days, chosen_horizon), declared)
        stamps = resolve_label_times(source, stamps, days, rule, notes, is_stated=options.year is not None)
        name = declared.name if declared else re.sub(r"[^\w.-]+", "_", target.resolve().name)[:80]
        builder = TaskBuilder(name, opened.root, opened.catalog, ground, owners, source, rule, table, filters, notes)
        settings = SplitSettings(options.seed, options.buffer, area, declared, has_pixels=builder.kind != "multilabel")
        with atomic_folder(target) as folder:
            builder.build(folder, target, stamps, usable, frames, settings)
    return {"output": str(target), **summarise_task(Task(target), None)}


def _choice(value: str | None, choices: Any, option: str) -> Any:
    word = value and value.lower().replace("-", "")
    if value is not None and word not in get_args(choices):
        raise LandgaugeError(f"{option} is {value!r}. Choose from {', '.join(get_args(choices))}.")
    return word


def _setting(horizon: str | None, kind: str | None, product: LabelProduct | None) -> tuple[Horizon, Kind | None]:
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
    _check_numbers(1, MAX_FRAMES, frames=frames)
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
