"""Measure land from satellite imagery.

The names in `__init__.pyi` load on first use, so that importing the package costs little and torch loads only for a
model.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
