"""The whole state of a run, saved so that a killed run continues where it stopped."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from landgauge.errors import LandgaugeError
from landgauge.models.storage import save_tensors

Tensors = dict[str, torch.Tensor]


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    validation_seconds: float = 0.0
    best_score: float = math.inf
    best_step: int = 0
    stale_validations: int = 0
    plateau: dict[str, Any] = field(default_factory=dict)
    learning_rate: float = 0.0
    loading_share: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    fingerprint: str
    """Of the data and settings. A checkpoint with another one belongs to another run."""

    @staticmethod
    def path_for(model: Path) -> Path:
        return model.with_name(model.name + ".checkpoint")

    def save(self, progress: Progress, groups: dict[str, Tensors]) -> None:
        tensors = {f"{group}/{name}": value for group, members in groups.items() for name, value in members.items()}
        save_tensors(self.path, tensors, {"fingerprint": self.fingerprint, "progress": json.dumps(asdict(progress))})

    def is_resumable(self, *, overwrite: bool) -> bool:
        if not self.path.exists():
            return False
        if self._metadata().get("fingerprint") == self.fingerprint:
            return True
        if not overwrite:
            raise LandgaugeError(
                f"{self.path} is from an unfinished run with other data or settings. Repeat that run's command to "
                "finish it, or pass --overwrite to start again."
            )
        return False

    def load(self) -> tuple[Progress, dict[str, Tensors]]:
        groups: dict[str, Tensors] = {}
        for key, value in load_file(self.path).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value.clone()  # the loaded tensor maps a file that will be replaced
        return Progress(**json.loads(self._metadata()["progress"])), groups

    def _metadata(self) -> dict[str, str]:
        try:
            with safe_open(self.path, "pt") as file:
                return file.metadata() or {}
        except SafetensorError:
            return {}
