"""The single-task models of the paper's table I, and a smaller U-Net. Reading this does not load torch."""

from dataclasses import dataclass, field
from typing import Literal

WINDOW = 224
LEARNING_RATE = 2.5e-4
"""The pretrained U-Net's best (docs/results.md)."""
_SIZED: dict[str, bool | int] = {"img_size": WINDOW}


@dataclass(frozen=True)
class Baseline:
    backbone: str
    """A name in timm, or `torchgeo/` and a function in TorchGeo."""
    decoder: Literal["unet", "deeplabv3", "linear"] = "linear"
    """A linear one maps each token of the last stage to its block of pixels."""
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


def least_share(baseline: str | None) -> int:
    """Of a batch, for each process. DeepLabv3's batch norm gets one pooled value from each crop."""
    return 2 if baseline == "deeplabv3" else 1
