"""What the user states about a scene, laid over what its files say."""

import datetime as dt
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.physics.units import Unit
from landgauge.sensors.bands import BROAD_BANDS_NM, Band
from landgauge.sensors.plain import common_names
from landgauge.sensors.scene import Scene
from landgauge.sensors.wavelengths import read_wavelengths

_SKIP = ("", "skip")  # `-` and `_` reduce to the empty name
_LARGEST_OFFSET = 10  # reflectance runs from 0 to 1, so a larger offset was meant in stored numbers


@dataclass(frozen=True)
class Overrides:
    bands: tuple[str, ...] = ()
    wavelengths_nm: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    offset: tuple[float, ...] = ()
    date: dt.date | None = None

    @classmethod
    def parse(
        cls,
        bands: parsing.SomeWords | None = None,
        wavelengths: parsing.SomePath | None = None,
        scale: parsing.SomeNumbers | None = None,
        offset: parsing.SomeNumbers | None = None,
        date: parsing.SomeDate | None = None,
    ) -> Overrides:
        names = tuple(common_names(parsing.words(bands or ())))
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
        if all(band.name in _SKIP for band in bands):
            raise LandgaugeError(f"--bands skips every band of {scene}. Name at least one.")
        unit = Unit.REFLECTANCE if self.scale and not scene.unit.is_reflectance else scene.unit
        if self.offset and unit.is_reflectance and abs(bands[0].offset) >= _LARGEST_OFFSET:
            raise LandgaugeError(
                f"--offset {bands[0].offset:g} is added after scaling, so it must be a reflectance. "
                f"For {scene}, that many stored numbers are --offset {bands[0].offset * bands[0].scale:g}."
            )
        replaced = scene.unit.is_reflectance and (self.scale or self.offset)
        note = f"The options replace the scene's own calibration: x {bands[0].scale:g} + {bands[0].offset:g}."
        return replace(
            scene,
            bands=tuple(band for band in bands if band.name not in _SKIP),
            unit=unit,
            acquired=self.date or scene.acquired,
            named_day=None if self.date else scene.named_day,
            detectors=() if self.bands else scene.detectors,
            notes=(*scene.notes, note) if replaced else scene.notes,
            missing_files=tuple(entry for entry in scene.missing_files if entry[0] not in self.bands),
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
