"""`landgauge export`."""

from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.models.description import read_description
from landgauge.outputs import check_output, command, write_whole

_MOST_BYTES = 2**31  # of a protocol buffer


@command
def export(model: parsing.SomePath, output: parsing.SomePath, *, overwrite: bool = False) -> dict[str, Any]:
    """Write a height model as one ONNX file, from the scene's values to each variable in its unit."""
    path, target = parsing.path(model), parsing.path(output)
    read_description(path)
    check_output(target, overwrite=overwrite, inputs=[path])
    if target.suffix.lower() != ".onnx":
        raise LandgaugeError(f"{target} would be an ONNX file. End its name in .onnx.")
    if path.stat().st_size >= _MOST_BYTES:
        raise LandgaugeError(f"{path} is larger than the 2 GB that one ONNX file holds. Train a smaller model.")

    from landgauge.models.export import to_onnx
    from landgauge.models.storage import load_model

    try:
        content, metadata = to_onnx(*load_model(path))
    except LandgaugeError as error:
        raise LandgaugeError(f"Cannot export {path}. {error}") from error
    write_whole(target, content)
    return {"output": str(target), **metadata}
