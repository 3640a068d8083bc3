"""From the codes that labels hold to the classes that a model learns."""

import colorsys
import datetime as dt
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.tasks.class_table import ClassTable
from landgauge.tasks.description import IGNORE, Colour, LabelClass
from landgauge.tasks.products import Codes, Product
from landgauge.vector.tables import words

_DISTINCT = (  # Tableau's twenty, dark ones first
    *("1f77b4", "ff7f0e", "2ca02c", "d62728", "9467bd", "8c564b", "e377c2", "7f7f7f", "bcbd22", "17becf"),
    *("aec7e8", "ffbb78", "98df8a", "ff9896", "c5b0d5", "c49c94", "f7b6d2", "c7c7c7", "dbdb8d", "9edae5"),
)
_GOLDEN_TURN = 0.381966
_UNCHANGED = re.compile(r"un|no[nt]?\b|no ?change|stable|same|false|background")
_CHANGED = ("change", "changed", "loss", "yes", "true")


def coloured(classes: Codes, colours: Mapping[int, Colour]) -> tuple[LabelClass, ...]:
    """The labels' own colours where they tell the classes apart, or else well-spread hues."""
    given = [colours.get(codes[0]) for codes in classes.values()]
    return tuple(
        LabelClass(name=name, code=codes[0], members=tuple(codes), colour=own if own and given.count(own) == 1 else hue)
        for (name, codes), own, hue in zip(classes.items(), given, map(_hue, range(len(given))), strict=True)
    )


def product_classes(product: Product, horizon: str, found: Collection[int], source: object) -> Codes:
    classes = product.classes_for(horizon)
    if unknown := set(found).difference(product.background, product.fill, *classes.values()):
        raise LandgaugeError(
            f"{source} holds {_listed(unknown)}, which {product.name} does not define. Check --product, and that "
            "the file was never resampled by interpolation; for classes of your own, pass --classes instead."
        )
    return classes


def table_classes(table: ClassTable, found: Collection[int], source: object) -> Codes:
    """An unlisted 0 is the fill that rasterising leaves."""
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
    if len(classes) != 2:
        raise LandgaugeError(
            f"A change task needs two classes, but {source} gives {len(classes)} ({', '.join(classes)[:200]}). "
            "Label both changed and unchanged ground, and name each code unchanged, changed or ignore in --classes."
        )
    ranks = {name: (words(name) in _CHANGED) - bool(_UNCHANGED.match(words(name))) for name in classes}
    if len(set(ranks.values())) == 1:
        ranks = {name: 0 not in codes for name, codes in classes.items()}
    if len(set(ranks.values())) == 1:
        raise LandgaugeError(
            f"Cannot tell which of {' and '.join(classes)} is the change in {source}. Name them changed and unchanged."
        )
    return {name: classes[name] for name in sorted(classes, key=ranks.__getitem__)}


def indexed(codes: np.ndarray, classes: Sequence[LabelClass]) -> np.ndarray:
    """Class indexes, with IGNORE for fill and for any code of no class."""
    pairs = sorted((code, index) for index, each in enumerate(classes) for code in each.members)
    known, indexes = np.array(pairs).T
    places = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return np.where(known[places] == codes, indexes[places], IGNORE).astype(np.uint8)


def change_between(events: np.ndarray, epoch: int, dates: Sequence[dt.date], *, unsure: int = IGNORE) -> np.ndarray:
    """1 where the year of an event lies between two images. In an image's own year it may be before or after."""
    years = np.where(events > 0, events.astype(np.int32) + epoch, 0)
    first, last = dates[0].year, dates[-1].year
    return np.where((years == first) | (years == last), unsure, (first < years) & (years < last)).astype(np.uint8)


def _hue(place: int) -> Colour:
    if place < len(_DISTINCT):
        red, green, blue = bytes.fromhex(_DISTINCT[place])
    else:
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(place * _GOLDEN_TURN % 1, 0.7, 0.8))
    return red, green, blue


def _listed(codes: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(codes)[:8]))
    return f"the code{'s' * (len(codes) > 1)} {shown}{f' and {len(codes) - 8} more' * (len(codes) > 8)}"
