"""The layers of the baselines, which take the places of the calculator's backbone, tokeniser and heads.

The table of baselines is in `landgauge.models.presets`.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from landgauge.models.backbones import Backbone
from landgauge.models.encoders.weights import import_optional, load_matching, read_weights
from landgauge.models.presets import BASELINE_WINDOW, BASELINES, Baseline
from landgauge.models.spec import BANDS, Architecture, OutputSpec

_UNET_WIDTHS = (256, 128, 64, 32, 16)
_DEEPLAB_WIDTH = 256
_DEEPLAB_RATES = (12, 24, 36)
_import_optional = partial(import_optional, purpose="This baseline", extra="baselines")


def baseline_backbone(
    architecture: Architecture, pixel_size_m: float, weights: bool | Path
) -> Backbone | ConvertedBackbone:
    """Build a baseline's backbone, with published weights if `weights` is True or a safetensors file."""
    name = architecture.backbone
    baseline = BASELINES[str(architecture.baseline)]
    if name != baseline.backbone or not baseline.pickled_at:
        return Backbone(name, architecture.stages, architecture.backbone_options, weights)
    if not weights:
        return ConvertedBackbone(baseline, pixel_size_m)
    source = weights if isinstance(weights, Path) else None
    published = read_weights(name, source, pickled_at=baseline.pickled_at)
    backbone = ConvertedBackbone(baseline, pixel_size_m)
    backbone.load_published(name, published)
    return backbone


class ConvertedBackbone(nn.Module):
    """The last stage of a network whose weights the user has converted from a pickle."""

    def __init__(self, baseline: Baseline, pixel_size_m: float) -> None:
        super().__init__()
        self.channels = [1024]
        self.reductions = [16]
        self._input_key = "patch_embed.proj.weight"
        library, _, function = baseline.backbone.rpartition("/")
        sizes: dict[str, Any] = {"in_chans": len(BANDS), "img_size": BASELINE_WINDOW, "num_classes": 0}
        self.body: Any
        if not library:
            self.body = _import_optional("timm").create_model(function, **sizes)
        elif function.startswith("scalemae"):
            self.body = getattr(_import_optional("torchgeo.models"), function)(res=pixel_size_m, **sizes)
        else:
            swin = getattr(_import_optional("torchgeo.models"), function)()
            swin.features[0][0] = nn.Conv2d(len(BANDS), swin.features[0][0].out_channels, 4, 4)
            swin.avgpool = swin.flatten = swin.head = nn.Identity()
            self.body = swin
            self.reductions = [32]
            self._input_key = "features.0.0.weight"

    def load_published(self, name: str, weights: dict[str, torch.Tensor]) -> None:
        """Load the converted weights, and spread a first layer of three bands over four."""
        first = weights.get(self._input_key)
        if first is not None and first.shape[1:2] == (3,):
            weights = weights | {self._input_key: _import_optional("timm.models").adapt_input_conv(len(BANDS), first)}
        # Swin's position tables and Scale-MAE's are computed, not learned.
        computed: tuple[str, ...] = ("relative_coords_table", "relative_position_index")
        if hasattr(self.body, "res"):
            computed += ("pos_embed",)
        load_matching(name, self.body, weights, computed)

    def forward(self, image: torch.Tensor) -> list[torch.Tensor]:
        """Return the one stage as (batch, channel, row, column)."""
        if not hasattr(self.body, "forward_features"):
            return [self.body(image)]
        tokens = self.body.forward_features(image)[:, self.body.num_prefix_tokens :]
        return [tokens.mT.unflatten(-1, self.body.patch_embed.grid_size)]


def baseline_decoder(name: str, backbone: Backbone | ConvertedBackbone) -> tuple[nn.Module, int, int]:
    """Build the module that makes one map of features from the stages, and return it with its width and stride."""
    channels = backbone.channels
    stride = backbone.reductions[-1]
    match BASELINES[name].decoder:
        case "unet":
            module = _import_optional("segmentation_models_pytorch.decoders.unet.decoder")
            widths = _UNET_WIDTHS[-len(channels) :]
            return module.UnetDecoder([len(BANDS), *channels], widths, len(widths)), widths[-1], 1
        case "deeplabv3":
            module = _import_optional("segmentation_models_pytorch.decoders.deeplabv3.decoder")
            decoder = module.DeepLabV3Decoder(channels[-1], _DEEPLAB_WIDTH, _DEEPLAB_RATES, False, 0.5)
            return decoder, _DEEPLAB_WIDTH, stride
    return _LastStage(), channels[-1], stride


class _LastStage(nn.Module):
    """The decoder of a linear baseline, which passes on the last stage."""

    def forward(self, stages: Sequence[torch.Tensor]) -> torch.Tensor:
        return stages[-1]


class BaselineHead(nn.Module):
    """A baseline's last layer, which predicts one variable."""

    def __init__(self, architecture: Architecture, output: OutputSpec) -> None:
        super().__init__()
        self.output = output
        self.stride = architecture.token_stride
        decoder = BASELINES[str(architecture.baseline)].decoder
        self.unfolds = decoder == "linear"
        count = len(output.quantiles) * (self.stride**2 if self.unfolds else 1)
        self.last = nn.Conv2d(architecture.width, count, 3 if decoder == "unet" else 1, padding="same")

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Turn the decoder's features into the variable's (batch, quantile, row, column)."""
        with torch.autocast(features.device.type, enabled=False):
            pixels = self.last(features.float())
        if self.unfolds:
            pixels = functional.pixel_shuffle(pixels, self.stride)
        elif self.stride > 1:
            pixels = functional.interpolate(pixels, scale_factor=self.stride, mode="bilinear")
        return pixels * self.output.deviation + self.output.mean
