"""`landgauge calibrate`."""

import json
import math
from typing import Any

import numpy as np

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.inputs import split_layer
from landgauge.mapping.fitted import FittedAllometry, height_detail_m
from landgauge.outputs import check_output, command, write_whole
from landgauge.physics.variables import UNCERTAINTY
from landgauge.raster.file import reading
from landgauge.reporting.calibration import FEWEST_PLOTS, fit_allometry, survey_of
from landgauge.reporting.footprints import Footprint, read_footprints
from landgauge.reporting.maps import MapFile
from landgauge.vector.plots import read_plots

_CACHE_BYTES = 128 << 20
_MOST_POINTS_KEPT = 300


@command
def calibrate(
    map: parsing.SomePath,
    *,
    plots: parsing.SomePath,
    output: parsing.SomePath,
    crs: str | None = None,
    radius: float | None = None,
    agb_field: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fit an allometry to measured biomass against a map's heights, for `map --allometry`."""
    target = parsing.path(output)
    check_output(target, overwrite=overwrite, inputs=[parsing.path(map), split_layer(str(parsing.path(plots)))[0]])
    with reading(_CACHE_BYTES):
        source = MapFile(parsing.path(map))
        needed = ["height", *(variable.name for variable in UNCERTAINTY if source.uncertainty)]
        if source.ceiling_m and not source.has_biomass:
            needed.append("agb")
        if missing := [name for name in needed if name not in source.bands]:
            raise LandgaugeError(
                f"{source} has no band {missing[0]}. Make it with --model or --height, and no --variables."
            )
        if source.tags.get("model_preset") == "paper":
            raise LandgaugeError(
                f"{source} is from a --preset paper model, whose allometry is fixed. Use a default model."
            )
        assert source.grid.crs is not None
        given = read_plots(
            str(plots), map_crs=source.grid.crs, bounds=source.grid.bounds, crs=crs, radius=radius, agb_field=agb_field
        )
        found = read_footprints(source, given)

    dropped = given.dropped + [
        (name, why) for name, why in zip(given.names, found, strict=True) if isinstance(why, str)
    ]
    footprints = [plot for plot in found if isinstance(plot, Footprint)]
    if len(footprints) < FEWEST_PLOTS:
        example = f" {len(dropped)} were dropped, such as {dropped[-1][0]}: {dropped[-1][1]}." if dropped else ""
        raise LandgaugeError(
            f"{plots} has {len(footprints)} usable plots on {source}, and a fit needs {FEWEST_PLOTS}.{example} "
            "Give more plots, and check their --crs."
        )
    used = np.flatnonzero([isinstance(plot, Footprint) for plot in found])
    agb = given.agb[used]
    fit = fit_allometry(footprints, agb, plots)
    errors = fit.held_out - agb
    explained = 1 - np.mean(errors**2) / agb.var()
    worst = f"{given.names[used[fit.worst]]} ({agb[fit.worst]:.4g} t/ha, predicted {fit.held_out[fit.worst]:.4g})"
    if not explained > 0:
        raise LandgaugeError(
            f"The heights of {source} predict the biomass in {plots} no better than its mean (cross-validated R2 "
            f"{explained:.2f}), so they cannot be calibrated. The furthest plot is {worst}. Check it for a typing "
            "error, check the coordinates, or use a better model."
        )
    fitted = FittedAllometry(
        a=fit.a,
        b=fit.b,
        covariance=fit.covariance.tolist(),
        scatter_t=fit.scatter_t,
        scatter_correlation=fit.correlation,
        plot_area_ha=np.median([plot.area_ha for plot in footprints]),
        file=split_layer(str(plots))[0].name,
        heights="predicted" if "model" in source.tags else "measured",
        model=source.tags.get("model"),
        model_sha256=source.tags.get("model_sha256"),
        pixel_size_m=height_detail_m(source.tags, source.grid),
        scenes=source.scene_ids,
        source=given.kind if "plots" in given.kind else f"{given.kind} footprints",
        plots=len(footprints),
        height_range_m=(min(plot.mean_height_m for plot in footprints), max(plot.tallest_m for plot in footprints)),
        cross_validation={
            "rmse_t_ha": math.sqrt(np.mean(errors**2)),
            "mae_t_ha": np.abs(errors).mean(),
            "bias_t_ha": errors.mean(),
            "bias_percent": 100 * errors.sum() / agb.sum(),
            "r2": explained,
        },
        points=np.column_stack([agb, fit.held_out])[:: math.ceil(len(agb) / _MOST_POINTS_KEPT)].round(1).tolist(),
        tallest_quantile_m=max(plot.tallest_quantile_m for plot in footprints),
        survey=survey_of(source, footprints, agb, fit),
    )
    record = fitted.model_dump(mode="json")
    record["dropped"] = [{"plot": name, "reason": why} for name, why in dropped]
    write_whole(target, json.dumps(record, indent=1).encode())
    del record["points"], record["survey"]["plots"]
    return {"output": str(target), **record, "furthest_plot": worst, "notes": given.notes}
