"""The `export` command: a height model as an ONNX graph that needs nothing of landgauge."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from landgauge import __version__, parsing
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.host import ignoring_warnings
from landgauge.models.spec import HeightModelSpec, read_spec
from landgauge.options.per_command import ExportOptions
from landgauge.outputs import check_output, write_whole
from landgauge.physics.allometry import Allometry, expectation
from landgauge.physics.variables import STRUCTURE_NAMES
from landgauge.results import ExportResult

if TYPE_CHECKING:
    import torch

    from landgauge.models.calculator import Calculator

INPUT = "image"
_MAX_BYTES = 2**31  # of a protocol buffer
_EXPORTER_LOGGERS = (
    "torch.onnx",
    "torch.export",
    "torch._export",
    "torch._dynamo",
    "torch.fx",
    "onnxscript",
    "onnx_ir",
)
_EXPORTING = threading.Lock()  # torch's exporter keeps its state in globals


@guarded
def export_onnx(options: ExportOptions) -> ExportResult:
    """Write a height model as one ONNX file, from the scene's values to each variable in its unit."""
    path = parsing.path(options.model)
    output = parsing.path(options.output)
    read_spec(path, "height")
    check_output(output, overwrite=options.overwrite, inputs=[path])
    if output.suffix.lower() != ".onnx":
        raise LandgaugeError(f"{output} would be an ONNX file. End its name in .onnx.")
    if path.stat().st_size >= _MAX_BYTES:
        raise LandgaugeError(f"{path} is larger than the 2 GB that one ONNX file holds. Train a smaller model.")

    from landgauge.models.storage import load_network  # only now, so that bad input is refused without torch

    try:
        content, metadata = to_onnx(*load_network(path, "height"))
    except LandgaugeError as error:
        raise LandgaugeError(f"Cannot export {path}. {error.message}") from error
    write_whole(output, content)
    return cast("ExportResult", {"output": str(output), **metadata})


def to_onnx(network: Calculator, description: HeightModelSpec) -> tuple[bytes, dict[str, Any]]:
    """Return the ONNX file's bytes, and the metadata in it."""
    from landgauge.models.encoders.weights import import_optional

    import_optional("onnxscript", "Export", "onnx")
    if description.architecture.encoding:
        raise LandgaugeError("Its backbone is an encoder, whose input only `map` can assemble. Map with landgauge.")
    converted = None
    window = None
    if not description.tiling.fixed:
        with suppress(LandgaugeError):  # a backbone that branches on its input's size still converts at one size
            converted = _convert(network, description, any_size=True)
    if converted is None:
        converted = _convert(network, description, any_size=False)
        window = _window_side(description)
    metadata = {
        "landgauge_version": __version__,
        "bands": list(description.inputs.bands),
        "unit": str(description.inputs.unit),
        "pixel_size_m": description.inputs.pixel_size_m,
        "tiling": {"window": window, **description.tiling.model_dump(exclude={"fixed"})},
        "outputs": {output.name: description.unit_of(output.name) for output in converted.graph.output},
        "coefficients": description.coefficients,
    }
    for key, value in metadata.items():
        converted.metadata_props.add(key=key, value=value if isinstance(value, str) else json.dumps(value))
    return converted.SerializeToString(), metadata


def standalone_module(network: Calculator, description: HeightModelSpec, *, any_size: bool) -> torch.nn.Module:
    """Return a module from (batch, band, row, column), with NaN for nodata, to each variable's (batch, row, column).

    With `any_size` it mirrors the image's edges itself. Otherwise it takes one whole window, margin included.
    """
    import torch

    stride = description.tiling.stride
    margin = description.tiling.margin

    def mirrored(length: int) -> torch.Tensor:
        """Return the positions that pad an axis as `map` does at the edge of a scene."""
        padded = ((length + stride - 1) // stride + 2 * margin // stride) * stride
        period = torch.full((), 2 * length)
        positions = (torch.arange(padded) - margin + margin * period) % period
        return torch.minimum(positions, period - 1 - positions)

    class Standalone(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
            if any_size:
                rows, cols = image.shape[-2:]
                padded = self.network(image.index_select(2, mirrored(rows)).index_select(3, mirrored(cols)))
                down = torch.arange(rows) + margin
                across = torch.arange(cols) + margin
                predicted = {name: each.index_select(2, down).index_select(3, across) for name, each in padded.items()}
            else:
                predicted = self.network(image)
            missing = image.sum(1).isnan()
            layers = variables_from(predicted, description)
            return {name: layer.masked_fill(missing, torch.nan) for name, layer in layers.items()}

    return Standalone().eval().requires_grad_(False)


def variables_from(predicted: dict[str, torch.Tensor], description: HeightModelSpec) -> dict[str, torch.Tensor]:
    """Turn a network's quantiles into variables as `Predictor.finish` does, in operations that ONNX has."""
    quantiles: dict[str, Any] = {}
    for name, values in predicted.items():
        quantiles[name] = (values.relu() if name in STRUCTURE_NAMES else values).unbind(1)
    layers = {name: each[len(each) // 2] for name, each in quantiles.items()}
    if "agb" in layers or "height" not in layers:
        return layers
    heights = quantiles["height"]
    if len(heights) == 1:
        heights = (heights[0], heights[0], heights[0])  # as in `map`, a median stands for all three
    coefficients = description.coefficients
    allometry = Allometry(**next(iter(coefficients["allometries"].values())))
    spread = description.spread_of(heights)
    layers["height"] = spread[1]
    layers["agb"] = cast("Any", expectation([allometry.a * height**allometry.b for height in spread]))
    layers.setdefault("carbon", layers["agb"] * coefficients["carbon_fraction"])
    if description.bounded_heights:
        layers["height_low"], layers["height_high"] = description.bounded_heights.bounds(heights)
    return layers


def _window_side(description: HeightModelSpec) -> int:
    return description.tiling.stride + 2 * description.tiling.margin


def _convert(network: Calculator, description: HeightModelSpec, *, any_size: bool) -> Any:
    """Trace the network, and return its ONNX protocol buffer."""
    import torch

    graph = standalone_module(network, description, any_size=any_size)
    side = _window_side(description)
    # Sides that differ, and that no stride divides, keep the tracer from fixing them.
    shape = (side + 1, side + 18) if any_size else (side, side)
    example = torch.zeros(2, len(description.inputs.bands), *shape)
    axes = {0: "batch", 2: "row", 3: "column"} if any_size else {0: "batch"}
    names = list(graph(example))
    try:
        with _EXPORTING, _quiet_exporter(), ignoring_warnings():
            program = torch.onnx.export(
                graph, (example,), input_names=[INPUT], output_names=names, dynamic_shapes=[axes], verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise LandgaugeError(
            f"torch cannot convert its {description.architecture.backbone} network to ONNX. "
            "Train a model with another --backbone."
        ) from error
    assert program is not None
    converted = program.model_proto
    free_axes = [dimension.dim_param for dimension in converted.graph.input[0].type.tensor_type.shape.dim]
    if any_size and not all(free_axes[2:]):
        raise LandgaugeError("The network converts at one size only.")
    for node in converted.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return converted


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter, which logs every operator library that is not installed. Other loggers carry on."""
    loggers = [logging.getLogger(name) for name in _EXPORTER_LOGGERS]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
