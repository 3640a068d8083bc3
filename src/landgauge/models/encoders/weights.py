"""Other people's weights, from a safetensors file or the Hugging Face hub, and the packages that hold their networks.

A pickle can run code, so none is read.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from landgauge.errors import LandgaugeError
from landgauge.models.integrity import is_damaged

_PICKLES = (".pth", ".pt", ".bin", ".ckpt", ".pkl")
_HUB_NAME = re.compile(r"(?P<repository>\w[\w-]*/[\w.-]+)(?:/(?P<file>.+\.safetensors))?")
_CONVERSION = (
    "convert it with safetensors.torch.save_file(tensors, 'weights.safetensors'), as docs/backbones.md shows, "
    "and give that file"
)


def read_weights(name: str, source: str | Path | None, *, pickled_at: str | None = None) -> dict[str, Tensor]:
    """Read the weights of the network `name` from a file, owner/model or owner/model/file.safetensors.

    With no source it refuses, and names `pickled_at` as the place to convert them from.
    """
    if source is None:
        if pickled_at is None:
            raise LandgaugeError(
                f"{name} has no published weights. Choose the base size, or start from scratch with --no-pretrained "
                "(in a plan, pretrained = false)."
            )
        raise LandgaugeError(
            f"The weights of {name} are published only as pickles, which landgauge does not open ({pickled_at}). "
            f"Download each, {_CONVERSION}."
        )
    path = Path(source)
    if path.suffix in _PICKLES:
        raise LandgaugeError(f"{source} is a pickle, which landgauge does not open. If you trust it, {_CONVERSION}.")
    if not path.is_file():
        hub = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
        if not hub or hub["repository"].endswith(".safetensors"):
            raise LandgaugeError(f"There are no weights at {source}. Give a safetensors file or a hub's owner/model.")
        path = download(hub["repository"], hub["file"] or "model.safetensors")
    try:
        if is_damaged(path):
            raise LandgaugeError(f"{source} is damaged: it differs from its checksum. Copy it again.")
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise LandgaugeError(
            f"{source} is truncated or is not a safetensors file. Download or convert it again."
        ) from error


def download(repository: str, file: str) -> Path:
    """Fetch a file from the Hugging Face hub, or find it in the hub's cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the hub client and its transport share no error type
        raise LandgaugeError(
            f"Cannot get {file} of {repository} from huggingface.co ({type(error).__name__}). Check the name, the "
            "connection and any licence that must be accepted there, or give the safetensors file itself."
        ) from error


def load_matching(name: str, module: nn.Module, weights: dict[str, Tensor], optional: tuple[str, ...]) -> list[str]:
    """Load weights into a module, and return the keys that found none to fit.

    Only keys that hold one of `optional` may be among those. Extra heads and decoders are passed over.
    """
    own = module.state_dict()
    fitting = {key: value for key, value in weights.items() if key in own and value.shape == own[key].shape}
    unmatched = [key for key in own if key not in fitting]
    wrong = [key for key in unmatched if not any(part in key for part in optional)]
    wrong += [key for key in weights if key not in own and re.search(r"(^|\.)blocks\.", key)]
    if wrong:
        raise LandgaugeError(
            f"These are not weights of {name}: {len(wrong)} tensors are missing, extra or of another shape, "
            f"such as {wrong[0]}. Give the checkpoint of this backbone at this size."
        )
    module.load_state_dict(fitting, strict=False)
    return unmatched


def import_optional(module: str, purpose: str, extra: str) -> Any:
    """Import a package that only some models need, or say which extra installs it."""
    try:
        with torch.device("cpu"):  # the constants that it makes must be real, even on the meta device
            return import_module(module)
    except ImportError as error:
        raise LandgaugeError(
            f"{purpose} needs {module.partition('.')[0]}. Run: pip install 'landgauge[{extra}]'"
        ) from error
