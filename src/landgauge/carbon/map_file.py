"""A finished map, opened for reporting: its bands by name, and what its metadata says of their origin."""

import datetime as dt
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from landgauge.carbon.fitted_allometry import FittedAllometry
from landgauge.errors import LandgaugeError
from landgauge.models.spec import Uncertainty
from landgauge.physics.allometry import CARBON_FRACTION
from landgauge.physics.variables import CLEAR_COUNT, INDICES, STRUCTURE, UNCERTAINTY, VARIABLES
from landgauge.raster.file import RasterFile, require_georeferencing
from landgauge.raster.geotiff import decoded_tag
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import resample


class MapFile:
    """A map that `map` wrote, or any raster whose bands are named as its are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = RasterFile(path)
        header = self.file.header
        require_georeferencing(header.grid, path)
        self.grid = header.grid
        self.bands = {band.description.lower(): band for band in header.bands if band.description}
        self.tags = {key: decoded_tag(value) for key, value in header.tags.items()}
        if "task" in self.tags:
            raise LandgaugeError(f"{path} is a task's map, with no carbon. Give a map made from heights.")
        if not (self.bands.keys() & VARIABLES.keys() or "landgauge_version" in self.tags):
            raise LandgaugeError(f"{path} has no band named carbon, height or ndvi. Give a map from `landgauge map`.")
        try:
            self._parse_tags()
        except (ValidationError, KeyError, TypeError, ValueError) as error:
            raise LandgaugeError(
                f"The metadata of {path} is damaged. Make the map again with `landgauge map`."
            ) from error

    def _parse_tags(self) -> None:
        self.coefficients = TypeAdapter(dict[str, Any]).validate_python(self.tags.get("coefficients", {}))
        self.carbon_fraction = float(self.coefficients.get("carbon_fraction", CARBON_FRACTION))
        fitted = self.coefficients.get("fitted")
        self.fitted = FittedAllometry.model_validate(fitted) if fitted else None
        errors = self.tags.get("model_uncertainty")
        self.uncertainty = Uncertainty.model_validate({"familiarity": None, **errors}) if errors else None
        # Maps from before heights were bounded have no ceiling.
        self.ceiling_m = float(self.tags["model_ceiling_m"]) if "model_ceiling_m" in self.tags else None
        scenes = self.tags.get("scenes", [])
        self.scenes = sorted(f"{scene['name']} {scene['date'] or ''}".strip() for scene in scenes)
        # These tell one image from another, whatever its file is called.
        self.scene_ids = sorted(f"{scene['date']} {scene['bounds']} {scene['typical_value']}" for scene in scenes)
        days = [self.tags["heights_date"]] if "heights_date" in self.tags else [scene["date"] for scene in scenes]
        self.dates = sorted(dt.date.fromisoformat(day) for day in days if day)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def indices(self) -> list[str]:
        """The names of the bands that are indices, built in or the user's own."""
        others = {variable.name for variable in (*STRUCTURE, *UNCERTAINTY, CLEAR_COUNT)}
        built_in = {variable.name for variable in INDICES}
        return [
            name for name in self.bands if name in built_in or (name not in others and f"formula_{name}" in self.tags)
        ]

    @property
    def has_biomass(self) -> bool:
        """Whether the map has biomass, or carbon from which it follows."""
        return bool({"agb", "carbon"} & self.bands.keys())

    def read(self, names: Sequence[str], grid: Grid) -> dict[str, np.ndarray]:
        """Return those of the named bands that the map has, on any grid. Either of `agb` and `carbon` gives both."""
        names = [name for name in dict.fromkeys(names) if name in self.bands]
        values = resample(partial(self._read, names), len(names), self.grid, grid)
        layers = dict(zip(names, values, strict=True))
        if "carbon" in layers and "agb" not in layers:
            layers["agb"] = layers["carbon"] / self.carbon_fraction
        if "agb" in layers and "carbon" not in layers:
            layers["carbon"] = layers["agb"] * self.carbon_fraction
        return layers

    def _read(self, names: Sequence[str], window: PixelWindow) -> np.ndarray:
        bands = [self.bands[name] for name in names]
        values = self.file.read_values([band.index for band in bands], window)
        for layer, band in zip(values, bands, strict=True):
            if (band.scale, band.offset) != (1, 0):
                layer[:] = layer * band.scale + band.offset
        return values
