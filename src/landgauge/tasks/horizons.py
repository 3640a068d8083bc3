"""Which frames of a location go with which label."""

import datetime as dt
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from landgauge.errors import LandgaugeError
from landgauge.tasks.description import Horizon
from landgauge.tasks.products import Product
from landgauge.tasks.stamps import Stamp, whole_year

Match = Literal["date", "year", "any"]
NO_MATCH, ONE_FRAME = "no label of its time", "one observation"


class Pairing(NamedTuple):
    frames: Sequence[int]
    """Positions among the location's dates."""
    stamp: Stamp
    label_date: dt.date


@dataclass(frozen=True)
class Rule:
    horizon: Horizon
    match: Match
    product: Product | None = None

    def pair(self, dates: Sequence[dt.date], stamps: Sequence[Stamp], dropped: Counter[str]) -> Iterator[Pairing]:
        """The samples of one location, whose dates are in order. Those that cannot be had are counted."""
        if self.horizon == "static":
            for frame, date in enumerate(dates):
                if fitting := [stamp for stamp in stamps if self._fits(stamp, date)]:
                    yield Pairing([frame], min(fitting, key=lambda stamp: abs(_middle(stamp, date) - date)), date)
                else:
                    dropped[NO_MATCH] += 1
            return
        found = list({"short": self._short, "long": self._long, "change": self._change}[self.horizon](dates, stamps))
        dropped[ONE_FRAME if len(dates) < 2 else NO_MATCH] += not found
        dropped[ONE_FRAME] += sum(len(each.frames) < 2 for each in found)
        yield from (each for each in found if len(each.frames) >= 2)

    def _fits(self, stamp: Stamp, date: dt.date) -> bool:
        if self.match == "any" or not stamp:
            return True
        start, end = stamp[0]
        if self.match == "date":
            return start <= date <= end
        return 0 <= start.year - date.year <= (self.product.years_before if self.product else 0)

    def _short(self, dates: Sequence[dt.date], stamps: Sequence[Stamp]) -> Iterator[Pairing]:
        for stamp in stamps:
            if frames := [frame for frame, date in enumerate(dates) if self._fits(stamp, date)]:
                yield Pairing(frames, stamp, stamp[0][0] if is_day(stamp) else dates[frames[-1]])

    def _long(self, dates: Sequence[dt.date], stamps: Sequence[Stamp]) -> Iterator[Pairing]:
        """The latest year that follows one with imagery; of several labels in it, the nearest to mid-year."""
        years = {date.year + 1 for date in dates}
        if following := [stamp for stamp in stamps if stamp[0][0].year in years]:
            year = max(stamp[0][0].year for stamp in following)
            summer = dt.date(year, 7, 2)
            that_year = (stamp for stamp in following if stamp[0][0].year == year)
            stamp = min(that_year, key=lambda stamp: abs(_middle(stamp, summer) - summer))
            yield Pairing(range(bisect_left(dates, dt.date(year, 1, 1))), stamp, _middle(stamp, summer))

    def _change(self, dates: Sequence[dt.date], stamps: Sequence[Stamp]) -> Iterator[Pairing]:
        for stamp in stamps:
            for before, afters in self.changes(dates, stamp):
                yield from (Pairing([before, after], stamp, dates[after]) for after in afters)

    def changes(self, dates: Sequence[dt.date], stamp: Stamp) -> Iterator[tuple[int, range]]:
        """Each frame that may stand before a label's change, with those that may then stand after it."""
        frames = range(len(dates))
        if self.product and self.product.event_epoch:
            years = [date.year for date in dates]
            end = bisect_right(years, stamp[0][0].year + 1 if stamp else dt.MAXYEAR)
            for before in frames[bisect_left(years, self.product.event_epoch) :]:
                yield before, frames[bisect_left(years, years[before] + 2) : end]
            return
        late = [at for at in frames if not stamp or (dates[at] >= stamp[1][0] and self._fits(stamp[1:], dates[at]))]
        for before in frames if late else ():
            if not stamp or (dates[before] <= stamp[0][1] and self._fits(stamp[:1], dates[before])):
                yield before, frames[max(late[0], before + 1) : late[-1] + 1]


def is_day(stamp: Stamp) -> bool:
    return len(stamp) == 1 and stamp[0][0] == stamp[0][1]


def settle_times(
    stamps: Sequence[Stamp], dates: set[dt.date], rule: Rule, year: int | None, name: str, notes: list[str]
) -> list[Stamp]:
    """Each label's time, with what its name does not tell taken from --year or from imagery of one year."""
    if rule.product and rule.product.timeless:
        if rule.horizon == "long":
            raise LandgaugeError(f"{rule.product.name} is one map for all years, so there is nothing to forecast.")
        if not rule.product.event_epoch:
            return list(stamps)
        # A map of changes has a last year, after which it would seem to say that nothing happened.
        if year is None and not all(stamps) and max(dates).year - 1 > rule.product.surely_mapped:
            raise LandgaugeError(f"Cannot tell the last year that {name} maps. Give it as --year.")
        return [stamp or (whole_year(year),) for stamp in stamps] if year else list(stamps)
    if rule.horizon == "change":
        return [stamp if len(stamp) == 2 and rule.match != "any" else () for stamp in stamps]
    known: list[Stamp] = [stamp if len(stamp) == 1 else () for stamp in stamps]
    if year is not None:
        return [stamp if stamp and len(set(known)) > 1 else (whole_year(year),) for stamp in known]
    if all(known) or (rule.match == "any" and rule.horizon != "long"):
        return known
    years = sorted({date.year for date in dates})
    if len(years) > 1 or any(known) or rule.horizon == "long":
        timeless = "" if rule.horizon == "long" else ", or pass --match any if they hold for every date"
        raise LandgaugeError(
            f"Cannot tell which year {name} describes, and the imagery is of {span(years)}. "
            f"Put one year or date in each file's name, pass --year{timeless}."
        )
    notes.append(f"{name} names no single year, so it is taken to be of {years[0]}, like all the imagery.")
    return [(whole_year(years[0]),)] * len(known)


def default_match(stamps: Sequence[Stamp], dates: set[dt.date], horizon: Horizon) -> Match:
    """By date where labels were made for single images."""
    days = {start for stamp in stamps for start, end in stamp if start == end}
    return "date" if horizon in ("static", "change") and 2 * len(days & dates) >= len(days) > 0 else "year"


def span(years: Sequence[int]) -> str:
    return f"{min(years)}" if min(years) == max(years) else f"{min(years)} to {max(years)}"


def _middle(stamp: Stamp, otherwise: dt.date) -> dt.date:
    return stamp[0][0] + (stamp[0][1] - stamp[0][0]) / 2 if stamp else otherwise
