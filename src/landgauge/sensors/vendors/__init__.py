"""One module for each vendor. Any that defines a `READER` is registered."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from landgauge.sensors.product import Reader
from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors import catalogued, sentinel2_item

if TYPE_CHECKING:
    from landgauge.sensors.stac import Item

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
READERS: tuple[Reader, ...] = tuple(module.READER for module in _MODULES if hasattr(module, "READER"))


def open_item(item: Item) -> Scene:
    """A STAC item whose files no reader knows by name."""
    return (sentinel2_item if sentinel2_item.describes(item) else catalogued).open_item(item)
