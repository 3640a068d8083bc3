"""The commands that run other commands: the demos, and plans of comparisons."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import options as shared
from landgauge.cli import printing
from landgauge.cli.app import command, run
from landgauge.cli.options import option
from landgauge.cli.printing import Result


@command
def demo(
    name: Annotated[str | None, typer.Argument(metavar="chronoearth")] = None,
    output: Annotated[
        Path | None, option("The folder to write (default: in landgauge-demo).", "DIR", "--output", "-o")
    ] = None,
    steps: Annotated[int | None, option("Steps of each training (default 600; chronoearth 300).", "N")] = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Map carbon on a simulated landscape; or pretrain and compare models on simulated Hyperion imagery."""
    run("demo", _show_chronoearth if name else printing.demo, locals())


@command
def benchmark(
    plan: Annotated[Path, typer.Argument(metavar="PLAN.toml")],
    output: Annotated[
        Path, option("The folder of runs and tables. Its finished runs are kept.", "DIR", "--output", "-o")
    ],
    shard: Annotated[str | None, option("Do only the Ith of N parts of the work, counted from 1.", "I/N")] = None,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Run a plan of comparisons and write its tables. Exits with status 1 if a run fails."""
    if failed := run("benchmark", _show_benchmark, locals())["failed"]:
        print("\n".join(f"Failed: {failure}" for failure in failed), file=sys.stderr)
        raise typer.Exit(1)


def _show_benchmark(result: Result) -> str:
    written = f"Wrote {result['markdown']}, {result['csv']} and {result['runs_csv']}."
    return f"{result['tables']}\n\nTrained {result['trained']} model(s). {written}".lstrip()


def _show_chronoearth(result: Result) -> str:
    first, second = (result["pretraining"][stage] for stage in ("static", "temporal"))
    return (
        f"Cut {result['products']} simulated Hyperion products into {result['patches']} patches, and made a task "
        f"that {'passed' if result['audit_passed'] else 'failed'} its audit.\n"
        f"Stage one rebuilds hidden patches with {first['mse'] / first['baseline_mse']:.0%} of the squared error of "
        "the visible mean spectrum.\n"
        f"Stage two predicts the next frame with {second['mse'] / second['baseline_mse']:.0%} of that of repeating "
        f"the last.\n\n{result['tables']}\n\n"
        f"Wrote {result['markdown']} from {result['plan']}.\n"
        f"Wrote {result['map']}: a test swath, mapped by the model that validated best."
    )
