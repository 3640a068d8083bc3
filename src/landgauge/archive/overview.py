"""An archive in numbers and in one picture: where it lies, and how its dates are spread."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from landgauge.archive.archive import Archive
from landgauge.archive.catalog import column, location_starts
from landgauge.outputs import atomic
from landgauge.vector.regions import REGIONS, outlines

_OBSERVATIONS = {"1": 1, "2": 2, "3": 3, "4-5": 4, "6-10": 6, "11-20": 11, "21+": 21}
_GAP_DAYS = {"<1 mo": 0, "1-3 mo": 30, "3-6 mo": 91, "6-12 mo": 183, "1-2 y": 365, "2-5 y": 730, "5+ y": 1826}
_SPAN_DAYS = {"one date": 0, "<1 y": 1, "1-2 y": 365, "2-5 y": 730, "5-10 y": 1826, "10+ y": 3652}
_HISTOGRAMS = {
    "observations": ("Dates at a location", "locations"),
    "gaps": ("Gap between dates", "gaps"),
    "spans": ("First to last date", "locations"),
}
_MAX_OUTLINED = 3000


def summarise_archive(archive: Archive, picture: Path | None) -> dict[str, Any]:
    table, starts = archive.catalog, location_starts(archive.catalog)
    counts, days = np.diff(starts), column(table, "date")
    locations = table.take(starts[:-1])
    by_region = [dict(pair.values() for pair in pc.value_counts(t["region"]).to_pylist()) for t in (locations, table)]
    first, last = (day and day.isoformat() for day in pc.min_max(table["date"]).as_py().values())
    summary = {
        "kind": "archive",
        "path": str(archive),
        **archive.description.model_dump(mode="json"),
        "patches": len(table),
        "locations": len(counts),
        "with_two_dates": int((counts >= 2).sum()),
        "with_three_dates": int((counts >= 3).sum()),
        "first_date": first,
        "last_date": last,
        "regions": {
            code: {"locations": by_region[0][code], "patches": by_region[1][code]}
            for code in dict.fromkeys([*REGIONS, *by_region[0]])
            if code in by_region[0]
        },
        "observations": _histogram(counts, _OBSERVATIONS),
        "gaps": _histogram(np.delete(np.diff(days), starts[1:-1] - 1), _GAP_DAYS),
        "spans": _histogram(days[starts[1:] - 1] - days[starts[:-1]], _SPAN_DAYS),
        "picture": str(picture) if picture and len(table) else None,
    }
    if picture and len(table):
        _draw(archive, locations, counts, summary, picture)
    return summary


def _histogram(values: np.ndarray, lowest: dict[str, int]) -> dict[str, int]:
    return dict(zip(lowest, np.histogram(values, [*lowest.values(), np.inf])[0].tolist(), strict=True))


def _draw(archive: Archive, locations: pa.Table, counts: np.ndarray, summary: dict[str, Any], path: Path) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(13, 8.5), layout="constrained")
    title = f"{archive.root.name}: {summary['patches']:,} patches at {len(counts):,} locations"
    figure.suptitle(title, parse_math=False)
    panels = figure.subplot_mosaic([["world", "world", "close"], list(_HISTOGRAMS)], height_ratios=(3, 2))
    world, close = panels["world"], panels["close"]
    lons, lats = column(locations, "lon"), column(locations, "lat")
    for part in shapely.get_parts(list(outlines().values())):
        world.fill(*shapely.get_coordinates(part).T, color="0.92", edgecolor="0.8", linewidth=0.5)
    order = np.argsort(counts)
    colours: dict[str, Any] = {"cmap": "viridis", "clim": (1, max(np.percentile(counts, 99), 2))}
    dots = world.scatter(lons[order], lats[order], np.clip(3000 / len(counts), 1, 30), counts[order], lw=0, **colours)
    world.set(title="Coverage, over the regions' outlines", xlim=(-180, 180), ylim=(-70, 90), aspect=1)
    figure.colorbar(dots, ax=close, label="dates", shrink=0.7, ticks=MaxNLocator(integer=True))

    best = int(order[-1])
    squeeze = math.cos(math.radians(lats[best]))
    away = np.hypot((lons - lons[best]) * squeeze, lats - lats[best])
    near = np.argsort(away)[: min(_MAX_OUTLINED, (away < 0.6).sum())]
    shapes = archive.cells.footprints(*(column(locations, name)[near] for name in ("epsg", "col", "row")))
    close.add_collection(
        PolyCollection(shapely.get_coordinates(shapes).reshape(-1, 5, 2), array=counts[near], **colours)
    )
    close.set_aspect(1 / squeeze, "datalim")
    close.set(title="Around the location with most dates", xlabel="longitude", ylabel="latitude")
    close.autoscale()
    close.locator_params(nbins=4)
    close.ticklabel_format(useOffset=False)
    for key, (heading, counted) in _HISTOGRAMS.items():
        panels[key].bar_label(panels[key].bar(summary[key].keys(), summary[key].values()), fmt="{:,.0f}", fontsize=8)
        panels[key].set(title=heading, ylabel=counted)
        panels[key].tick_params(labelsize=7)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
