"""Measure land from satellite imagery.

Names load on first use, so that importing the package costs nothing and torch loads only for a model.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "calibrate": "api.calibrate",
    "report": "api.report",
    "demo": "api.demo",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "info": "api.info",
    "map": "api.map",
    "pairs": "api.pairs",
    "train": "api.train",
    **{name: f"api.{name}" for name in ("download", "ingest", "task", "audit", "pretrain", "benchmark")},
    "Archive": "archive.archive",
    **dict.fromkeys(("ArchiveDataset", "TaskDataset"), "training.datasets"),
    "Task": "tasks.task",
    "open_scene": "sensors.opening",
    "Scene": "sensors.scene",
    "LandgaugeError": "errors",
    "Allometry": "physics.allometry",
    **dict.fromkeys(("ndvi", "gndvi", "savi", "evi", "ndwi"), "physics.indices"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'landgauge' has no attribute {name!r}")
    return getattr(import_module(f"landgauge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
