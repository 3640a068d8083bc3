"""Each command's result as text for a person, and what in it counts as a failure."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Result = Mapping[str, Any]

_METRIC_TITLES = {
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
    show: dict[str, Callable[[Result], str]] = {
        "demo": _show_temporal_demo if "pretraining" in result else _show_carbon_demo,
        "info": _show_info,
        "map": _show_map,
        "train": _show_task_training if "samples" in result else _show_height_training,
        "evaluate": _show_task_scores if "splits" in result else _show_height_scores,
        "calibrate": _show_calibration,
        "report": _show_report,
        "export": _show_export,
        "pairs": _show_pairs,
        "download": _show_download,
        "ingest": _show_ingest,
        "task": _show_new_task,
        "audit": _show_audit,
        "pretrain": _show_pretraining,
        "benchmark": _show_benchmark,
    }
    return show[command](result)


def has_failed(result: Result) -> bool:
    """Tell whether a command that ran to its end should still exit with status 1."""
    return bool(result.get("failed")) or not result.get("passed", True)


def failure_lines(command: str, result: Result) -> list[str]:
    """Return what a command that partly failed prints on standard error."""
    match command:
        case "ingest":
            return [f"Error: {failure}" for failure in result["failed"]]
        case "benchmark":
            return [f"Failed: {failure}" for failure in result["failed"]]
        case "download" if result["failed"]:
            return [f"Error: {len(result['failed']):,} of {result['count']:,} scenes failed. Run again to retry them."]
    return []


def text(value: Any, digits: int = 10) -> str:
    """Return one value of a result as text, with a number rounded to so many significant digits."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    if isinstance(value, list):
        return ", ".join(text(item) for item in value)
    if isinstance(value, dict):
        return json.dumps(value)
    return str(value)


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Lay rows out under their keys, with the first column to the left and the others to the right."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[key.replace("_", " ") for key in keys]]
    cells += [[text(row.get(key), 4) for key in keys] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for first, *others in cells:
        aligned = [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
        lines.append("  ".join([first.ljust(widths[0]), *aligned]))
    return "\n".join(lines)


def _field_lines(fields: Mapping[str, Any]) -> list[str]:
    return [f"{key.replace('_', ' '):<18}{text(value)}" for key, value in fields.items()]


def _score_table(metrics: Mapping[str, Any], baseline: Mapping[str, Any] | None = None) -> str:
    def row(label: str, scores: Mapping[str, Any]) -> dict[str, Any]:
        return {"variable": label} | {title: scores.get(key) for key, title in _METRIC_TITLES.items()}

    rows = []
    for name, scores in metrics.items():
        rows.append(row(name, scores))
        if baseline:
            rows.append(row("  training median", baseline[name]))
    return _table(rows)


# First steps


def _show_carbon_demo(result: Result) -> str:
    return (
        f"Trained on the west of a simulated landscape, and tested on its east.\n{_show_height_scores(result)}\n"
        f"Wrote {result['map']} and its picture, {result['picture']}.\n"
        f"Open {result['report']} for the carbon of each simulated parcel."
    )


def _show_temporal_demo(result: Result) -> str:
    first = result["pretraining"]["static"]
    second = result["pretraining"]["temporal"]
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


def _show_info(result: Result) -> str:
    show: dict[str, Callable[[Result], str]] = {
        "scene": _show_raster,
        "map": _show_raster,
        "scenes": _show_scenes,
        "allometry": _show_allometry,
        "model": _show_temporal_model if "role" in result else _show_height_model,
        "archive": _show_archive,
        "task": _show_task,
    }
    return show[result["kind"]](result)


def _show_raster(result: Result) -> str:
    fields = {key: value for key, value in result.items() if key not in ("notes", "metadata", "bands")}
    bands = result["bands"]
    has_few_bands = len(bands) <= _MAX_BANDS_LISTED
    if not has_few_bands:
        fields["bands"] = f"{len(bands)} (--json lists them)"
    fields |= {key: value for key, value in result.get("metadata", {}).items() if key not in _ONLY_IN_JSON}
    lines = _field_lines(fields)
    if has_few_bands:
        lines.append(_table(bands))
    return "\n".join(lines)


def _show_scenes(result: Result) -> str:
    columns = ("path", "sensor", "date", "unit", "width", "height", "crs")
    return _table([{key: scene[key] for key in columns} for scene in result["scenes"]])


def _show_allometry(result: Result) -> str:
    lowest, tallest = result["height_range_m"]
    heights = f"heights predicted by {result['model']}" if result["model"] else f"{result['heights']} heights"
    return (
        f"{result['path']}: an allometry, biomass (t/ha) = {result['a']:.4g} x height (m) ^ {result['b']:.3f}.\n"
        f"Fitted to {result['plots']} {result['source']} of {result['file']}, and to {heights}, from {lowest:.1f} to "
        f"{tallest:.1f} m in {result['pixel_size_m']:g} m pixels.\n{_cross_validation_line(result)}"
    )


def _show_height_model(result: Result) -> str:
    fields = {key: value for key, value in result.items() if key not in ("validation", "training")}
    fields["steps"] = result["training"].get("steps")
    return "\n".join([*_field_lines(fields), _score_table(result["validation"])])


def _show_temporal_model(result: Result) -> str:
    target = result.get("target")
    role = f"{target['kind']} model of {target['name']} ({target['horizon']} horizon)" if target else "encoder"
    temporal = result["temporal"]["name"] if result["temporal"] else "none"
    seen = ", ".join(f"{count:,} patches in {stage}" for stage, count in result["seen"].items())
    return (
        f"{result['path']}: {role}; {result['backbone']}, preset {result['preset']}, temporal module {temporal}.\n"
        f"Takes {len(result['bands'])} bands of {result['sensor']}, {result['unit']}, at {result['resolution']:g} m.\n"
        f"Trained for {result['training']['steps']} steps; it has seen {seen}.\n"
        + _show_task_scores({"metrics": {result["role"]: result["validation"]}, "splits": ["val"]})
    )


def _show_archive(result: Result) -> str:
    rows = [{"region": code, **counts} for code, counts in result["regions"].items()]
    rows.append({"region": "total", "locations": result["locations"], "patches": result["patches"]})
    lines = [
        f"{result['path']}: {result['sensor']}, {len(result['bands'])} bands, {result['unit']}; cells of "
        f"{result['size']} pixels at {result['resolution']:g} m; {result['first_date']} to {result['last_date']}.",
        _table(rows),
        f"{result['with_two_dates']:,} locations have two or more dates, {result['with_three_dates']:,} three or more.",
    ]
    if result["picture"]:
        lines.append(f"Drew {result['picture']}.")
    return "\n".join(lines)


def _show_task(result: Result) -> str:
    unit = f" in {result['unit']}" if result["unit"] else ""
    lines = [
        f"{result['name']}: {result['task']}{unit}, {result['horizon']} horizon, {result['frames']} frame(s).",
        _table([{"split": split, **counts} for split, counts in result["splits"].items()]),
    ]
    if result["classes"]:
        heading = "class (% of samples)" if result["task"] == "multilabel" else "class (% of pixels)"
        rows = []
        for each in result["classes"]:
            percentages = {split: f"{100 * fraction:.1f}" for split, fraction in each["shares"].items()}
            rows.append({heading: each["name"], "code": each["code"], **percentages})
        lines += ["", _table(rows)]
    if result["dropped"]:
        lines += ["", _table([{"dropped for": step, "samples": count} for step, count in result["dropped"].items()])]
    if result["picture"]:
        lines.append(f"Drew {result['picture']}.")
    return "\n".join(lines)


# Carbon by parcel


def _show_height_training(result: Result) -> str:
    return (
        f"Wrote {result['output']}: {result['steps']} steps in {result['seconds']:.0f} s on "
        f"{result['training_pixels']:,} pixels; step {result['best_step']} was kept.\n"
        f"On the validation blocks:\n{_score_table(result['validation'])}"
    )


def _show_height_scores(result: Result) -> str:
    lines = [f"Scores on {result['pixels']:,} pixels:", _score_table(result["metrics"], result["baseline"])]
    rows = []
    for each in result.get("height_classes", ()):
        scores = {title: each[key] for key, title in _METRIC_TITLES.items() if key in each}
        rows.append({"true height": f"{each['from_m']}-{each['to_m']} m", "pixels": each["pixels"], **scores})
    if rows:
        lines += ["", _table(rows)]
    return "\n".join(lines)


def _show_map(result: Result) -> str:
    lines = [
        f"Wrote {result['output']}: {result['width']} x {result['height']} pixels in {result['crs']}.",
        _table([{"band": name, **statistics} for name, statistics in result["statistics"].items()]),
    ]
    if result["preview"]:
        lines.append(f"Drew {result['preview']}.")
    return "\n".join(lines)


def _show_calibration(result: Result) -> str:
    b_std = result["covariance"][1][1] ** 0.5
    lines = [
        f"Wrote {result['output']}: biomass = {result['a']:.4g} x height ^ {result['b']:.3f} (b +/- {b_std:.2f}), "
        f"from {result['plots']} {result['source']} and {result['heights']} heights.",
        _cross_validation_line(result),
        f"A typical footprint is {result['plot_area_ha'] * 1e4:.0f} m2.",
        f"Furthest from the curve: {result['furthest_plot']}.",
    ]
    dropped = result["dropped"]
    lines += [f"Dropped {plot['plot']}: {plot['reason']}." for plot in dropped[:_MAX_DROPPED_LISTED]]
    if len(dropped) > _MAX_DROPPED_LISTED:
        lines.append(f"The file lists {len(dropped) - _MAX_DROPPED_LISTED} more that were dropped.")
    return "\n".join(lines)


def _cross_validation_line(result: Result) -> str:
    scores = result["cross_validation"]
    return (
        f"Cross-validated: RMSE {scores['rmse_t_ha']:.1f} t/ha, bias {scores['bias_t_ha']:+.1f} t/ha "
        f"({scores['bias_percent']:+.1f}%), R2 {scores['r2']:.2f}."
    )


def _show_report(result: Result) -> str:
    total = result["total"]
    masked = f" and {total['excluded_ha']:,.2f} ha masked out" if "excluded_ha" in total else ""
    lines = [
        f"Zones: {len(result['zones'])}, on {total['area_ha']:,.2f} ha, "
        f"of which {total['mapped_ha']:,.2f} ha are mapped{masked}."
    ]
    for key, label in (("carbon_t", "Above-ground carbon"), ("change_t", "Net change")):
        if total.get(key) is not None:
            low = total[f"{key}_low"]
            high = total[f"{key}_high"]
            interval = "no interval" if low is None else f"90% interval {low:z,.1f} to {high:z,.1f}"
            lines.append(f"{label}: {total[key]:z,.1f} t C ({interval}); allometry {total['allometry']}.")
    lines.append(f"Wrote {result['output']}, {result['csv']} and {result['geopackage']}.")
    return "\n".join(lines)


# Temporal models


def _show_download(result: Result) -> str:
    from rich.filesize import decimal

    size = "size unknown" if result["bytes"] is None else decimal(result["bytes"])
    found = f"Scenes: {result['count']:,}, of which {result['present']:,} were already in {result['output']}."
    if result["dry_run"]:
        return f"{found} Would download {result['count'] - result['present']:,} ({size})."
    failed = result["failed"]
    lines = [f"{found} Downloaded {result['downloaded']:,} ({size})."]
    lines += [f"Failed {each['scene']}: {each['reason']}" for each in failed[:_MAX_FAILURES_LISTED]]
    if len(failed) > _MAX_FAILURES_LISTED:
        lines.append(f"{len(failed) - _MAX_FAILURES_LISTED:,} more failed; --json lists them.")
    return "\n".join(lines)


def _show_ingest(result: Result) -> str:
    deleted = f", and deleted {result['deleted_patches']:,}" if result["deleted_patches"] else ""
    removed = f"{result['removed']:,} removed, " if result["removed"] else ""
    return (
        f"Wrote {result['patches']:,} patches ({result['merged']:,} merged) to {result['output']}{deleted}. Scenes: "
        f"{result['scenes']:,} added, {removed}{result['skipped']:,} already there, {len(result['failed']):,} failed."
    )


def _show_new_task(result: Result) -> str:
    return f"Wrote {result['output']}.\n{_show_task(result)}"


def _show_audit(result: Result) -> str:
    rows = [
        pair | {"splits": " / ".join(pair["splits"]), "distance_m": f"{pair['distance_m']:,.0f}"}
        for pair in result["pairs"]
    ]
    lines = [_table(rows)] if rows else []
    lines += [f"{split} has no {'; '.join(names)}." for split, names in result["missing_classes"].items()]
    lines += [f"Leak: {leak}" for leak in result["leaks"]]
    lines.append("Passed: no leak." if result["passed"] else f"Failed: {len(result['leaks'])} leak(s).")
    return "\n".join(lines)


def _show_pretraining(result: Result) -> str:
    scores = result["validation"]
    baseline = "the last frame" if result["stage"] == "temporal" else "the visible mean spectrum"
    return (
        f"Wrote {result['output']}: {result['backbone']}, {result['steps']} steps in {result['seconds']:.0f} s on "
        f"{result['patches']:,} patches ({result['left_out']:,} left out).\n"
        f"Squared error in validation: {scores['mse']:.4g}, against {scores['baseline_mse']:.4g} for {baseline}.\n"
        f"Drew {result['picture']}."
    )


def _show_task_training(result: Result) -> str:
    return (
        f"Wrote {result['output']}: {result['backbone']} from {result['start']}, {result['steps']} steps in "
        f"{result['seconds']:.0f} s on {result['samples']:,} samples; step {result['best_step']} validated best.\n"
        + _show_task_scores({"metrics": result["validation"], "splits": ["val"]})
    )


def _show_task_scores(result: Result) -> str:
    tables = []
    for split, (name, scores) in zip(result["splits"], result["metrics"].items(), strict=True):
        overall = {key: value for key, value in scores.items() if key != "classes"}
        tables.append(_table([{"split": split, "of": name.partition("/")[0], **overall}]))
        if scores.get("classes"):
            tables.append(_table([{"class": label, **each} for label, each in scores["classes"].items()]))
    return "\n\n".join(tables)


def _show_benchmark(result: Result) -> str:
    written = f"Wrote {result['markdown']}, {result['csv']} and {result['runs_csv']}."
    return f"{result['tables']}\n\nTrained {result['trained']} model(s). {written}".lstrip()


# For other software


def _show_export(result: Result) -> str:
    side = result["tiling"]["window"]
    windows = f"{side} x {side}" if side else "any size"
    return (
        f"Wrote {result['output']}. It takes {', '.join(result['bands'])} as {result['unit']} values, in "
        f"{result['pixel_size_m']:g} m pixels and windows of {windows}.\n"
        f"It gives {', '.join(result['outputs'])}."
    )


def _show_pairs(result: Result) -> str:
    return f"Wrote {result['samples']:,} samples to {result['output']}."
