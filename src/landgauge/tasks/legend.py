"""From the codes that labels hold to the classes that a model learns."""

import colorsys
import datetime as dt
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.tasks.class_table import ClassTable
from landgauge.tasks.description import IGNORE, Colour, LabelClass
from landgauge.tasks.products import Codes, Product
from landgauge.vector.tables import words

_GOLDEN_TURN = 0.381966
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
    if unknown := set(found).difference([0], table.ignored, *table.classes.values()):
        raise LandgaugeError(
            f"{source} holds {_listed(unknown)}, which {table.source} does not list. Add a row for each code; "
            "the name ignore leaves it out."
        )
    return table.classes


def mask_classes(found: Collection[int], source: object) -> Codes:
    """A change mask with no table. Beside 0 and 1, 255 is fill; beside 0 alone, it is change."""
    changed = set(found) - {0} - ({255} if 1 in found else set())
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
    return dict(sorted(classes.items(), key=lambda item: words(item[0]) in _CHANGED))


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
    shade = colorsys.hsv_to_rgb((0.58 + place * _GOLDEN_TURN) % 1, (0.75, 0.5, 0.9)[place % 3], (0.9, 0.65)[place % 2])
    red, green, blue = (round(255 * part) for part in shade)
    return red, green, blue


def _listed(codes: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(codes)[:8]))
    return f"the code{'s' * (len(codes) > 1)} {shown}{f' and {len(codes) - 8} more' * (len(codes) > 8)}"
