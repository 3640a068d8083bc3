"""Models and checkpoints as safetensors files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, overload

import torch
from safetensors.torch import load_file, save
from torch import nn

from landgauge.errors import LandgaugeError
from landgauge.models.calculator import Calculator
from landgauge.models.integrity import write_with_checksum
from landgauge.models.size import at_most
from landgauge.models.spec import (
    GROUND,
    METADATA_KEY,
    HeightModelSpec,
    ModelSpec,
    Pipeline,
    Record,
    TemporalSpec,
    read_spec,
)
from landgauge.models.temporal_networks import TemporalNetwork, build_network

_ITS_PACKAGE = "the version of that backbone's package"
_SPARE_WEIGHTS = 1 << 28  # timm builds a whole classifier before it cuts it short


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    on_cpu = {name: value.cpu().contiguous() for name, value in tensors.items()}
    write_with_checksum(path, save(on_cpu), metadata)


def save_model(
    path: Path, network: nn.Module, description: Record, further: Mapping[str, torch.Tensor] | None = None
) -> None:
    save_tensors(path, {**network.state_dict(), **(further or {})}, {METADATA_KEY: description.model_dump_json()})


@overload
def load_network(path: Path, require: Literal["height"]) -> tuple[Calculator, HeightModelSpec]: ...
@overload
def load_network(path: Path, require: Literal["temporal"]) -> tuple[TemporalNetwork, TemporalSpec]: ...
@overload
def load_network(path: Path, require: Pipeline | None = None) -> tuple[Calculator | TemporalNetwork, ModelSpec]: ...
def load_network(path: Path, require: Pipeline | None = None) -> tuple[Calculator | TemporalNetwork, ModelSpec]:
    """Load any model's network, on the CPU and in evaluation mode, with its description.

    The file holds the backbone too, so nothing is downloaded. `require` is as in `read_spec`.
    """
    spec = read_spec(path, require)
    network: Calculator | TemporalNetwork
    with _building(path):
        if spec.kind == "calculator":
            network = Calculator(spec.architecture, spec.inputs, spec.outputs)
            library = _ITS_PACKAGE if spec.architecture.encoding else f"timm {spec.training.get('timm')}"
            backbone = spec.architecture.backbone
        else:
            network = build_network(spec)
            library = _ITS_PACKAGE
            backbone = spec.encoder.name
    _load_weights(path, network, backbone, library)
    return network, spec


def load_model(path: Path) -> tuple[Calculator, HeightModelSpec]:
    return load_network(path, "height")


def load_series_model(path: Path) -> tuple[TemporalNetwork, TemporalSpec]:
    return load_network(path, "temporal")


@contextmanager
def _building(path: Path) -> Iterator[None]:
    refusal = f"{path} describes a network far larger than the weights that it holds. Copy or train it again."
    try:
        with at_most(path.stat().st_size + _SPARE_WEIGHTS, refusal):
            yield
    except (LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise LandgaugeError(
            f"{path} describes a network that cannot be built here ({error!r:.200}). Upgrade landgauge and timm, "
            "or copy the file again."
        ) from error


def _load_weights(path: Path, network: nn.Module, backbone: str, library: str) -> None:
    try:
        network.eval().load_state_dict({k: v for k, v in load_file(path).items() if not k.startswith(GROUND)})
    except RuntimeError as error:
        raise LandgaugeError(
            f"The weights in {path} do not fit its {backbone} network. Install {library}, which trained it, "
            "or copy the file again."
        ) from error
