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
_MOST_BANDS_LISTED = 16
_MOST_DROPPED_LISTED = 50


def map(result: Result) -> str:
    rows = [{"band": name, **found} for name, found in result["statistics"].items()]
    lines = [
        f"Wrote {result['output']}: {result['width']} x {result['height']} pixels in {result['crs']}.",
        table(rows),
    ]
    return "\n".join([*lines, *([f"Drew {result['preview']}."] if result["preview"] else [])])


def train(result: Result) -> str:
    return (
        f"Wrote {result['output']}: {result['steps']} steps in {result['seconds']:.0f} s on "
        f"{result['training_pixels']:,} pixels; step {result['best_step']} was kept.\n"
        f"On the validation blocks:\n{_scores(result['validation'])}"
    )


def evaluate(result: Result) -> str:
    classes = [
        {"true height": f"{row['from_m']}-{row['to_m']} m", "pixels": row["pixels"]}
        | {title: row[key] for key, title in _METRICS.items() if key in row}
        for row in result.get("height_classes", ())
    ]
    scores = f"Scores on {result['pixels']:,} pixels:\n{_scores(result['metrics'], result['baseline'])}"
    return f"{scores}\n\n{table(classes)}" if classes else scores


def calibrate(result: Result) -> str:
    (_, _), (_, of_b) = result["covariance"]
    scores = result["cross_validation"]
    lines = [
        f"Wrote {result['output']}: biomass = {result['a']:.4g} x height ^ {result['b']:.3f} (b +/- {of_b**0.5:.2f}), "
        f"from {result['plots']} {result['source']} and {result['heights']} heights.",
        f"Cross-validated: RMSE {scores['rmse_t_ha']:.1f} t/ha, bias {scores['bias_t_ha']:+.1f} t/ha "
        f"({scores['bias_percent']:+.1f}%), R2 {scores['r2']:.2f}.",
        f"A typical footprint is {result['plot_area_ha'] * 1e4:.0f} m2.",
        f"Furthest from the curve: {result['furthest_plot']}.",
        *(f"Dropped {plot['plot']}: {plot['reason']}." for plot in result["dropped"][:_MOST_DROPPED_LISTED]),
    ]
    unlisted = len(result["dropped"]) - _MOST_DROPPED_LISTED
    return "\n".join([*lines, *([f"The file lists {unlisted} more that were dropped."] if unlisted > 0 else [])])


def report(result: Result) -> str:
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


def demo(result: Result) -> str:
    return (
        f"Trained on the west of a simulated landscape, and tested on its east.\n{evaluate(result)}\n"
        f"Wrote {result['map']} and its picture, {result['picture']}.\n"
        f"Open {result['report']} for the carbon of each simulated parcel."
    )


def info(result: Result) -> str:
    if result["kind"] == "scenes":
        columns = ("path", "sensor", "date", "unit", "width", "height", "crs")
        return table([{key: scene[key] for key in columns} for scene in result["scenes"]])
    fields = {key: value for key, value in result.items() if key not in ("notes", "validation", "metadata", "training")}
    tables = []
    if result["kind"] == "model":
        fields["steps"] = result["training"].get("steps")
        tables.append(_scores(result["validation"]))
    elif len(bands := fields.pop("bands")) > _MOST_BANDS_LISTED:
        fields["bands"] = f"{len(bands)} (--json lists them)"
    else:
        tables.append(table(bands))
    fields |= {key: value for key, value in result.get("metadata", {}).items() if key not in _ONLY_IN_JSON}
    return "\n".join([*(f"{key.replace('_', ' '):<18}{text(value)}" for key, value in fields.items()), *tables])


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
