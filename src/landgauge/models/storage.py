"""Loading and saving networks as safetensors files. `landgauge.models.spec` reads a description without torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, overload

import torch
from safetensors.torch import load_file, save
from torch import nn

from landgauge.errors import LandgaugeError
from landgauge.models.calculator import Calculator
from landgauge.models.device import PrivateGenerator, weight_limit
from landgauge.models.integrity import write_with_checksum
from landgauge.models.spec import (
    METADATA_KEY,
    SEEN_PREFIX,
    HeightModelSpec,
    ModelSpec,
    Pipeline,
    SpecRecord,
    TemporalSpec,
    read_spec,
)
from landgauge.models.temporal_networks import Forecaster, MaskedModel, TaskNetwork, TemporalNetwork

_SPARE_WEIGHTS = 1 << 28  # timm builds a whole classifier before it cuts it short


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
    too_large = f"{path} describes a network far larger than the weights that it holds. Copy or train it again."
    try:
        with weight_limit(path.stat().st_size + _SPARE_WEIGHTS, too_large), PrivateGenerator(will_load=True):
            network = _build_network(spec)
    except (LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise LandgaugeError(
            f"{path} describes a network that cannot be built here ({error!r:.200}). Upgrade landgauge and timm, "
            "or copy the file again."
        ) from error

    weights = {name: tensor for name, tensor in load_file(path).items() if not name.startswith(SEEN_PREFIX)}
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise _weights_do_not_fit(path, spec) from error
    return network.eval(), spec


def _build_network(spec: ModelSpec) -> Calculator | TemporalNetwork:
    if spec.kind == "calculator":
        return Calculator(spec.architecture, spec.inputs, spec.outputs)
    if spec.kind == "task":
        return TaskNetwork(spec)
    return Forecaster(spec) if spec.temporal else MaskedModel(spec)


def _weights_do_not_fit(path: Path, spec: ModelSpec) -> LandgaugeError:
    backbone = spec.architecture.backbone if spec.kind == "calculator" else spec.encoder.name
    library = "the version of that backbone's package"
    if spec.kind == "calculator" and not spec.architecture.encoding:
        library = f"timm {spec.training.get('timm')}"
    return LandgaugeError(
        f"The weights in {path} do not fit its {backbone} network. Install {library}, which trained it, "
        "or copy the file again."
    )


def save_model(
    path: Path, network: nn.Module, spec: SpecRecord, further: Mapping[str, torch.Tensor] | None = None
) -> None:
    """Write a network's weights and its description, with any further tensors."""
    tensors = {**network.state_dict(), **(further or {})}
    save_tensors(path, tensors, {METADATA_KEY: spec.model_dump_json()})


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """Write tensors from any device, with this metadata and a checksum."""
    on_cpu = {name: value.cpu().contiguous() for name, value in tensors.items()}
    write_with_checksum(path, save(on_cpu), metadata)
