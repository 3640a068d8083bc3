"""What every encoder and masked autoencoder offers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from landgauge.errors import LandgaugeError
from landgauge.models.encoders.weights import load_matching
from landgauge.models.spec import EncoderSpec, Settings

_FREE_TO_CHANGE = {"dropout", "mask_ratio", "radius_m", "decoder_width", "decoder_depth", "decoder_heads"}


class Tokens(NamedTuple):
    grid: Tensor
    """(batch, row, column, width)"""
    summary: Tensor
    """(batch, width)"""


class Reconstruction(NamedTuple):
    rebuilt: Tensor
    """(batch, band, row, column) in the input's units. What was visible is passed through."""
    hidden: Tensor
    """True where the encoder was not shown the input. Broadcasts to `rebuilt`."""


class Encoder(nn.Module):
    """Built from a spec alone, with no download. A subclass sets `width` and `patch` and defines `forward`."""

    width: int
    patch: int
    """Pixels along the side of a token."""
    is_local = False
    """Whether a token depends on nearby pixels alone, so that windows of any size agree."""
    band_weights: tuple[str, ...] = ()
    """How the keys start of any weights that suit one set of bands only."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self._afresh: list[nn.Parameter] = []

    def forward(self, image: Tensor) -> Tokens:
        """Takes (batch, band, row, column), normalised and 0 at nodata, with any sides that `patch` divides."""
        raise NotImplementedError

    def init_from_data(self, spectra: Tensor) -> None:
        """Called once before training, with normalised (pixel, band) from the training ground."""

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        """This encoder with a fresh decoder: the published one, or the one that learns fastest."""
        raise LandgaugeError(
            f"{self.spec.name} has no masked autoencoder, so it cannot be pretrained here. "
            "Pretrain spectralvit or lessvit, or fine-tune this one directly."
        )

    def load_pretrained(self, other: Encoder) -> list[str]:
        """Take the weights of the same encoder, pretrained on any bands or image size. Says what starts afresh."""
        if type(other) is not type(self) or other._architecture() != self._architecture():
            raise self._another_kind(other)
        own, (offered, notes) = self.state_dict(), self.transferable(other)
        if offered.keys() - own.keys():
            raise self._another_kind(other)
        fitting = {key: value for key, value in offered.items() if value.shape == own[key].shape}
        self.load_state_dict(fitting, strict=False)
        return notes + self._start_afresh(self, [key for key in own if key not in fitting])

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        """The weights of `other`, fitted to this encoder's bands and size, and notes on how. `adopt` loads them."""
        weights, theirs = other.state_dict(), other.spec.wavelengths_nm
        if self.spec.has_bands(theirs, within_nm=5) if theirs else self.spec.bands == other.spec.bands:
            return weights, []
        return {key: value for key, value in weights.items() if not key.startswith(self.band_weights)}, []

    def load_published(self, source: str | Path | None) -> list[str]:
        """Load the makers' weights from a hub name or safetensors file. Says what starts afresh."""
        raise LandgaugeError(
            f"{self.spec.name} has no published weights that landgauge can load. "
            "Make some with `landgauge pretrain`, or start from scratch with --no-pretrained."
        )

    def load_matching(self, part: nn.Module, weights: dict[str, Tensor], optional: tuple[str, ...]) -> list[str]:
        """For `load_published`: all of this part's weights, except any whose key holds one of `optional`."""
        return self._start_afresh(part, load_matching(self.spec.name, part, weights, optional))

    def freeze(self) -> None:
        """Layers that found no pretrained weights still learn. Frozen, they would feed the rest noise."""
        self.requires_grad_(False).eval()
        for weight in self._afresh:
            weight.requires_grad_(True)

    def grid_shape(self, image: Tensor) -> tuple[int, int]:
        """Rows and columns of tokens. Refuses an image that this encoder cannot take."""
        bands, rows, columns = image.shape[1:]
        if bands != self.spec.bands:
            raise LandgaugeError(
                f"This {self.spec.name} was built for {self.spec.bands} bands and was given {bands}. "
                "Fine-tune it on imagery with these bands first."
            )
        if rows % self.patch or columns % self.patch:
            raise LandgaugeError(
                f"{self.spec.name} cuts images into patches of {self.patch} pixels, which do not fit "
                f"{rows} x {columns}. Use a size that {self.patch} divides."
            )
        return rows // self.patch, columns // self.patch

    def _start_afresh(self, part: nn.Module, keys: Sequence[str]) -> list[str]:
        self._afresh = [weight for key, weight in part.named_parameters() if key in keys]
        prefix = next((f"{name}." for name, child in self.named_children() if child is part), "")
        names = ", ".join(dict.fromkeys(re.sub(r"\.\d+", "", key.rpartition(".")[0] or key) for key in keys))
        if all(f"{prefix}{key}".startswith(self.band_weights) for key in keys):
            note = f"The weights were pretrained on other bands, so the input layer of {self.spec.name} starts afresh."
        else:
            note = f"These layers of {self.spec.name} have no pretrained weights that fit, and start afresh: {names}."
        return [note] if keys else []

    def _architecture(self) -> tuple[object, ...]:
        """Some of it, such as the number of heads, does not show in the weights' shapes."""
        settings = getattr(self, "settings", None)
        return (
            self.width,
            self.patch,
            settings.model_dump(exclude=_FREE_TO_CHANGE) if isinstance(settings, Settings) else None,
        )

    def _another_kind(self, other: Encoder) -> LandgaugeError:
        return LandgaugeError(
            f"The weights of {other.spec.name} with options {other.spec.options} do not fit {self.spec.name} with "
            f"options {self.spec.options}. Use the backbone and options that were pretrained."
        )


class Autoencoder(nn.Module):
    """`valid` is a boolean (batch, 1, row, column). Masks come from torch's global CPU generator."""

    encoder: Encoder

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        """The training loss, to which nodata adds nothing."""
        raise NotImplementedError

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        raise NotImplementedError
