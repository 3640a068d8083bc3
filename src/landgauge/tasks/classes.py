"""Which classes a task has: from the codes in its labels, a product or a user's table, to what a model learns.

`Classifier` finds the classes and their fractions of each sample, and `Filters` says which are worth keeping.
"""

import colorsys
import datetime as dt
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from scipy.special import entr

from landgauge.errors import LandgaugeError
from landgauge.options.per_command import TaskKind
from landgauge.raster.single_band import fill_note, undeclared_fill
from landgauge.tables import Row, Table, normalise_heading, read_tables
from landgauge.tasks.definition import IGNORE, Colour, LabelClass
from landgauge.tasks.horizons import PairingRule
from landgauge.tasks.labels import Label, LabelSource
from landgauge.tasks.products import Codes, LabelProduct

_CODE = ("value", "code", "class code", "class value", "pixel value", "class id", "gridcode", "dn", "id", "class")
_NAME = ("name", "class name", "class names", "classname", "label", "class", "category", "land cover", "description")
_YES = ("yes", "y", "true", "1", "x")
_NO = ("no", "n", "false", "0", "")
_LEFT_OUT = ("ignore", "ignored", "unlabelled", "unlabeled", "nodata", "no data", "fill")
_DISTINCT = (  # Tableau's twenty, dark ones first
    *("1f77b4", "ff7f0e", "2ca02c", "d62728", "9467bd", "8c564b", "e377c2", "7f7f7f", "bcbd22", "17becf"),
    *("aec7e8", "ffbb78", "98df8a", "ff9896", "c5b0d5", "c49c94", "f7b6d2", "c7c7c7", "dbdb8d", "9edae5"),
)
_GOLDEN_TURN = 0.381966
_UNCHANGED = re.compile(r"un|no[nt]?\b|no ?change|stable|same|false|background")
_CHANGED = ("change", "changed", "loss", "yes", "true")
MIN_PRESENCE = 0.001  # of a cell, for a class to be on in a multi-label task
NO_LABEL = "no labelled pixel"
_MANY_CLASSES = 50


@dataclass(frozen=True)
class Classifier:
    """Settles a task's classes from its labels, and adds to `notes` what it had to guess."""

    source: LabelSource
    kind: TaskKind
    rule: PairingRule
    table: ClassTable | None
    filters: Filters
    notes: list[str]

    def classify(
        self, labels: Sequence[Label], dates: Sequence[Sequence[dt.date]], area: int
    ) -> tuple[tuple[LabelClass, ...], np.ndarray]:
        """Return the classes, and each one's fraction of each sample's `area` pixels."""
        if self.kind == "regression":
            return (), np.array([[label.labelled / area] for label in labels])
        product = self.rule.product
        found = {code for label in labels for code in label.counts}
        colours = dict(self.source.colours)
        if self.table:
            colours |= self.table.colours
        classes = assign_colours(self._codes(found), colours)
        index = {code: place for place, each in enumerate(classes) for code in each.members}
        fractions = np.zeros((len(labels), len(classes)))
        for row, days, label in zip(fractions, dates, labels, strict=True):
            if product and product.event_epoch:
                states = change_between(np.array(list(label.counts)), product.event_epoch, days)
                index = {code: state for code, state in zip(label.counts, states, strict=True) if state != IGNORE}
            for code in label.counts.keys() & index.keys():
                row[index[code]] += label.counts[code] / area
        if product or self.kind == "change":
            return classes, fractions
        common = self.filters.common_classes(fractions[fractions.any(axis=1)], self.kind)
        if not common.any():
            raise LandgaugeError(
                f"Each of the {len(classes)} codes of {self.source.name} is too rare to be a class. Pass --kind "
                "regression if they are measurements, or lower --min-class-share."
            )
        if rare := [each.name for each in compress(classes, ~common & fractions.any(axis=0))]:
            self.notes.append(
                f"{len(rare)} class(es) under {self.filters.min_class_share:.2%} became background, which is ignored: "
                f"{', '.join(rare[:30])}. --min-class-share 0 keeps them."
            )
        return tuple(compress(classes, common)), fractions[:, common]

    def _codes(self, found: set[int]) -> Codes:
        source = self.source
        if self.rule.product:
            return product_classes(self.rule.product, self.rule.horizon, found, source.name)
        if self.table:
            codes = table_classes(self.table, found, source.name)
        elif source.names:
            codes = {source.names[code]: [code] for code in sorted(found)}
        elif self.kind == "change":
            codes = mask_classes(self._without_fill(found), source.name)
        else:
            codes = self._unnamed(found)
        if len(codes) >= IGNORE:
            raise LandgaugeError(
                f"{source.name} has {len(codes)} classes, and a task holds {IGNORE - 1}. Pass --kind regression if "
                "these are measurements, or merge them by giving several codes one name in --classes."
            )
        return unchanged_first(codes, source.name) if self.kind == "change" else codes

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


@dataclass(frozen=True)
class Filters:
    """The limits by which rare classes and uninformative samples are dropped."""

    min_class_share: float = 0
    max_background: float = 1
    min_entropy: float = 0
    min_change: float = 0

    def common_classes(self, fractions: np.ndarray, kind: TaskKind) -> np.ndarray:
        """Tell which classes to keep. A multi-label class is as frequent as the samples that have it."""
        if kind == "multilabel":
            frequency = (fractions > MIN_PRESENCE).mean(axis=0)
        else:
            frequency = fractions.sum(axis=0) / max(fractions.sum(), 1e-9)
        return (frequency >= self.min_class_share) & (frequency > 0)

    def failures(self, fractions: np.ndarray, labelled: np.ndarray, kind: TaskKind) -> dict[str, np.ndarray]:
        """Find the samples that fail each step. Fill is background, and background is a class in the entropy."""
        background = 1 - np.minimum(fractions.sum(axis=1), labelled)
        min_fraction = MIN_PRESENCE if kind == "multilabel" else 0
        steps = {
            NO_LABEL: ~(fractions > min_fraction).any(axis=1),
            "background": background > self.max_background + 1e-9,
        }
        if kind != "regression":
            mix = np.column_stack([fractions, background])
            mix = mix / mix.sum(axis=1, keepdims=True)
            entropy = entr(mix).sum(axis=1) / np.log(max(mix.shape[1], 2))
            steps["low entropy"] = (entropy <= self.min_entropy) & (self.min_entropy > 0)
        if kind == "change":
            steps["little change"] = (fractions[:, 1] <= self.min_change) & (self.min_change > 0)
        return steps


@dataclass(frozen=True)
class ClassTable:
    """A user's table of what each label code means."""

    source: str
    classes: dict[str, list[int]]
    """Rows that share a name are one class."""
    ignored: dict[str, list[int]]
    colours: dict[int, Colour]


def read_class_table(path: Path) -> ClassTable:
    """Read the table that `--classes` names, as CSV or Excel."""
    tables = list(read_tables(path, lambda headings: _columns(headings) is not None).values())
    if len(tables) != 1 or not tables[0].rows:
        raise LandgaugeError(
            f"{path} does not hold one table of classes. Give it the headings value and name, and a row for each code."
        )
    table = tables[0]
    code_column, name_column = _columns(table.headings) or (0, 1)
    names: dict[int, str] = {}
    spellings: dict[str, str] = {}
    colours = {}
    left_out = set()
    for row, number in zip(table.rows, table.numbers(code_column), strict=True):
        if not number.is_integer() or abs(number) >= 2**53:
            raise table.error(row, code_column, "which is not a class code. Write a whole number")
        name = " ".join(row.text(name_column).split())
        if not name:
            raise table.error(row, name_column, "so the class has no name. Name it, or write ignore to leave it out")
        if re.search(r"[\ufffd\x00-\x1f]", name):
            raise table.error(row, name_column, "which is not plain UTF-8 text. Save the table as CSV UTF-8")
        name = spellings.setdefault(name.casefold(), name)
        if names.setdefault(int(number), name) != name:
            raise table.error(row, code_column, f"which is already {names[int(number)]!r}. Give each code one row")
        if is_left_out(name) or _is_marked(table, row):
            left_out.add(name)
        if colour := _colour(table, row):
            colours[int(number)] = colour
    classes: dict[str, list[int]] = {}
    for code, name in sorted(names.items()):
        classes.setdefault(name, []).append(code)
    ignored = {name: classes.pop(name) for name in left_out}
    if not classes:
        raise LandgaugeError(f"{path} leaves out every class. Name those that are to be learned.")
    return ClassTable(str(path), classes, ignored, colours)


def is_left_out(name: str) -> bool:
    """Tell whether a class's name, such as "ignore", says that it is not to be learned."""
    return normalise_heading(name) in _LEFT_OUT


def _column(headings: list[str], names: tuple[str, ...], taken: int | None = None) -> int | None:
    found = [normalise_heading(heading) if place != taken else "" for place, heading in enumerate(headings)]
    return next((found.index(name) for name in names if name in found), None)


def _columns(headings: list[str]) -> tuple[int, int] | None:
    code = _column(headings, _CODE)
    name = _column(headings, _NAME, code)
    return None if code is None or name is None else (code, name)


def _is_marked(table: Table, row: Row) -> bool:
    column = _column(table.headings, ("ignore", "ignored"))
    if column is None:
        return False
    mark = row.text(column).lower()
    if mark not in (*_YES, *_NO):
        raise table.error(row, column, "which is neither yes nor no. Write yes to leave the class out")
    return mark in _YES


def _colour(table: Table, row: Row) -> Colour | None:
    column = _column(table.headings, ("colour", "color", "hex"))
    if column is None or not row.text(column):
        return None
    if not re.fullmatch(r"#?[0-9a-fA-F]{6}", row.text(column)):
        raise table.error(row, column, "which is not a colour. Write it as #rrggbb, or leave it empty")
    red, green, blue = bytes.fromhex(row.text(column).lstrip("#"))
    return red, green, blue


def assign_colours(classes: Codes, colours: Mapping[int, Colour]) -> tuple[LabelClass, ...]:
    """Give classes the labels' own colours where those tell them apart, or else well-spread hues."""
    given = [colours.get(codes[0]) for codes in classes.values()]
    coloured = []
    for index, (name, codes) in enumerate(classes.items()):
        own = given[index]
        colour = own if own and given.count(own) == 1 else _hue(index)
        coloured.append(LabelClass(name=name, code=codes[0], members=tuple(codes), colour=colour))
    return tuple(coloured)


def product_classes(product: LabelProduct, horizon: str, found: Collection[int], source: object) -> Codes:
    """Return a product's classes, and refuse labels that hold a code which it does not define."""
    classes = product.classes_for(horizon)
    if unknown := set(found).difference(product.background, product.fill, *classes.values()):
        raise LandgaugeError(
            f"{source} holds {_listed(unknown)}, which {product.name} does not define. Check --product, and that "
            "the file was never resampled by interpolation; for classes of your own, pass --classes instead."
        )
    return classes


def table_classes(table: ClassTable, found: Collection[int], source: object) -> Codes:
    """Return a table's classes, and refuse codes that it lacks. An unlisted 0 is the fill that rasterising leaves."""
    if unknown := set(found).difference([0], *table.ignored.values(), *table.classes.values()):
        raise LandgaugeError(
            f"{source} holds {_listed(unknown)}, which {table.source} does not list. Add a row for each code; "
            "the name ignore leaves it out."
        )
    return table.classes


def mask_classes(found: Collection[int], source: object) -> Codes:
    """Return the classes of a change mask that has no table, from its codes other than fill."""
    changed = set(found) - {0}
    if len(changed) > 1:
        raise LandgaugeError(
            f"{source} holds {_listed(found)}, but a change mask has 0 for unchanged and one other code. "
            "Pass --classes, with a table that names each code unchanged, changed or ignore."
        )
    return {"unchanged": [0], "changed": sorted(changed) or [1]}


def unchanged_first(classes: Codes, source: object) -> Codes:
    """Order the two classes of a change task, by their names or else by which has the code 0."""
    if len(classes) != 2:
        raise LandgaugeError(
            f"A change task needs two classes, but {source} gives {len(classes)} ({', '.join(classes)[:200]}). "
            "Label both changed and unchanged ground, and name each code unchanged, changed or ignore in --classes."
        )
    ranks = {name: _change_rank(name) for name in classes}
    if len(set(ranks.values())) == 1:
        ranks = {name: 0 not in codes for name, codes in classes.items()}
    if len(set(ranks.values())) == 1:
        raise LandgaugeError(
            f"Cannot tell which of {' and '.join(classes)} is the change in {source}. Name them changed and unchanged."
        )
    return {name: classes[name] for name in sorted(classes, key=ranks.__getitem__)}


def _change_rank(name: str) -> int:
    """Return 1 for a name that means change, -1 for one that means none, and 0 for any other."""
    words = normalise_heading(name)
    if words in _CHANGED:
        return 1
    return -1 if _UNCHANGED.match(words) else 0


def class_indexes(codes: np.ndarray, classes: Sequence[LabelClass]) -> np.ndarray:
    """Turn label codes into class indexes, with IGNORE for fill and for any code of no class."""
    pairs = sorted((code, index) for index, each in enumerate(classes) for code in each.members)
    known, indexes = np.array(pairs).T
    places = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return np.where(known[places] == codes, indexes[places], IGNORE).astype(np.uint8)


def change_between(events: np.ndarray, epoch: int, dates: Sequence[dt.date], *, unsure: int = IGNORE) -> np.ndarray:
    """Return 1 where an event's year lies between two images, and `unsure` where it is an image's own year."""
    years = np.where(events > 0, events.astype(np.int32) + epoch, 0)
    first, last = dates[0].year, dates[-1].year
    is_between = (first < years) & (years < last)
    is_unsure = (years == first) | (years == last)
    return np.where(is_unsure, unsure, is_between).astype(np.uint8)


def _hue(place: int) -> Colour:
    if place < len(_DISTINCT):
        red, green, blue = bytes.fromhex(_DISTINCT[place])
    else:
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(place * _GOLDEN_TURN % 1, 0.7, 0.8))
    return red, green, blue


def _listed(codes: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(codes)[:8]))
    if len(codes) > 8:
        shown += f" and {len(codes) - 8} more"
    return f"the codes {shown}" if len(codes) > 1 else f"the code {shown}"
