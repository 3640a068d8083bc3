"""The networks that learn from an archive: the two stages of pretraining, and the model of a task with its head.

They take the archive's physical values, with NaN at nodata.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.encoders import build_encoder, layers
from landgauge.models.encoders.base import Encoder, Reconstruction, size_limit
from landgauge.models.fusion import FrameDates, build_fusion
from landgauge.models.presets import NETWORK_PRESETS, UPerNetPreset
from landgauge.models.spec import InputSpec, PretrainedEncoderSpec, TaskModelSpec, TemporalSpec

type TemporalNetwork = MaskedModel | Forecaster | TaskNetwork

_TRANSFORMER_DECODER = {"width": 512, "depth": 2, "heads": 8}
_MAX_CONVOLUTION_DECODER_WIDTH = 128
_PYRAMID_STRIDES = (1, 2, 4, 8)
_MAX_NARROW_CHANNELS = 128


class FrameBatch(NamedTuple):
    """A batch of sequences of images, with their dates."""

    images: Tensor
    """(batch, frame, band, row, column)"""
    dates: FrameDates

    def to(self, device: torch.device) -> FrameBatch:
        """Return the batch on this device."""
        dates = FrameDates(*(part.to(device) for part in self.dates))
        return FrameBatch(self.images.to(device), dates)


class Normaliser(nn.Module):
    """The layer that turns physical values into an encoder's input."""

    gain: Tensor
    shift: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.clipped = spec.clipped
        gain = 1 / torch.tensor(spec.deviation).view(-1, 1, 1)
        centre = 0.0
        if self.clipped:  # two standard deviations either side of the mean become 0 to 1
            gain = gain / 4
            centre = 0.5
        self.register_buffer("gain", gain, persistent=False)
        self.register_buffer("shift", centre - torch.tensor(spec.mean).view_as(gain) * gain, persistent=False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scaled image with 0 at nodata, and a (..., 1, row, column) mask of the pixels with data."""
        scaled = torch.addcmul(self.shift, image, self.gain)
        if self.clipped:
            scaled.clamp_(0, 1)
        # The first, middle and last bands are never all dead ones.
        probed = scaled[..., [0, scaled.shape[-3] // 2, -1], :, :]
        valid = ~probed.isnan().all(-3, keepdim=True)
        return scaled.nan_to_num_(0.0), valid

    def denormalise(self, scaled: Tensor) -> Tensor:
        """Turn scaled values back into physical ones."""
        return (scaled - self.shift) / self.gain


class MaskedModel(nn.Module):
    """Stage one of pretraining: an encoder in its masked autoencoder."""

    def __init__(self, spec: PretrainedEncoderSpec) -> None:
        super().__init__()
        preset = NETWORK_PRESETS[spec.preset]
        self.normaliser = Normaliser(spec.sensing)
        with size_limit(spec.encoder):
            self.autoencoder = build_encoder(spec.encoder).autoencoder(paper=preset.published_autoencoder)

    @property
    def encoder(self) -> Encoder:
        """Return the encoder that is being pretrained."""
        return self.autoencoder.encoder

    def forward(self, image: Tensor) -> Tensor:
        """Return the loss on a random mask of (batch, band, row, column)."""
        return self.autoencoder(*self.normaliser(image))

    def reconstruct(self, image: Tensor) -> Reconstruction:
        """Hide a random part of the images, and rebuild it in normalised values."""
        return self.autoencoder.reconstruct(*self.normaliser(image))


class _EncoderNetwork(nn.Module):
    """A network around an encoder that can be frozen."""

    def __init__(self, spec: TemporalSpec) -> None:
        super().__init__()
        self.preset = NETWORK_PRESETS[spec.preset]
        self.normaliser = Normaliser(spec.sensing)
        self.encoder = build_encoder(spec.encoder)
        self._is_frozen = False

    def freeze_encoder(self) -> None:
        """Stop the encoder's pretrained weights and its batch statistics from changing."""
        self._is_frozen = True
        self.encoder.freeze()

    def train(self, mode: bool = True) -> Self:
        """Set the mode as torch does, except that a frozen encoder stays in evaluation mode."""
        super().train(mode)
        self.encoder.train(mode and not self._is_frozen)
        return self


class Forecaster(_EncoderNetwork):
    """Stage two of pretraining: from the frozen encoder's tokens of earlier frames to the pixels of the next."""

    def __init__(self, spec: PretrainedEncoderSpec) -> None:
        super().__init__(spec)
        assert spec.temporal is not None
        self.freeze_encoder()
        self.standardises_patches = self.preset.standardises_patches
        self.temporal = build_fusion(spec.temporal, self.encoder.width)
        if self.preset.forecast_decoder == "transformer":
            width = _TRANSFORMER_DECODER["width"]
            self.projection = nn.Linear(self.encoder.width, width)
            self.blocks = layers.transformer_blocks(**_TRANSFORMER_DECODER)
        else:
            width = min(2 * self.encoder.width, _MAX_CONVOLUTION_DECODER_WIDTH)
            self.projection = nn.Linear(self.encoder.width, width)
            self.mix = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.pixels = nn.Linear(width, self.encoder.patch**2 * spec.encoder.bands)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the grid of tokens of each image, which can be kept because the encoder is frozen."""
        scaled, _ = self.normaliser(images)
        return self.encoder(scaled).grid

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        """Predict the normalised image on the target's day from `encode`'s (batch, frame, row, column, width)."""
        shape = (tokens.shape[2], tokens.shape[3])
        hidden = self.projection(self.temporal(tokens.flatten(2, 3), dates))
        if self.preset.forecast_decoder == "transformer":
            hidden = hidden + layers.grid_sinusoids(shape, hidden.shape[-1], hidden.device)
            for block in self.blocks:
                hidden = block(hidden)
        else:
            neighbours = self.mix(hidden.unflatten(1, shape).permute(0, 3, 1, 2))
            hidden = functional.gelu(hidden + neighbours.permute(0, 2, 3, 1).flatten(1, 2))
        patches = self.pixels(hidden).unflatten(-1, (self.encoder.patch**2, -1))
        return layers.unpatchify(patches, shape)


class TaskNetwork(_EncoderNetwork):
    """The model of a task: an encoder, a temporal module if it takes several dates, and a head."""

    head: nn.Module

    def __init__(self, spec: TaskModelSpec) -> None:
        super().__init__(spec)
        self.target = spec.target
        width = self.encoder.width
        outputs = len(self.target.classes) or 1
        self.temporal = build_fusion(spec.temporal, width) if spec.temporal else None
        is_map_of_change = self.target.horizon == "change" and self.target.kind != "multilabel"
        self._head_sees_dates = is_map_of_change and self.preset.change_head_sees_dates
        if self.target.kind == "multilabel":
            self.head = nn.Linear(width, outputs)
        else:
            channels = 3 * width if self._head_sees_dates else width
            self.head = UPerNet(channels, outputs, self.encoder.patch, self.preset.upernet)

    def forward(self, frames: FrameBatch) -> Tensor:
        """Return (batch, class) for a multi-label task, and otherwise (batch, class or 1, row, column)."""
        present = frames.dates.present
        has_padding = not present.all()
        # Padding never enters the encoder, whose batch norm would count it.
        images, _ = self.normaliser(frames.images[present] if has_padding else frames.images.flatten(0, 1))
        images = self._pad_to_whole_patches(images)
        grid, summary = self.encoder(images)

        encoded = summary[:, None] if self.target.kind == "multilabel" else grid.flatten(1, 2)
        if has_padding:
            tokens = encoded.new_zeros(*present.shape, *encoded.shape[1:]).index_put((present,), encoded)
        else:
            tokens = encoded.unflatten(0, present.shape)
        fused = self._fuse(tokens, frames.dates)
        if self.target.kind == "multilabel":
            return self.head(fused[:, 0]).float()

        rows, cols = frames.images.shape[-2:]
        padded = self.head(fused.unflatten(1, grid.shape[1:3]), images.shape[-2:])
        predicted = padded[..., :rows, :cols].float()
        if self.target.kind == "regression":
            return predicted * self.target.deviation + self.target.mean
        return predicted

    def _pad_to_whole_patches(self, images: Tensor) -> Tensor:
        below = -images.shape[-2] % self.encoder.patch
        right = -images.shape[-1] % self.encoder.patch
        return functional.pad(images, (0, right, 0, below)) if below or right else images

    def _fuse(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        if self.target.horizon == "change":
            change = (tokens[:, 1] - tokens[:, 0]).abs()
            return torch.cat([change, *tokens.unbind(1)], -1) if self._head_sees_dates else change
        return self.temporal(tokens, dates) if self.temporal else tokens[:, 0]


class UPerNet(nn.Module):
    """UPerNet on one grid of tokens: a pyramid made from it, pooled context at its top, and top-down fusion."""

    def __init__(self, channels: int, outputs: int, patch: int, preset: UPerNetPreset) -> None:
        super().__init__()
        self.preset = preset
        width = preset.narrow_width if channels <= _MAX_NARROW_CHANNELS else preset.width
        widths = preset.level_widths or (width,) * len(_PYRAMID_STRIDES)
        top_stride = _PYRAMID_STRIDES[-1]
        self.stride = min(patch, top_stride) if preset.keeps_fine_tokens else top_stride
        self.branches = nn.ModuleList(
            _pyramid_branch(channels, level_width, self.stride // stride)
            for level_width, stride in zip(widths, _PYRAMID_STRIDES, strict=True)
        )
        pools: list[nn.Module] = [nn.AdaptiveAvgPool2d(bins) for bins in preset.window_bins]
        pools += [nn.AvgPool2d(side, 1, side // 2, count_include_pad=False) for side in preset.local_pool_sides]
        self.pools = nn.ModuleList(nn.Sequential(pool, self._layer(widths[-1], width, 1)) for pool in pools)
        self.context = self._layer(widths[-1] + len(pools) * width, width, 3)
        self.laterals = nn.ModuleList(self._layer(level_width, width, 1) for level_width in widths[:-1])
        self.smoothing = nn.ModuleList(self._layer(width, width, 3) for _ in widths[:-1])
        self.fuse = self._layer(len(widths) * width, width, preset.fuse_kernel)
        self.classes = nn.Sequential(nn.Dropout2d(preset.dropout), nn.Conv2d(width, outputs, 3, padding=1))

    def forward(self, grid: Tensor, shape: tuple[int, int]) -> Tensor:
        """Turn tokens of (batch, row, column, channel) into a map of (batch, output, *shape)."""
        token_shape = tuple(-(-side // self.stride) for side in shape)
        tokens = _resized(grid.permute(0, 3, 1, 2), token_shape)
        levels = []
        for branch, stride in zip(self.branches, _PYRAMID_STRIDES, strict=True):
            if stride > self.stride:
                levels.append(branch(functional.avg_pool2d(tokens, stride // self.stride, ceil_mode=True)))
            else:
                levels.append(branch(tokens))

        top = levels.pop()
        pooled = [_resized(pool(top), top.shape[2:]) for pool in self.pools]
        above = self.context(torch.cat([top, *pooled], 1))
        pyramid = [above]
        for level, lateral, smoothing in zip(reversed(levels), self.laterals[::-1], self.smoothing[::-1], strict=True):
            above = lateral(level) + _resized(above, level.shape[2:])
            pyramid.append(smoothing(above))
        fused = self.fuse(torch.cat([_resized(level, above.shape[2:]) for level in pyramid], 1))
        return self.classes(fused)[..., : shape[0], : shape[1]]

    def _layer(self, channels: int, width: int, kernel: int) -> nn.Module:
        convolution = nn.Conv2d(channels, width, kernel, padding=kernel // 2)
        if self.preset.norm_groups:
            return nn.Sequential(convolution, nn.GroupNorm(self.preset.norm_groups, width), nn.GELU())
        nn.init.kaiming_normal_(convolution.weight)
        return nn.Sequential(convolution, nn.ReLU(inplace=True))


def _pyramid_branch(channels: int, width: int, enlargement: int) -> nn.Module:
    enlarge = [nn.ConvTranspose2d(width, width, enlargement, enlargement)] if enlargement > 1 else []
    return nn.Sequential(nn.Conv2d(channels, width, 1), *enlarge)


def _resized(features: Tensor, shape: tuple[int, ...]) -> Tensor:
    return features if features.shape[2:] == shape else functional.interpolate(features, shape, mode="bilinear")
