"""Simulated inputs of awkward kinds, written into the working folder. `times` multiplies the size of each."""

import datetime as dt
import math
from pathlib import Path

import numpy as np
import shapely

import landgauge
from landgauge.simulation.landscape import simulate
from landgauge.simulation.time_series import SimulatedLand, product_grid, save_product
from tests.rasters import placed, write, write_scene, write_shapes
from tests.sensors import products

_NANOMETRES = np.array([490, 560, 665, 840])
_PLAN = 'seeds = {seeds}\nsteps = 5\n[tasks.Cover]\ntask = "task"\n[models.Plain]\nbackbone = "conv"\n'


def make(times: int) -> None:
    def grown(*shape: int) -> tuple[int, ...]:
        return tuple(round(side * math.sqrt(times)) | 1 for side in shape)

    _forest(grown(1531, 2203), grown(611, 733), times)
    _dates("dates", (173, 211), 12 * times)
    _dates("wide", grown(403, 509), 2)
    landgauge.ingest("wide", "archive", size=32)
    landgauge.task("archive", labels="wide-cover.tif", output="task", horizon="short")
    landgauge.train(task="task", output="cover.safetensors", steps=5)
    Path("plan.toml").write_text(_PLAN.format(seeds=list(range(times))))
    land = SimulatedLand.simulate((263, 331), seed=3)
    for number in range(times):
        save_product(land, product_grid((263, 331)), dt.date(2004, 4, 1 + number), Path("hyperion"))


def _forest(large: tuple[int, ...], small: tuple[int, ...], times: int) -> None:
    landscape, random = simulate(500, seed=7), np.random.default_rng(0)
    texture = np.where(landscape.cloud, 0, (landscape.reflectance * 1e4).clip(1)).astype("uint16")
    numbers, heights = (
        each.take(range(large[0]), -2, mode="wrap").take(range(large[1]), -1, mode="wrap")
        for each in (texture, landscape.height_m.astype("float32"))
    )
    write_scene("striped.tif", numbers, transform=placed(1), compress="lzw", blockysize=1)
    write("heights.tif", heights[::2, ::2], transform=placed(2), unit="m", compress="deflate")
    for name, west in (("photo", 500_000), ("elsewhere", 600_000)):
        write_scene(f"{name}.tif", numbers[:, : small[0], : small[1]], transform=placed(1, west), compress="deflate")
        write(f"{name}-heights.tif", heights[: small[0], : small[1]], transform=placed(1, west), unit="m")
    for name, backbone in (("height", None), ("compact", "compact")):
        pair = {"image": "elsewhere.tif", "height": "elsewhere-heights.tif"}
        landgauge.train(**pair, output=f"{name}.safetensors", backbone=backbone, steps=3)

    Path("chips").mkdir()
    for row, col in np.ndindex((40, 50) if times > 1 else (10, 20)):
        chip = numbers[:, 61 * row : 61 * row + 61, 61 * col : 61 * col + 61]
        write_scene(f"chips/{row}_{col}.tif", chip, transform=placed(1, 500_000 + 61 * col, 5_000_000 - 61 * row))

    rows, cols = np.ogrid[: large[0], : large[1]]
    swath = np.abs(cols / large[1] - 0.3 - 0.4 * rows / large[0]) < 0.075
    stem = str(products.landsat(Path("landsat"))).removesuffix("MTL.txt")
    layers = {f"SR_B{n}": (numbers[min(max(n - 2, 0), 3)] / 0.275 + 7273) * swath for n in range(1, 8)}
    for name, layer in (layers | {"QA_PIXEL": np.where(swath, 21824, 1)}).items():
        write(f"{stem}{name}.TIF", layer.astype("uint16"), transform=placed(30), tiled=True, compress="deflate")

    landgauge.map("striped.tif", "map.tif", height="heights.tif")
    cols, rows = random.uniform(20, np.array(large[::-1]) - 20, (300 * times, 2)).T
    xs, ys = placed(1) @ (cols, rows)
    frame = shapely.box(500_000, 5_000_000 - large[0], 500_000 + large[1], 5_000_000)
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(np.column_stack([xs, ys]))))
    write_shapes(Path("zones.gpkg"), shapely.intersection(cells, frame))
    agb = [
        np.mean(0.5 * heights[row - 9 : row + 9, col - 9 : col + 9] ** 2)
        for row, col in zip(rows.astype(int), cols.astype(int), strict=True)
    ]
    np.savetxt("plots.csv", np.column_stack([xs, ys, agb]), "%.2f", ",", header="x,y,agb", comments="")


def _dates(name: str, shape: tuple[int, ...], count: int) -> None:
    land, where = SimulatedLand.simulate(shape, seed=4), placed(30, 480_007, 4_800_011)
    Path(name).mkdir()
    for number in range(count):
        day = dt.date(2004, 1, 2) + dt.timedelta(number * (360 // count))
        numbers = (land.reflectance(day, _NANOMETRES) * 1e4).clip(1).astype("uint16")
        write_scene(f"{name}/{day}.tif", numbers, transform=where, compress="deflate")
    write(f"{name}-cover.tif", land.cover(2004), transform=where, compress="deflate")
