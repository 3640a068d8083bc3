"""The day on which a raster was taken, from its tags or its name."""

import datetime as dt
import re
from collections.abc import Mapping
from contextlib import suppress

# TIFFTAG_DATETIME is absent on purpose: it says when the file was written.
_DATE_TAGS = ("acquisition_date", "date_acquired", "acquisitiondatetime", "sensing_time", "datetime", "date")
_CALENDAR = re.compile(r"(?<!\d)((?:19[7-9]|20\d)\d)([-_./:]?)(\d\d)\2(\d\d)(?=\d{6}(?!\d)|(?!\d))")


def date_in_text(text: str) -> dt.date | None:
    """The first date written year first. Day-first and month-first spellings are ambiguous, and ignored."""
    for year, _, month, day in _CALENDAR.findall(text):
        with suppress(ValueError):
            return dt.date(int(year), int(month), int(day))
    return None


def find_date(name: str, tags: Mapping[str, str]) -> dt.date | None:
    lowered = {key.lower(): value for key, value in tags.items()}
    texts = [*(lowered[key] for key in _DATE_TAGS if key in lowered), name]
    return next(filter(None, map(date_in_text, texts)), None)
