"""Ways to make one set of tokens from those of several dates. None of them ever looks at padding."""

import math
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.errors import LandgaugeError
from landgauge.models.spec import FusionSpec

ENTRY_POINTS = "landgauge.temporal"
BUILT_IN = ("max", "attention", "pretrained", "random")
_YEAR_DAYS = 365.2425
_DAYS_TO_2000 = 10_957
_CYCLES_A_YEAR = (1, 2, 3, 4, 6, 9, 14, 23)
_GAP_DAYS = (8, 32, 128, 512, 2048)
_MAX_HEADS, _MIN_HEAD_WIDTH = 12, 16


class FrameDates(NamedTuple):
    """Days are counted from 1970."""

    present: Tensor
    """(batch, frame): False at padding."""
    days: Tensor
    """(batch, frame)"""
    target: Tensor
    """(batch,): the day to describe or predict."""


def build_fusion(fusion: FusionSpec, width: int) -> nn.Module:
    """A module from tokens (batch, frame, place, width) and `Dates` to (batch, place, width)."""
    if fusion.name == "max":
        return MaxPool()
    if fusion.name == "attention":
        return AttentionPool(width, paper=fusion.paper)
    if fusion.name in ("pretrained", "random"):
        return CausalTransformer(width, fusion.depth, paper=fusion.paper)
    return load_plugin(fusion.name)(width)


def load_plugin(name: str) -> Callable[[int], nn.Module]:
    known = entry_points(group=ENTRY_POINTS)
    if name not in known.names:
        raise LandgaugeError(f"--temporal is {name!r}. Choose from {', '.join([*BUILT_IN, *sorted(known.names)])}.")
    return known[name].load()


class MaxPool(nn.Module):
    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        return tokens.masked_fill(~dates.present[..., None, None], -math.inf).max(1).values


class DateEmbedding(nn.Module):
    """The paper's adds the year and the day. Ours takes the season and the gap, which hold for any year.

    It also scales each feature, because what a feature means depends on the season.
    """

    def __init__(self, width: int, *, paper: bool) -> None:
        super().__init__()
        self.paper, self.quarter = paper, width // 4
        self.linear = nn.Linear(4 * self.quarter if paper else 2 * len(_CYCLES_A_YEAR) + len(_GAP_DAYS), width)
        self.gains = None if paper else nn.Linear(self.linear.in_features, width)

    def forward(self, tokens: Tensor, target: Tensor, dates: FrameDates) -> tuple[Tensor, Tensor]:
        """The frames' tokens and the (batch, 1, 1, width) token that stands for the target, each with its date."""
        days = torch.cat([dates.days * dates.present, dates.target[:, None]], 1)[..., None]
        years = (days - _DAYS_TO_2000) / _YEAR_DAYS
        if self.paper:
            rates = 10_000 ** (-2 * torch.arange(self.quarter, device=days.device) / self.quarter)
            angles, further = 2 * math.pi * torch.cat([years.floor() / 20 * rates, years % 1 * rates], -1), []
        else:
            angles = 2 * math.pi * (years % 1) * years.new_tensor(_CYCLES_A_YEAR)
            further = [torch.tanh((days - days[:, -1:]) / years.new_tensor(_GAP_DAYS))]
        features = torch.cat([angles.sin(), angles.cos(), *further], -1)[:, :, None]
        shifts = self.linear(features)
        frames = (
            torch.addcmul(shifts[:, :-1], tokens, 1 + self.gains(features[:, :-1]))
            if self.gains
            else tokens + shifts[:, :-1]
        )
        return frames, target + shifts[:, -1:]


class _Attention(nn.Module):
    """Along time at each place."""

    def __init__(self, width: int, *, bias: bool = True) -> None:
        super().__init__()
        self.heads = max(
            n for n in range(1, _MAX_HEADS + 1) if n == 1 or (width % n == 0 and width >= n * _MIN_HEAD_WIDTH)
        )
        self.query, self.key, self.value = (nn.Linear(width, width, bias=bias) for _ in range(3))
        self.output = nn.Linear(width, width)

    def forward(self, asking: Tensor, tokens: Tensor, allowed: Tensor) -> Tensor:
        """`allowed` is (batch, asking frame, frame)."""
        query, key, value = (
            layer(part).unflatten(-1, (self.heads, -1)).flatten(2, 3)
            for layer, part in ((self.query, asking), (self.key, tokens), (self.value, tokens))
        )
        if asking.shape[1] == 1:  # matrices of one row are slower than plain products
            scores = (query * query.shape[-1] ** -0.5 * key).sum(-1, keepdim=True)
            attended = (scores.masked_fill(~allowed[:, 0, :, None, None], -math.inf).softmax(1) * value).sum(1, True)
        else:
            by_place = (part.transpose(1, 2) for part in (query, key, value))
            attended = functional.scaled_dot_product_attention(*by_place, allowed[:, None]).transpose(1, 2)  # type: ignore[call-arg]
        return self.output(attended.reshape(*asking.shape[:2], -1, tokens.shape[-1]))


class AttentionPool(nn.Module):
    """One layer, whose query is a learned token dated at the target."""

    def __init__(self, width: int, *, paper: bool) -> None:
        super().__init__()
        self.dates, self.attention = DateEmbedding(width, paper=paper), _Attention(width, bias=False)
        self.target = nn.Parameter(torch.randn(width) * 0.02)

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        frames, asking = self.dates(tokens, self.target, dates)
        return self.attention(asking.expand_as(frames[:, :1]), frames, dates.present[:, None])[:, 0]


class _Block(nn.Module):
    def __init__(self, width: int, ratio: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), _Attention(width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, ratio * width), nn.GELU(), nn.Linear(ratio * width, width)
        )

    def forward(self, tokens: Tensor, allowed: Tensor) -> Tensor:
        """Only the last frames, as many as `allowed` has rows, are worked out."""
        normed, asking = self.norm(tokens), slice(-allowed.shape[1], None)
        tokens = tokens[:, asking] + self.attention(normed[:, asking], normed, allowed)
        return tokens + self.mlp(tokens)


class CausalTransformer(nn.Module):
    """Stage two's module. A mask token, dated at the target, follows the frames, and each sees only earlier ones."""

    def __init__(self, width: int, depth: int, *, paper: bool) -> None:
        super().__init__()
        self.dates, self.mask_token = DateEmbedding(width, paper=paper), nn.Parameter(torch.randn(width) * 0.02)
        self.blocks = nn.ModuleList(_Block(width, 4 if paper else 2) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, dates: FrameDates) -> Tensor:
        return self.states(tokens, dates, last=1)[:, 0]

    def states(self, tokens: Tensor, dates: FrameDates, last: int) -> Tensor:
        """Of the `last` slots, the target's among them."""
        frames, target = self.dates(tokens, self.mask_token, dates)
        tokens = torch.cat([frames, target.expand_as(frames[:, :1])], 1)
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        allowed = functional.pad(dates.present, (0, 1))[:, None] & torch.ones_like(itself).tril() | itself
        for position, block in enumerate(self.blocks, 1):
            tokens = block(tokens, allowed[:, -last:] if position == len(self.blocks) else allowed)
        return self.norm(tokens)
