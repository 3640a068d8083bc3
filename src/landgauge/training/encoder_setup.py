"""Setting up an encoder for a run: its specification, the statistics of its imagery, and its first weights.

Pretraining, tasks and height models with an encoder as the backbone all start this way.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from landgauge import parsing
from landgauge.archive.archive import Archive, band_statistics, missing_pixels
from landgauge.errors import LandgaugeError
from landgauge.models.backbones import EncoderBackbone
from landgauge.models.encoders.base import Encoder
from landgauge.models.spec import EncoderSpec, FusionSpec, InputSpec, PretrainedEncoderSpec, TemporalSpec
from landgauge.models.storage import load_network
from landgauge.models.temporal_networks import Forecaster, MaskedModel, TaskNetwork
from landgauge.options.per_command import PretrainOptions, TrainOptions
from landgauge.training.recipes import TEMPORAL_RECIPES, TemporalRecipe

SURVEYED_PATCHES = 200
_PIXELS_PER_PATCH = 256


@dataclass(frozen=True)
class SpectralStatistics:
    """Each band's mean and standard deviation, and a sample of spectra, from one reading of some imagery."""

    mean: np.ndarray
    std: np.ndarray
    """1 for a constant band."""
    sample: np.ndarray
    """(band, pixel): a spread of the valid pixels."""

    @classmethod
    def of(cls, images: Iterable[np.ndarray]) -> SpectralStatistics:
        """Measure images of (band, row, column), one at a time."""
        samples = []

        def keep_sample(image: np.ndarray) -> np.ndarray:
            valid = np.flatnonzero(~missing_pixels(image))
            stride = (image[0].size // _PIXELS_PER_PATCH) | 1  # odd, so that it does not follow one column
            samples.append(image.reshape(len(image), -1)[:, valid[::stride]])
            return image

        mean, std, _ = band_statistics(map(keep_sample, images))
        return cls(mean, np.where(std > 1e-6 * np.abs(mean), std, 1), np.concatenate(samples, axis=1))

    def input_spec(self, archive: Archive, *, clipped: bool) -> InputSpec:
        """Describe an archive's imagery, normalised by these statistics."""
        return InputSpec(
            **archive.description.model_dump(),
            mean=tuple(self.mean.tolist()),
            deviation=tuple(self.std.tolist()),
            clipped=clipped,
        )

    def init_encoder(self, network: MaskedModel | TaskNetwork | EncoderBackbone) -> None:
        """Let a new network's encoder initialise itself from the normalised sample."""
        normalised, _ = network.normaliser(torch.from_numpy(self.sample)[:, None])
        network.encoder.init_from_data(normalised[:, 0].T.contiguous())


def is_same_input(inputs: InputSpec, archive: Archive) -> bool:
    """Say whether an archive has a model's bands, in the same order and unit."""
    try:
        expected = archive.description.model_validate(inputs.model_dump())
        positions = archive.description.positions_in(expected.bands, expected.unit, "", "")
    except LandgaugeError:
        return False
    return positions == list(range(len(expected.bands)))


def encoder_for(inputs: InputSpec, source: TemporalSpec | None, options: TrainOptions | PretrainOptions) -> EncoderSpec:
    """Specify a run's encoder: that of the `source` model, or else the options' backbone, or else the preset's."""
    recipe = TEMPORAL_RECIPES[options.preset]
    spec = parse_backbone(options.backbone or recipe.backbone, inputs, recipe)
    if source:
        return spec.model_copy(update={"name": source.encoder.name, "options": source.encoder.options})
    return spec


def parse_backbone(backbone: str, inputs: InputSpec, recipe: TemporalRecipe) -> EncoderSpec:
    """Specify an encoder for some imagery from `name`, or from `name:option=value,option=value`."""
    name, _, listed = backbone.partition(":")
    options: dict[str, Any] = {}
    for family, defaults in recipe.backbone_options.items():
        if name.startswith(family):
            options.update(defaults)
    for entry in filter(None, listed.split(",")):
        key, _, value = entry.partition("=")
        options[key.strip()] = _parse_value(value.strip())
    wavelengths = tuple(band.wavelength_nm for band in inputs.bands if band.wavelength_nm)
    return EncoderSpec(
        name=name.strip(),
        bands=len(inputs.bands),
        wavelengths_nm=wavelengths if len(wavelengths) == len(inputs.bands) else None,
        image_size=inputs.size,
        pixel_size_m=inputs.resolution,
        options=options,
    )


def _parse_value(text: str) -> int | float | str:
    """Read a number, `true` or `false` as such, and keep any other text."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, int | float) else text


def fusion_for(source: TemporalSpec | None, options: TrainOptions) -> FusionSpec:
    """Specify how a run fuses dates: as the options say, or else by the `source`'s module, or else by the preset."""
    recipe = TEMPORAL_RECIPES[options.preset]
    stage_two = source.temporal if isinstance(source, PretrainedEncoderSpec) else None
    name = options.temporal or ("pretrained" if stage_two else recipe.fusion)
    if name == "pretrained" and not stage_two:
        given = f", and {options.encoder} is not one" if options.encoder else ""
        raise LandgaugeError(
            f"--temporal pretrained needs an --encoder from `pretrain --stage temporal`{given}. "
            "Run that stage, or choose max, attention or random."
        )
    # A randomly started module is only a fair comparison if it is the same module.
    module = stage_two if stage_two and name in ("pretrained", "random") else recipe.temporal_module
    return module.model_copy(update={"name": name})


class InitialWeights(NamedTuple):
    """Where a network's first weights came from, and notes on loading them."""

    source: str
    """`scratch`, `encoder`, `published weights`, or the name that --weights gave."""
    notes: list[str]


def load_initial_weights(
    network: TaskNetwork | EncoderBackbone, fusion: FusionSpec | None, options: TrainOptions
) -> InitialWeights:
    """Load the weights of --encoder, with its temporal module if `fusion` takes it, or else any published ones."""
    if not options.encoder:
        return load_any_published(network.encoder, options)
    source, _ = load_network(parsing.path(options.encoder), "temporal")
    notes = network.encoder.load_pretrained(source.encoder)
    if fusion and fusion.name == "pretrained":
        assert isinstance(source, Forecaster) and network.temporal
        network.temporal.load_state_dict(source.temporal.state_dict())
    return InitialWeights("encoder", notes)


def load_any_published(encoder: Encoder, options: TrainOptions) -> InitialWeights:
    """Load --weights, or the encoder's published weights if it has any and they are wanted."""
    if options.weights:
        weights = parsing.path(options.weights)
        return InitialWeights(weights.name, encoder.load_published(weights.as_posix()))
    is_published = type(encoder).load_published is not Encoder.load_published
    if options.pretrained and is_published:
        return InitialWeights("published weights", encoder.load_published(None))
    return InitialWeights("scratch", [])
