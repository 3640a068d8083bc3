"""What a reader must know before quoting a report's totals."""

from collections.abc import Sequence

from landgauge.reporting.layers import ReportLayers
from landgauge.reporting.page import percent
from landgauge.reporting.tables import Row
from landgauge.reporting.totals import basis_of
from landgauge.reporting.zonal import ZonalSums

_NOTABLE_NOVELTY = 0.3
_NOTABLE_EXTRAPOLATION = 0.1
_MIN_REPRESENTED = 0.5
_MAX_NAMED_ZONES = 5


def report_notes(rows: Sequence[Row], total: Row, layers: ReportLayers, found: ZonalSums) -> list[str]:
    """Return the caveats of a report whose zones are `rows`."""
    agb = max(found.sums["agb"][-1], 1e-30)
    novel = found.sums["novel agb"][-1] / agb
    taller = found.sums["extrapolated agb"][-1] / agb
    source = layers.source
    basis = basis_of(layers)
    notes = []
    if not source.has_biomass:
        notes.append("The map has no biomass or carbon. Make it with --model or --height to get totals.")
    elif not basis.calibrated:
        covers = f" Intervals cover {basis.interval_covers}." if layers.map_errors else ""
        notes.append(
            f"The allometry is {basis.allometry}: it was not fitted to plots here, and can be wrong by a large "
            f"factor.{covers} Run `landgauge calibrate` with field plots before relying on these totals."
        )
    if layers.missing_bands:
        notes.append(_missing_bands_note(layers))
    if incomplete := sum(row["coverage"] in ("partial", "none") and row["area_ha"] > 0 for row in rows):
        notes.append(
            f"{incomplete} of {len(rows)} zones are not wholly mapped (cloud, no data, or off the map). "
            "Their totals are for the mapped part only."
        )
    if source.fitted and taller > _NOTABLE_EXTRAPOLATION:
        notes.append(
            f"{percent(taller)} of the biomass is in trees taller than any in the plots "
            f"({source.fitted.height_range_m[1]:.1f} m), so the intervals are wider. Add plots in tall stands."
        )
    if source.fitted and source.has_biomass:
        notes += _representation_notes(rows, total, layers)
    elif novel > _NOTABLE_NOVELTY and layers.map_errors and not layers.missing_bands:
        notes.append(
            f"This ground is {percent(novel)} new to the model: far from its training ground, of another date, or "
            "unlike it. The intervals are wider for that; heights measured here would narrow them."
        )
    if layers.comparison and not layers.between_dates:
        notes.append("Too little forest is stable between the maps to measure their error, so change has no interval.")
    return notes


def _missing_bands_note(layers: ReportLayers) -> str:
    if "agb_sd" in layers.missing_bands:
        outcome = "height error is unknown and totals have no interval"
    else:
        outcome = "the intervals take all of its ground as new to the model"
    return f"The map lacks {', '.join(layers.missing_bands)}, so {outcome}. Make it again with `landgauge map`."


def _representation_notes(rows: Sequence[Row], total: Row, layers: ReportLayers) -> list[str]:
    """Name the ground that the plots do not speak for."""
    source = layers.source
    assert source.fitted is not None
    if layers.missing_bands:
        return []
    if source.uncertainty:
        outcome = "There the intervals keep the model's error on new ground."
    else:
        outcome = "There the intervals assume that the plots' allometry still holds."
    if not source.fitted.survey:
        return [
            "The allometry does not record where its plots are, so no ground counts as represented by them. "
            "Run `landgauge calibrate` and `map` again to have the plots count."
        ]
    if not layers.representation:
        return [
            "The plots were compared with other imagery, so they represent none of this map, and the intervals keep "
            "the model's error on new ground. Run `landgauge calibrate` on a map of this imagery."
        ]
    lacking = [row for row in rows if row["agb_t"] and row["represented_share"] < _MIN_REPRESENTED]
    if not lacking:
        return []
    lacking.sort(key=lambda row: row["agb_t"], reverse=True)
    names = ", ".join(str(row["zone"]) for row in lacking[:_MAX_NAMED_ZONES])
    if len(lacking) > _MAX_NAMED_ZONES:
        names += f" and {len(lacking) - _MAX_NAMED_ZONES} more"
    return [
        f"The plots do not represent {percent(1 - total['represented_share'])} of the biomass, which is far from them "
        f"or unlike them. That is most of {len(lacking)} of {len(rows)} zones: {names}. {outcome} "
        "Add plots on that ground."
    ]
