"""The commands that make and audit tasks, and their results as text."""

from pathlib import Path
from typing import Annotated

import typer

from landgauge.cli import options as shared
from landgauge.cli.app import command, run
from landgauge.cli.options import option
from landgauge.cli.printing import Result, table


@command
def task(
    archive: Annotated[Path, typer.Argument(metavar="ARCHIVE")],
    labels: Annotated[list[Path], option("Label rasters or polygons, or folders of them.", "PATH...", "--labels")],
    output: Annotated[Path, option("The folder to write.", "DIR", "--output", "-o")],
    product: Annotated[str | None, option("cdl, clcd, nlcd, isdasoil, corine or gfc.", "NAME")] = None,
    horizon: Annotated[str | None, option("static (default), short, long or change.", "NAME")] = None,
    frames: Annotated[int | None, option("Frames in a short or long sample (default 4).", "T")] = None,
    test_area: Annotated[str | None, option("The test ground: polygons, or west,south,east,north.", "AREA")] = None,
    kind: Annotated[
        str | None, option("segmentation, multilabel or regression (default: told from the labels).", "NAME")
    ] = None,
    classes: Annotated[
        Path | None, option("A table of value and name. The name ignore leaves a code out.", "FILE")
    ] = None,
    field: Annotated[str | None, option("The polygons' field that holds the labels.", "NAME")] = None,
    unit: Annotated[str | None, option("The unit of a regression's labels.", "TEXT")] = None,
    year: Annotated[int | None, option("The labels' year, whatever their names say.", "YYYY")] = None,
    match: Annotated[str | None, option("Pair labels with images of their date, their year, or any.", "HOW")] = None,
    dates: shared.Dates = None,
    min_class_share: Annotated[float | None, option("Rarer classes are ignored (default 0.01).", "SHARE")] = None,
    max_background: Annotated[float | None, option("Drop cells with more unlabelled ground.", "SHARE")] = None,
    min_entropy: Annotated[float | None, option("Drop cells that are less mixed (products: 0.1).", "NUMBER")] = None,
    min_change: Annotated[float | None, option("Drop pairs with less change (gfc: 0.1).", "SHARE")] = None,
    buffer: Annotated[float | None, option("Least distance between splits (default: one cell).", "METRES")] = None,
    seed: Annotated[int | None, option("Seed of the split (default 0).", "N")] = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Turn an archive and labels into a benchmark task, split so that no ground is shared."""
    run("task", lambda result: f"Wrote {result['output']}.\n{show_info(result)}", locals())


@command
def audit(task: Annotated[Path, typer.Argument(metavar="TASK")], as_json: shared.Json = False) -> None:
    """Check a task's splits for leaks. Exits with status 1 if it finds one."""
    if not run("audit", _show_audit, locals())["passed"]:
        raise typer.Exit(1)


def _show_audit(result: Result) -> str:
    rows = [
        pair | {"splits": " / ".join(pair["splits"]), "distance_m": f"{pair['distance_m']:,.0f}"}
        for pair in result["pairs"]
    ]
    return "\n".join(
        [
            *([table(rows)] if rows else []),
            *(f"{split} has no {'; '.join(names)}." for split, names in result["missing_classes"].items()),
            *(f"Leak: {leak}" for leak in result["leaks"]),
            "Passed: no leak." if result["passed"] else f"Failed: {len(result['leaks'])} leak(s).",
        ]
    )


def show_info(result: Result) -> str:
    unit = f" in {result['unit']}" if result["unit"] else ""
    lines = [f"{result['name']}: {result['task']}{unit}, {result['horizon']} horizon, {result['frames']} frame(s)."]
    lines.append(table([{"split": split, **counts} for split, counts in result["splits"].items()]))
    if result["classes"]:
        of = "% of samples" if result["task"] == "multilabel" else "% of pixels"
        rows = [
            {f"class ({of})": each["name"], "code": each["code"]}
            | {split: f"{100 * share:.1f}" for split, share in each["shares"].items()}
            for each in result["classes"]
        ]
        lines += ["", table(rows)]
    if result["dropped"]:
        lines += ["", table([{"dropped for": step, "samples": count} for step, count in result["dropped"].items()])]
    return "\n".join([*lines, *([f"Drew {result['picture']}."] if result["picture"] else [])])
