"""The backbones of a height model: any timm feature extractor, landgauge's compact one, or a ChronoEarth encoder.

Each gives a list of (batch, channel, row, column) stages, finest first, and states their `channels` and `reductions`.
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
from landgauge.models.device import PrivateGenerator
from landgauge.models.encoders import build_encoder, encoder_names
from landgauge.models.encoders.weights import download
from landgauge.models.fusion import FrameDates, build_fusion
from landgauge.models.spec import BANDS, EncoderBackboneSpec
from landgauge.models.temporal_networks import Normaliser

COMPACT_NAME = "compact"
# Saved models rely on these sizes. Another size is another backbone, with its own name.
_COMPACT_STEM = 16
_COMPACT_WIDTHS = (32, 64, 96)
_COMPACT_REDUCTIONS = (4, 8, 16)
_RESIDUAL_GAIN = 0.2  # at the start, so that each block begins near the identity
_PROBE_LENGTH = 2048
_OTHER_STARTS = (
    "Choose another --backbone, give its safetensors file with --weights, or start from random weights with "
    "--no-pretrained."
)


class Backbone(nn.Module):
    """A timm model as a feature extractor, with published weights if `weights` is True or a safetensors file."""

    def __init__(
        self, name: str, stages: Sequence[int] | None, options: Mapping[str, Any], weights: bool | Path = False
    ) -> None:
        import timm  # takes seconds, and the compact backbone does not need it

        super().__init__()
        _require_known(name)
        settings = dict(options)
        if stages is not None:
            settings["out_indices"] = tuple(stages)
        build = partial(timm.create_model, name, features_only=True, in_chans=len(BANDS), **settings)
        self.body: Any = _pretrained(name, build, weights) if weights else build()
        features: Any = self.body.feature_info
        self.channels: list[int] = features.channels()
        self.reductions: list[int] = features.reduction()
        self.channels_last = getattr(self.body, "output_fmt", None) == "NHWC"

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the chosen stages of a normalised image."""
        return [stage.permute(0, 3, 1, 2) if self.channels_last else stage for stage in self.body(image)]


def _pretrained(name: str, build: Callable[..., nn.Module], weights: bool | Path) -> nn.Module:
    """Build a timm model from a safetensors file. Left to find its own weights, timm would fall back on pickles."""
    source = weights if isinstance(weights, Path) else "huggingface.co"
    try:
        file = weights if isinstance(weights, Path) else _download_published(name)
        with torch.random.fork_rng([]):
            untrained = dict(build().named_parameters()) if isinstance(weights, Path) else {}
        body = build(pretrained=True, pretrained_cfg_overlay={"file": str(file), "custom_load": False})
    except Exception as error:  # the hub client, safetensors and timm share no error type
        message = type(error.__cause__).__name__ if isinstance(error, LandgaugeError) else str(error)
        cause = message.partition("\n")[0][:300]
        raise LandgaugeError(f"Cannot load the weights of {name} from {source} ({cause}). {_OTHER_STARTS}") from error
    # timm passes over keys that a file lacks. What it drew at random is then the same as in the untrained twin.
    for key, drawn in untrained.items():
        if drawn.min() < drawn.max() and torch.equal(drawn, body.get_parameter(key)):
            raise LandgaugeError(f"{source} does not hold the weights of {name}: it lacks {key}. {_OTHER_STARTS}")
    return body


def _download_published(name: str) -> Path:
    import timm

    config = timm.get_pretrained_cfg(name)
    if not (config and config.hf_hub_id):
        raise ValueError("it has none there")
    # Older versions of timm name a pickle, beside which the same repository keeps a safetensors file.
    is_clip = (config.hf_hub_filename or "").startswith("open_clip")
    return download(config.hf_hub_id, "open_clip_model.safetensors" if is_clip else "model.safetensors")


@dataclass(frozen=True)
class BackboneTraits:
    """What trying a backbone out shows about how to build it and how to tile a scene for it."""

    options: dict[str, bool | int]
    stages: tuple[int, ...]
    channels: int
    """The width of the last stage."""
    period: int
    """Shifting the image by this many pixels shifts the features without changing them."""
    required_size: int | None
    is_local: bool
    """No feature depends on the whole window, so windows of any size agree."""


def inspect_backbone(name: str, coarsest: int) -> BackboneTraits:
    """Pick the stages with pixels from 4 up to `coarsest` image pixels wide, and try the network out."""
    if name == COMPACT_NAME:
        return BackboneTraits({}, (), _COMPACT_WIDTHS[-1], _COMPACT_REDUCTIONS[-1], None, is_local=True)
    with PrivateGenerator():
        return _try_out(name, coarsest)


def _try_out(name: str, coarsest: int) -> BackboneTraits:
    try:
        options, whole = _flexible(name)
        offered = list(zip(whole.body.feature_info.out_indices, whole.reductions, strict=True))
        stages = [stage for stage, size in offered if 4 <= size <= coarsest] or [offered[0][0]]
        backbone = Backbone(name, stages, options).eval()
    except (RuntimeError, AttributeError, AssertionError, TypeError) as error:
        raise LandgaugeError(f"timm cannot use {name} as a feature extractor. Choose another --backbone.") from error
    period = math.lcm(4, *backbone.reductions) * math.lcm(*_attention_windows(backbone))
    # A NaN spreads to every feature that depends on it, whatever the weights.
    strip = torch.zeros(1, len(BANDS), period, _PROBE_LENGTH // period * period)
    strip[..., strip.shape[-1] // 4] = math.nan
    try:
        with torch.no_grad():
            far_columns = [stage[..., 3 * stage.shape[-1] // 4] for stage in backbone(strip)]
        is_local = not any(column.isnan().any() for column in far_columns)
        required_size = None
    except RuntimeError, AssertionError:
        is_local = False
        required_size = backbone.body.pretrained_cfg["input_size"][-1]
    return BackboneTraits(options, tuple(stages), backbone.channels[-1], period, required_size, is_local)


def _flexible(name: str) -> tuple[dict[str, bool | int], Backbone]:
    """Build the whole backbone, with the option that frees its input size if it has one."""
    if any(family in name for family in ("swin", "vit_", "deit", "eva")):
        options: dict[str, bool | int] = {"strict_img_size": False} if "swin" in name else {"dynamic_img_size": True}
        with suppress(TypeError):
            return options, Backbone(name, None, options)
    return {}, Backbone(name, None, {})


def _attention_windows(backbone: Backbone) -> list[int]:
    """Return the side, in tokens, of each window within which the backbone attends."""
    sizes = [getattr(part, "window_size", None) for part in backbone.modules()]
    return [size if isinstance(size, int) else size[0] for size in sizes if size]


def _require_known(name: str) -> None:
    import timm

    if not timm.is_model(name):
        close = difflib.get_close_matches(name.split(".")[0], [*timm.list_models(), *encoder_names(), COMPACT_NAME])
        raise LandgaugeError(f"timm has no backbone called {name!r}. Try {', '.join(close) or 'resnet18'}.")


class CompactBackbone(nn.Module):
    """The fastest backbone: a small residual network that starts from random weights."""

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.channels = list(_COMPACT_WIDTHS)
        self.reductions = list(_COMPACT_REDUCTIONS)
        self.stem = _convolution_block(bands, _COMPACT_STEM, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_convolution_block(before, after, 2), _ResidualBlock(after))
            for before, after in pairwise((_COMPACT_STEM, *_COMPACT_WIDTHS))
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the three stages of a normalised image."""
        features = self.stem(image)
        outputs = []
        for stage in self.stages:
            features = stage(features)
            outputs.append(features)
        return outputs


class CompactTokeniser(nn.Module):
    """The compact backbone's tokeniser, which adds each finer stage in turn and refines the sum. The image is last."""

    def __init__(self, channels: Sequence[int], stride: int, width: int) -> None:
        super().__init__()
        bands, *stages = channels
        widths = [width, *(min(count, 2 * width) for count in stages[1:])]
        self.image = nn.Conv2d(bands, width, stride, stride)
        self.laterals = nn.ModuleList(nn.Conv2d(count, own, 1) for count, own in zip(stages, widths, strict=True))
        self.narrowings = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1) if coarse != fine else nn.Identity() for fine, coarse in pairwise(widths)
        )
        self.mixes = nn.ModuleList(_convolution_block(own, own) for own in widths[:-1])

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        """Return the tokens as (batch, row, column, channel)."""
        image, *stages = (stage.contiguous(memory_format=torch.channels_last) for stage in stages)
        tokens = self.laterals[-1](stages[-1])
        for level in reversed(range(len(self.mixes))):
            coarse = functional.interpolate(self.narrowings[level](tokens), scale_factor=2, mode="bilinear")
            tokens = self.laterals[level](stages[level]).add_(coarse)
            if level == 0:
                tokens += self.image(image)
            tokens = tokens + self.mixes[level](tokens)
        return tokens.permute(0, 2, 3, 1).contiguous()


def _convolution_block(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)
    )


class _ResidualBlock(nn.Module):
    """Two convolutions whose result is added to their input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _convolution_block(width, width)
        self.second = _convolution_block(width, width)[:-1]
        nn.init.constant_(self.second.get_parameter("1.weight"), _RESIDUAL_GAIN)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features)).add_(features).relu_()


class EncoderBackbone(nn.Module):
    """A ChronoEarth encoder, with or without its temporal module, as a backbone of one stage."""

    def __init__(self, encoding: EncoderBackboneSpec) -> None:
        super().__init__()
        self.encoding = encoding
        self.normaliser = Normaliser(encoding.sensing)
        self.encoder = build_encoder(encoding.encoder)
        self.temporal = build_fusion(encoding.temporal, self.encoder.width) if encoding.temporal else None
        self.channels = [self.encoder.width]
        self.reductions = [self.encoder.patch]

    def freeze(self) -> None:
        """Freeze the encoder, and the temporal module too if it was pretrained."""
        self.encoder.freeze()
        if self.temporal and self.encoding.temporal and self.encoding.temporal.name == "pretrained":
            self.temporal.requires_grad_(False)

    def forward(self, layers: Tensor) -> list[Tensor]:
        """Encode the layers that `EncoderBackboneSpec` describes, which are NaN where a frame has no data."""
        frames = self.encoding.frames
        bands = layers[:, : self.encoding.band_layers]
        days = layers[:, self.encoding.band_layers :]
        images, _ = self.normaliser(bands.unflatten(1, (frames, -1)).flatten(0, 1))
        tokens = self.encoder(images).grid
        if self.temporal:
            # Every place is a sequence of its own, so a cloud hides a date there alone, whatever the window.
            by_place = tokens.unflatten(0, (-1, frames)).permute(0, 2, 3, 1, 4)
            fused = self.temporal(by_place.flatten(0, 2)[:, :, None], self._dates(days))
            tokens = fused.reshape(*by_place.shape[:3], -1)
        return [tokens.permute(0, 3, 1, 2)]

    def _dates(self, days: Tensor) -> FrameDates:
        """Date each token. It has a frame if most of its pixels do, or else keeps the frames that it has most of."""
        cover = functional.avg_pool2d((~days.isnan()).float(), self.encoder.patch)
        latest = functional.max_pool2d(days.nan_to_num(0.0), self.encoder.patch).round().long()
        cover = cover.permute(0, 2, 3, 1).flatten(0, 2)
        latest = latest.permute(0, 2, 3, 1).flatten(0, 2)
        present = (cover >= 0.5) | (cover == cover.amax(1, keepdim=True))
        return FrameDates(present, latest, torch.amax(latest * present, 1))
