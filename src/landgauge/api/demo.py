"""`landgauge demo`."""

from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.api.demo_chronoearth import demo_chronoearth
from landgauge.api.evaluate import evaluate
from landgauge.api.map import map
from landgauge.api.report import report
from landgauge.api.train import train
from landgauge.errors import LandgaugeError
from landgauge.mapping.picture import draw_map
from landgauge.outputs import check_output, command
from landgauge.raster.file import reading
from landgauge.simulation.files import save_heights, save_image, save_parcels
from landgauge.simulation.landscape import simulate

_FOLDER = "landgauge-demo"
_SIZE, _SURVEYED_COLUMNS = 640, 416
_PARCELS = 14
_STEPS, _MINUTES = 600, 1.0  # the clock ends it first only on a slow machine
_FILES = {
    "scene": "scene.tif",
    "training_heights": "heights-west.tif",
    "test_heights": "heights-east.tif",
    "model": "model.safetensors",
    "map": "map.tif",
    "picture": "map.png",
    "parcels": "simulated-parcels.geojson",
    "report": "report.html",
    "csv": "report.csv",
    "geopackage": "report.gpkg",
}


@command
def demo(
    output: parsing.SomePath | None = None,
    *,
    name: str | None = None,
    steps: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run the canopy height demo, or the one named chronoearth, on simulated data. Downloads nothing."""
    if steps is not None and steps < 1:
        raise LandgaugeError(f"--steps is {steps}. Give a number above 0.")
    if name is None:
        return _demo_heights(parsing.path(output or _FOLDER), steps or _STEPS, overwrite=overwrite)
    if name.lower() != "chronoearth":
        raise LandgaugeError(f"There is no demo called {name!r}. Name chronoearth or none; a folder goes after -o.")
    return demo_chronoearth(parsing.path(output or f"{_FOLDER}/chronoearth"), steps, overwrite=overwrite)


def _demo_heights(folder: Path, steps: int, *, overwrite: bool) -> dict[str, Any]:
    """Simulate a landscape, train on its west, score on its east, then map it and report on it."""
    files = {role: folder / name for role, name in _FILES.items()}
    for path in files.values():
        check_output(path, overwrite=overwrite)

    landscape = simulate(_SIZE, seed=0)
    save_image(landscape, files["scene"])
    save_heights(landscape, files["training_heights"], slice(0, _SURVEYED_COLUMNS))
    save_heights(landscape, files["test_heights"], slice(_SURVEYED_COLUMNS, _SIZE))
    save_parcels(landscape, files["parcels"], _PARCELS)
    train(
        image=files["scene"],
        height=files["training_heights"],
        output=files["model"],
        backbone="compact",  # it downloads nothing
        steps=steps,
        minutes=_MINUTES,
        overwrite=True,
    )
    scores = evaluate(files["model"], image=files["scene"], height=files["test_heights"])
    map(files["scene"], files["map"], model=files["model"], overwrite=True)
    with reading():
        draw_map(files["map"], files["picture"], "landgauge demo: a simulated landscape")
    report(files["map"], zones=files["parcels"], output=files["report"], overwrite=True)
    return {
        "simulated": True,
        **{role: str(path) for role, path in files.items()},
        **{key: scores[key] for key in ("metrics", "baseline", "pixels")},
        "notes": ["The landscape is simulated. These scores say nothing about real forests."],
    }
