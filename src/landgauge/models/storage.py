"""Models and checkpoints as safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from landgauge.errors import LandgaugeError
from landgauge.models.calculator import Calculator
from landgauge.models.description import METADATA_KEY, Description, read_description
from landgauge.outputs import atomic


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(save({name: value.cpu().contiguous() for name, value in tensors.items()}, metadata))


def save_model(path: Path, network: Calculator, description: Description) -> None:
    save_tensors(path, network.state_dict(), {METADATA_KEY: description.model_dump_json()})


def load_model(path: Path) -> tuple[Calculator, Description]:
    """The file holds the backbone too, so nothing is downloaded."""
    description = read_description(path)
    network = Calculator(description.architecture, description.inputs, description.outputs)
    try:
        network.load_state_dict(load_file(path))
    except RuntimeError as error:
        raise LandgaugeError(
            f"The weights in {path} do not fit its {description.architecture.backbone} network. Install timm "
            f"{description.training.get('timm')}, which trained it, or copy the file again."
        ) from error
    return network.eval(), description
