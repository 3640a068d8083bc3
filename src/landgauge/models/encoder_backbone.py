"""A ChronoEarth encoder, with or without its temporal module, as the calculator's backbone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.models.description import Encoding
from landgauge.models.encoders.registry import build_encoder
from landgauge.models.series import Normaliser
from landgauge.models.temporal import Dates, build_fusion


class EncoderBackbone(nn.Module):
    """Takes the layers that `Encoding` describes, NaN where a frame has no data, and gives one stage."""

    def __init__(self, encoding: Encoding) -> None:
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

    def _dates(self, days: Tensor) -> Dates:
        """A token has a frame if most of its pixels do. One with no such frame keeps those that it has most of."""
        cover = functional.avg_pool2d((~days.isnan()).float(), self.encoder.patch)
        latest = functional.max_pool2d(days.nan_to_num(0.0), self.encoder.patch).round().long()
        cover, latest = (each.permute(0, 2, 3, 1).flatten(0, 2) for each in (cover, latest))
        present = (cover >= 0.5) | (cover == cover.amax(1, keepdim=True))
        return Dates(present, latest, torch.amax(latest * present, 1))
