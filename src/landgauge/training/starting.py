"""Which encoder and temporal module a run gets, and the weights that they start from."""

from pathlib import Path

from landgauge.errors import LandgaugeError
from landgauge.models.encoder_backbone import EncoderBackbone
from landgauge.models.encoders.base import Encoder
from landgauge.models.encoders.spec import EncoderSpec
from landgauge.models.records import Fusion, Sensing
from landgauge.models.series import Forecaster, TaskNetwork
from landgauge.models.series_description import EncoderDescription, TaskModelDescription
from landgauge.models.storage import load_series_model
from landgauge.training.options import Options
from landgauge.training.series_run import spec_of

DEFAULT_BACKBONE, PAPER_BACKBONE = "conv", "spectralvit-base"
DEFAULT_FUSION = "attention"


def encoder_for(
    sensing: Sensing, source: EncoderDescription | TaskModelDescription | None, options: Options
) -> EncoderSpec:
    backbone = options.backbone or (PAPER_BACKBONE if options.paper else DEFAULT_BACKBONE)
    spec = spec_of(backbone, sensing, paper=options.paper)
    return spec.model_copy(update={"name": source.encoder.name, "options": source.encoder.options}) if source else spec


def fusion_from(source: EncoderDescription | TaskModelDescription | None, options: Options) -> Fusion:
    stage_two = source.temporal if isinstance(source, EncoderDescription) else None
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


def fusion_for(options: Options) -> Fusion:
    return Fusion(name="pretrained", depth=4 if options.paper else 1, paper=options.paper)


def start_from(
    network: TaskNetwork | EncoderBackbone, temporal: Fusion | None, options: Options
) -> tuple[list[str], str]:
    """Notes on the weights that were loaded, and a word for them."""
    if options.encoder:
        source, _ = load_series_model(options.encoder)
        notes = network.encoder.adopt(source.encoder)
        if temporal and temporal.name == "pretrained":
            assert isinstance(source, Forecaster) and network.temporal
            network.temporal.load_state_dict(source.temporal.state_dict())
        return notes, "encoder"
    return load_any_published(network.encoder, options)


def load_any_published(encoder: Encoder, options: Options) -> tuple[list[str], str]:
    is_published = type(encoder).load_published is not Encoder.load_published
    if options.weights or (options.pretrained and is_published):
        named = Path(options.weights).name if options.weights else "published weights"
        return encoder.load_published(options.weights), named
    return [], "scratch"
