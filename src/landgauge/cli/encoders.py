"""The command that pretrains, and the text for models that learn from an archive."""

from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import options as shared
from landgauge.cli.app import command, run
from landgauge.cli.options import option
from landgauge.cli.printing import Result, table


@command
def pretrain(
    archive: Annotated[Path, typer.Argument(metavar="ARCHIVE")],
    output: shared.Output,
    stage: Annotated[str | None, option("static (default), or temporal on top of --encoder.", "NAME")] = None,
    encoder: Annotated[Path | None, option("The encoder that --stage temporal keeps frozen.", "FILE")] = None,
    backbone: Annotated[
        str | None, option("conv (default), spectralvit or lessvit, with a size as in lessvit-base.", "NAME")
    ] = None,
    preset: shared.Preset = None,
    exclude: Annotated[list[Path] | None, option("Leave out the ground that these tasks hold out.", "TASK...")] = None,
    dates: shared.Dates = None,
    minutes: shared.Minutes = None,
    steps: shared.Steps = None,
    epochs: shared.Epochs = None,
    seed: shared.Seed = None,
    learning_rate: shared.LearningRate = None,
    batch_size: shared.BatchSize = None,
    device: shared.Device = None,
    devices: shared.Devices = None,
    nodes: shared.Nodes = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Pretrain an encoder on an archive, without labels."""
    run("pretrain", _show_pretraining, locals())


def _show_pretraining(result: Result) -> str:
    scores = result["validation"]
    guess = "the last frame" if result["stage"] == "temporal" else "the visible mean spectrum"
    return (
        f"Wrote {result['output']}: {result['backbone']}, {result['steps']} steps in {result['seconds']:.0f} s on "
        f"{result['patches']:,} patches ({result['left_out']:,} left out).\n"
        f"Squared error in validation: {scores['mse']:.4g}, against {scores['baseline_mse']:.4g} for {guess}.\n"
        f"Drew {result['picture']}."
    )


def show_training(result: Result) -> str:
    return (
        f"Wrote {result['output']}: {result['backbone']} from {result['start']}, {result['steps']} steps in "
        f"{result['seconds']:.0f} s on {result['samples']:,} samples; step {result['best_step']} validated best.\n"
        + show_scores({"metrics": result["validation"], "splits": ["val"]})
    )


def show_scores(result: Result) -> str:
    blocks = []
    for split, (name, scores) in zip(result["splits"], result["metrics"].items(), strict=True):
        overall = {"split": split, "of": name.partition("/")[0], **{k: v for k, v in scores.items() if k != "classes"}}
        classes = [{"class": label, **each} for label, each in scores.get("classes", {}).items()]
        blocks += [table([overall]), *([table(classes)] if classes else [])]
    return "\n\n".join(blocks)


def show_info(result: Result) -> str:
    target, temporal = result.get("target"), result["temporal"]
    role = f"{target['kind']} model of {target['name']} ({target['horizon']} horizon)" if target else "encoder"
    seen = ", ".join(f"{count:,} patches in {stage}" for stage, count in result["seen"].items())
    return (
        f"{result['path']}: {role}; {result['backbone']}, preset {result['preset']}, "
        f"temporal module {temporal['name'] if temporal else 'none'}.\n"
        f"Takes {len(result['bands'])} bands of {result['sensor']}, {result['unit']}, at {result['resolution']:g} m.\n"
        f"Trained for {result['training']['steps']} steps; it has seen {seen}.\n"
        + show_scores({"metrics": {result["role"]: result["validation"]}, "splits": ["val"]})
    )
