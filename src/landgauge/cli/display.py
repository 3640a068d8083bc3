"""Each command's result as text for a person."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Result = dict[str, Any]

_METRICS = {
    "mae": "MAE",
    "nmae": "nMAE %",
    "rmse": "RMSE",
    "bias": "bias",
    "iou": "IoU %",
    "r2": "R2",
    "psnr": "PSNR dB",
}
_ONLY_IN_JSON = ("model_uncertainty", "model_validation")
_MAX_BANDS_LISTED = 16
_MAX_DROPPED_LISTED = 50
_MAX_FAILURES_LISTED = 20


def as_text(command: str, result: Result) -> str:
    """Return what a command prints when it is not asked for JSON."""
    match command:
        case "train" if "samples" in result:
            return _show_task_training(result)
        case "evaluate" if "splits" in result:
            return _show_task_scores(result)
        case "demo" if "pretraining" in result:
            return _show_chronoearth(result)
        case "info" if "role" in result:
            return _show_temporal_model(result)
        case "info":
            return {"archive": _show_archive, "task": _show_task}.get(result["kind"], _show_file)(result)
        case "task":
            return f"Wrote {result['output']}.\n{_show_task(result)}"
        case "pairs":
            return f"Wrote {result['samples']:,} samples to {result['output']}."
    show = {
        "map": _show_map,
        "train": _show_train,
        "evaluate": _show_evaluate,
        "calibrate": _show_calibrate,
        "report": _show_report,
        "demo": _show_demo,
        "export": _show_export,
        "download": _show_download,
        "ingest": _show_ingest,
        "audit": _show_audit,
        "pretrain": _show_pretraining,
        "benchmark": _show_benchmark,
    }
    return show[command](result)


def exit_status(command: str, result: Result) -> int | str:
    """Return 0, or what a command that partly failed exits with: 1, or a message."""
    match command:
        case "audit":
            return 0 if result["passed"] else 1
        case "ingest":
            return "\n".join(f"Error: {failure}" for failure in result["failed"])
        case "benchmark":
            return "\n".join(f"Failed: {failure}" for failure in result["failed"])
        case "download" if result["failed"]:
            return f"Error: {len(result['failed']):,} of {result['count']:,} scenes failed. Run again to retry them."
    return 0


def _show_map(result: Result) -> str:
    rows = [{"band": name, **found} for name, found in result["statistics"].items()]
    lines = [
        f"Wrote {result['output']}: {result['width']} x {result['height']} pixels in {result['crs']}.",
        table(rows),
    ]
    return "\n".join([*lines, *([f"Drew {result['preview']}."] if result["preview"] else [])])


def _show_train(result: Result) -> str:
    return (
        f"Wrote {result['output']}: {result['steps']} steps in {result['seconds']:.0f} s on "
        f"{result['training_pixels']:,} pixels; step {result['best_step']} was kept.\n"
        f"On the validation blocks:\n{_scores(result['validation'])}"
    )


def _show_evaluate(result: Result) -> str:
    classes = [
        {"true height": f"{row['from_m']}-{row['to_m']} m", "pixels": row["pixels"]}
        | {title: row[key] for key, title in _METRICS.items() if key in row}
        for row in result.get("height_classes", ())
    ]
    scores = f"Scores on {result['pixels']:,} pixels:\n{_scores(result['metrics'], result['baseline'])}"
    return f"{scores}\n\n{table(classes)}" if classes else scores


def _show_calibrate(result: Result) -> str:
    (_, _), (_, of_b) = result["covariance"]
    scores = result["cross_validation"]
    lines = [
        f"Wrote {result['output']}: biomass = {result['a']:.4g} x height ^ {result['b']:.3f} (b +/- {of_b**0.5:.2f}), "
        f"from {result['plots']} {result['source']} and {result['heights']} heights.",
        f"Cross-validated: RMSE {scores['rmse_t_ha']:.1f} t/ha, bias {scores['bias_t_ha']:+.1f} t/ha "
        f"({scores['bias_percent']:+.1f}%), R2 {scores['r2']:.2f}.",
        f"A typical footprint is {result['plot_area_ha'] * 1e4:.0f} m2.",
        f"Furthest from the curve: {result['furthest_plot']}.",
        *(f"Dropped {plot['plot']}: {plot['reason']}." for plot in result["dropped"][:_MAX_DROPPED_LISTED]),
    ]
    unlisted = len(result["dropped"]) - _MAX_DROPPED_LISTED
    return "\n".join([*lines, *([f"The file lists {unlisted} more that were dropped."] if unlisted > 0 else [])])


def _show_report(result: Result) -> str:
    total = result["total"]
    masked = f" and {total['excluded_ha']:,.2f} ha masked out" if "excluded_ha" in total else ""
    lines = [
        f"Zones: {len(result['zones'])}, on {total['area_ha']:,.2f} ha, "
        f"of which {total['mapped_ha']:,.2f} ha are mapped{masked}."
    ]
    for key, label in (("carbon_t", "Above-ground carbon"), ("change_t", "Net change")):
        if total.get(key) is not None:
            low, high = total[f"{key}_low"], total[f"{key}_high"]
            interval = "no interval" if low is None else f"90% interval {low:z,.1f} to {high:z,.1f}"
            lines.append(f"{label}: {total[key]:z,.1f} t C ({interval}); allometry {total['allometry']}.")
    return "\n".join([*lines, f"Wrote {result['output']}, {result['csv']} and {result['geopackage']}."])


def _show_demo(result: Result) -> str:
    return (
        f"Trained on the west of a simulated landscape, and tested on its east.\n{_show_evaluate(result)}\n"
        f"Wrote {result['map']} and its picture, {result['picture']}.\n"
        f"Open {result['report']} for the carbon of each simulated parcel."
    )


def _show_file(result: Result) -> str:
    if result["kind"] == "scenes":
        columns = ("path", "sensor", "date", "unit", "width", "height", "crs")
        return table([{key: scene[key] for key in columns} for scene in result["scenes"]])
    fields = {key: value for key, value in result.items() if key not in ("notes", "validation", "metadata", "training")}
    tables = []
    if result["kind"] == "model":
        fields["steps"] = result["training"].get("steps")
        tables.append(_scores(result["validation"]))
    elif len(bands := fields.pop("bands")) > _MAX_BANDS_LISTED:
        fields["bands"] = f"{len(bands)} (--json lists them)"
    else:
        tables.append(table(bands))
    fields |= {key: value for key, value in result.get("metadata", {}).items() if key not in _ONLY_IN_JSON}
    return "\n".join([*(f"{key.replace('_', ' '):<18}{text(value)}" for key, value in fields.items()), *tables])


def _show_ingest(result: Result) -> str:
    deleted = f", and deleted {result['deleted_patches']:,}" if result["deleted_patches"] else ""
    removed = f"{result['removed']:,} removed, " if result["removed"] else ""
    return (
        f"Wrote {result['patches']:,} patches ({result['merged']:,} merged) to {result['output']}{deleted}. Scenes: "
        f"{result['scenes']:,} added, {removed}{result['skipped']:,} already there, {len(result['failed']):,} failed."
    )


def _show_archive(result: Result) -> str:
    rows = [{"region": code, **counts} for code, counts in result["regions"].items()]
    lines = [
        f"{result['path']}: {result['sensor']}, {len(result['bands'])} bands, {result['unit']}; cells of "
        f"{result['size']} pixels at {result['resolution']:g} m; {result['first_date']} to {result['last_date']}.",
        table([*rows, {"region": "total", "locations": result["locations"], "patches": result["patches"]}]),
        f"{result['with_two_dates']:,} locations have two or more dates, {result['with_three_dates']:,} three or more.",
    ]
    return "\n".join([*lines, *([f"Drew {result['picture']}."] if result["picture"] else [])])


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


def _show_task(result: Result) -> str:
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


def _show_pretraining(result: Result) -> str:
    scores = result["validation"]
    guess = "the last frame" if result["stage"] == "temporal" else "the visible mean spectrum"
    return (
        f"Wrote {result['output']}: {result['backbone']}, {result['steps']} steps in {result['seconds']:.0f} s on "
        f"{result['patches']:,} patches ({result['left_out']:,} left out).\n"
        f"Squared error in validation: {scores['mse']:.4g}, against {scores['baseline_mse']:.4g} for {guess}.\n"
        f"Drew {result['picture']}."
    )


def _show_task_training(result: Result) -> str:
    return (
        f"Wrote {result['output']}: {result['backbone']} from {result['start']}, {result['steps']} steps in "
        f"{result['seconds']:.0f} s on {result['samples']:,} samples; step {result['best_step']} validated best.\n"
        + _show_task_scores({"metrics": result["validation"], "splits": ["val"]})
    )


def _show_task_scores(result: Result) -> str:
    blocks = []
    for split, (name, scores) in zip(result["splits"], result["metrics"].items(), strict=True):
        overall = {"split": split, "of": name.partition("/")[0], **{k: v for k, v in scores.items() if k != "classes"}}
        classes = [{"class": label, **each} for label, each in scores.get("classes", {}).items()]
        blocks += [table([overall]), *([table(classes)] if classes else [])]
    return "\n\n".join(blocks)


def _show_temporal_model(result: Result) -> str:
    target, temporal = result.get("target"), result["temporal"]
    role = f"{target['kind']} model of {target['name']} ({target['horizon']} horizon)" if target else "encoder"
    seen = ", ".join(f"{count:,} patches in {stage}" for stage, count in result["seen"].items())
    return (
        f"{result['path']}: {role}; {result['backbone']}, preset {result['preset']}, "
        f"temporal module {temporal['name'] if temporal else 'none'}.\n"
        f"Takes {len(result['bands'])} bands of {result['sensor']}, {result['unit']}, at {result['resolution']:g} m.\n"
        f"Trained for {result['training']['steps']} steps; it has seen {seen}.\n"
        + _show_task_scores({"metrics": {result["role"]: result["validation"]}, "splits": ["val"]})
    )


def _show_download(result: Result) -> str:
    from rich.filesize import decimal

    size = "size unknown" if result["bytes"] is None else decimal(result["bytes"])
    found = f"Scenes: {result['count']:,}, of which {result['present']:,} were already in {result['output']}."
    if result["dry_run"]:
        return f"{found} Would download {result['count'] - result['present']:,} ({size})."
    failed = result["failed"]
    lines = [f"{found} Downloaded {result['downloaded']:,} ({size})."]
    lines += [f"Failed {each['scene']}: {each['reason']}" for each in failed[:_MAX_FAILURES_LISTED]]
    unlisted = len(failed) - _MAX_FAILURES_LISTED
    return "\n".join([*lines, *([f"{unlisted:,} more failed; --json lists them."] if unlisted > 0 else [])])


def _show_export(result: Result) -> str:
    side = result["tiling"]["window"]
    return (
        f"Wrote {result['output']}. It takes {', '.join(result['bands'])} as {result['unit']} values, in "
        f"{result['pixel_size_m']:g} m pixels and windows of {f'{side} x {side}' if side else 'any size'}.\n"
        f"It gives {', '.join(result['outputs'])}."
    )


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


def _scores(metrics: Mapping[str, Any], baseline: Mapping[str, Any] | None = None) -> str:
    rows = []
    for name in metrics:
        for label, scores in [(name, metrics), *([("  training median", baseline)] if baseline else [])]:
            rows.append({"variable": label, **{title: scores[name].get(key) for key, title in _METRICS.items()}})
    return table(rows)


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[key.replace("_", " ") for key in keys], *([text(row.get(key), 4) for key in keys] for row in rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            [line[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(line[1:], widths[1:], strict=True))]
        )
        for line in cells
    )


def text(value: Any, digits: int = 10) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    if isinstance(value, list):
        return ", ".join(text(item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else json.dumps(value) if isinstance(value, dict) else str(value)
