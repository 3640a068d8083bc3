"""What an encoder is told of its imagery before training, from one reading of some of it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from landgauge.archive.archive import Archive, band_statistics
from landgauge.archive.frames import missing_pixels
from landgauge.models.encoder_backbone import EncoderBackbone
from landgauge.models.records import Sensing
from landgauge.models.series import MaskedModel, TaskNetwork

SURVEYED_PATCHES = 200
_PIXELS_A_PATCH = 256


@dataclass(frozen=True)
class Spectra:
    mean: np.ndarray
    deviation: np.ndarray
    """1 for a constant band."""
    sample: np.ndarray
    """(band, pixel): a spread of the valid pixels."""

    @classmethod
    def of(cls, images: Iterable[np.ndarray]) -> Spectra:
        samples = []

        def sampled(image: np.ndarray) -> np.ndarray:
            valid = np.flatnonzero(~missing_pixels(image))
            samples.append(image.reshape(len(image), -1)[:, valid[:: image[0].size // _PIXELS_A_PATCH | 1]])
            return image

        mean, deviation, _ = band_statistics(map(sampled, images))
        return cls(mean, np.where(deviation > 1e-6 * np.abs(mean), deviation, 1), np.concatenate(samples, axis=1))

    def sensing(self, archive: Archive, *, clipped: bool) -> Sensing:
        mean, deviation = tuple(self.mean.tolist()), tuple(self.deviation.tolist())
        return Sensing(**archive.description.model_dump(), mean=mean, deviation=deviation, clipped=clipped)

    def introduce(self, network: MaskedModel | TaskNetwork | EncoderBackbone) -> None:
        scaled, _ = network.normaliser(torch.from_numpy(self.sample)[:, None])
        network.encoder.meet(scaled[:, 0].T.contiguous())
