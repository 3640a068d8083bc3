"""Pairing frames with labels: the time of each label, and which of a location's dates go with it."""

import datetime as dt
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from landgauge.errors import LandgaugeError
from landgauge.options.per_command import Horizon, Match
from landgauge.tasks.labels import LabelSource, Stamp, format_stamp, whole_year
from landgauge.tasks.products import LabelProduct

NO_MATCH = "no label of its time"
ONE_FRAME = "one observation"
_MAX_LISTED_TIMES = 6


class Pairing(NamedTuple):
    """The frames and the label of one sample."""

    frames: Sequence[int]
    """Positions among the location's dates."""
    stamp: Stamp
    label_date: dt.date


@dataclass(frozen=True)
class PairingRule:
    """How a task's horizon, `--match` and product make samples of a location's dates and labels."""

    horizon: Horizon
    match: Match
    product: LabelProduct | None = None

    def pair(self, dates: Sequence[dt.date], stamps: Sequence[Stamp], dropped: Counter[str]) -> Iterator[Pairing]:
        """Make the samples of one location, whose dates are in order. Those that cannot be had are counted."""
        if self.horizon == "static":
            for frame, date in enumerate(dates):
                if fitting := [stamp for stamp in stamps if self._fits(stamp, date)]:
                    nearest = min(fitting, key=lambda stamp: abs(_middle(stamp, date) - date))
                    yield Pairing([frame], nearest, date)
                else:
                    dropped[NO_MATCH] += 1
            return
        pairings = {"short": self._short, "long": self._long, "change": self._change}[self.horizon]
        found = list(pairings(dates, stamps))
        reason = ONE_FRAME if len(dates) < 2 else NO_MATCH
        dropped[reason] += 0 if found else 1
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
        """Forecast the latest year that follows one with imagery, by its label that is nearest to mid-year."""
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
        """Give each frame that may stand before a label's change, with those that may then stand after it."""
        frames = range(len(dates))
        if self.product and self.product.event_epoch:
            years = [date.year for date in dates]
            end = bisect_right(years, stamp[0][0].year + 1 if stamp else dt.MAXYEAR)
            for before in frames[bisect_left(years, self.product.event_epoch) :]:
                yield before, frames[bisect_left(years, years[before] + 2) : end]
            return
        late = [at for at in frames if not stamp or (dates[at] >= stamp[1][0] and self._fits(stamp[1:], dates[at]))]
        if not late:
            return
        for before in frames:
            if not stamp or (dates[before] <= stamp[0][1] and self._fits(stamp[:1], dates[before])):
                yield before, frames[max(late[0], before + 1) : late[-1] + 1]


def is_day(stamp: Stamp) -> bool:
    """Tell whether a label is of a single day."""
    return len(stamp) == 1 and stamp[0][0] == stamp[0][1]


def stamps_of_year(source: LabelSource, year: int, horizon: Horizon, notes: list[str]) -> list[Stamp]:
    """Return each label's time given `--year`, which replaces whatever other time a file's name suggests."""
    stamps = source.stamps
    if horizon == "change" and any(len(stamp) == 2 for stamp in stamps):
        return [stamp if stamp and stamp[0][0].year <= year <= stamp[-1][1].year else () for stamp in stamps]
    stated = (whole_year(year),)
    times = {stamp for stamp in stamps if len(stamp) == 1}
    if len(times) < 2:
        return [stated] * len(stamps)
    if source.dated_by_field:
        notes.append(f"The polygons of {source.name} have dates of their own, which --year does not change.")
        return [stamp if len(stamp) == 1 else stated for stamp in stamps]
    # The days of a series stay apart within the stated year.
    settled = [stamp if is_day(stamp) and stamp[0][0].year == year else stated for stamp in stamps]
    _require_tiles(source, [part for part, stamp in enumerate(settled) if stamp == stated], year)
    return settled


def _require_tiles(source: LabelSource, parts: Sequence[int], year: int) -> None:
    """Refuse to give one year to maps of the same ground from different times, as all but one would be lost."""
    parts_of_cell = defaultdict(list)
    for part in parts:
        for cell in source.reach[part].tolist():
            parts_of_cell[cell].append(part)
    neighbours = {pair for found in parts_of_cell.values() for pair in combinations(found, 2)}
    for first, second in sorted(neighbours):
        one, other = source.stamps[first], source.stamps[second]
        if one != other and source.overlap(first, second):
            raise LandgaugeError(
                f"--year {year} would give one year to maps of the same ground that are named {format_stamp(one)} and "
                f"{format_stamp(other)}, in {source.name}. Give only the map of that year, or leave out --year."
            )


def resolve_label_times(
    source: LabelSource,
    stamps: Sequence[Stamp],
    dates: set[dt.date],
    rule: PairingRule,
    notes: list[str],
    *,
    is_stated: bool,
) -> list[Stamp]:
    """Return each label's time. One that is still unknown is taken from imagery of a single year."""
    name = source.name
    if rule.product and rule.product.timeless:
        if rule.horizon == "long":
            raise LandgaugeError(f"{rule.product.name} is one map for all years, so there is nothing to forecast.")
        if not rule.product.event_epoch:
            return [()] * len(stamps)
        # A map of changes has a last year, after which it would seem to say that nothing happened.
        if not all(stamps) and max(dates).year - 1 > rule.product.surely_mapped:
            raise LandgaugeError(f"Cannot tell the last year that {name} maps. Give it as --year.")
        known = list(stamps)
    elif rule.horizon == "change":
        known = [stamp if len(stamp) == 2 and rule.match != "any" else () for stamp in stamps]
    else:
        known = [stamp if len(stamp) == 1 else () for stamp in stamps]
        if not all(known) and (rule.match != "any" or rule.horizon == "long"):
            year = _year_of_imagery(stamps, dates, rule, name)
            notes.append(f"{name} names no single year, so it is taken to be of {year}, like all the imagery.")
            return [(whole_year(year),)] * len(stamps)
    if any(known) and not (is_stated or source.dated_by_field):
        times = sorted({format_stamp(stamp).replace("_", " to ") for stamp in known if stamp})
        listed = ", ".join(times) if len(times) <= _MAX_LISTED_TIMES else f"{len(times)} times, from {times[0]}"
        notes.append(f"{name} is taken to be of {listed}, by its name or tags. --year sets another year.")
    return known


def _year_of_imagery(stamps: Sequence[Stamp], dates: set[dt.date], rule: PairingRule, name: str) -> int:
    """Return the imagery's year, unless it has several or anything suggests that the labels are of another."""
    years = sorted({date.year for date in dates})
    agrees = all(not stamp or stamp[0][0].year <= years[0] <= stamp[-1][1].year for stamp in stamps)
    some_dated = any(len(stamp) == 1 for stamp in stamps)
    is_periodic = rule.product is not None and rule.product.years_before > 0
    if len(years) > 1 or some_dated or not agrees or is_periodic or rule.horizon == "long":
        timeless = "" if rule.horizon == "long" else ", or pass --match any if they hold for every date"
        raise LandgaugeError(
            f"Cannot tell which year {name} describes, and the imagery is of {format_years(years)}. "
            f"Put one year or date in each file's name, pass --year{timeless}."
        )
    return years[0]


def default_match(stamps: Sequence[Stamp], dates: set[dt.date], horizon: Horizon) -> Match:
    """Pair by date where labels were made for single images, and otherwise by year."""
    days = {start for stamp in stamps for start, end in stamp if start == end}
    mostly_have_images = 2 * len(days & dates) >= len(days) > 0
    return "date" if horizon in ("static", "change") and mostly_have_images else "year"


def format_years(years: Sequence[int]) -> str:
    """Return the first and the last of some years, for a message."""
    return f"{min(years)}" if min(years) == max(years) else f"{min(years)} to {max(years)}"


def _middle(stamp: Stamp, otherwise: dt.date) -> dt.date:
    return stamp[0][0] + (stamp[0][1] - stamp[0][0]) / 2 if stamp else otherwise
