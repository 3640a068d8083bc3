"""`landgauge task`: from an archive and labels to a task's folder.

A `TaskBuilder` pairs frames with labels, puts the labels on the cells, and filters, splits and writes the samples.
"""

import datetime as dt
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, batched, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from landgauge import parsing
from landgauge.archive.archive import Archive
from landgauge.archive.catalog import in_period
from landgauge.archive.cells import CellGeometry
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.host import name_objects
from landgauge.inputs import is_vector
from landgauge.options.per_command import Horizon, TaskKind, TaskOptions
from landgauge.outputs import atomic_folder, check_folder, claim_folder, explained
from landgauge.raster.file import reading
from landgauge.raster.parallel import run_blocks
from landgauge.results import TaskResult
from landgauge.tasks.classes import MIN_PRESENCE, NO_LABEL, Classifier, ClassTable, Filters, read_class_table
from landgauge.tasks.definition import (
    DEFAULT_FRAMES,
    DESCRIPTION_FILE,
    SPLITS,
    TABLE_SUFFIXES,
    LabelClass,
    Separation,
    TaskDefinition,
)
from landgauge.tasks.horizons import (
    PairingRule,
    default_match,
    format_years,
    is_day,
    resolve_label_times,
    stamps_of_year,
)
from landgauge.tasks.label_readers import PolygonLabels, RasterLabels
from landgauge.tasks.labels import Label, LabelSource, Stamp, find_labels, format_stamp, write_label
from landgauge.tasks.products import LabelProduct, find_product
from landgauge.tasks.split import SplitSamples, SplitSettings, assign_splits, swath_members
from landgauge.tasks.summary import summarise_task
from landgauge.tasks.task import Task
from landgauge.vector.aoi import AreaOfInterest

_OWN_LABEL = re.compile(r"labels/\d{5}_-?\d+_-?\d+/[^/]+\.tif(\.aux\.xml)?")
_BROWSER_FILE = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini")  # left by looking at a folder
_CELLS_AT_ONCE = 32
_MAX_PAIRS = 10_000_000
_LABEL_CACHE_BYTES = 128 << 20  # a few rows of cells of a continent stored in strips
_DEFAULT_MIN_CLASS_FRACTION = 0.01


@guarded
def build_task(options: TaskOptions) -> TaskResult:
    """Put labels on an archive's cells, and split the samples so that no area is shared."""
    target = parsing.path(options.output)
    product = find_product(options.product) if options.product else None
    horizon, kind = _horizon_and_kind(options, product)
    frames = _frames(options.frames, horizon)
    archive = Archive(options.archive)
    files = find_labels(options.labels, product)
    _claim_output(target, archive, files, overwrite=options.overwrite)
    table = read_class_table(parsing.path(options.classes)) if options.classes else None
    test_area = None if options.test_area is None else AreaOfInterest.parse(options.test_area, "--test-area")
    usable = _usable_rows(archive, options)
    days = set(np.unique(archive.catalog["date"].to_numpy()[usable]).tolist())
    geometry, owners = CellGeometry.of(archive.catalog, archive.cells)
    notes: list[str] = []
    with reading(_LABEL_CACHE_BYTES):
        source = _open_labels(files, geometry, kind, product, table, options)
        if not kind and source.kind != "segmentation":
            notes.append(f"The labels look like a {source.kind} task. --kind chooses another.")
        stamps = source.stamps if options.year is None else stamps_of_year(source, options.year, horizon, notes)
        rule = PairingRule(horizon, options.match or default_match(stamps, days, horizon), product)
        stamps = resolve_label_times(source, stamps, days, rule, notes, is_stated=options.year is not None)
        name = product.name if product else re.sub(r"[^\w.-]+", "_", target.resolve().name)[:80]
        filters = _filters(options, product)
        builder = TaskBuilder(
            name, archive.root, archive.catalog, geometry, owners, source, rule, table, filters, notes
        )
        has_pixels = builder.kind != "multilabel"
        settings = SplitSettings(options.seed, options.buffer, test_area, product, has_pixels)
        with atomic_folder(target) as folder:
            builder.build(folder, target, stamps, usable, frames, settings)
    return {"output": str(target), **summarise_task(Task(target), None)}


def _horizon_and_kind(options: TaskOptions, product: LabelProduct | None) -> tuple[Horizon, TaskKind | None]:
    """Settle the horizon and, unless the labels must tell it, the kind. Refuse options that contradict them."""
    kind = options.kind or (product.kind if product else None)
    horizon: Horizon = options.horizon or ("change" if kind == "change" else "static")
    if product and kind != product.kind and {kind, product.kind} != {"segmentation", "multilabel"}:
        raise LandgaugeError(f"{product.name} cannot make a {kind} task. Leave out --kind.")
    if kind and (horizon == "change") != (kind == "change"):
        raise LandgaugeError(
            f"--horizon {horizon} does not go with {product.name if product else kind} labels. "
            "--horizon change takes a change mask or gfc, and those take no other horizon."
        )
    if product and (options.classes or options.min_class_share is not None):
        raise LandgaugeError(f"{product.name} has the paper's classes. Leave out --product to choose your own.")
    if options.classes and kind == "regression":
        raise LandgaugeError("A regression has no classes. Leave out --classes or --kind.")
    return horizon, "change" if horizon == "change" else kind


def _frames(frames: int | None, horizon: Horizon) -> int:
    if horizon in ("static", "change") and frames not in (None, DEFAULT_FRAMES[horizon]):
        raise LandgaugeError(
            f"A {horizon} task has {DEFAULT_FRAMES[horizon]} frame(s). "
            "Leave out --frames, or pass --horizon short or long."
        )
    return frames or DEFAULT_FRAMES[horizon]


def _filters(options: TaskOptions, product: LabelProduct | None) -> Filters:
    """Return a product's filters, or the lenient ones for a user's own labels, with the limits that were given."""
    if product:
        usual = Filters(0, product.max_background, product.min_entropy, product.min_change)
    else:
        usual = Filters(_DEFAULT_MIN_CLASS_FRACTION)
    return Filters(
        usual.min_class_share if options.min_class_share is None else options.min_class_share,
        usual.max_background if options.max_background is None else options.max_background,
        usual.min_entropy if options.min_entropy is None else options.min_entropy,
        usual.min_change if options.min_change is None else options.min_change,
    )


def _claim_output(target: Path, archive: Archive, files: Sequence[Path], *, overwrite: bool) -> None:
    with explained(target):
        check_folder(
            target,
            overwrite=overwrite,
            inputs=[archive.root, *files],
            what="a task",
            is_ours=lambda folder: (folder / DESCRIPTION_FILE).is_file(),
            strays=_stray_files,
        )
        claim_folder(target, overwrite=overwrite, inputs=files)


def _stray_files(folder: Path) -> list[str]:
    """List what someone has added to a task's folder."""
    ours = (DESCRIPTION_FILE, "labels", "overview.png")
    tables = tuple(f"_{suffix}.parquet" for suffix in TABLE_SUFFIXES.values())
    strays = [each.name for each in folder.iterdir() if each.name not in ours and not each.name.endswith(tables)]
    labels = (each.relative_to(folder).as_posix() for each in (folder / "labels").rglob("*") if each.is_file())
    strays += [name for name in labels if not _OWN_LABEL.fullmatch(name)]
    return [name for name in strays if not _BROWSER_FILE.fullmatch(Path(name).name)]


def _usable_rows(archive: Archive, options: TaskOptions) -> np.ndarray:
    usable = np.flatnonzero(in_period(archive.catalog, parsing.period(options.dates)))
    if not len(usable):
        within = " within --dates" if options.dates else ""
        raise LandgaugeError(f"{archive} has no imagery{within}. See `landgauge info`.")
    return usable


def _open_labels(
    files: Sequence[Path],
    geometry: CellGeometry,
    kind: TaskKind | None,
    product: LabelProduct | None,
    table: ClassTable | None,
    options: TaskOptions,
) -> LabelSource:
    source: LabelSource
    if is_vector(files[0]):
        source = PolygonLabels(files, geometry, kind, product, options.field, table)
    elif options.field:
        raise LandgaugeError(f"--field names a field of polygons, but {files[0]} is a raster. Leave it out.")
    else:
        source = RasterLabels(files, geometry, kind or ("segmentation" if table else None), product)
    source.unit = options.unit or source.unit
    return source


class SampleDraft(NamedTuple):
    """A sample that has been paired with a label's time, and is yet to be filtered and split."""

    cell: int
    rows: list[int]
    """Its frames in the catalog."""
    dates: list[dt.date]
    stamp: Stamp
    label_date: dt.date


@dataclass
class TaskBuilder:
    """The inputs of one task, with the notes and the counts of dropped samples that its steps add to."""

    name: str
    archive: Path
    catalog: pa.Table
    """The archive's, whole, so that its split is the same for every task."""
    geometry: CellGeometry
    owners: np.ndarray
    """The cell of each row of the catalog."""
    source: LabelSource
    rule: PairingRule
    table: ClassTable | None
    filters: Filters
    notes: list[str]
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def kind(self) -> TaskKind:
        """The kind of task that is made."""
        return "change" if self.rule.horizon == "change" else self.source.kind

    def build(
        self, folder: Path, home: Path, stamps: Sequence[Stamp], usable: np.ndarray, frames: int, options: SplitSettings
    ) -> TaskDefinition:
        """Fill `folder`, which will be moved to `home`, from the `usable` rows of the catalog."""
        layers = self._layers(stamps)
        drafts = self._match(layers, usable)
        labels = self._align(folder, drafts, layers)
        drafts, classes, fractions = self._classify(drafts, labels)
        splits, separation = self._split(drafts, fractions, options)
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
            size=self.geometry.cells.size,
            resolution=self.geometry.cells.resolution,
            archive=_ways_to(self.archive, home),
            separation=separation,
            dropped=dict(self.dropped),
            notes=tuple(self.notes),
        )
        table = self._table(folder, drafts, splits[kept], fractions[kept])
        pq.write_table(table, folder / description.table_name, write_page_checksum=True)
        (folder / DESCRIPTION_FILE).write_text(name_objects(description.model_dump_json(indent=1)), "utf-8")
        for key in labels.keys() - {(draft.cell, draft.stamp) for draft in drafts}:
            path = folder / self._label_path(*key)
            with suppress(OSError):  # an empty label was never written, and a folder may hold others
                path.unlink()
                path.parent.rmdir()
        return description

    def _layers(self, stamps: Sequence[Stamp]) -> dict[int, dict[Stamp, list[int]]]:
        """Find the parts of the labels that reach each cell, by their time."""
        layers: dict[int, dict[Stamp, list[int]]] = defaultdict(lambda: defaultdict(list))
        for part, (stamp, cells) in enumerate(zip(stamps, self.source.reach, strict=True)):
            for cell in cells.tolist():
                layers[cell][stamp].append(part)
        return layers

    def _classify(
        self, drafts: Sequence[SampleDraft], labels: dict[tuple[int, Stamp], Label]
    ) -> tuple[list[SampleDraft], tuple[LabelClass, ...], np.ndarray]:
        """Return the samples that pass the filters, the classes, and each class's fraction of each of those samples."""
        found = [labels[draft.cell, draft.stamp] for draft in drafts]
        if not any(label.labelled for label in found):
            raise LandgaugeError(
                f"{self.source.name} labels no pixel of {self.archive}: it is nodata on all that ground. "
                "Check the labels' CRS and nodata value."
            )
        self.notes += self.source.notes
        area = self.geometry.cells.size**2
        classifier = Classifier(self.source, self.kind, self.rule, self.table, self.filters, self.notes)
        classes, fractions = classifier.classify(found, [draft.dates for draft in drafts], area)
        kept = self._filter(fractions, np.array([label.labelled for label in found]) / area)
        fractions = fractions[kept]
        if self.kind == "multilabel":
            fractions = (fractions > MIN_PRESENCE).astype(np.float32)
        return list(compress(drafts, kept)), classes, fractions

    def _split(
        self, drafts: Sequence[SampleDraft], fractions: np.ndarray, options: SplitSettings
    ) -> tuple[np.ndarray, Separation]:
        last = [draft.rows[-1] for draft in drafts]
        years = np.array([draft.dates[-1].year for draft in drafts])
        samples = SplitSamples(self.owners[last], years, self.catalog["region"].take(last).to_numpy(), fractions)
        rows, swaths = swath_members(self.catalog)
        members = np.stack([self.owners[rows], swaths])
        return assign_splits(self.geometry, members, samples, options, self.archive, self.notes)

    def _match(self, layers: dict[int, dict[Stamp, list[int]]], usable: np.ndarray) -> list[SampleDraft]:
        """Pair each location's usable frames with the times of its labels."""
        if not layers:
            (west, east), (south, north) = np.percentile(self.geometry.lonlat, [0, 100], axis=1).T
            raise LandgaugeError(
                f"{self.source.name} ({self.source.extent()}) does not overlap {self.archive} (longitude {west:.2f} to "
                f"{east:.2f}, latitude {south:.2f} to {north:.2f}). Check the labels' CRS, or give this ground's."
            )
        days = self.catalog["date"].to_numpy()
        order = usable[np.lexsort((days[usable], self.owners[usable]))]
        starts = np.flatnonzero(np.diff(self.owners[order])) + 1
        sequences = np.split(order, starts)
        if self.kind == "change":
            self._require_few_pairs((days[rows].tolist(), layers.get(self.owners[rows[0]], {})) for rows in sequences)
        drafts = []
        for rows in sequences:
            cell = int(self.owners[rows[0]])
            dates = days[rows].tolist()
            if cell not in layers:
                self.dropped["outside the labels"] += len(rows) if self.rule.horizon == "static" else 1
                continue
            if self.kind == "change" and not self.rule.product and () in layers[cell] and len(dates) > 2:
                raise LandgaugeError(
                    f"Cannot tell which two dates {self.source.name} compares: {self.archive} has {len(dates)} of that "
                    f"ground. Put both in the file's name, as in change_{dates[0]}_{dates[-1]}.tif, or narrow --dates."
                )
            for frames, stamp, label_date in self.rule.pair(dates, sorted(layers[cell]), self.dropped):
                drafts.append(SampleDraft(cell, rows[frames].tolist(), [dates[at] for at in frames], stamp, label_date))
        if not drafts:
            times = sorted({format_stamp(stamp) for stamps in layers.values() for stamp in stamps})
            needs = {
                "static": "an image of a label's time. Check --year, or pass --match year or any",
                "short": "two images of a label's time. Check --year, pass --match any, or use --horizon static",
                "long": "two images before a label's year, one of them in the year before. Give labels of a later year",
                "change": "an image before and one after the change (for gfc, with a whole mapped year between)",
            }
            listed = ", ".join(times[:6]) + (" and later" if len(times) > 6 else "")
            years = format_years([day.year for day in days[usable].tolist()])
            raise LandgaugeError(
                f"{self.source.name} is of {listed}, and {self.archive} of {years}. "
                f"No cell has {needs[self.rule.horizon]}."
            )
        return drafts

    def _require_few_pairs(self, locations: Iterable[tuple[list[dt.date], Iterable[Stamp]]]) -> None:
        """Refuse a change task of too many pairs, which grow with the square of a location's dates."""
        changes = (self.rule.changes(dates, stamp) for dates, stamps in locations for stamp in stamps)
        counts = (len(afters) for each in changes for _, afters in each)
        if any(total > _MAX_PAIRS for total in accumulate(counts)):
            raise LandgaugeError(
                f"{self.archive} has over {_MAX_PAIRS:,} pairs of images on the ground of {self.source.name}. "
                "Narrow --dates, or ingest fewer dates."
            )

    def _align(
        self, folder: Path, drafts: Sequence[SampleDraft], layers: dict[int, dict[Stamp, list[int]]]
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
                        write_label(path, label.values, self.source.fill, self.geometry[cell], self.geometry.cells)
                    found[cell, stamp] = label._replace(values=None)
            return found

        batches = list(batched(wanted, _CELLS_AT_ONCE, strict=False))
        return {key: each for found in run_blocks(align, batches, label="Labels") for key, each in found.items()}

    def _filter(self, fractions: np.ndarray, labelled: np.ndarray) -> np.ndarray:
        kept = np.ones(len(fractions), bool)
        for step, fails in self.filters.failures(fractions, labelled, self.kind).items():
            self.dropped[step] += int((kept & fails).sum())
            kept &= ~fails
        if not kept.any():
            counts = ", ".join(f"{step}: {count}" for step, count in self.dropped.items() if count)
            remedy = "Check the classes" if self.dropped[NO_LABEL] == len(kept) else "Loosen the filter that drops them"
            raise LandgaugeError(
                f"No sample of {self.source.name} passes the filters ({counts}). {remedy}: see --max-background, "
                "--min-entropy, --min-change and --min-class-share."
            )
        if self.kind in ("segmentation", "change") and fractions[kept].any(axis=0).sum() < 2:
            raise LandgaugeError(
                f"{self.source.name} leaves one class on this ground, so there is nothing to tell apart. Label the "
                "other ground too, check the nodata value, or lower --min-class-share."
            )
        return kept

    def _label_path(self, cell: int, stamp: Stamp) -> str:
        return f"labels/{self.geometry[cell].name}/{self.name}_{format_stamp(stamp)}.tif"

    def _table(
        self, folder: Path, drafts: Sequence[SampleDraft], splits: np.ndarray, fractions: np.ndarray
    ) -> pa.Table:
        """Make the task's table, with one row for each frame of each sample as in the paper."""
        columns = {"sample": np.arange(len(drafts)), "split": splits, "label_date": [d.label_date for d in drafts]}
        if (folder / "labels").exists():
            columns["label_path"] = [self._label_path(draft.cell, draft.stamp) for draft in drafts]
        if self.kind == "multilabel":
            columns["label"] = list(fractions.astype(np.uint8))
        elif self.kind != "regression":
            pixels = np.rint(fractions * self.geometry.cells.size**2)
            columns["class_pixels"] = list(pixels.astype(np.int32))
        frame_counts = [len(draft.rows) for draft in drafts]
        samples = pa.table(columns).take(np.repeat(np.arange(len(drafts)), frame_counts))
        frames = self.catalog.select(["uid", "region", "date", "path", "scenes"])
        frames = frames.take([row for draft in drafts for row in draft.rows])
        return pa.table([*frames.columns, *samples.columns], [*frames.column_names, *samples.column_names])


def _ways_to(archive: Path, task: Path) -> tuple[str, ...]:
    archive = archive.resolve()
    with suppress(ValueError):  # on another Windows drive
        return Path(os.path.relpath(archive, task.resolve())).as_posix(), str(archive)
    return (str(archive),)
