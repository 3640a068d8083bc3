"""When a raster was taken, from its tags or its name."""

import datetime as dt
import re
from collections.abc import Mapping
from contextlib import suppress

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


def utc(timestamp: str) -> dt.datetime:
    """An ISO timestamp, taken as UTC where it names no zone."""
    time = dt.datetime.fromisoformat(timestamp.strip().upper())
    return time.astimezone(dt.UTC) if time.tzinfo else time.replace(tzinfo=dt.UTC)


def date_in_text(text: str) -> dt.date | None:
    """The first date written year first. Day-first and month-first spellings are ambiguous, and ignored."""
    for year, _, month, day in _CALENDAR.findall(text):
        with suppress(ValueError):
            return dt.date(int(year), int(month), int(day))
    ordinal = _ORDINAL.search(text)
    stamp = time_as(ordinal[1], "%Y%j") if ordinal else None
    return stamp.date() if stamp else None


def time_as(text: str, layout: str) -> dt.datetime | None:
    """A UTC time in a `strptime` layout; None if the text does not fit it."""
    try:
        return dt.datetime.strptime(text, layout).replace(tzinfo=dt.UTC)
    except ValueError:
        return None


def find_date(name: str, tags: Mapping[str, str]) -> dt.date | None:
    lowered = {key.lower(): value for key, value in tags.items()}
    for text in (lowered[key] for key in _DATE_TAGS if key in lowered):
        with suppress(ValueError, OverflowError):
            if ":" in text:
                return utc(text)
        if day := date_in_text(text):
            return day
    return date_in_text(name)
