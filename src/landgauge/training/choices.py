"""A preset's recipe, changed by the options of `train`."""

from dataclasses import replace
from typing import get_args

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.models.baseline_table import BASELINES, LEARNING_RATE
from landgauge.models.description import Decoder
from landgauge.training.options import Options
from landgauge.training.recipes import COMPACT, PAPER, Recipe

_DEEPEST_MLP = 10


def chosen_recipe(recipe: Recipe, options: Options) -> Recipe:
    _require_meaningful(options)
    if options.backbone == COMPACT.backbone:
        if options.paper or options.baseline or options.weights or options.freeze:
            raise LandgaugeError(
                f"The {COMPACT.backbone} backbone starts from random weights, under the default preset. Leave out "
                "--weights, --freeze, --baseline and --preset, or choose another --backbone."
            )
        recipe = COMPACT
    if options.baseline:
        backbone = BASELINES[options.baseline].backbone
        recipe = replace(
            recipe, baseline=options.baseline, backbone=backbone, freeze=False, loss_weights={"height": 1.0}
        )
    if options.variables is not None:
        recipe = replace(recipe, loss_weights=_weights_of(options.variables))
    rate = recipe.optimisation.learning_rate
    if options.baseline and (options.pretrained or options.weights):
        rate = min(rate, LEARNING_RATE)
    return replace(
        recipe,
        backbone=options.backbone or recipe.backbone,
        freeze=recipe.freeze if options.freeze is None else options.freeze,
        batch_size=options.batch_size or recipe.batch_size,
        optimisation=replace(recipe.optimisation, learning_rate=options.learning_rate or rate),
        balances=options.loss_weights == "initial",
        decoder=options.decoder or recipe.decoder,
        decoder_depth=options.decoder_depth or recipe.decoder_depth,
    )


def _weights_of(variables: parsing.SomeWords) -> dict[str, float]:
    """Table II's, in its order, and summing to 1 as they do."""
    names = [name.lower() for name in parsing.words(variables)]
    if not names or set(names) - set(PAPER.loss_weights):
        raise LandgaugeError(f"--variables is {variables!r}. Choose from {', '.join(PAPER.loss_weights)}.")
    chosen = {name: weight for name, weight in PAPER.loss_weights.items() if name in names}
    return {name: weight / sum(chosen.values()) for name, weight in chosen.items()}


def _require_meaningful(options: Options) -> None:
    for name, known in (
        ("baseline", BASELINES),
        ("decoder", get_args(Decoder)),
        ("loss_weights", ("paper", "initial")),
    ):
        if (value := getattr(options, name)) is not None and value not in known:
            raise LandgaugeError(f"--{name.replace('_', '-')} is {value!r}. Choose from {', '.join(known)}.")
    if options.decoder_depth is not None:
        if not 1 <= options.decoder_depth <= _DEEPEST_MLP:
            raise LandgaugeError(f"--decoder-depth is {options.decoder_depth}. Give 1 to {_DEEPEST_MLP}.")
        if options.decoder not in (None, "mlp"):
            raise LandgaugeError(f"--decoder-depth is the MLP's. Leave it out with --decoder {options.decoder}.")
    if options.baseline and (options.decoder or options.decoder_depth):
        raise LandgaugeError(f"--baseline {options.baseline} has its own decoder. Leave the decoder's options out.")
