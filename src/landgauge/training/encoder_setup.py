"""MERGED: rewrite this docstring.

What an encoder is told of its imagery before training, from one reading of some of it.

Which encoder and temporal module a run gets, and the weights that they start from.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from landgauge.archive.archive import Archive, band_statistics, missing_pixels
from landgauge.errors import LandgaugeError
from landgauge.models.backbones import EncoderBackbone
from landgauge.models.encoders.base import Encoder
from landgauge.models.spec import EncoderSpec, FusionSpec, InputSpec, PretrainedEncoderSpec, TaskModelSpec
from landgauge.models.storage import load_series_model
from landgauge.models.temporal_networks import Forecaster, MaskedModel, TaskNetwork
from landgauge.temporal.run import spec_of
from landgauge.training.recipes import TrainingSettings

SURVEYED_PATCHES = 200
_PIXELS_A_PATCH = 256
DEFAULT_BACKBONE, PAPER_BACKBONE = "conv", "spectralvit-base"
DEFAULT_FUSION = "attention"


@dataclass(frozen=True)
class SpectralStatistics:
    mean: np.ndarray
    deviation: np.ndarray
    """1 for a constant band."""
    sample: np.ndarray
    """(band, pixel): a spread of the valid pixels."""

    @classmethod
    def of(cls, images: Iterable[np.ndarray]) -> SpectralStatistics:
        samples = []

        def sampled(image: np.ndarray) -> np.ndarray:
            valid = np.flatnonzero(~missing_pixels(image))
            samples.append(image.reshape(len(image), -1)[:, valid[:: image[0].size // _PIXELS_A_PATCH | 1]])
            return image

        mean, deviation, _ = band_statistics(map(sampled, images))
        return cls(mean, np.where(deviation > 1e-6 * np.abs(mean), deviation, 1), np.concatenate(samples, axis=1))

    def sensing(self, archive: Archive, *, clipped: bool) -> InputSpec:
        mean, deviation = tuple(self.mean.tolist()), tuple(self.deviation.tolist())
        return InputSpec(**archive.description.model_dump(), mean=mean, deviation=deviation, clipped=clipped)

    def introduce(self, network: MaskedModel | TaskNetwork | EncoderBackbone) -> None:
        scaled, _ = network.normaliser(torch.from_numpy(self.sample)[:, None])
        network.encoder.init_from_data(scaled[:, 0].T.contiguous())


def encoder_for(
    sensing: InputSpec, source: PretrainedEncoderSpec | TaskModelSpec | None, options: TrainingSettings
) -> EncoderSpec:
    backbone = options.backbone or (PAPER_BACKBONE if options.paper else DEFAULT_BACKBONE)
    spec = spec_of(backbone, sensing, paper=options.paper)
    return spec.model_copy(update={"name": source.encoder.name, "options": source.encoder.options}) if source else spec


def fusion_from(source: PretrainedEncoderSpec | TaskModelSpec | None, options: TrainingSettings) -> FusionSpec:
    stage_two = source.temporal if isinstance(source, PretrainedEncoderSpec) else None
    name = options.temporal or ("pretrained" if stage_two else "max" if options.paper else DEFAULT_FUSION)
    if name == "pretrained" and not stage_two:
        given = f", and {options.encoder} is not one" if options.encoder else ""
        raise LandgaugeError(
            f"--temporal pretrained needs an --encoder from `pretrain --stage temporal`{given}. "
            "Run that stage, or choose max, attention or random."
        )
    # A randomly started module is only a fair comparison if it is the same module.
    alike = stage_two if stage_two and name in ("pretrained", "random") else fusion_for(options)
    return alike.model_copy(update={"name": name})


def fusion_for(options: TrainingSettings) -> FusionSpec:
    return FusionSpec(name="pretrained", depth=4 if options.paper else 1, paper=options.paper)


def start_from(
    network: TaskNetwork | EncoderBackbone, temporal: FusionSpec | None, options: TrainingSettings
) -> tuple[list[str], str]:
    """Notes on the weights that were loaded, and a word for them."""
    if options.encoder:
        source, _ = load_series_model(options.encoder)
        notes = network.encoder.load_pretrained(source.encoder)
        if temporal and temporal.name == "pretrained":
            assert isinstance(source, Forecaster) and network.temporal
            network.temporal.load_state_dict(source.temporal.state_dict())
        return notes, "encoder"
    return load_any_published(network.encoder, options)


def load_any_published(encoder: Encoder, options: TrainingSettings) -> tuple[list[str], str]:
    is_published = type(encoder).load_published is not Encoder.load_published
    if options.weights or (options.pretrained and is_published):
        named = Path(options.weights).name if options.weights else "published weights"
        return encoder.load_published(options.weights), named
    return [], "scratch"
