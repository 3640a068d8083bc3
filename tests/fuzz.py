"""Fuzz a parser, from which only clear errors may come: python -m tests.fuzz TARGET [libFuzzer options].

It needs `pip install atheris`. The targets are metadata, formula, plan and table; -max_total_time=180 sets the seconds.
"""

import sys
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import numpy as np
from rasterio.crs import CRS

with atheris.instrument_imports(include=["landgauge"]):
    from landgauge import LandgaugeError, open_scene
    from landgauge.experiments.plan import read_plan
    from landgauge.measurements.coordinates import Extent
    from landgauge.measurements.field_plots import read_plots
    from landgauge.measurements.height_points import read_height_points
    from landgauge.options.groups import PairOptions
    from landgauge.physics.variables import parse_index
    from tests.sensors import products

UTM, BOUNDS = CRS.from_epsg(32631), (490_000, 4_980_000, 520_000, 5_010_000)


def metadata(folder):
    """The first byte chooses which of the vendors' files is replaced."""
    files = []
    for name in ("landsat", "sentinel2", "planetscope", "dimap", "hyperion", "enmap", "envi"):
        (home := folder / name).mkdir()
        getattr(products, name)(home)
        files += [(home, file) for file in sorted(home.rglob("*")) if file.suffix.lower() in (".txt", ".xml", ".hdr")]

    def parse(data):
        home, file = files[data[0] % len(files)]
        before = file.read_bytes()
        file.write_bytes(data[1:])
        try:
            open_scene(home)
        finally:
            file.write_bytes(before)

    return parse, [bytes([at]) + file.read_bytes() for at, (_, file) in enumerate(files)]


def formula(folder):
    def parse(data):
        index = parse_index(data.decode(errors="replace"))
        index.compute(dict.fromkeys(index.bands, np.float32([0, 0.5])))

    return parse, [b"mine = (nir - red) / (nir + red + 0.5) ** 2", b"a = -sqrt(abs(nir)) * 1e3"]


def plan(folder):
    def parse(data):
        (folder / "plan.toml").write_bytes(data)
        read_plan(folder / "plan.toml")

    return parse, [file.read_bytes() for file in (Path(__file__).parents[1] / "plans").glob("*.toml")]


def table(folder):
    def parse(data):
        (path := folder / "a.csv").write_bytes(data)
        with suppress(LandgaugeError):
            read_plots(str(path), map_crs=UTM, bounds=BOUNDS)
        read_height_points([str(path)], Extent({UTM: BOUNDS}), PairOptions())

    return parse, [
        b"plot,lon,lat,agb_t_ha,radius_m,height\nA,3.01,45.1,120.5,15,7\nB,3.02,45.12,88,15,9\n",
        b"Title\n\nx;y;rh98;sensitivity;date;agb (kg/m2)\n500015;4999975;1,5;0,99;2020-01-31;3\n",
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with TemporaryDirectory() as scratch:
        parse, seeds = {each.__name__: each for each in (metadata, formula, plan, table)}[sys.argv[1]](Path(scratch))
        (corpus := Path(scratch, "corpus")).mkdir()
        for at, seed in enumerate(seeds):
            (corpus / str(at)).write_bytes(seed)

        def attempt(data):
            with suppress(LandgaugeError):
                parse(data or b" ")

        atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], attempt)
        atheris.Fuzz()
