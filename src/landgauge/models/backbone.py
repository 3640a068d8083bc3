"""Any timm feature extractor as a backbone, and what a forward pass reveals about how to tile for it."""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from landgauge.errors import LandgaugeError
from landgauge.models import compact
from landgauge.models.description import BANDS
from landgauge.models.encoders.published import download
from landgauge.models.encoders.registry import encoder_names

_PROBE_LENGTH = 2048
_OTHER_STARTS = (
    "Choose another --backbone, give its safetensors file with --weights, or start from random weights with "
    "--no-pretrained."
)


class Backbone(nn.Module):
    """Gives (batch, channel, row, column) features, finest first."""

    def __init__(
        self, name: str, stages: Sequence[int] | None, options: Mapping[str, Any], weights: bool | Path = False
    ) -> None:
        import timm  # takes seconds, and the compact backbone does not need it

        super().__init__()
        _require_known(name)
        settings = {**options, **({} if stages is None else {"out_indices": tuple(stages)})}
        build = partial(timm.create_model, name, features_only=True, in_chans=len(BANDS), **settings)
        self.body: Any = _pretrained(name, build, weights) if weights else build()
        features: Any = self.body.feature_info
        self.channels: list[int] = features.channels()
        self.reductions: list[int] = features.reduction()
        self.channels_last = getattr(self.body, "output_fmt", None) == "NHWC"

    def forward(self, image: torch.Tensor) -> list[torch.Tensor]:
        return [stage.permute(0, 3, 1, 2) if self.channels_last else stage for stage in self.body(image)]


def _pretrained(name: str, build: Callable[..., nn.Module], weights: bool | Path) -> nn.Module:
    """timm is only ever handed a safetensors file. Left to itself, it falls back on pickles."""
    source = weights if isinstance(weights, Path) else "huggingface.co"
    try:
        file = weights if isinstance(weights, Path) else _published(name)
        with torch.random.fork_rng([]):
            untrained = dict(build().named_parameters()) if isinstance(weights, Path) else {}
        body = build(pretrained=True, pretrained_cfg_overlay={"file": str(file), "custom_load": False})
    except Exception as error:  # the hub client, safetensors and timm share no error type
        said = type(error.__cause__).__name__ if isinstance(error, LandgaugeError) else str(error)
        cause = said.partition("\n")[0][:300]
        raise LandgaugeError(f"Cannot load the weights of {name} from {source} ({cause}). {_OTHER_STARTS}") from error
    # timm passes over keys that a file lacks. What it drew at random is then the same as in the untrained twin.
    for key, drawn in untrained.items():
        if drawn.min() < drawn.max() and torch.equal(drawn, body.get_parameter(key)):
            raise LandgaugeError(f"{source} does not hold the weights of {name}: it lacks {key}. {_OTHER_STARTS}")
    return body


def _published(name: str) -> Path:
    import timm

    stated = timm.get_pretrained_cfg(name)
    if not (stated and stated.hf_hub_id):
        raise ValueError("it has none there")
    # Older versions of timm name a pickle, beside which the same repository keeps a safetensors file.
    is_clip = (stated.hf_hub_filename or "").startswith("open_clip")
    return download(stated.hf_hub_id, "open_clip_model.safetensors" if is_clip else "model.safetensors")


@dataclass(frozen=True)
class BackboneTraits:
    options: dict[str, bool | int]
    stages: tuple[int, ...]
    channels: int
    """Of the last stage."""
    period: int
    """Shifting the image by this many pixels shifts the features without changing them."""
    required_size: int | None
    is_local: bool
    """No feature depends on the whole window, so windows of any size agree."""


def inspect_backbone(name: str, coarsest: int) -> BackboneTraits:
    """Pick the stages with pixels from 4 up to `coarsest` image pixels wide, and try the network out."""
    if name == compact.NAME:
        return BackboneTraits({}, (), compact.WIDTHS[-1], compact.REDUCTIONS[-1], None, is_local=True)
    try:
        options, whole = _flexible(name)
        offered = list(zip(whole.body.feature_info.out_indices, whole.reductions, strict=True))
        stages = [stage for stage, size in offered if 4 <= size <= coarsest] or [offered[0][0]]
        backbone = Backbone(name, stages, options).eval()
    except (RuntimeError, AttributeError, AssertionError, TypeError) as error:
        raise LandgaugeError(f"timm cannot use {name} as a feature extractor. Choose another --backbone.") from error
    windows = [_side(size) for part in backbone.modules() if (size := getattr(part, "window_size", None))]
    period = math.lcm(4, *backbone.reductions) * math.lcm(*windows)
    # A NaN spreads to every feature that depends on it, whatever the weights.
    strip = torch.zeros(1, len(BANDS), period, _PROBE_LENGTH // period * period)
    strip[..., strip.shape[-1] // 4] = math.nan
    try:
        with torch.no_grad():
            is_local = not any(stage[..., 3 * stage.shape[-1] // 4].isnan().any() for stage in backbone(strip))
        required_size = None
    except RuntimeError, AssertionError:
        is_local, required_size = False, backbone.body.pretrained_cfg["input_size"][-1]
    return BackboneTraits(options, tuple(stages), backbone.channels[-1], period, required_size, is_local)


def _flexible(name: str) -> tuple[dict[str, bool | int], Backbone]:
    """The backbone, with the option that frees its input size if it has one."""
    if any(family in name for family in ("swin", "vit_", "deit", "eva")):
        with suppress(TypeError):
            options: dict[str, bool | int] = (
                {"strict_img_size": False} if "swin" in name else {"dynamic_img_size": True}
            )
            return options, Backbone(name, None, options)
    return {}, Backbone(name, None, {})


def _side(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[0]


def _require_known(name: str) -> None:
    import timm

    if not timm.is_model(name):
        close = difflib.get_close_matches(name.split(".")[0], [*timm.list_models(), *encoder_names(), compact.NAME])
        raise LandgaugeError(f"timm has no backbone called {name!r}. Try {', '.join(close) or 'resnet18'}.")
