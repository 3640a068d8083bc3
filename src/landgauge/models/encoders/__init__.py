"""The encoders that turn an image into tokens, by name: ours, and those that other packages offer.

Listing them does not load torch.
"""

import difflib
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from landgauge.errors import LandgaugeError
from landgauge.models.spec import EncoderSpec

if TYPE_CHECKING:
    from landgauge.models.encoders.base import Encoder

ENTRY_POINT_GROUP = "landgauge.backbones"
_FAMILIES = {  # a family's bare name means its first size
    "conv": ("convolutional:ConvolutionalEncoder", ("nano", "tiny", "small")),
    "spectralvit": ("spectralvit:SpectralViT", ("nano", "tiny", "small", "base", "large")),
    "lessvit": ("lessvit:LESSViT", ("nano", "tiny", "small", "base")),
    "dofa": ("foundation:DOFA", ("base", "nano")),
    "satmae": ("foundation:SatMAE", ("base", "nano")),
    "dinov3": ("foundation:DINOv3", ("base", "small", "nano")),
    "hypersigma": ("foundation:HyperSIGMA", ("base", "nano")),
}


def encoder_names() -> list[str]:
    """Return every name that `build_encoder` takes."""
    return list(_builders())


def build_encoder(spec: EncoderSpec) -> Encoder:
    """Build the encoder that a spec describes, with random weights."""
    from landgauge.models.encoders.base import Encoder, size_limit

    builders = _builders()
    if spec.name not in builders:
        close = difflib.get_close_matches(spec.name.lower(), builders) or builders
        raise LandgaugeError(f"There is no backbone called {spec.name!r}. Try {', '.join(close)}.")
    if spec.bands < 1 or (spec.wavelengths_nm is not None and len(spec.wavelengths_nm) != spec.bands):
        raise LandgaugeError(
            f"{spec.name} was given {spec.bands} bands and {len(spec.wavelengths_nm or ())} wavelengths. "
            "Give at least one band, and one wavelength for each."
        )
    source = builders[spec.name]
    try:
        builder = source.load()
    except (ImportError, AttributeError) as error:
        raise LandgaugeError(
            f"The backbone {spec.name} cannot be imported from {source.value} ({error}). "
            "Reinstall the package that provides it."
        ) from error
    with size_limit(spec):
        encoder = builder(spec)
    if not isinstance(encoder, Encoder):
        raise LandgaugeError(
            f"{source.value} gave a {type(encoder).__name__} for the backbone {spec.name}. "
            f"Make it return a subclass of {Encoder.__module__}.Encoder."
        )
    return encoder


def _builders() -> dict[str, EntryPoint]:
    builders = {
        name: EntryPoint(name, f"{__package__}.{target}", ENTRY_POINT_GROUP)
        for family, (target, sizes) in _FAMILIES.items()
        for name in (family, *(f"{family}-{size}" for size in sizes))
    }
    for plugin in entry_points(group=ENTRY_POINT_GROUP):
        builders.setdefault(plugin.name, plugin)  # a model file's name must mean the same everywhere
    return builders
