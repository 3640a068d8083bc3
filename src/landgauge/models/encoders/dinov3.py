"""DINOv3, from timm, with a patch embedding for the bands at hand."""

from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from landgauge.models.encoders.base import Encoder, Tokens
from landgauge.models.encoders.published import read_weights
from landgauge.models.encoders.spec import EncoderSpec, TransformerSettings

SIZES = {
    "base": TransformerSettings(width=768, depth=12, heads=12, patch=16),
    "small": TransformerSettings(width=384, depth=12, heads=6, patch=16),
    "nano": TransformerSettings(width=64, depth=2, heads=2, patch=8),
}
HUB_NAMES = {768: "timm/vit_base_patch16_dinov3.lvd1689m", 384: "timm/vit_small_patch16_dinov3.lvd1689m"}


class DINOv3(Encoder):
    band_weights = ("body.patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(SIZES)
        self.width, self.patch = settings.width, settings.patch
        self.body: Any = timm.create_model(
            "vit_base_patch16_dinov3",
            in_chans=spec.bands,
            patch_size=self.patch,
            embed_dim=self.width,
            depth=settings.depth,
            num_heads=settings.heads,
            num_classes=0,
            init_values=1.0,  # timm's 1e-5 would leave the blocks idle through a short run from scratch
        )

    def forward(self, image: Tensor) -> Tokens:
        shape, tokens = self.grid_shape(image), self.body.forward_features(image)
        return Tokens(tokens[:, self.body.num_prefix_tokens :].unflatten(1, shape), tokens[:, 0])

    def load_published(self, source: str | Path | None) -> list[str]:
        weights = read_weights(self.spec.name, source or HUB_NAMES.get(self.width))
        if not self.spec.has_bands((665, 560, 490), within_nm=50):
            weights = {key: value for key, value in weights.items() if not key.startswith("patch_embed.")}
        return self.load_matching(self.body, weights, ("patch_embed.",))
