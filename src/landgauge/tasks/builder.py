"""From an archive and labels to a task's folder: match, align, filter, split, write."""

import datetime as dt
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from landgauge.errors import LandgaugeError
from landgauge.raster.loop import run_blocks
from landgauge.tasks.class_table import ClassTable
from landgauge.tasks.classes import Classifier
from landgauge.tasks.description import DESCRIPTION_FILE, SPLITS, Kind, TaskDescription
from landgauge.tasks.filters import LEAST_PRESENCE, NO_LABEL, Filters
from landgauge.tasks.ground import Ground, swath_members
from landgauge.tasks.horizons import Rule, is_day, span
from landgauge.tasks.label_files import write_label
from landgauge.tasks.settings import Samples, SplitOptions, assign_splits
from landgauge.tasks.sources import Label, Source
from landgauge.tasks.stamps import Stamp, spelled

_CELLS_AT_ONCE = 32
_MOST_PAIRS = 10_000_000


class Draft(NamedTuple):
    cell: int
    rows: list[int]
    """Its frames in the catalog."""
    dates: list[dt.date]
    stamp: Stamp
    label_date: dt.date


@dataclass
class Builder:
    name: str
    archive: Path
    catalog: pa.Table
    """The archive's, whole, so that its split is the same for every task."""
    ground: Ground
    owners: np.ndarray
    """The cell of each row of the catalog."""
    source: Source
    rule: Rule
    table: ClassTable | None
    filters: Filters
    notes: list[str]
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def kind(self) -> Kind:
        return "change" if self.rule.horizon == "change" else self.source.kind

    def build(
        self, folder: Path, home: Path, stamps: Sequence[Stamp], usable: np.ndarray, frames: int, options: SplitOptions
    ) -> TaskDescription:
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
            shares = (shares > LEAST_PRESENCE).astype(np.float32)

        last = [draft.rows[-1] for draft in drafts]
        years = np.array([draft.dates[-1].year for draft in drafts])
        samples = Samples(self.owners[last], years, self.catalog["region"].take(last).to_numpy(), shares)
        rows, swaths = swath_members(self.catalog)
        members = np.stack([self.owners[rows], swaths])
        splits, separation = assign_splits(self.ground, members, samples, options, self.archive, self.notes)
        kept = np.isin(splits, SPLITS)
        self.dropped.update(splits[~kept].tolist())
        drafts = list(compress(drafts, kept))

        product = self.rule.product
        description = TaskDescription(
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
            times = sorted({spelled(stamp) for stamps in layers.values() for stamp in stamps})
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
        if any(total > _MOST_PAIRS for total in accumulate(len(afters) for each in spans for _, afters in each)):
            raise LandgaugeError(
                f"{self.archive} has over {_MOST_PAIRS:,} pairs of images on the ground of {self.source.name}. "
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
        return f"labels/{self.ground[cell].name}/{self.name}_{spelled(stamp)}.tif"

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
