"""One module for each vendor. Any that defines a `READER` is registered."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from landgauge.sensors.product import Reader
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors import catalogued, sentinel2

if TYPE_CHECKING:
    from landgauge.sensors.vendors.stac_item import StacItem

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
READERS: tuple[Reader, ...] = tuple(module.READER for module in _MODULES if hasattr(module, "READER"))


def open_item(item: StacItem) -> Scene:
    """A STAC item whose files no reader knows by name."""
    if sentinel2.is_sentinel2_item(item):
        return sentinel2.open_sentinel2_item(item)
    return catalogued.open_item(item)
