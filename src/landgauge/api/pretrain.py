"""`landgauge pretrain`."""

import time
from typing import Any

from landgauge import parsing
from landgauge.api.inputs import arguments
from landgauge.archive.archive import Archive
from landgauge.errors import LandgaugeError
from landgauge.models.series_description import read_ground, read_series_description
from landgauge.outputs import check_output, command
from landgauge.tasks.task import Task
from landgauge.training.options import Options
from landgauge.training.seen import require_excluded, without_held_out

_STAGES = ("static", "temporal")


@command
def pretrain(
    archive: parsing.SomePath,
    output: parsing.SomePath,
    *,
    stage: str = "static",
    encoder: parsing.SomePath | None = None,
    backbone: str | None = None,
    preset: str = "default",
    exclude: parsing.SomePaths = (),
    dates: str | tuple[parsing.SomeDate, parsing.SomeDate] | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    devices: int = 1,
    nodes: int = 1,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Pretrain an encoder without labels, or add a temporal module to one. Repeat the call to resume."""
    given = arguments(locals())
    options = Options.parse(given)
    if (stage := stage.lower()) not in _STAGES:
        raise LandgaugeError(f"--stage is {stage!r}. Choose from {', '.join(_STAGES)}.")
    if (stage == "temporal") != bool(encoder):
        raise LandgaugeError("--stage temporal and --encoder go together. Pass both, or neither for stage one.")
    picture = options.output.with_suffix(".png")
    if picture == options.output:
        raise LandgaugeError(f"{output} would be a model, with its picture beside it. End its name in .safetensors.")
    whole = Archive(archive)
    excluded = [Task(path) for path in parsing.expanded(given["exclude"])]
    read = [whole.root, *(task.folder for task in excluded)]
    check_output(options.output, overwrite=overwrite, inputs=filter(None, [options.encoder]), data_sets=read)
    check_output(picture, overwrite=overwrite, inputs=filter(None, [options.encoder]))
    selected = without_held_out(whole.select(dates=dates), excluded)
    if options.encoder:
        read_series_description(options.encoder)
        require_excluded(read_ground(options.encoder), excluded, encoder)

    from landgauge.training import pretraining, team

    notes = [] if excluded else ["No ground was left out. For test scores on unseen ground, pass --exclude TASK."]
    with team.joined("pretrain", given, notes) as where:
        run = pretraining.pretrain_temporal if encoder else pretraining.pretrain_masked
        description = run(selected, options, where, picture)
    return {
        "output": str(options.output),
        "picture": str(picture),
        "stage": stage,
        "backbone": description.encoder.name,
        "patches": len(selected),
        "left_out": len(whole) - len(selected),
        **{key: description.training[key] for key in ("steps", "best_step", "loading_share")},
        "seconds": time.monotonic() - options.started,
        "validation": description.validation,
        "notes": notes + ["The run was resumed from its checkpoint."] * description.training["resumed"],
    }
