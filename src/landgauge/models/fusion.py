"""The temporal modules, which make one set of tokens from those of several dates. None of them looks at padding."""

import math
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.errors import LandgaugeError
from landgauge.models.presets import FusionPreset
from landgauge.models.spec import FusionSpec

FUSION_ENTRY_POINT_GROUP = "landgauge.temporal"
BUILT_IN_FUSIONS = ("max", "attention", "pretrained", "random")
_YEAR_DAYS = 365.2425
_DAYS_TO_2000 = 10_957
_CYCLES_A_YEAR = (1, 2, 3, 4, 6, 9, 14, 23)
_GAP_DAYS = (8, 32, 128, 512, 2048)
_MAX_HEADS = 12
_MIN_HEAD_WIDTH = 16


class FrameDates(NamedTuple):
    """The dates of a batch of sequences, in days from 1970."""

    present: Tensor
    """(batch, frame): False at padding."""
    days: Tensor
    """(batch, frame)"""
    target: Tensor
    """(batch,): the day to describe or predict."""


def build_fusion(spec: FusionSpec, width: int) -> nn.Module:
    """Build a module that takes tokens (batch, frame, place, width) and `FrameDates` to (batch, place, width)."""
    if spec.name == "max":
        return MaxPool()
    if spec.name == "attention":
        return AttentionPool(width, spec.preset)
    if spec.name in ("pretrained", "random"):
        return CausalTransformer(width, spec.depth, spec.preset)
    return load_plugin(spec.name)(width)


def load_plugin(name: str) -> Callable[[int], nn.Module]:
    """Load the temporal module that another package offers under this name."""
    known = entry_points(group=FUSION_ENTRY_POINT_GROUP)
    if name not in known.names:
        raise LandgaugeError(
            f"--temporal is {name!r}. Choose from {', '.join([*BUILT_IN_FUSIONS, *sorted(known.names)])}."
        )
    return known[name].load()


class MaxPool(nn.Module):
    """The fusion that takes each feature's largest value over the frames."""

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        """Fuse (batch, frame, place, width) into (batch, place, width)."""
        return tokens.masked_fill(~dates.present[..., None, None], -math.inf).max(1).values


class AttentionPool(nn.Module):
    """One layer of attention over the frames, whose query is a learned token dated at the target."""

    def __init__(self, width: int, preset: FusionPreset) -> None:
        super().__init__()
        self.dates = DateEmbedding(width, preset)
        self.attention = _TemporalAttention(width, bias=False)
        self.target = nn.Parameter(torch.randn(width) * 0.02)

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        """Fuse (batch, frame, place, width) into (batch, place, width)."""
        frames, query = self.dates(tokens, self.target, dates)
        return self.attention(query.expand_as(frames[:, :1]), frames, dates.present[:, None])[:, 0]


class CausalTransformer(nn.Module):
    """The module that stage two pretrains.

    A mask token, dated at the target, follows the frames, and each of them sees only earlier ones.
    """

    def __init__(self, width: int, depth: int, preset: FusionPreset) -> None:
        super().__init__()
        self.dates = DateEmbedding(width, preset)
        self.mask_token = nn.Parameter(torch.randn(width) * 0.02)
        self.blocks = nn.ModuleList(_TemporalBlock(width, preset.mlp_ratio) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        """Fuse (batch, frame, place, width) into (batch, place, width)."""
        return self.states(tokens, dates, last=1)[:, 0]

    def states(self, tokens: Tensor, dates: FrameDates, last: int) -> Tensor:
        """Return the final states of the `last` slots, of which the target's is the latest."""
        frames, target = self.dates(tokens, self.mask_token, dates)
        tokens = torch.cat([frames, target.expand_as(frames[:, :1])], 1)
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        not_later = torch.ones_like(itself).tril()
        present = functional.pad(dates.present, (0, 1))[:, None]
        allowed = (present & not_later) | itself
        for block in self.blocks[:-1]:
            tokens = block(tokens, allowed)
        return self.norm(self.blocks[-1](tokens, allowed[:, -last:]))


class DateEmbedding(nn.Module):
    """A layer that writes each frame's date into its tokens."""

    def __init__(self, width: int, preset: FusionPreset) -> None:
        super().__init__()
        self.preset = preset
        self.frequencies = width // 4
        if preset.date_features == "year_and_day":
            features = 4 * self.frequencies
        else:
            features = 2 * len(_CYCLES_A_YEAR) + len(_GAP_DAYS)
        self.linear = nn.Linear(features, width)
        self.gains = nn.Linear(features, width) if preset.date_scales_tokens else None

    def forward(self, tokens: Tensor, target: Tensor, dates: FrameDates) -> tuple[Tensor, Tensor]:
        """Return the frames' tokens and the (batch, 1, 1, width) token of the target, each with its date."""
        days = torch.cat([dates.days * dates.present, dates.target[:, None]], 1)[..., None]
        features = self._features(days)[:, :, None]
        shifts = self.linear(features)
        if self.gains is None:
            frames = tokens + shifts[:, :-1]
        else:
            frames = torch.addcmul(shifts[:, :-1], tokens, 1 + self.gains(features[:, :-1]))
        return frames, target + shifts[:, -1:]

    def _features(self, days: Tensor) -> Tensor:
        years = (days - _DAYS_TO_2000) / _YEAR_DAYS
        if self.preset.date_features == "year_and_day":
            rates = 10_000 ** (-2 * torch.arange(self.frequencies, device=days.device) / self.frequencies)
            angles = 2 * math.pi * torch.cat([years.floor() / 20 * rates, years % 1 * rates], -1)
            return torch.cat([angles.sin(), angles.cos()], -1)
        angles = 2 * math.pi * (years % 1) * years.new_tensor(_CYCLES_A_YEAR)
        gaps = torch.tanh((days - days[:, -1:]) / years.new_tensor(_GAP_DAYS))
        return torch.cat([angles.sin(), angles.cos(), gaps], -1)


class _TemporalAttention(nn.Module):
    """Attention along time, at each place on its own."""

    def __init__(self, width: int, *, bias: bool = True) -> None:
        super().__init__()
        most_heads = min(_MAX_HEADS, width // _MIN_HEAD_WIDTH)
        self.heads = max((heads for heads in range(1, most_heads + 1) if width % heads == 0), default=1)
        self.query = nn.Linear(width, width, bias=bias)
        self.key = nn.Linear(width, width, bias=bias)
        self.value = nn.Linear(width, width, bias=bias)
        self.output = nn.Linear(width, width)

    def forward(self, queries: Tensor, tokens: Tensor, allowed: Tensor) -> Tensor:
        """Attend from the queries to the frames that `allowed`, of (batch, query, frame), marks."""
        query = self._split_heads(self.query(queries))
        key = self._split_heads(self.key(tokens))
        value = self._split_heads(self.value(tokens))
        if queries.shape[1] == 1:  # matrices of one row are slower than plain products
            scores = (query * query.shape[-1] ** -0.5 * key).sum(-1, keepdim=True)
            weights = scores.masked_fill(~allowed[:, 0, :, None, None], -math.inf).softmax(1)
            attended = (weights * value).sum(1, keepdim=True)
        else:
            attended = functional.scaled_dot_product_attention(
                query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), allowed[:, None]
            ).transpose(1, 2)
        return self.output(attended.reshape(*queries.shape[:2], -1, tokens.shape[-1]))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """Turn (batch, frame, place, width) into (batch, frame, place and head, feature)."""
        return tokens.unflatten(-1, (self.heads, -1)).flatten(2, 3)


class _TemporalBlock(nn.Module):
    """A pre-norm transformer block along time."""

    def __init__(self, width: int, mlp_ratio: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = _TemporalAttention(width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, mlp_ratio * width), nn.GELU(), nn.Linear(mlp_ratio * width, width)
        )

    def forward(self, tokens: Tensor, allowed: Tensor) -> Tensor:
        """Work out only the last frames, as many as `allowed` has rows."""
        wanted = slice(-allowed.shape[1], None)
        normed = self.norm(tokens)
        tokens = tokens[:, wanted] + self.attention(normed[:, wanted], normed, allowed)
        return tokens + self.mlp(tokens)
