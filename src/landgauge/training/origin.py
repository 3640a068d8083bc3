"""Training that starts `--from` a model: to adapt it to new ground, or to add one variable to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from landgauge.errors import LandgaugeError
from landgauge.models.calculator import Calculator
from landgauge.models.description import Description, checksum
from landgauge.models.storage import load_model
from landgauge.raster.blocks import block_ids
from landgauge.training.recipes import COMPACT, RECIPES, Recipe
from landgauge.training.target_raster import TargetRaster


@dataclass(frozen=True)
class Origin:
    path: Path
    description: Description
    target: TargetRaster | None
    """None when the model is adapted."""

    def __post_init__(self) -> None:
        if self.target and self.target.name in self.description.learned:
            raise LandgaugeError(f"{self.path} already maps {self.target.name}. Give --target another name.")
        if self.target and hasattr(nn.ModuleDict(), self.target.name):
            raise LandgaugeError(f"torch reserves the name {self.target.name}. Give --target another.")

    @property
    def keeps_features(self) -> bool:
        """Whether some head is not trained now, and would be ruined by a change in what it reads."""
        return bool(self.target or self.description.added)

    def recipe(self) -> Recipe:
        used = self.description.training["recipe"]
        preset = COMPACT if used["backbone"] == COMPACT.backbone else RECIPES[self.description.preset]
        rate = min(preset.optimisation.learning_rate, used["optimisation"]["learning_rate"])
        recipe = replace(
            preset,
            **{key: used[key] for key in ("backbone", "freeze", "crop")},
            optimisation=replace(preset.optimisation, learning_rate=rate),
            tumbling=0.0,
            loss_weights=self.description.training.get("loss_weights", used["loss_weights"]),
        )
        return replace(recipe, loss_weights={self.target.name: 1.0}) if self.target else recipe

    def record(self) -> dict[str, Any]:
        return {"from": self.path.name, "from_sha256": checksum(self.path)}

    def trained_on(self, positions: np.ndarray) -> np.ndarray:
        splits = self.description.ground_of("height")
        return np.any([np.isin(block_ids(positions, each.block_m), each.training) for each in splits], axis=0)

    def continued(self, surveyed: Description) -> Description:
        """The model to train, which has only the heads that change. Its weights fix how values are normalised."""
        old = self.description
        if self.target:
            added = surveyed.outputs[0].model_copy(update={"unit": self.target.unit, "split": surveyed.split})
            return surveyed.model_copy(update={"inputs": old.inputs, "outputs": (added,)})
        return surveyed.model_copy(
            update={
                "inputs": old.inputs.model_copy(update={"dates": surveyed.inputs.dates}),
                "outputs": tuple(output for output in old.outputs if not output.split),
                "earlier_splits": old.ground_of("height"),
            }
        )

    def network(self, description: Description) -> Calculator:
        network = Calculator(description.architecture, description.inputs, description.outputs)
        network.load_state_dict(self._network.state_dict(), strict=False)
        if self.keeps_features:
            network.freeze_features()
        return network

    def completed(self, network: Calculator, trained: Description) -> Description:
        """Give the trained network back the heads that were left alone, and describe the whole."""
        old = self.description
        kept = [output for output in old.outputs if output.name not in trained.learned]
        network.tasks.update({output.name: self._network.tasks[output.name] for output in kept})
        if self.target:
            history = old.training.get("added", {}) | {self.target.name: trained.training}
            whole = old.model_copy(update={"outputs": (*kept, *trained.outputs)})
        else:
            history, whole = (
                old.training.get("added"),
                trained.model_copy(update={"outputs": (*trained.outputs, *kept)}),
            )
        return whole.model_copy(
            update={
                "medians": old.medians | trained.medians,
                "validation": old.validation | trained.validation,
                "training": whole.training | ({"added": history} if history else {}),
            }
        )

    @cached_property
    def _network(self) -> Calculator:
        return load_model(self.path)[0]
