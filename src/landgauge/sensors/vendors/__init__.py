"""One module reads each vendor's products. Every `ProductReader` that a module defines is registered."""

import importlib
import pkgutil

from landgauge.sensors.product import ProductReader

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
READERS = tuple(value for module in _MODULES for value in vars(module).values() if isinstance(value, ProductReader))
