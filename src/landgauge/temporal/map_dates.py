"""Which scenes a task's model is given, and which day it is asked about: those most like its training's."""

import datetime as dt
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from landgauge import parsing
from landgauge.archive.catalog import EPOCH
from landgauge.errors import LandgaugeError
from landgauge.models.spec import TaskModelSpec, Timing, read_seen_cells
from landgauge.sensors.composite import solar_day
from landgauge.sensors.scene import Scene

SEASON_DAYS = 31
"""A scene this near to the training's time of year counts as being of its season."""
_TOLERANCES_DAYS = (SEASON_DAYS, 92, 366)
_MIN_RELATIVE_COVERAGE = 0.75
_MIN_OVERLAP_FRACTION = 0.9
_MID_YEAR = (7, 2)

TargetDate = dt.date | int
"""A day, or a year in which the training's time of year is meant."""


@dataclass(frozen=True)
class DateChoice:
    """The scenes and the day that a map is made from, with notes on the choice."""

    scenes: list[Scene]
    day: dt.date | None
    """The day to ask the model about. None stands for each window's last frame, as with labels of a whole year."""
    notes: list[str]


@dataclass(frozen=True)
class _DateMatch:
    """The scenes' dates that fit one of the training's periods, once that is moved by whole years."""

    trained: Timing
    moved: Timing
    dates: list[dt.date]


def parse_target_date(value: parsing.SomeDate | int | None) -> TargetDate | None:
    """Return the day or the year that --target-date names."""
    if value is None:
        return None
    text = str(value).strip()
    is_year = len(text) == 4 and text.isdecimal()
    day = parsing.date(f"{text}-01-01" if is_year else text, "--target-date")
    if not 1900 <= day.year <= 2200:
        raise LandgaugeError(f"--target-date is {value!r}. Give a year from 1900 to 2200, or a day as YYYY-MM-DD.")
    return day.year if is_year else day


def summarise_timings(samples: Iterable[Timing], horizon: str) -> tuple[Timing, ...]:
    """Reduce the samples' dates to one period for each target year, or one pair for each two years of a change."""
    groups: dict[tuple[int, int], list[Timing]] = defaultdict(list)
    for sample in samples:
        if sample.last != EPOCH:  # which stands for imagery without a date
            groups[sample.target.year, sample.first.year if horizon == "change" else 0].append(sample)
    timings = []
    for _, group in sorted(groups.items()):
        group.sort(key=lambda sample: (sample.target, sample.first), reverse=True)  # a tie goes to the latest
        if horizon == "change":
            timings.append(statistics.mode(group))
        else:
            first = min(sample.first for sample in group)
            last = max(sample.last for sample in group)
            timings.append(Timing(first=first, last=last, target=statistics.mode(sample.target for sample in group)))
    return tuple(timings)


def choose_dates(
    scenes: Sequence[Scene], model: Path, description: TaskModelSpec, asked: TargetDate | None, *, keep_all: bool
) -> DateChoice:
    """Choose the scenes and the target day. `keep_all` says that the user has chosen the scenes with --dates."""
    horizon = description.target.horizon
    days = _days_of(scenes)
    timings = description.timings or _inferred_timings(model, description)
    if len(days) < len(scenes) or not timings:
        if asked:
            cause = "a scene has no date" if timings else f"{model} records no dates of its training"
            raise LandgaugeError(f"--target-date cannot be used, since {cause}. Choose the scenes with --dates.")
        day = dt.date(max(days).year + 1, *_MID_YEAR) if horizon == "long" and days else None
        return DateChoice(list(scenes), day, [])

    dates = sorted(set(days))
    if horizon == "change":
        match = _choose_pair(dates, timings, asked, is_recorded=bool(description.timings))
    elif keep_all:
        match = _keep_dates(dates, timings, horizon, asked)
    else:
        match = _choose_period(dates, timings, horizon, asked)
    if match is None:
        raise _no_match_error(model, dates, timings[-1], horizon, asked)
    chosen = set(match.dates)
    kept = [scene for scene, day in zip(scenes, days, strict=True) if day in chosen]
    elsewhere = _scenes_elsewhere(scenes, kept) if horizon == "static" else []
    if elsewhere:
        # Neighbouring tiles have dates of their own, and the mosaic must not lose them.
        kept += choose_dates(elsewhere, model, description, None, keep_all=False).scenes

    day = None
    if horizon == "long" or (horizon == "short" and description.target.dated):
        day = match.moved.target
    if horizon in ("short", "long") and isinstance(asked, dt.date):
        day = asked
    notes = list(_notes(match, kept, len(scenes), day, description))
    reads_dates = description.temporal is not None and description.temporal.name != "max"
    if description.target.dated and reads_dates and not (description.timings or isinstance(asked, dt.date)):
        notes.append(
            f"{model} does not record its labels' day, and may score far lower for {day} than for that. Give it as "
            "--target-date, or train the model again."
        )
    return DateChoice(kept, day, notes)


def _days_of(scenes: Sequence[Scene]) -> list[dt.date]:
    """Return the day of each scene that has one."""
    days = (solar_day(scene) for scene in scenes)
    return [day for day in days if day]


def _no_match_error(
    model: Path, dates: Sequence[dt.date], trained: Timing, horizon: str, asked: TargetDate | None
) -> LandgaugeError:
    wanted = f" for --target-date {asked}" if asked else ""
    if horizon == "change":
        return LandgaugeError(
            f"{model} compares two dates, and the scenes have {len(dates)} ({_span(dates)}), with no pair known "
            f"to be like its training's{wanted}. Give the scenes of two dates."
        )
    return LandgaugeError(
        f"{model} learned from imagery of {_span([trained.first, trained.last])}, and the scenes "
        f"({_span(dates)}) have no dates like those{wanted}. Give other scenes, or choose them with --dates."
    )


def _inferred_timings(model: Path, description: TaskModelSpec) -> tuple[Timing, ...]:
    """Work out the periods of a model that lists only each sample's last frame, from how tasks are made by default."""
    rows = read_seen_cells(model).get("training")
    if rows is None:
        return ()
    horizon = description.target.horizon
    samples = []
    for number in set(rows[:, -1].tolist()):
        last = EPOCH + dt.timedelta(number)
        if horizon == "short":
            samples.append(Timing(first=dt.date(last.year, 1, 1), last=last, target=last))
        elif horizon == "long":
            first = dt.date(last.year - description.target.frames, 1, 1)
            samples.append(Timing(first=first, last=last, target=dt.date(last.year + 1, *_MID_YEAR)))
        else:
            samples.append(Timing(first=last, last=last, target=last))
    return summarise_timings(samples, horizon)


def _choose_period(
    dates: Sequence[dt.date], timings: Sequence[Timing], horizon: str, asked: TargetDate | None
) -> _DateMatch | None:
    """Find a year whose scenes span the training's season, widening that season only if none has any."""
    for tolerance in _TOLERANCES_DAYS:
        matches = []
        for trained, moved in _candidates(dates, timings, asked):
            if horizon == "static" and isinstance(asked, dt.date):
                inside = _within(dates, Timing(first=asked, last=asked, target=asked), tolerance)
            else:
                inside = _within(dates, moved, tolerance)
            # A task forecasts only a year that follows one with imagery.
            if inside and (horizon != "long" or inside[-1].year == moved.last.year):
                matches.append(_DateMatch(trained, moved, inside))
        if matches:
            enough = _MIN_RELATIVE_COVERAGE * max(_coverage(match, horizon) for match in matches)
            return max((match for match in matches if _coverage(match, horizon) >= enough), key=_preference)
    return None


def _keep_dates(dates: list[dt.date], timings: Sequence[Timing], horizon: str, asked: TargetDate | None) -> _DateMatch:
    """Take every date, and find only the target. A forecast is for the year after the last of them."""
    if horizon == "long" and not asked:
        asked = dates[-1].year + 1
    match = _choose_period(dates, timings, horizon, asked)
    if match:
        return _DateMatch(match.trained, match.moved, dates)
    trained, moved = list(_candidates(dates, timings, asked))[-1]
    return _DateMatch(trained, moved, dates)


def _choose_pair(
    dates: list[dt.date], timings: Sequence[Timing], asked: TargetDate | None, *, is_recorded: bool
) -> _DateMatch | None:
    """Find two dates as far apart as the training's, and of the same seasons."""
    if len(dates) == 2 and not asked:
        trained = min(timings, key=lambda each: abs((each.last - each.first) - (dates[1] - dates[0])))
        return _DateMatch(trained, _moved(trained, dates[1].year - trained.last.year), dates)
    if not is_recorded:
        return None
    matches = []
    for trained, moved in _candidates(dates, timings, asked):
        delay = asked - moved.last if isinstance(asked, dt.date) else dt.timedelta()
        pair = [_nearest(dates, moved.first + delay), _nearest(dates, moved.last + delay)]
        miss = max(abs(pair[0] - moved.first - delay), abs(pair[1] - moved.last - delay))
        if pair[0] < pair[1] and miss.days <= SEASON_DAYS:
            matches.append(_DateMatch(trained, moved, pair))
    return max(matches, key=_preference, default=None)


def _candidates(
    dates: Sequence[dt.date], timings: Sequence[Timing], asked: TargetDate | None
) -> Iterator[tuple[Timing, Timing]]:
    """Yield each of the training's periods, beside that period in each year that may be meant."""
    for trained in timings:
        if asked:
            year = asked if isinstance(asked, int) else asked.year
            yield trained, _moved(trained, year - trained.target.year)
        else:
            for years in range(dates[0].year - trained.last.year, dates[-1].year - trained.first.year + 1):
                yield trained, _moved(trained, years)


def _moved(timing: Timing, years: int) -> Timing:
    def move(day: dt.date) -> dt.date:
        # Counting from the start of the month lets 29 February move too.
        return dt.date(day.year + years, day.month, 1) + dt.timedelta(day.day - 1)

    return Timing(first=move(timing.first), last=move(timing.last), target=move(timing.target))


def _within(dates: Sequence[dt.date], period: Timing, tolerance_days: int) -> list[dt.date]:
    """Return the dates in or near the period, in its own calendar years. Scenes on both its ends need no tolerance."""
    tolerance = dt.timedelta(0 if period.first in dates and period.last in dates else tolerance_days)
    start = max(period.first - tolerance, dt.date(period.first.year, 1, 1))
    end = min(period.last + tolerance, dt.date(period.last.year, 12, 31))
    return [day for day in dates if start <= day <= end]


def _nearest(dates: Sequence[dt.date], wanted: dt.date) -> dt.date:
    return min(dates, key=lambda day: abs(day - wanted))


def _coverage(match: _DateMatch, horizon: str) -> float:
    """Return the fraction of the training's span that the dates reach over. A forecast needs one year at most."""
    needed = (match.moved.last - match.moved.first).days
    if horizon == "long":
        needed = min(needed, 365)
    if horizon == "static" or not needed:
        return 1.0
    return min((match.dates[-1] - match.dates[0]).days / needed, 1.0)


def _preference(match: _DateMatch) -> tuple[bool, int, int]:
    """Rank a year of the training first, then the latest, then the fullest."""
    return match.moved == match.trained, match.moved.target.year, len(match.dates)


def _scenes_elsewhere(scenes: Sequence[Scene], kept: Sequence[Scene]) -> list[Scene]:
    """Return the scenes whose area none of those kept covers."""

    def is_covered(scene: Scene) -> bool:
        for other in kept:
            window = scene.grid.window_of(other.grid)
            overlap = window and window.intersection(scene.grid.window)
            if overlap and overlap.area >= _MIN_OVERLAP_FRACTION * scene.grid.window.area:
                return True
        return False

    used = {id(scene) for scene in kept}
    return [scene for scene in scenes if id(scene) not in used and not is_covered(scene)]


def _notes(
    match: _DateMatch, kept: Sequence[Scene], given: int, day: dt.date | None, description: TaskModelSpec
) -> Iterator[str]:
    target = description.target
    trained = match.trained
    is_recorded = bool(description.timings) or target.horizon == "static"
    used = sorted(_days_of(kept))
    learned = _span([trained.first, trained.last]) if is_recorded else f"dates up to {trained.last}"
    if len(kept) < given or day:
        described = f", for {day}" if day else ""
        yield (
            f"Mapped from {len(kept)} of {given} scenes ({_span(used)}){described}. The model learned from imagery of "
            f"{learned}. --dates chooses other scenes, and --target-date another day or year."
        )
    start = match.dates[0]
    end = match.dates[-1]
    misses = [(end - match.moved.last).days]
    if target.horizon == "static":
        misses = [max((match.moved.first - start).days, (end - match.moved.last).days, 0)]
    elif is_recorded and target.horizon != "long":
        misses.append((start - match.moved.first).days)
    if max(map(abs, misses)) > SEASON_DAYS:
        yield (
            f"The scenes ({_span(used)}) differ in season or span from the training's ({learned}), so the model's "
            "scores may not hold for this map."
        )
    if day and is_recorded and abs(day - match.moved.target).days > SEASON_DAYS:
        yield f"The model learned to describe {trained.target}, so its scores may not hold for the season of {day}."


def _span(dates: Sequence[dt.date]) -> str:
    return str(dates[0]) if dates[0] == dates[-1] else f"{dates[0]} to {dates[-1]}"
