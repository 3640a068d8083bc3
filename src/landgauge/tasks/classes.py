"""Which classes a task has, given the codes in its labels, and how much of each sample each one is."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.raster.nodata import fill_note, undeclared_fill
from landgauge.tasks import legend
from landgauge.tasks.class_table import ClassTable
from landgauge.tasks.description import IGNORE, Kind, LabelClass
from landgauge.tasks.filters import Filters
from landgauge.tasks.horizons import Rule
from landgauge.tasks.products import Codes
from landgauge.tasks.sources import Label, Source

_MANY_CLASSES = 50


@dataclass(frozen=True)
class Classifier:
    source: Source
    kind: Kind
    rule: Rule
    table: ClassTable | None
    filters: Filters
    notes: list[str]

    def classify(
        self, labels: Sequence[Label], dates: Sequence[Sequence[dt.date]], area: int
    ) -> tuple[tuple[LabelClass, ...], np.ndarray]:
        """The classes, and each one's share of each sample's `area` pixels."""
        if self.kind == "regression":
            return (), np.array([[label.labelled / area] for label in labels])
        found, product = {code for label in labels for code in label.counts}, self.rule.product
        classes = legend.coloured(
            self._codes(found), {**self.source.colours, **(self.table.colours if self.table else {})}
        )
        index = {code: place for place, each in enumerate(classes) for code in each.members}
        shares = np.zeros((len(labels), len(classes)))
        for row, days, label in zip(shares, dates, labels, strict=True):
            if product and product.event_epoch:
                states = legend.change_between(np.array(list(label.counts)), product.event_epoch, days)
                index = {code: state for code, state in zip(label.counts, states, strict=True) if state != IGNORE}
            for code in label.counts.keys() & index.keys():
                row[index[code]] += label.counts[code] / area
        if product or self.kind == "change":
            return classes, shares
        common = self.filters.common_classes(shares[shares.any(axis=1)], self.kind)
        if not common.any():
            raise LandgaugeError(
                f"Each of the {len(classes)} codes of {self.source.name} is too rare to be a class. Pass --kind "
                "regression if they are measurements, or lower --min-class-share."
            )
        if rare := [each.name for each in compress(classes, ~common & shares.any(axis=0))]:
            self.notes.append(
                f"{len(rare)} class(es) under {self.filters.min_class_share:.2%} became background, which is ignored: "
                f"{', '.join(rare[:30])}. --min-class-share 0 keeps them."
            )
        return tuple(compress(classes, common)), shares[:, common]

    def _codes(self, found: set[int]) -> Codes:
        source = self.source
        if self.rule.product:
            return legend.product_classes(self.rule.product, self.rule.horizon, found, source.name)
        if self.table:
            codes = legend.table_classes(self.table, found, source.name)
        elif source.names:
            codes = {source.names[code]: [code] for code in sorted(found)}
        elif self.kind == "change":
            codes = legend.mask_classes(self._without_fill(found), source.name)
        else:
            codes = self._unnamed(found)
        if len(codes) >= IGNORE:
            raise LandgaugeError(
                f"{source.name} has {len(codes)} classes, and a task holds {IGNORE - 1}. Pass --kind regression if "
                "these are measurements, or merge them by giving several codes one name in --classes."
            )
        return legend.unchanged_first(codes, source.name) if self.kind == "change" else codes

    def _without_fill(self, found: set[int]) -> set[int]:
        fill = found & undeclared_fill(found, self.source.nodata, are_classes=True)
        if fill == found:
            raise LandgaugeError(f"{self.source.name} holds only the fill {min(fill)} on this ground. Check its CRS.")
        if fill:
            self.notes.append(fill_note(self.source.name, fill, "If it is a class, name it in --classes."))
        return found - fill

    def _unnamed(self, found: set[int]) -> Codes:
        codes = sorted(self._without_fill(found))
        if len(codes) > _MANY_CLASSES:
            self.notes.append(f"{len(codes)} codes are taken as classes. For measurements, pass --kind regression.")
        if suspect := {0, 255}.intersection(codes):
            self.notes.append(
                f"The code {min(suspect)} is taken as a class. If it is fill, name it ignore in --classes."
            )
        return {str(code): [code] for code in codes}
