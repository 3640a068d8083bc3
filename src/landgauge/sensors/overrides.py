"""What the user states about a scene, laid over what its files say: band names, wavelengths, scaling and date.

The wavelengths come in a file, which may be a list, an ENVI header, or a table with or without headings.
"""

import csv
import datetime as dt
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from pathlib import Path

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.inputs import decode
from landgauge.options.groups import SceneOptions
from landgauge.physics.variables import Unit
from landgauge.sensors.conventions import GUESSED_BANDS, GUESSED_SCALING, LEVEL1_COUNTS, UNKNOWN_MASK, interpret
from landgauge.sensors.plain import nanometres
from landgauge.sensors.quality import MASK_BANDS, QualityBand
from landgauge.sensors.scene import BROAD_BANDS_NM, Band, Scene, common_name
from landgauge.tables import Row, normalise_heading, readings, split_records

_SKIP = ("", "skip")  # `-` and `_` reduce to the empty name
_MAX_OFFSET = 10  # reflectance runs from 0 to 1, so a larger offset was meant in stored numbers

MAX_WAVELENGTHS_BYTES = 1_000_000
_LIGHT_NM = (200, 20_000)
_REFLECTED_LIGHT_NM = (300, 3000)
_MAX_HEADERS_TRIED = 10
_WAVELENGTH_WORD = (
    r"wave ?lengths?|wvl|wl|lambda|cent(?:re|er|ral)|nm|[uμ]m|nanomet(?:re|er)s?|micro(?:met(?:re|er)|n)s?"
)
_OTHER_QUANTITY = r"fwhm|\w*width|min|max|start|end|uncertainty|error|esun|irradiance|resolution"
_BRACKETED_LIST = re.compile(r"(?:\A\s*|^[ \t]*wavelength\s*=\s*)[{[]([^]}]*)", re.I | re.M)  # JSON, or ENVI
_SPACE_BEFORE_UNIT = re.compile(r"(?<! ) +(?=[(\[]|(?<=\d )(nm|[uμ]m)\b)")


@dataclass(frozen=True)
class Overrides:
    """The exact values of the options that describe a scene. An empty one states nothing."""

    bands: tuple[str, ...] = ()
    wavelengths_nm: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    offset: tuple[float, ...] = ()
    date: dt.date | None = None

    @classmethod
    def parse(cls, options: SceneOptions) -> Overrides:
        """Check the options, and turn their loose values into exact ones."""
        names = tuple(common_name(label) for label in parsing.words(options.bands or ()))
        repeated = [name for name, uses in Counter(names).items() if uses > 1 and name not in _SKIP]
        if repeated:
            raise LandgaugeError(
                f"--bands names {repeated[0]} twice. Name each band once, and write - for one to skip."
            )
        scales = () if options.scale is None else tuple(parsing.numbers(options.scale, "--scale"))
        if any(scale <= 0 for scale in scales):
            raise LandgaugeError(
                f"--scale is {options.scale}. Give a factor above 0 with a decimal point, such as 0.0001."
            )
        wavelengths = [] if options.wavelengths is None else read_wavelengths(Path(options.wavelengths).expanduser())
        offsets = () if options.offset is None else tuple(parsing.numbers(options.offset, "--offset"))
        date = None if options.date is None else parsing.date(options.date, "--date")
        return cls(names, tuple(wavelengths), scales, offsets, date)

    def apply(self, scene: Scene) -> Scene:
        """Return the scene as the options describe it. What they state replaces what was read or guessed."""
        if self == Overrides():
            return scene
        _require_no_reordering(scene, self.bands)
        _require_no_colour_for_a_mask(scene, self.bands)
        bands = self._bands_of(scene)
        unit = Unit.REFLECTANCE if self.scale and not scene.unit.is_reflectance else scene.unit
        if self.offset and unit.is_reflectance and abs(bands[0].offset) >= _MAX_OFFSET:
            raise LandgaugeError(
                f"--offset {bands[0].offset:g} is added after scaling, so it must be a reflectance. "
                f"For {scene}, that many stored numbers are --offset {bands[0].offset * bands[0].scale:g}."
            )
        result = replace(scene, bands=bands, unit=unit)
        if self.date:
            result = replace(result, acquired=self.date, named_day=None)
        if self.bands:
            result = self._with_meaning_of_names(result)
        if self.scale or self.offset:
            result = self._with_scaling_settled(result, replaces=scene.unit.is_reflectance)
        return result

    def _bands_of(self, scene: Scene) -> tuple[Band, ...]:
        """Return the bands that are not skipped, with their stated names, wavelengths, scales and offsets."""
        names = _per_band(scene, "--bands", self.bands)
        wavelengths = _per_band(scene, "--wavelengths", self.wavelengths_nm)
        scales = _per_band(scene, "--scale", self.scale, one_for_all=True)
        offsets = _per_band(scene, "--offset", self.offset, one_for_all=True)
        bands = tuple(
            replace(
                band,
                name=names.get(band, band.name),
                wavelength_nm=wavelengths.get(band, _kept_wavelength(band, names)),
                scale=scales.get(band, band.scale),
                offset=offsets.get(band, band.offset),
            )
            for band in scene.bands
            if names.get(band, band.name) not in _SKIP
        )
        if not bands:
            raise LandgaugeError(f"--bands skips every band of {scene}. Name at least one.")
        return bands

    def _with_meaning_of_names(self, scene: Scene) -> Scene:
        """Withdraw what was guessed of the bands, and let the stated names mean what a file's descriptions do."""
        notes = tuple(note for note in scene.notes if not note.startswith((GUESSED_BANDS, UNKNOWN_MASK)))
        missing_files = tuple(entry for entry in scene.missing_files if entry[0] not in self.bands)
        named = interpret(replace(scene, notes=notes, naming_hint="", detectors=(), missing_files=missing_files))
        if not self.offset:
            return named
        # The names may imply an offset, which must not replace a stated one.
        offsets = {(band.file, band.index): band.offset for band in scene.bands}
        return replace(named, bands=tuple(replace(band, offset=offsets[band.file, band.index]) for band in named.bands))

    def _with_scaling_settled(self, scene: Scene, *, replaces: bool) -> Scene:
        """Drop what was guessed or asked about the scale, now that the user has stated it."""
        notes = [note for note in scene.notes if not note.startswith(GUESSED_SCALING)]
        if replaces:
            first = scene.bands[0]
            notes.append(f"The options replace the scene's own calibration: x {first.scale:g} + {first.offset:g}.")
        question = ""
        if LEVEL1_COUNTS in notes:
            notes.remove(LEVEL1_COUNTS)
            question = "" if self.offset else f"{scene} has a scale and no offset. {LEVEL1_COUNTS}"
        if scene.scaling_question and not self.offset:
            if scene.needs_offset:
                question = scene.scaling_question
            else:
                notes.append("The numbers are high enough to include an offset. If they do, pass --offset too.")
        if any(self.offset) and not scene.unit.is_reflectance:
            question = f"--offset is added after scaling, and {scene} has no scale. Pass --scale too."
        return replace(scene, notes=tuple(notes), vendor_calibrated=False, scaling_question=question)


def _require_no_reordering(scene: Scene, names: tuple[str, ...]) -> None:
    """Refuse the names that separate files already have, in another order. Such files have no evident order."""
    own = [band.name for band in scene.bands]
    is_separate = len({band.file for band in scene.bands}) == len(own)
    if is_separate and not scene.vendor_calibrated and list(names) != own and sorted(names) == sorted(own):
        raise LandgaugeError(
            f"The files of {scene} already name its bands {', '.join(own)}, and --bands would swap them. "
            "Leave --bands out, or rename the files if they are wrong."
        )


def _require_no_colour_for_a_mask(scene: Scene, names: tuple[str, ...]) -> None:
    file = scene.bands[0].file
    if len(names) <= len(scene.bands) or len(names) != len(file.header.bands):
        return
    for layer in scene.quality:
        if isinstance(layer, QualityBand) and layer.file is file and names[layer.index - 1] in BROAD_BANDS_NM:
            kind = "transparency (alpha)" if (layer.missing, layer.cloud) == MASK_BANDS["alpha"] else "quality flags"
            raise LandgaugeError(
                f"Band {layer.index} of {scene} holds {kind}, not {names[layer.index - 1]}. Write - for it in --bands."
            )


def _per_band[Value](
    scene: Scene, option: str, values: tuple[Value, ...], *, one_for_all: bool = False
) -> dict[Band, Value]:
    """Match an option's values to the bands, which it may count with or without the file's masks."""
    if not values or (one_for_all and len(values) == 1):
        return dict(zip(scene.bands, values * len(scene.bands), strict=False))
    if len(values) == len(scene.bands):
        return dict(zip(scene.bands, values, strict=True))
    files = {band.file for band in scene.bands}
    if len(files) == 1 and len(values) == len(files.pop().header.bands):  # counting its alpha or bad bands
        return {band: values[band.index - 1] for band in scene.bands}
    raise LandgaugeError(
        f"{scene} has {len(scene.bands)} bands, but {option} gives {len(values)}. "
        "Give one for each band, in file order."
    )


def _kept_wavelength(band: Band, names: dict[Band, str]) -> float | None:
    """Return the wavelength that a band keeps. One that the user corrects from red to blue loses it."""
    renamed = band.name in BROAD_BANDS_NM and names.get(band, band.name) != band.name
    return None if renamed else band.wavelength_nm


def read_wavelengths(path: Path) -> list[float]:
    """Return the band centres that a file lists, in nanometres and in the order of the bands."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_WAVELENGTHS_BYTES + 1)
        if len(content) > MAX_WAVELENGTHS_BYTES:
            raise ValueError(f"it has over {MAX_WAVELENGTHS_BYTES:,} bytes")
        rows = _split(unicodedata.normalize("NFKC", decode(content)))
        wavelengths = [nanometres(value) for value in _wavelength_values(rows)]
        for wavelength in wavelengths:
            if not _LIGHT_NM[0] <= wavelength <= _LIGHT_NM[1]:
                raise ValueError(f"{wavelength:g} nm is not a wavelength of light")
    except (OSError, ValueError, csv.Error) as error:
        raise LandgaugeError(
            f"Cannot read wavelengths from {path}: {getattr(error, 'strerror', error)}. Save text with one "
            "wavelength on each line, or a table with one column headed wavelength."
        ) from error
    return wavelengths


def _split(text: str) -> list[Row]:
    """Split text into rows, without blank lines and comments. With no sure header, the numbers show the separator."""
    if listed := _BRACKETED_LIST.search(text):
        return [Row("line 1", [*listed[1].replace(",", " ").split()])]
    lines = [_SPACE_BEFORE_UNIT.sub("", line) for line in text.splitlines()]
    numeric = [line for line in lines if re.search(r"\d", line)]
    common = [mark for mark in "\t;|, " if 2 * sum(mark in line.strip(" ") for line in numeric) > len(numeric)]
    separator = common[0] if common else "\t"
    heading = next((line for line in lines if _is_only_heading(line)), None)
    if heading and len(numeric) > 1 and separator in ", " and separator not in heading.strip():
        separator = "\t"  # one column, so its commas and spaces are inside the numbers
    rows = split_records("\n".join(line.strip("# ") for line in lines), separator)
    comments = {f"line {number}" for number, line in enumerate(lines, 1) if line.startswith("#")}
    return [row for row in rows if any(row.cells) and not (row.place in comments and _has_number(row))]


def _wavelength_values(rows: list[Row]) -> list[float]:
    """Return the numbers of the only row that has any, or else those of the column of wavelengths."""
    numeric = [row for row in rows if _has_number(row)]
    if not numeric:
        raise ValueError("it holds no numbers")
    rows = rows[: rows.index(numeric[-1]) + 1]  # without a footer
    header = _find_header(rows)
    if len(numeric) == 1 and not (header and len(header.cells) > 1):
        return [_required_number(numeric[0], column) for column, cell in enumerate(numeric[0].cells) if cell]
    if header:
        column = _headed_column(header)
        body = [row for row in rows[rows.index(header) :] if row.cells != header.cells and not _is_units(row)]
    else:
        column = _likely_column([row for row in numeric if len(row.cells) == len(numeric[-1].cells)])
        body = list(dropwhile(lambda row: _number(row, column) is None, rows))
    if column and _counts_bands(body, 0):
        body.sort(key=lambda row: _required_number(row, 0))
    return [_required_number(row, column) for row in body]


def _find_header(rows: list[Row]) -> Row | None:
    """Return the row that heads a column of wavelengths, as opposed to a title that mentions them."""
    headed = (position for position, row in enumerate(rows) if not _has_number(row) and _headed_columns(row))
    for position in islice(headed, _MAX_HEADERS_TRIED):
        column = _headed_columns(rows[position])[0]
        below = [row for row in rows[position + 1 :] if not _is_units(row)]
        is_title = not _has_number(below[0]) and _headed_columns(below[0])
        if not is_title and any(_is_reflected_light(_number(row, column)) for row in below):
            return rows[position]
    return None


def _headed_columns(row: Row) -> list[int]:
    headings = [_heading_words(str(cell)) for cell in row.cells]
    return [
        column
        for column, words in enumerate(headings)
        if re.search(rf"\b({_WAVELENGTH_WORD})\b", words) and not re.search(rf"\b({_OTHER_QUANTITY})\b", words)
    ]


def _headed_column(header: Row) -> int:
    columns = _headed_columns(header)
    best = [column for column in columns if _is_only_heading(header.text(column))] or columns
    if len(best) > 1:
        raise ValueError(f"{' and '.join(map(header.text, best))} could each be the wavelength")
    return best[0]


def _likely_column(rows: list[Row]) -> int:
    """Return the one column of a table with no header whose numbers could be wavelengths."""
    width = len(rows[0].cells)
    if width == 1:
        return 0
    if width == 2 and all((row.text(0) + row.text(1)).isdigit() for row in rows) and not _counts_bands(rows, 0):
        raise ValueError(f"{rows[0].place} is either two numbers or one with a decimal comma")
    columns = []
    for column in range(width):
        likely = sum(_is_reflected_light(_number(row, column)) for row in rows)
        if 2 * likely > len(rows) and not _counts_bands(rows, column):
            columns.append(column)
    if len(columns) != 1:
        raise ValueError(f"{len(columns)} of its {width} columns could be the wavelength, and no header says which")
    return columns[0]


def _counts_bands(rows: list[Row], column: int) -> bool:
    numbers = {_number(row, column) for row in rows}
    return any(numbers == set(range(first, first + len(rows))) for first in (0, 1))


def _is_reflected_light(number: float | None) -> bool:
    return number is not None and _REFLECTED_LIGHT_NM[0] <= nanometres(number) <= _REFLECTED_LIGHT_NM[1]


def _is_only_heading(text: str) -> bool:
    return bool(re.fullmatch(rf"(band )?({_WAVELENGTH_WORD})( (in )?({_WAVELENGTH_WORD}))*", _heading_words(text)))


def _is_units(row: Row) -> bool:
    return all(_heading_words(str(cell)) in ("", "nm", "um", "μm") for cell in row.cells)


def _heading_words(text: str) -> str:
    return normalise_heading(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text))


def _has_number(row: Row) -> bool:
    return any(_number(row, column) is not None for column in range(len(row.cells)))


def _number(row: Row, column: int) -> float | None:
    """Read a cell. `1,650` needs no decision: as 1650 nm and as 1.650 micrometres it is the same wavelength."""
    found = readings(re.sub(r"(?<=\d) ?(nm|[uμ]m)$", "", row.text(column)))
    return min((number for number in found.values() if number >= 0), default=None)


def _required_number(row: Row, column: int) -> float:
    number = _number(row, column)
    if number is None:
        raise ValueError(f"{row.place} has {row.text(column)[:30]!r} for a wavelength")
    return number
