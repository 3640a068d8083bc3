"""MERGED: rewrite this docstring.

The fastest backbone and its tokeniser: a small residual network, and a path back down to the finest stage.

Any timm feature extractor as a backbone, and what a forward pass reveals about how to tile for it.

A ChronoEarth encoder, with or without its temporal module, as the calculator's backbone.
"""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.errors import LandgaugeError
from landgauge.models.encoders.registry import build_encoder, encoder_names
from landgauge.models.encoders.weights import download
from landgauge.models.fusion import FrameDates, build_fusion
from landgauge.models.spec import BANDS, EncoderBackboneSpec
from landgauge.models.temporal_networks import Normaliser

NAME = "compact"
# Saved models rely on these sizes. Another size is another backbone, with its own name.
STEM, WIDTHS, REDUCTIONS = 16, (32, 64, 96), (4, 8, 16)
_RESIDUAL_GAIN = 0.2  # at the start, so that each block begins near the identity
_PROBE_LENGTH = 2048
_OTHER_STARTS = (
    "Choose another --backbone, give its safetensors file with --weights, or start from random weights with "
    "--no-pretrained."
)


def _layer(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _layer(width, width), _layer(width, width)[:-1]
        nn.init.constant_(self.second.get_parameter("1.weight"), _RESIDUAL_GAIN)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features)).add_(features).relu_()


class CompactBackbone(nn.Module):
    def __init__(self, bands: int) -> None:
        super().__init__()
        self.channels, self.reductions = list(WIDTHS), list(REDUCTIONS)
        self.stem = _layer(bands, STEM, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_layer(before, after, 2), _Residual(after)) for before, after in pairwise((STEM, *WIDTHS))
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        features = self.stem(image)
        return [features := stage(features) for stage in self.stages]


class TopDown(nn.Module):
    """From the coarsest stage to the finest, adding each and refining the sum. The image joins at the last step."""

    def __init__(self, channels: Sequence[int], stride: int, width: int) -> None:
        super().__init__()
        bands, *stages = channels
        widths = [width, *(min(count, 2 * width) for count in stages[1:])]
        self.image = nn.Conv2d(bands, width, stride, stride)
        self.laterals = nn.ModuleList(nn.Conv2d(count, own, 1) for count, own in zip(stages, widths, strict=True))
        self.narrowings = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1) if coarse != fine else nn.Identity() for fine, coarse in pairwise(widths)
        )
        self.mixes = nn.ModuleList(_layer(own, own) for own in widths[:-1])

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        """Tokens as (batch, row, column, channel)."""
        image, *stages = (stage.contiguous(memory_format=torch.channels_last) for stage in stages)
        tokens = self.laterals[-1](stages[-1])
        for level in reversed(range(len(self.mixes))):
            coarse = functional.interpolate(self.narrowings[level](tokens), scale_factor=2, mode="bilinear")
            tokens = self.laterals[level](stages[level]).add_(coarse)
            if not level:
                tokens += self.image(image)
            tokens = tokens + self.mixes[level](tokens)
        return tokens.permute(0, 2, 3, 1).contiguous()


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
    if name == NAME:
        return BackboneTraits({}, (), WIDTHS[-1], REDUCTIONS[-1], None, is_local=True)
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
        close = difflib.get_close_matches(name.split(".")[0], [*timm.list_models(), *encoder_names(), NAME])
        raise LandgaugeError(f"timm has no backbone called {name!r}. Try {', '.join(close) or 'resnet18'}.")


class EncoderBackbone(nn.Module):
    """Takes the layers that `Encoding` describes, NaN where a frame has no data, and gives one stage."""

    def __init__(self, encoding: EncoderBackboneSpec) -> None:
        super().__init__()
        self.encoding, self.normaliser = encoding, Normaliser(encoding.sensing)
        self.encoder = build_encoder(encoding.encoder)
        self.temporal = build_fusion(encoding.temporal, self.encoder.width) if encoding.temporal else None
        self.channels, self.reductions = [self.encoder.width], [self.encoder.patch]

    def freeze(self) -> None:
        """A temporal module is kept only if it was pretrained."""
        self.encoder.freeze()
        if self.temporal and self.encoding.temporal and self.encoding.temporal.name == "pretrained":
            self.temporal.requires_grad_(False)

    def forward(self, layers: Tensor) -> list[Tensor]:
        frames, split = self.encoding.frames, self.encoding.band_layers
        images = self.normaliser(layers[:, :split].unflatten(1, (frames, -1)).flatten(0, 1))[0]
        tokens = self.encoder(images).grid
        if self.temporal:
            # Every place is a sequence of its own, so a cloud hides a date there alone, whatever the window.
            by_place = tokens.unflatten(0, (-1, frames)).permute(0, 2, 3, 1, 4)
            fused = self.temporal(by_place.flatten(0, 2)[:, :, None], self._dates(layers[:, split:]))
            tokens = fused.reshape(*by_place.shape[:3], -1)
        return [tokens.permute(0, 3, 1, 2)]

    def _dates(self, days: Tensor) -> FrameDates:
        """A token has a frame if most of its pixels do. One with no such frame keeps those that it has most of."""
        cover = functional.avg_pool2d((~days.isnan()).float(), self.encoder.patch)
        latest = functional.max_pool2d(days.nan_to_num(0.0), self.encoder.patch).round().long()
        cover, latest = (each.permute(0, 2, 3, 1).flatten(0, 2) for each in (cover, latest))
        present = (cover >= 0.5) | (cover == cover.amax(1, keepdim=True))
        return FrameDates(present, latest, torch.amax(latest * present, 1))
