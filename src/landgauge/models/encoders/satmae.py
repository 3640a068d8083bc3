"""SatMAE: a patch embedding for each group of bands, all in one sequence. Attributes follow its checkpoint's keys."""

from pathlib import Path

import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn

from landgauge.models.encoders import layers
from landgauge.models.encoders.base import Encoder, Tokens
from landgauge.models.encoders.masking import band_groups
from landgauge.models.encoders.published import read_weights
from landgauge.models.encoders.spec import EncoderSpec, TransformerSettings

SIZES = {
    "base": TransformerSettings(width=768, depth=12, heads=12, patch=8),
    "nano": TransformerSettings(width=96, depth=2, heads=2, patch=8),
}
SENTINEL2_NM = (492, 560, 665, 704, 740, 783, 833, 865, 1614, 2202)
SENTINEL2_GROUPS = [[0, 1, 2, 6], [3, 4, 5, 7], [8, 9]]


class SatMAE(Encoder):
    band_weights = ("patch_embed.",)

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.settings = settings = spec.settings(SIZES)
        self.width, self.patch = settings.width, settings.patch
        self.groups = _groups(spec)
        self.patch_embed = nn.ModuleList(PatchEmbed(None, self.patch, len(group), self.width) for group in self.groups)
        self.cls_token = layers.learned_tokens(1, 1, self.width)
        self.blocks = layers.transformer_blocks(self.width, settings.depth, settings.heads)
        self.norm = layers.layer_norm(self.width)

    def forward(self, image: Tensor) -> Tokens:
        shape, count, group_width = self.grid_shape(image), len(self.groups), self.width // 12 * 4
        positions = layers.grid_sinusoids(shape, self.width - group_width, image.device)
        groups = layers.sinusoids(torch.arange(count, device=image.device), group_width)
        codes = torch.cat([positions.repeat(count, 1), groups.repeat_interleave(len(positions), 0)], 1)
        tokens = torch.cat(
            [embed(image[:, group]) for embed, group in zip(self.patch_embed, self.groups, strict=True)], 1
        )
        tokens = torch.cat([self.cls_token.expand(len(image), -1, -1), tokens + codes], 1)
        for block in self.blocks:
            tokens = block(tokens)
        tokens = self.norm(tokens)
        return Tokens(tokens[:, 1:].unflatten(1, (count, *shape)).mean(1), tokens[:, 0])

    def load_published(self, source: str | Path | None) -> list[str]:
        home = "pretrain-vit-base-e199.pth at zenodo.org/record/7338613" if self.width == 768 else None
        weights = read_weights(self.spec.name, source, pickled_at=home)
        if self.groups != SENTINEL2_GROUPS:
            weights = {key: value for key, value in weights.items() if not key.startswith(self.band_weights)}
        return self.load_matching(self, weights, self.band_weights)


def _groups(spec: EncoderSpec) -> list[list[int]]:
    if spec.has_bands(SENTINEL2_NM, within_nm=20):
        return SENTINEL2_GROUPS
    if spec.wavelengths_nm is None:
        return [list(range(spec.bands))]
    return [group.tolist() for group in band_groups(spec.known_wavelengths())]
