"""MERGED: rewrite this docstring.

UPerNet on one grid of tokens: a pyramid made from it, pooled context at its top, and top-down fusion.

The networks that learn from an archive. They take its physical values, with NaN at nodata.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Encoder, Reconstruction
from landgauge.models.encoders.registry import build_encoder
from landgauge.models.fusion import FrameDates, build_fusion
from landgauge.models.size import within_reason
from landgauge.models.spec import InputSpec, PretrainedEncoderSpec, TaskModelSpec

_STRIDES = (1, 2, 4, 8)
_PAPER_WIDTHS, _PAPER_BINS = (256, 512, 1024, 2048), (1, 2, 3, 6)
_REACHES = (3, 5)
_PAPER_DECODER = {"width": 512, "depth": 2, "heads": 8}


class UPerNet(nn.Module):
    """The compact one pools over a fixed reach and has no group norm, so its map does not depend on the window."""

    def __init__(self, channels: int, outputs: int, patch: int, *, paper: bool) -> None:
        super().__init__()
        self.paper = paper
        width = 256 if paper else 32 if channels <= 128 else 96
        widths = _PAPER_WIDTHS if paper else (width,) * len(_STRIDES)
        self.stride = _STRIDES[-1] if paper else min(patch, _STRIDES[-1])
        self.branches = nn.ModuleList(
            self._branch(channels, count, self.stride // stride) for count, stride in zip(widths, _STRIDES, strict=True)
        )
        pools = [nn.AdaptiveAvgPool2d(n) for n in _PAPER_BINS] if paper else [_local_pool(n) for n in _REACHES]
        self.pools = nn.ModuleList(nn.Sequential(pool, self._layer(widths[-1], width, 1)) for pool in pools)
        self.context = self._layer(widths[-1] + len(pools) * width, width, 3)
        self.laterals = nn.ModuleList(self._layer(count, width, 1) for count in widths[:-1])
        self.smoothing = nn.ModuleList(self._layer(width, width, 3) for _ in widths[:-1])
        self.fuse = self._layer(len(widths) * width, width, 3 if paper else 1)
        self.classes = nn.Sequential(nn.Dropout2d(0.5 if paper else 0), nn.Conv2d(width, outputs, 3, padding=1))

    def forward(self, grid: Tensor, shape: tuple[int, int]) -> Tensor:
        """From (batch, row, column, channel) to (batch, output, *shape)."""
        tokens = _resized(grid.permute(0, 3, 1, 2), tuple(-(-side // self.stride) for side in shape))
        levels = [
            branch(
                functional.avg_pool2d(tokens, stride // self.stride, ceil_mode=True) if stride > self.stride else tokens
            )
            for branch, stride in zip(self.branches, _STRIDES, strict=True)
        ]
        top = levels.pop()
        above = self.context(torch.cat([top, *(_resized(pool(top), top.shape[2:]) for pool in self.pools)], 1))
        pyramid = [above]
        for level, lateral, smoothing in zip(reversed(levels), self.laterals[::-1], self.smoothing[::-1], strict=True):
            above = lateral(level) + _resized(above, level.shape[2:])
            pyramid.append(smoothing(above))
        fused = self.fuse(torch.cat([_resized(level, above.shape[2:]) for level in pyramid], 1))
        return self.classes(fused)[..., : shape[0], : shape[1]]

    def _branch(self, channels: int, width: int, enlargement: int) -> nn.Module:
        enlarge = [nn.ConvTranspose2d(width, width, enlargement, enlargement)] if enlargement > 1 else []
        return nn.Sequential(nn.Conv2d(channels, width, 1), *enlarge)

    def _layer(self, channels: int, width: int, kernel: int) -> nn.Module:
        convolution = nn.Conv2d(channels, width, kernel, padding=kernel // 2)
        if self.paper:
            return nn.Sequential(convolution, nn.GroupNorm(32, width), nn.GELU())
        nn.init.kaiming_normal_(convolution.weight)
        return nn.Sequential(convolution, nn.ReLU(inplace=True))


def _local_pool(side: int) -> nn.Module:
    return nn.AvgPool2d(side, 1, side // 2, count_include_pad=False)


def _resized(features: Tensor, shape: tuple[int, ...]) -> Tensor:
    return features if features.shape[2:] == shape else functional.interpolate(features, shape, mode="bilinear")


class FrameBatch(NamedTuple):
    images: Tensor
    """(batch, frame, band, row, column)"""
    dates: FrameDates

    def to(self, device: torch.device) -> FrameBatch:
        return FrameBatch(self.images.to(device), FrameDates(*(part.to(device) for part in self.dates)))


class Normaliser(nn.Module):
    gain: Tensor
    shift: Tensor

    def __init__(self, sensing: InputSpec) -> None:
        super().__init__()
        self.clipped = sensing.clipped
        gain = 1 / torch.tensor(sensing.deviation).view(-1, 1, 1) / (4 if self.clipped else 1)
        self.register_buffer("gain", gain, persistent=False)
        self.register_buffer("shift", 0.5 * self.clipped - torch.tensor(sensing.mean).view_as(gain) * gain, False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The image with 0 at nodata, and (..., 1, row, column), True where a pixel has data."""
        scaled = torch.addcmul(self.shift, image, self.gain)
        if self.clipped:
            scaled.clamp_(0, 1)
        # The first, middle and last bands are never all dead ones.
        valid = ~scaled[..., [0, scaled.shape[-3] // 2, -1], :, :].isnan().all(-3, keepdim=True)
        return scaled.nan_to_num_(0.0), valid

    def undone(self, scaled: Tensor) -> Tensor:
        return (scaled - self.shift) / self.gain


class _Encoded(nn.Module):
    def __init__(self, description: PretrainedEncoderSpec | TaskModelSpec) -> None:
        super().__init__()
        self.normaliser = Normaliser(description.sensing)
        self.encoder = build_encoder(description.encoder)
        self._frozen = False

    def freeze_encoder(self) -> None:
        self._frozen = True
        self.encoder.freeze()

    def train(self, mode: bool = True) -> _Encoded:
        super().train(mode)
        self.encoder.train(mode and not self._frozen)
        return self

    def _whole_patches(self, image: Tensor) -> Tensor:
        down, across = (-side % self.encoder.patch for side in image.shape[-2:])
        return functional.pad(image, (0, across, 0, down)) if down or across else image


class MaskedModel(nn.Module):
    """Stage one."""

    def __init__(self, description: PretrainedEncoderSpec) -> None:
        super().__init__()
        self.normaliser = Normaliser(description.sensing)
        with within_reason(description.encoder):
            self.autoencoder = build_encoder(description.encoder).autoencoder(paper=description.paper)

    @property
    def encoder(self) -> Encoder:
        return self.autoencoder.encoder

    def forward(self, image: Tensor) -> Tensor:
        return self.autoencoder(*self.normaliser(image))

    def reconstruct(self, image: Tensor) -> Reconstruction:
        return self.autoencoder.reconstruct(*self.normaliser(image))


class Forecaster(_Encoded):
    """Stage two: from the frozen encoder's tokens of earlier frames to the normalised pixels of the next."""

    def __init__(self, description: PretrainedEncoderSpec) -> None:
        super().__init__(description)
        assert description.temporal is not None
        self.freeze_encoder()
        self.paper = description.paper
        self.temporal = build_fusion(description.temporal, self.encoder.width)
        width = _PAPER_DECODER["width"] if self.paper else min(2 * self.encoder.width, 128)
        self.projection = nn.Linear(self.encoder.width, width)
        self.blocks = layers.transformer_blocks(**_PAPER_DECODER) if self.paper else None
        self.mix = None if self.paper else nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.pixels = nn.Linear(width, self.encoder.patch**2 * description.encoder.bands)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(self.normaliser(images)[0]).grid

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        """`tokens` are (batch, frame, row, column, width), from `encode`."""
        shape = tokens.shape[2], tokens.shape[3]
        hidden = self.projection(self.temporal(tokens.flatten(2, 3), dates))
        if self.mix is None:
            hidden = hidden + layers.grid_sinusoids(shape, hidden.shape[-1], hidden.device)
            for block in self.blocks or ():
                hidden = block(hidden)
        else:
            near = self.mix(hidden.unflatten(1, shape).permute(0, 3, 1, 2))
            hidden = functional.gelu(hidden + near.permute(0, 2, 3, 1).flatten(1, 2))
        return layers.unpatchify(self.pixels(hidden).unflatten(-1, (self.encoder.patch**2, -1)), shape)


class TaskNetwork(_Encoded):
    """Gives (batch, class) for a multi-label task, and otherwise (batch, class or 1, row, column)."""

    def __init__(self, description: TaskModelSpec) -> None:
        super().__init__(description)
        self.target, self.paper = description.target, description.paper
        width, outputs = self.encoder.width, len(self.target.classes) or 1
        self.temporal = build_fusion(description.temporal, width) if description.temporal else None
        self.head: nn.Module
        if self.target.kind == "multilabel":
            self.head = nn.Linear(width, outputs)
        else:
            channels = 3 * width if self.target.horizon == "change" and not self.paper else width
            self.head = UPerNet(channels, outputs, self.encoder.patch, paper=self.paper)

    def forward(self, frames: FrameBatch) -> Tensor:
        present = frames.dates.present
        is_whole = bool(present.all())
        # Padding never enters the encoder, whose batch norm would count it.
        images = self._whole_patches(
            self.normaliser(frames.images.flatten(0, 1) if is_whole else frames.images[present])[0]
        )
        grid, summary = self.encoder(images)
        real = summary[:, None] if self.target.kind == "multilabel" else grid.flatten(1, 2)
        if is_whole:
            tokens = real.unflatten(0, present.shape)
        else:
            tokens = real.new_zeros(*present.shape, *real.shape[1:]).index_put((present,), real)
        if self.target.horizon == "change":
            change = (tokens[:, 1] - tokens[:, 0]).abs()
            fused = (
                change if self.paper or self.target.kind == "multilabel" else torch.cat([change, *tokens.unbind(1)], -1)
            )
        else:
            fused = self.temporal(tokens, frames.dates) if self.temporal else tokens[:, 0]
        if self.target.kind == "multilabel":
            return self.head(fused[:, 0]).float()
        rows, cols = frames.images.shape[-2:]
        dense = self.head(fused.unflatten(1, grid.shape[1:3]), images.shape[-2:])[..., :rows, :cols].float()
        return dense * self.target.deviation + self.target.mean if self.target.kind == "regression" else dense


type TemporalNetwork = MaskedModel | Forecaster | TaskNetwork


def build_network(description: PretrainedEncoderSpec | TaskModelSpec) -> MaskedModel | Forecaster | TaskNetwork:
    if isinstance(description, TaskModelSpec):
        return TaskNetwork(description)
    return Forecaster(description) if description.temporal else MaskedModel(description)
