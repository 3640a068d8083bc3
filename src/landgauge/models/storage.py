"""Models and checkpoints as safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import nn

from landgauge.errors import LandgaugeError
from landgauge.models.calculator import Calculator
from landgauge.models.description import METADATA_KEY, Description, read_description
from landgauge.models.records import Record
from landgauge.models.series import Forecaster, MaskedModel, TaskNetwork, build_network
from landgauge.models.series_description import (
    GROUND,
    EncoderDescription,
    TaskModelDescription,
    read_series_description,
)
from landgauge.outputs import write_whole

_ITS_PACKAGE = "the version of that backbone's package"


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    write_whole(path, save({name: value.cpu().contiguous() for name, value in tensors.items()}, metadata))


def save_model(
    path: Path, network: nn.Module, description: Record, further: Mapping[str, torch.Tensor] | None = None
) -> None:
    save_tensors(path, {**network.state_dict(), **(further or {})}, {METADATA_KEY: description.model_dump_json()})


def load_model(path: Path) -> tuple[Calculator, Description]:
    """The file holds the backbone too, so nothing is downloaded."""
    description = read_description(path)
    network = Calculator(description.architecture, description.inputs, description.outputs)
    library = _ITS_PACKAGE if description.architecture.encoding else f"timm {description.training.get('timm')}"
    _load_weights(path, network, description.architecture.backbone, library)
    return network, description


def load_series_model(
    path: Path,
) -> tuple[MaskedModel | Forecaster | TaskNetwork, EncoderDescription | TaskModelDescription]:
    description = read_series_description(path)
    network = build_network(description)
    _load_weights(path, network, description.encoder.name, _ITS_PACKAGE)
    return network, description


def _load_weights(path: Path, network: nn.Module, backbone: str, library: str) -> None:
    try:
        network.eval().load_state_dict({k: v for k, v in load_file(path).items() if not k.startswith(GROUND)})
    except RuntimeError as error:
        raise LandgaugeError(
            f"The weights in {path} do not fit its {backbone} network. Install {library}, which trained it, "
            "or copy the file again."
        ) from error
