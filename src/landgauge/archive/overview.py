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
from landgauge.results import ArchiveInfo
from landgauge.vector.regions import REGIONS, outlines

_OBSERVATIONS = {"1": 1, "2": 2, "3": 3, "4-5": 4, "6-10": 6, "11-20": 11, "21+": 21}
_GAP_DAYS = {"<1 mo": 0, "1-3 mo": 30, "3-6 mo": 91, "6-12 mo": 183, "1-2 y": 365, "2-5 y": 730, "5+ y": 1826}
_SPAN_DAYS = {"one date": 0, "<1 y": 1, "1-2 y": 365, "2-5 y": 730, "5-10 y": 1826, "10+ y": 3652}
_MAX_OUTLINED = 3000


def summarise_archive(archive: Archive, picture: Path | None) -> ArchiveInfo:
    """Count an archive's patches by region and time. With `picture`, also draw them there."""
    table = archive.catalog
    starts = location_starts(table)
    counts = np.diff(starts)
    days = column(table, "date")
    locations = table.take(starts[:-1])
    location_counts = _rows_by_region(locations)
    patch_counts = _rows_by_region(table)
    period = pc.min_max(table["date"]).as_py()
    manifest = archive.description
    summary: ArchiveInfo = {
        "kind": "archive",
        "path": str(archive),
        "format_version": manifest.format_version,
        "sensor": manifest.sensor,
        "unit": manifest.unit.value,
        "bands": [band.model_dump(mode="json") for band in manifest.bands],
        "size": manifest.size,
        "resolution": manifest.resolution,
        "max_nodata": manifest.max_nodata,
        "patches": len(table),
        "locations": len(counts),
        "with_two_dates": int((counts >= 2).sum()),
        "with_three_dates": int((counts >= 3).sum()),
        "first_date": period["min"].isoformat() if len(table) else None,
        "last_date": period["max"].isoformat() if len(table) else None,
        "regions": {
            code: {"locations": location_counts[code], "patches": patch_counts[code]}
            for code in dict.fromkeys([*REGIONS, *location_counts])
            if code in location_counts
        },
        "observations": _histogram(counts, _OBSERVATIONS),
        "gaps": _histogram(np.delete(np.diff(days), starts[1:-1] - 1), _GAP_DAYS),
        "spans": _histogram(days[starts[1:] - 1] - days[starts[:-1]], _SPAN_DAYS),
        "picture": str(picture) if picture and len(table) else None,
    }
    if picture and len(table):
        _draw(archive, locations, counts, summary, picture)
    return summary


def _rows_by_region(table: pa.Table) -> dict[str, int]:
    return {each["values"]: each["counts"] for each in pc.value_counts(table["region"]).to_pylist()}


def _histogram(values: np.ndarray, lowest: dict[str, int]) -> dict[str, int]:
    counts, _ = np.histogram(values, [*lowest.values(), np.inf])
    return dict(zip(lowest, counts.tolist(), strict=True))


def _draw(archive: Archive, locations: pa.Table, counts: np.ndarray, summary: ArchiveInfo, path: Path) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(13, 8.5), layout="constrained")
    title = f"{archive.root.name}: {summary['patches']:,} patches at {len(counts):,} locations"
    figure.suptitle(title, parse_math=False)
    panels = figure.subplot_mosaic(
        [["world", "world", "close"], ["observations", "gaps", "spans"]], height_ratios=(3, 2)
    )
    world = panels["world"]
    close = panels["close"]
    lons, lats = column(locations, "lon"), column(locations, "lat")
    for part in shapely.get_parts(list(outlines().values())):
        world.fill(*shapely.get_coordinates(part).T, color="0.92", edgecolor="0.8", linewidth=0.5)
    order = np.argsort(counts)
    colours: dict[str, Any] = {"cmap": "viridis", "clim": (1, max(np.percentile(counts, 99), 2))}
    dot_area = np.clip(3000 / len(counts), 1, 30)
    dots = world.scatter(lons[order], lats[order], dot_area, counts[order], lw=0, **colours)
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
    for key, histogram, heading, counted in (
        ("observations", summary["observations"], "Dates at a location", "locations"),
        ("gaps", summary["gaps"], "Gap between dates", "gaps"),
        ("spans", summary["spans"], "First to last date", "locations"),
    ):
        bars = panels[key].bar(list(histogram), list(histogram.values()))
        panels[key].bar_label(bars, fmt="{:,.0f}", fontsize=8)
        panels[key].set(title=heading, ylabel=counted)
        panels[key].tick_params(labelsize=7)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
