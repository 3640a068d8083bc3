"""What the names of presets and baselines mean for a network's layers. Importing this does not load torch.

Stored models hold only these names, so a change to an entry would stop their weights from fitting. How each preset is
trained is in `landgauge.training.recipes`.
"""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class FusionPreset:
    """The settings of the modules that fuse the tokens of several dates."""

    date_features: Literal["year_and_day", "season_and_gap"]
    """The season and the gap to the target hold for any year, even one that training never saw."""
    date_scales_tokens: bool
    """A date scales each feature as well as shifting it, because what a feature means depends on the season."""
    mlp_ratio: int


@dataclass(frozen=True)
class UPerNetPreset:
    """The settings of the head that turns tokens into a map."""

    width: int
    narrow_width: int
    """This replaces `width` behind a narrow encoder."""
    level_widths: tuple[int, ...] | None
    """The pyramid's widths, finest first. With None, each level has the head's width."""
    keeps_fine_tokens: bool
    """Tokens finer than the pyramid's top keep their grid, and are not resized to that level's."""
    window_bins: tuple[int, ...]
    """Context is pooled over the whole window, into grids of these sides."""
    local_pool_sides: tuple[int, ...]
    """Context is pooled over squares of these sides, so that it does not depend on the window."""
    norm_groups: int | None
    """Layers have group norm and GELU. With None they have ReLU alone, which does not depend on the window."""
    fuse_kernel: int
    dropout: float


@dataclass(frozen=True)
class NetworkPreset:
    """The settings of every network that learns from an archive."""

    fusion: FusionPreset
    upernet: UPerNetPreset
    published_autoencoder: bool
    """Stage one uses the decoder that was published with its encoder, and not the one that learns fastest."""
    forecast_decoder: Literal["transformer", "convolution"]
    standardises_patches: bool
    """Stage two predicts each patch's pattern, without its mean and standard deviation."""
    change_head_sees_dates: bool
    """A map of change is made from both dates' tokens as well as from their difference."""


NETWORK_PRESETS = {
    "default": NetworkPreset(
        fusion=FusionPreset(date_features="season_and_gap", date_scales_tokens=True, mlp_ratio=2),
        upernet=UPerNetPreset(
            width=96,
            narrow_width=32,
            level_widths=None,
            keeps_fine_tokens=True,
            window_bins=(),
            local_pool_sides=(3, 5),
            norm_groups=None,
            fuse_kernel=1,
            dropout=0.0,
        ),
        published_autoencoder=False,
        forecast_decoder="convolution",
        standardises_patches=False,
        change_head_sees_dates=True,
    ),
    "paper": NetworkPreset(
        fusion=FusionPreset(date_features="year_and_day", date_scales_tokens=False, mlp_ratio=4),
        upernet=UPerNetPreset(
            width=256,
            narrow_width=256,
            level_widths=(256, 512, 1024, 2048),
            keeps_fine_tokens=False,
            window_bins=(1, 2, 3, 6),
            local_pool_sides=(),
            norm_groups=32,
            fuse_kernel=3,
            dropout=0.5,
        ),
        published_autoencoder=True,
        forecast_decoder="transformer",
        standardises_patches=True,
        change_head_sees_dates=False,
    ),
}

BASELINE_WINDOW = 224
_SIZED: dict[str, bool | int] = {"img_size": BASELINE_WINDOW}


@dataclass(frozen=True)
class Baseline:
    """A single-task height model to compare with: one of SatelliteCalculator's table I, or a smaller U-Net."""

    backbone: str
    """A name in timm, or `torchgeo/` and a function in TorchGeo."""
    decoder: Literal["unet", "deeplabv3", "linear"] = "linear"
    """A linear decoder maps each token of the last stage to its block of pixels."""
    options: dict[str, bool | int] = field(default_factory=dict)
    pickled_at: str | None = None
    """Where the weights are, if they are published only as pickles."""


BASELINES = {
    "unet": Baseline("resnet34.tv_in1k", "unet"),
    "deeplabv3": Baseline("resnet50.tv2_in1k", "deeplabv3", {"output_stride": 8}),
    "vit-b": Baseline("deit3_base_patch16_224.fb_in22k_ft_in1k", options=_SIZED),
    "hvit": Baseline("vit_base_r50_s16_224.orig_in21k", options=_SIZED),
    "pcpvt": Baseline("twins_pcpvt_base.in1k"),
    "swin": Baseline("swin_base_patch4_window7_224.ms_in22k_ft_in1k"),
    "pvtv2": Baseline("pvt_v2_b3.in1k"),
    "scalemae": Baseline("torchgeo/scalemae_large_patch16", pickled_at="TorchGeo's ScaleMAELarge16_Weights.FMOW_RGB"),
    "dinov2": Baseline("vit_base_patch14_dinov2.lvd142m", options=_SIZED),
    "clip": Baseline("vit_base_patch16_clip_quickgelu_224.openai", options=_SIZED),
    "tolan": Baseline(
        "vit_large_patch16_224", options=_SIZED, pickled_at="SSLlarge of facebookresearch/HighResCanopyHeight"
    ),
    "satlas": Baseline("torchgeo/swin_v2_b", pickled_at="TorchGeo's Swin_V2_B_Weights.NAIP_RGB_SI_SATLAS"),
    "unet-resnet18": Baseline("resnet18.a1_in1k", "unet"),
}


def min_batch_size(baseline: str | None) -> int:
    """Return the fewest crops that one process can train on.

    DeepLabv3 needs two, because one of its batch norms gets a single pooled value from each crop.
    """
    return 2 if baseline == "deeplabv3" else 1
