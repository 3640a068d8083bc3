"""What the user states about a scene, laid over what its files say."""

import datetime as dt
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.physics.units import Unit
from landgauge.sensors.bands import Band, common_name
from landgauge.sensors.plain import nanometres
from landgauge.sensors.scene import Scene
from landgauge.sensors.wavelengths import read_wavelengths

_SKIP = ("", "skip")  # `-` and `_` reduce to the empty name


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
    ) -> "Overrides":
        names = tuple(common_name(word) for word in parsing.words(bands or ()))
        if repeated := [name for name, uses in Counter(names).items() if uses > 1 and name not in _SKIP]:
            raise LandgaugeError(
                f"--bands names {repeated[0]} twice. Name each band once, and write - for one to skip."
            )
        scales = () if scale is None else tuple(parsing.numbers(scale, "--scale"))
        if any(value <= 0 for value in scales):
            raise LandgaugeError(f"--scale is {scale}. Give a factor above 0 with a decimal point, such as 0.0001.")
        return cls(
            names,
            () if wavelengths is None else tuple(map(nanometres, read_wavelengths(Path(wavelengths)))),
            scales,
            () if offset is None else tuple(parsing.numbers(offset, "--offset")),
            None if date is None else parsing.date(date, "--date"),
        )

    def apply(self, scene: Scene) -> Scene:
        if self == Overrides():
            return scene
        count = len(scene.bands)
        stated = {
            "--bands": self.bands,
            "--wavelengths": self.wavelengths_nm,
            "--scale": self.scale,
            "--offset": self.offset,
        }
        for option, values in stated.items():
            if len(values) not in (0, count) and not (len(values) == 1 and option in ("--scale", "--offset")):
                raise LandgaugeError(
                    f"{scene} has {count} bands, but {option} gives {len(values)}. Give one for each band, in file order."
                )
        bands = [self._restated(band, position) for position, band in enumerate(scene.bands)]
        return replace(
            scene,
            bands=tuple(band for band in bands if band.name not in _SKIP),
            unit=Unit.REFLECTANCE if self.scale and not scene.unit.is_reflectance else scene.unit,
            acquired=self.date or scene.acquired,
        )

    def _restated(self, band: Band, position: int) -> Band:
        return replace(
            band,
            name=self.bands[position] if self.bands else band.name,
            wavelength_nm=self.wavelengths_nm[position] if self.wavelengths_nm else band.wavelength_nm,
            scale=self.scale[position % len(self.scale)] if self.scale else band.scale,
            offset=self.offset[position % len(self.offset)] if self.offset else band.offset,
        )
