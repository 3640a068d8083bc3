"""The base classes of every encoder and masked autoencoder, which a plug-in subclasses too."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from torch import Tensor, nn

from landgauge.errors import LandgaugeError
from landgauge.models.device import weight_limit
from landgauge.models.encoders.weights import load_matching
from landgauge.models.spec import Depth, EncoderSpec, Width

MAX_PATCH = 64
PatchSize = Annotated[int, Field(gt=0, le=MAX_PATCH)]
_MAX_WEIGHTS_BY_OPTIONS = 10**9
_FREE_TO_CHANGE = {"dropout", "mask_ratio", "radius_m", "decoder_width", "decoder_depth", "decoder_heads"}


class Tokens(NamedTuple):
    """What an encoder makes of a batch of images."""

    grid: Tensor
    """(batch, row, column, width)"""
    summary: Tensor
    """(batch, width)"""


class Reconstruction(NamedTuple):
    """What a masked autoencoder makes of a batch of images."""

    rebuilt: Tensor
    """(batch, band, row, column) in the input's units. What was visible is passed through."""
    hidden: Tensor
    """True where the encoder was not shown the input. Broadcasts to `rebuilt`."""


class Encoder(nn.Module):
    """A network that turns a normalised image into tokens.

    A subclass sets `width` and `patch` and defines `forward`. It is built from its spec alone, with no download.

    Parameters
    ----------
    spec : EncoderSpec
        Its `name`, `bands`, `wavelengths_nm`, `image_size`, `pixel_size_m` and `options`.

    Examples
    --------
    >>> class MyNet(Encoder):
    ...     width, patch = 64, 4
    ...
    ...     def __init__(self, spec):
    ...         super().__init__(spec)
    ...         self.embedding = nn.Conv2d(spec.bands, self.width, self.patch, self.patch)
    ...
    ...     def forward(self, image):
    ...         grid = self.embedding(image).permute(0, 2, 3, 1)
    ...         return Tokens(grid, summary=grid.mean((1, 2)))
    """

    width: int
    """The features of a token."""
    patch: int
    """The pixels along the side of a token."""
    is_local = False
    """Whether a token depends on nearby pixels alone, so that windows of any size agree."""
    band_weights: tuple[str, ...] = ()
    """How the keys start of any weights that suit one set of bands only."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self._untrained: list[nn.Parameter] = []

    def forward(self, image: Tensor) -> Tokens:
        """Encode a batch of images.

        Parameters
        ----------
        image : Tensor
            Normalised values of (batch, band, row, column), 0 at nodata, with any sides that `patch` divides.

        Returns
        -------
        Tokens
            A token for each patch, and one that sums up each image.
        """
        raise NotImplementedError

    def init_from_data(self, spectra: Tensor) -> None:
        """Fit any starting weights to the imagery. This is called once before training, and does nothing by default.

        Parameters
        ----------
        spectra : Tensor
            A sample of normalised (pixel, band) from the training area.
        """

    def autoencoder(self, *, paper: bool) -> Autoencoder:
        """Give this encoder a fresh decoder. Only an encoder that defines this can be pretrained.

        Parameters
        ----------
        paper : bool
            Whether to use the published decoder, and not the one that learns fastest.

        Returns
        -------
        Autoencoder
            A masked autoencoder whose `encoder` is this one.
        """
        raise LandgaugeError(
            f"{self.spec.name} has no masked autoencoder, so it cannot be pretrained here. "
            "Pretrain spectralvit or lessvit, or fine-tune this one directly."
        )

    def load_pretrained(self, other: Encoder) -> list[str]:
        """Take the weights of the same encoder, pretrained on any bands or image size.

        Parameters
        ----------
        other : Encoder
            The pretrained encoder.

        Returns
        -------
        list of str
            Notes on how the weights were fitted, and on what starts afresh.
        """
        if type(other) is not type(self) or other._architecture() != self._architecture():
            raise self._another_kind(other)
        own = self.state_dict()
        offered, notes = self.transferable(other)
        if offered.keys() - own.keys():
            raise self._another_kind(other)
        fitting = {key: value for key, value in offered.items() if value.shape == own[key].shape}
        self.load_state_dict(fitting, strict=False)
        return notes + self._start_afresh(self, [key for key in own if key not in fitting])

    def transferable(self, other: Encoder) -> tuple[dict[str, Tensor], list[str]]:
        """Fit another encoder's weights to this one's bands and size, for `load_pretrained`.

        Parameters
        ----------
        other : Encoder
            The pretrained encoder.

        Returns
        -------
        tuple of (dict, list of str)
            The weights by key, and notes on how they were fitted. By default `band_weights` are left out if the bands
            differ.
        """
        weights = other.state_dict()
        if other.spec.wavelengths_nm:
            has_same_bands = self.spec.has_bands(other.spec.wavelengths_nm, within_nm=5)
        else:
            has_same_bands = self.spec.bands == other.spec.bands
        if has_same_bands:
            return weights, []
        return {key: value for key, value in weights.items() if not key.startswith(self.band_weights)}, []

    def load_published(self, source: str | Path | None) -> list[str]:
        """Load the weights that the encoder's makers published.

        Parameters
        ----------
        source : str, Path or None
            A safetensors file or a name on Hugging Face. None asks for the encoder's default.

        Returns
        -------
        list of str
            Notes on what starts afresh.
        """
        raise LandgaugeError(
            f"{self.spec.name} has no published weights that landgauge can load. "
            "Make some with `landgauge pretrain`, or start from scratch with --no-pretrained."
        )

    def load_matching(self, part: nn.Module, weights: dict[str, Tensor], optional: tuple[str, ...]) -> list[str]:
        """Load published weights into a part of this encoder, and refuse them unless they fit.

        Parameters
        ----------
        part : nn.Module
            The encoder itself, or one of its children.
        weights : dict
            The tensors, under the part's own keys.
        optional : tuple of str
            A weight whose key holds one of these may be missing or of another shape, and then starts afresh.

        Returns
        -------
        list of str
            Notes on what starts afresh, for `load_published` to return.
        """
        return self._start_afresh(part, load_matching(self.spec.name, part, weights, optional))

    def freeze(self) -> None:
        """Freeze the pretrained weights. Layers that found none still learn, or they would feed the rest noise."""
        self.requires_grad_(False).eval()
        for weight in self._untrained:
            weight.requires_grad_(True)

    def grid_shape(self, image: Tensor) -> tuple[int, int]:
        """Work out the grid of tokens, and refuse an image that this encoder cannot take.

        Parameters
        ----------
        image : Tensor
            A batch of (batch, band, row, column).

        Returns
        -------
        tuple of int
            The rows and columns of tokens.
        """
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
        self._untrained = [weight for key, weight in part.named_parameters() if key in keys]
        if not keys:
            return []
        name = self.spec.name
        prefix = next((f"{attribute}." for attribute, child in self.named_children() if child is part), "")
        if all(f"{prefix}{key}".startswith(self.band_weights) for key in keys):
            return [f"The weights were pretrained on other bands, so the input layer of {name} starts afresh."]
        layers = [key.rpartition(".")[0] or key for key in keys]
        unnumbered = dict.fromkeys(re.sub(r"\.\d+", "", layer) for layer in layers)
        names = ", ".join(unnumbered)
        return [f"These layers of {name} have no pretrained weights that fit, and start afresh: {names}."]

    def _architecture(self) -> tuple[object, ...]:
        """Return what must agree for weights to transfer. Some of it, such as the heads, shows in no shape."""
        settings = getattr(self, "settings", None)
        return (
            self.width,
            self.patch,
            settings.model_dump(exclude=_FREE_TO_CHANGE) if isinstance(settings, EncoderSettings) else None,
        )

    def _another_kind(self, other: Encoder) -> LandgaugeError:
        return LandgaugeError(
            f"The weights of {other.spec.name} with options {other.spec.options} do not fit {self.spec.name} with "
            f"options {self.spec.options}. Use the backbone and options that were pretrained."
        )


class Autoencoder(nn.Module):
    """An encoder with a decoder that rebuilds hidden parts of its input.

    Both methods take a normalised `image` of (batch, band, row, column), and a boolean `valid` of (batch, 1, row,
    column) that is False at nodata. They draw their masks from torch's global CPU generator.
    """

    encoder: Encoder

    def forward(self, image: Tensor, valid: Tensor) -> Tensor:
        """Return the training loss on a random mask, to which nodata adds nothing."""
        raise NotImplementedError

    def reconstruct(self, image: Tensor, valid: Tensor) -> Reconstruction:
        """Hide a random part of the images, and rebuild it."""
        raise NotImplementedError


class EncoderSettings(BaseModel):
    """A family's sizes and switches, any of which a spec's options may override."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class TransformerSettings(EncoderSettings):
    """The sizes that every transformer has."""

    width: Width
    depth: Depth
    heads: PositiveInt
    patch: PatchSize

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (4 * self.heads):
            raise ValueError("width must be a multiple of 4 x heads")
        return self


def size_limit(spec: EncoderSpec) -> AbstractContextManager[None]:
    """Return a context that refuses an encoder or decoder that options have made huge. A named size is trusted."""
    if not spec.options:
        return nullcontext()
    refusal = f"{spec.name} with the options {spec.options} has over a billion weights. Lower its width or depth."
    return weight_limit(_MAX_WEIGHTS_BY_OPTIONS, refusal)
