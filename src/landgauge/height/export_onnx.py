"""MERGED: rewrite this docstring.

A height model as an ONNX graph that needs nothing of landgauge.

`landgauge export`.
"""

import json
import logging
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from landgauge import __version__, parsing
from landgauge.errors import LandgaugeError
from landgauge.models.calculator import Calculator
from landgauge.models.encoders.weights import import_optional
from landgauge.models.spec import HeightModelSpec, read_height_spec
from landgauge.options.per_command import ExportOptions
from landgauge.outputs import check_output, guarded, write_whole
from landgauge.physics.allometry import Allometry, expectation
from landgauge.physics.variables import STRUCTURE_NAMES

INPUT = "image"
_MAX_BYTES = 2**31  # of a protocol buffer


class Standalone(nn.Module):
    """From (batch, band, row, column) with NaN for nodata, to (batch, row, column) for each variable."""

    def __init__(self, network: Calculator, description: HeightModelSpec, *, any_size: bool) -> None:
        super().__init__()
        self.network, self.description, self.any_size = network, description, any_size
        self.eval().requires_grad_(False)

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        rows, cols = image.shape[-2:]
        if self.any_size:
            margin = self.description.tiling.margin
            predicted = self.network(image.index_select(2, self._mirrored(rows)).index_select(3, self._mirrored(cols)))
            down, across = torch.arange(rows) + margin, torch.arange(cols) + margin
            predicted = {name: each.index_select(2, down).index_select(3, across) for name, each in predicted.items()}
        else:
            predicted = self.network(image)
        missing = image.sum(1).isnan()
        return {name: layer.masked_fill(missing, torch.nan) for name, layer in self._variables(predicted).items()}

    def _mirrored(self, length: int) -> torch.Tensor:
        """Positions that pad an axis as `map` does at the edge of a scene."""
        stride, margin = self.description.tiling.stride, self.description.tiling.margin
        padded = ((length + stride - 1) // stride + 2 * margin // stride) * stride
        period = torch.full((), 2 * length)
        positions = (torch.arange(padded) - margin + margin * period) % period
        return torch.minimum(positions, period - 1 - positions)

    def _variables(self, predicted: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        quantiles: dict[str, Any] = {
            name: (each.relu() if name in STRUCTURE_NAMES else each).unbind(1) for name, each in predicted.items()
        }
        layers = {name: each[len(each) // 2] for name, each in quantiles.items()}
        if "agb" in layers or "height" not in layers:
            return layers
        coefficients = self.description.coefficients
        heights = quantiles["height"] * (3 // len(quantiles["height"]))  # as in `map`, a median stands for all three
        allometry = Allometry(**next(iter(coefficients["allometries"].values())))
        spread = self.description.spread_of(heights)
        layers["height"] = spread[1]
        agb: Any = expectation([allometry.a * height**allometry.b for height in spread])
        derived = {"agb": agb, "carbon": agb * coefficients["carbon_fraction"]}
        if bounded := self.description.bounded_heights:
            derived["height_low"], derived["height_high"] = bounded.bounds(heights)
        return layers | derived | layers


def to_onnx(network: Calculator, description: HeightModelSpec) -> tuple[bytes, dict[str, Any]]:
    """The file, and the metadata in it."""
    import_optional("onnxscript", "Export", "onnx")
    if description.architecture.encoding:
        raise LandgaugeError("Its backbone is an encoder, whose input only `map` can assemble. Map with landgauge.")
    tiling, inputs = description.tiling, description.inputs
    converted, any_size = None, not tiling.fixed
    if any_size:
        with suppress(LandgaugeError):  # a backbone that branches on its input's size still converts at one size
            converted = _convert(Standalone(network, description, any_size=True))
    if converted is None:
        any_size, converted = False, _convert(Standalone(network, description, any_size=False))
    metadata = {
        "landgauge_version": __version__,
        "bands": list(inputs.bands),
        "unit": str(inputs.unit),
        "pixel_size_m": inputs.pixel_size_m,
        "tiling": {"window": None if any_size else _window(description), **tiling.model_dump(exclude={"fixed"})},
        "outputs": {output.name: description.unit_of(output.name) for output in converted.graph.output},
        "coefficients": description.coefficients,
    }
    for key, value in metadata.items():
        converted.metadata_props.add(key=key, value=value if isinstance(value, str) else json.dumps(value))
    return converted.SerializeToString(), metadata


def _window(description: HeightModelSpec) -> int:
    return description.tiling.stride + 2 * description.tiling.margin


def _convert(graph: Standalone) -> Any:
    side = _window(graph.description)
    example = torch.zeros(
        2, len(graph.description.inputs.bands), *((side + 1, side + 18) if graph.any_size else (side,) * 2)
    )
    axes = {0: "batch", 2: "row", 3: "column"} if graph.any_size else {0: "batch"}
    names, disabled = list(graph(example)), logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # the exporter logs every operator library that is not installed
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph, (example,), input_names=[INPUT], output_names=names, dynamic_shapes=[axes], verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise LandgaugeError(
            f"torch cannot convert its {graph.description.architecture.backbone} network to ONNX. "
            "Train a model with another --backbone."
        ) from error
    finally:
        logging.disable(disabled)
    assert program is not None
    converted = program.model_proto
    free = [dimension.dim_param for dimension in converted.graph.input[0].type.tensor_type.shape.dim]
    if graph.any_size and not all(free[2:]):
        raise LandgaugeError("The network converts at one size only.")
    for node in converted.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return converted


@guarded
def export_onnx(options: ExportOptions) -> dict[str, Any]:
    """Write a height model as one ONNX file, from the scene's values to each variable in its unit."""
    path, target = parsing.path(options.model), parsing.path(options.output)
    read_height_spec(path)
    check_output(target, overwrite=options.overwrite, inputs=[path])
    if target.suffix.lower() != ".onnx":
        raise LandgaugeError(f"{target} would be an ONNX file. End its name in .onnx.")
    if path.stat().st_size >= _MAX_BYTES:
        raise LandgaugeError(f"{path} is larger than the 2 GB that one ONNX file holds. Train a smaller model.")

    from landgauge.models.storage import load_model

    try:
        content, metadata = to_onnx(*load_model(path))
    except LandgaugeError as error:
        raise LandgaugeError(f"Cannot export {path}. {error}") from error
    write_whole(target, content)
    return {"output": str(target), **metadata}
