"""What the user states about a scene, laid over what its files say."""

import datetime as dt
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.options.groups import SceneOptions
from landgauge.physics.variables import Unit
from landgauge.sensors.conventions import GUESSED_BANDS, GUESSED_SCALING, interpret
from landgauge.sensors.quality import MASK_BANDS, QualityBand
from landgauge.sensors.scene import BROAD_BANDS_NM, Band, Scene, common_name
from landgauge.sensors.wavelengths import read_wavelengths

_SKIP = ("", "skip")  # `-` and `_` reduce to the empty name
_MAX_OFFSET = 10  # reflectance runs from 0 to 1, so a larger offset was meant in stored numbers


@dataclass(frozen=True)
class Overrides:
    bands: tuple[str, ...] = ()
    wavelengths_nm: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    offset: tuple[float, ...] = ()
    date: dt.date | None = None

    @classmethod
    def parse(cls, options: SceneOptions, *old: object) -> Overrides:
        """Check the options, and turn their loose values into exact ones."""
        if old:
            options = SceneOptions(**dict(zip(("bands", "wavelengths", "scale", "offset", "date"), (options, *old))))  # noqa: B905
        bands, wavelengths, scale, offset, date = (
            options.bands,
            options.wavelengths,
            options.scale,
            options.offset,
            options.date,
        )
        names = tuple(common_name(label) for label in parsing.words(bands or ()))
        if repeated := [name for name, uses in Counter(names).items() if uses > 1 and name not in _SKIP]:
            raise LandgaugeError(
                f"--bands names {repeated[0]} twice. Name each band once, and write - for one to skip."
            )
        scales = () if scale is None else tuple(parsing.numbers(scale, "--scale"))
        if any(value <= 0 for value in scales):
            raise LandgaugeError(f"--scale is {scale}. Give a factor above 0 with a decimal point, such as 0.0001.")
        return cls(
            names,
            () if wavelengths is None else tuple(read_wavelengths(Path(wavelengths).expanduser())),
            scales,
            () if offset is None else tuple(parsing.numbers(offset, "--offset")),
            None if date is None else parsing.date(date, "--date"),
        )

    def apply(self, scene: Scene) -> Scene:
        if self == Overrides():
            return scene
        _require_no_reordering(scene, self.bands)
        _require_no_colour_for_a_mask(scene, self.bands)
        names = _per_band(scene, "--bands", self.bands)
        wavelengths = _per_band(scene, "--wavelengths", self.wavelengths_nm)
        scales = _per_band(scene, "--scale", self.scale, one_for_all=True)
        offsets = _per_band(scene, "--offset", self.offset, one_for_all=True)
        bands = [
            replace(
                band,
                name=names.get(band, band.name),
                wavelength_nm=wavelengths.get(band, _kept_wavelength(band, names)),
                scale=scales.get(band, band.scale),
                offset=offsets.get(band, band.offset),
            )
            for band in scene.bands
        ]
        bands = [band for band in bands if band.name not in _SKIP]
        if not bands:
            raise LandgaugeError(f"--bands skips every band of {scene}. Name at least one.")
        unit = Unit.REFLECTANCE if self.scale and not scene.unit.is_reflectance else scene.unit
        if self.offset and unit.is_reflectance and abs(bands[0].offset) >= _MAX_OFFSET:
            raise LandgaugeError(
                f"--offset {bands[0].offset:g} is added after scaling, so it must be a reflectance. "
                f"For {scene}, that many stored numbers are --offset {bands[0].offset * bands[0].scale:g}."
            )
        stated = replace(
            scene,
            bands=tuple(bands),
            unit=unit,
            acquired=self.date or scene.acquired,
            named_day=None if self.date else scene.named_day,
            detectors=() if self.bands else scene.detectors,
            missing_files=tuple(entry for entry in scene.missing_files if entry[0] not in self.bands),
        )
        if self.bands:
            notes = tuple(note for note in scene.notes if not note.startswith(GUESSED_BANDS))
            stated = interpret(replace(stated, notes=notes, naming_hint=""))
            # The stated names may imply an offset, which must not replace a stated one.
            kept = {(band.file, band.index): offset for band, offset in offsets.items()}
            bands = [replace(band, offset=kept.get((band.file, band.index), band.offset)) for band in stated.bands]
            stated = replace(stated, bands=tuple(bands))
        if self.scale or self.offset:
            stated = self._with_stated_scaling(stated, replaces=scene.unit.is_reflectance)
        return stated

    def _with_stated_scaling(self, scene: Scene, *, replaces: bool) -> Scene:
        """Drop what was guessed or asked about the scale, now that the user has stated it."""
        notes = [note for note in scene.notes if not note.startswith(GUESSED_SCALING)]
        if replaces:
            first = scene.bands[0]
            notes.append(f"The options replace the scene's own calibration: x {first.scale:g} + {first.offset:g}.")
        question = ""
        if scene.scaling_question and not self.offset:
            if scene.needs_offset:
                question = scene.scaling_question
            else:
                notes.append("The numbers are high enough to include an offset. If they do, pass --offset too.")
        if any(self.offset) and not scene.unit.is_reflectance:
            question = f"--offset is added after scaling, and {scene} has no scale. Pass --scale too."
        return replace(scene, notes=tuple(notes), vendor_calibrated=False, scaling_question=question)


def _require_no_reordering(scene: Scene, names: tuple[str, ...]) -> None:
    """Bands in separate files have no evident order, so the same names in another order are a misunderstanding."""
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
    """A band that the user corrects from red to blue must not keep red's wavelength."""
    renamed = band.name in BROAD_BANDS_NM and names.get(band, band.name) != band.name
    return None if renamed else band.wavelength_nm
