"""When a raster was taken, from its tags or its name."""

import datetime as dt
import math
import re
from collections.abc import Mapping
from contextlib import suppress

from landgauge.raster.file import SOURCE_NAME_TAG

# TIFFTAG_DATETIME is absent on purpose: it says when the file was written.
_DATE_TAGS = (
    "acquisition_time",
    "acquisition_date",
    "date_acquired",
    "acquisitiondatetime",
    "sensing_time",
    "datetime",
    "date",
)
_CALENDAR = re.compile(r"(?<!\d)((?:19[7-9]|20\d)\d)([-_./:]?)(\d\d)\2(\d\d)(?=\d{6}(?!\d)|(?!\d))")
# Seven bare digits are as likely a northing, so a year and its day need the mark that MODIS or AppEEARS gives them.
_ORDINAL = re.compile(r"(?:\.A|doy)((?:19[7-9]|20\d)\d[0-3]\d\d)(?!\d)")
_YEAR = re.compile(r"(?<!\d)(?:19[7-9]\d|20[0-3]\d)(?!\d)")
_NOT_BEFORE_YEAR = re.compile(
    r"((?<![a-z])([xrcnsew]|x\d+[-_]?y|(row|col|tile|chip|patch|id|epsg)[-_]?)|\dx)$", re.IGNORECASE
)
_NOT_AFTER_YEAR = re.compile(r"(c?m|km|ft|px|ha)(?![a-z])|x\d", re.IGNORECASE)
_NUMBER_BEFORE = re.compile(r"(?<![a-zA-Z\d])(\d{1,7})[-_]$")
_NUMBER_AFTER = re.compile(r"^[-_](\d{1,7})(?![a-zA-Z\d])")
_MIN_TILE_SIZE = 32


def utc(timestamp: str) -> dt.datetime:
    """Parse an ISO timestamp, which is taken as UTC if it names no zone."""
    time = dt.datetime.fromisoformat(timestamp.strip().upper())
    return time.astimezone(dt.UTC) if time.tzinfo else time.replace(tzinfo=dt.UTC)


def dates_in_text(text: str) -> list[dt.date]:
    """Return the dates written year first. Day-first and month-first spellings are ambiguous, and ignored."""
    dates = []
    for year, _, month, day in _CALENDAR.findall(text):
        with suppress(ValueError):
            dates.append(dt.date(int(year), int(month), int(day)))
    stamps = (time_as(ordinal, "%Y%j") for ordinal in _ORDINAL.findall(text))
    return dates or [stamp.date() for stamp in stamps if stamp]


def date_in_text(text: str) -> dt.date | None:
    """Return the first of `dates_in_text`."""
    return next(iter(dates_in_text(text)), None)


def years_in_text(text: str) -> list[int]:
    """Return the years in a name, in order, without the numbers that are sizes, codes or a tile's position."""
    years = set()
    for found in _YEAR.finditer(text):
        before = text[: found.start()]
        after = text[found.end() :]
        if _NOT_BEFORE_YEAR.search(before) or _NOT_AFTER_YEAR.match(after):
            continue
        neighbours = [*_NUMBER_BEFORE.findall(before), *_NUMBER_AFTER.findall(after)]
        if not any(_are_offsets(int(found[0]), int(number)) for number in neighbours):
            years.add(int(found[0]))
    return sorted(years)


def _are_offsets(number: int, neighbour: int) -> bool:
    """Return whether two numbers look like a tile's row and column in pixels, as in `mask_0_2000`."""
    if neighbour in (0, number):
        return number % 100 == 0
    return not _YEAR.fullmatch(str(neighbour)) and math.gcd(number, neighbour) >= _MIN_TILE_SIZE


def time_as(text: str, layout: str) -> dt.datetime | None:
    """Parse a UTC time in a `strptime` layout, or return None if the text does not fit it."""
    try:
        return dt.datetime.strptime(text, layout).replace(tzinfo=dt.UTC)
    except ValueError:
        return None


def find_date(name: str, tags: Mapping[str, str]) -> dt.date | None:
    """Return the date or time in a raster's acquisition tags, or else the date in its name."""
    lowered = {key.lower(): value for key, value in tags.items()}
    for text in (lowered[key] for key in _DATE_TAGS if key in lowered):
        with suppress(ValueError, OverflowError):
            if ":" in text:
                return utc(text)
        if day := date_in_text(text):
            return day
    return date_in_text(name) or date_in_text(tags.get(SOURCE_NAME_TAG, ""))
