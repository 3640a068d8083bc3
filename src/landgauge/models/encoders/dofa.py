"""DOFA, from TorchGeo: a vision transformer whose patch filters are generated from the bands' wavelengths."""

from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Encoder, Tokens
from landgauge.models.encoders.published import read_weights
from landgauge.models.encoders.spec import LARGEST_PATCH, EncoderSpec, TransformerSettings
from landgauge.models.optional import optional

_TABLE_SIDE = 14


class DofaSettings(TransformerSettings):
    # Its convolution pads by a pixel, which would add tokens to smaller patches.
    patch: int = Field(default=16, ge=3, le=LARGEST_PATCH)


SIZES = {"base": DofaSettings(width=768, depth=12, heads=12), "nano": DofaSettings(width=64, depth=2, heads=2, patch=8)}


class DOFA(Encoder):
    wavelengths_um: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(SIZES)
        self.width, self.patch = settings.width, settings.patch
        self.register_buffer("wavelengths_um", torch.tensor(spec.known_wavelengths()) / 1000, persistent=False)
        self.body = optional("torchgeo.models", spec.name, "backbones").DOFA(
            img_size=_TABLE_SIDE * self.patch,
            patch_size=self.patch,
            embed_dim=self.width,
            depth=settings.depth,
            num_heads=settings.heads,
            num_classes=0,
        )
        # TorchGeo leaves this fixed table at 0 for a checkpoint to fill.
        self.body.pos_embed[0, 1:] = layers.grid_sinusoids((_TABLE_SIDE,) * 2, self.width, self.body.pos_embed.device)

    def forward(self, image: Tensor) -> Tokens:
        shape, body = self.grid_shape(image), self.body
        tokens = body.patch_embed(image, self.wavelengths_um)[0] + layers.resize_table(body.pos_embed[0, 1:], shape)
        tokens = torch.cat([(body.cls_token + body.pos_embed[:, :1]).expand(len(image), -1, -1), tokens], 1)
        for block in body.blocks:
            tokens = block(tokens)
        return Tokens(body.fc_norm(tokens[:, 1:]).unflatten(1, shape), body.fc_norm(tokens[:, 1:].mean(1)))

    def load_published(self, source: str | Path | None) -> list[str]:
        home = "dofa_base_patch16_224-a0275954.pth at huggingface.co/torchgeo/dofa" if self.width == 768 else None
        weights = read_weights(self.spec.name, source, pickled_at=home)
        return self.load_matching(self.body, weights, ("fc_norm",))
