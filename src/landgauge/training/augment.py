"""Data augmentation: random flips, rotations and gains. The recipes say which of them a run uses, and how much."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def random_gains(
    random: np.random.Generator, jitter: float, shape: tuple[int, int], *, band_axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw gains that stand for another day's light, for as many bands and images as `shape` says.

    Returns the gain that is common to an image's bands, and each band's own, which is near it. `jitter` is the
    standard deviation of the common gain's logarithm.
    """
    one_band = tuple(1 if axis == band_axis else length for axis, length in enumerate(shape))
    common = random.normal(size=(*one_band, 1, 1))
    own = common + random.normal(size=(*shape, 1, 1)) / 4
    return np.exp(jitter * common, dtype=np.float32), np.exp(jitter * own, dtype=np.float32)


@dataclass(frozen=True)
class FlipRotate:
    """One of the eight orientations of a square, to give to a sample's images and its label alike."""

    flipped_axes: tuple[int, ...]
    is_transposed: bool

    @classmethod
    def draw(cls, random: np.random.Generator, *, rotates: bool) -> Self:
        """Draw any of the eight or, unless it `rotates`, one of the four that only flip."""
        flips_rows, flips_columns, transposes = random.random(3) < 0.5
        axes = tuple(axis for axis, flips in ((-2, flips_rows), (-1, flips_columns)) if flips)
        return cls(axes, bool(transposes and rotates))

    def __call__(self, image: Tensor) -> Tensor:
        """Reorient the last two axes. A label of the whole image has no such axes, and is returned as it is."""
        if image.ndim < 2:
            return image
        if self.flipped_axes:
            image = image.flip(self.flipped_axes)
        return image.mT if self.is_transposed else image


def random_flip_rotate(batches: Sequence[Tensor]) -> list[Tensor]:
    """Give each crop a random orientation, which is the same in all the `batches`, such as images and their labels.

    The orientations come from torch's generator, which the trainer seeds at each step.
    """
    import torch  # the samplers import this module before the inputs are checked

    orientations = torch.randint(8, (len(batches[0]),)).tolist()
    return [torch.stack(list(map(_oriented, crops, orientations, strict=True))) for crops in batches]


def _oriented(crop: Tensor, orientation: int) -> Tensor:
    if orientation >= 4:
        crop = crop.mT
    return crop.rot90(orientation, (-2, -1))
