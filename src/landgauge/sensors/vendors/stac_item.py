"""A STAC item whose assets have been downloaded. Nothing is ever fetched."""

import datetime as dt
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, ValidationError

from landgauge.errors import LandgaugeError
from landgauge.inputs import RASTER_SUFFIXES
from landgauge.sensors.dates import utc
from landgauge.sensors.filesystem import File
from landgauge.sensors.product import claiming, not_what_it_claims, read_bounded

_KIND = "a STAC item"


def _either(*keys: str, **limits: Any) -> Any:
    """A field that STAC versions and catalogues spell in several ways."""
    return Field(None, validation_alias=AliasChoices(*keys), **limits)


class BandFields(BaseModel):
    name: str | None = _either("eo:common_name", "common_name", "name")
    wavelength_um: FiniteFloat | None = _either("eo:center_wavelength", "center_wavelength")
    width_um: FiniteFloat | None = _either("eo:full_width_half_max", "full_width_half_max")
    scale: FiniteFloat | None = _either("raster:scale", "scale", gt=0)
    offset: FiniteFloat | None = _either("raster:offset", "offset")
    nodata: float | None = None
    unit: str | None = None


class StacAsset(BandFields):
    href: str
    roles: list[str] = []
    bands: list[BandFields] = []
    eo_bands: list[BandFields] = Field([], alias="eo:bands")
    raster_bands: list[BandFields] = Field([], alias="raster:bands")

    @property
    def file_name(self) -> str:
        return PurePosixPath(unquote(self.href.partition("?")[0]).replace("\\", "/")).name

    def band(self, position: int = 0) -> BandFields:
        """All that the asset says of one band, wherever it says it."""
        entries = [listed[position] for listed in (self.eo_bands, self.raster_bands, self.bands) if listed[position:]]
        stated = {key: value for entry in (self, *entries) for key, value in entry if value is not None}
        return BandFields.model_construct(**stated)


class Properties(BaseModel):
    datetime: str | None = None
    start_datetime: str | None = None
    platform: str | None = _either("platform", "constellation")
    product_type: str | None = _either("s2:product_type", "product:type")
    baseline: FiniteFloat | None = _either("s2:processing_baseline", "sentinel:processing_baseline")
    processing_version: str | None = _either("processing:version")
    offset_removed: bool | None = _either("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")


class _Document(BaseModel):
    id: str
    properties: Properties
    assets: dict[str, StacAsset]


@dataclass(frozen=True, eq=False)
class StacItem:
    file: File
    id: str
    properties: Properties
    acquired: dt.datetime
    rasters: dict[str, StacAsset]

    @cached_property
    def local(self) -> dict[str, File]:
        """The raster assets that are on this machine, by key."""
        return {key: file for key, asset in self.rasters.items() if (file := self._locate(key, asset))}

    def require_local(self) -> None:
        if not self.local:
            examples = ", ".join(asset.file_name for asset in list(self.rasters.values())[:3]) or "it lists none"
            raise LandgaugeError(
                f"{self.file} is a STAC item, but none of its rasters is beside it ({examples}), and landgauge "
                "does not fetch them. Download them into the item's folder under their own names."
            )

    def _locate(self, key: str, asset: StacAsset) -> File | None:
        folder, name = self.file.folder, asset.file_name
        scheme, path = urlsplit(asset.href).scheme, unquote(asset.href).replace("\\", "/")
        if len(scheme) < 2 or scheme == "file":  # one letter is a Windows drive
            path = re.sub(r"^file://(/(?=[a-zA-Z]:))?", "", path)
            stated = folder.path / path
            if found := folder.find(path) or (stated.is_file() and folder.at(stated.parent).find(stated.name)):
                return found
        by_key = key + PurePosixPath(name).suffix
        names = (f"{self.id}/{name}", f"{self.id}_{name}", name, f"{self.id}/{by_key}", f"{self.id}_{by_key}", by_key)
        return next(filter(None, map(folder.find, names)), None)


def read_item(file: File) -> StacItem | None:
    """None if the file is JSON of some other kind."""
    with claiming(file, _KIND):
        content = json.loads(read_bounded(file))
        if not (isinstance(content, dict) and content.get("type") == "Feature" and "stac_version" in content):
            return None
        try:
            document = _Document.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise not_what_it_claims(file, _KIND, f"at {'.'.join(map(str, first['loc']))}, {first['msg']}") from error
        properties = document.properties
        rasters = {
            key: asset
            for key, asset in document.assets.items()
            if asset.file_name.lower().endswith(RASTER_SUFFIXES) and urlsplit(asset.href).path
        }
        acquired = utc(properties.datetime or properties.start_datetime or "no datetime")
        return StacItem(file, document.id, properties, acquired, rasters)
