import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import rasterio
import shapely
from rasterio.shutil import copy

import landgauge
from landgauge import LandgaugeError
from landgauge.height import training_job
from landgauge.height.samples import CropSampler
from landgauge.height.validation import SeenPixels
from landgauge.measurements.rasters import HeightRaster
from landgauge.models.spec import read_spec
from tests.rasters import flat, placed, read, write, write_scene, write_shapes

LAMBERT, WEST, NORTH = "EPSG:2154", 700_000, 6_600_000
TILES = [("train", 2021), ("val", 2021), ("buffer", 2021), ("test", 2021), ("test", 2022), ("test", 2023)]
EDGES = [0, 67, 133, 200, 267, 333, 400]  # of 100 m tiles, in 1.5 m pixels
TINY = {"backbone": "test_resnet", "pretrained": False, "steps": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A row of tiles, 10 m tall in the first, 11 m in the next and so on, and 20 m more in 2022. 2023 is absent."""
    root = tmp_path_factory.mktemp("Open-Canopy") / "canopy_height"
    for year in (2021, 2022):
        decimetres = np.tile(np.repeat(100 + 10 * np.arange(6), np.diff(EDGES)) + 200 * (year - 2021), (67, 1))
        decimetres[60:] = 0
        classes = np.full((67, 400), 2, "uint8")
        classes[: 10 if year == 2021 else 20] = 5
        spot = flat(40, 60, 20, 160, shape=(67, 400), dtype="uint8")
        for name, values in {
            "spot": spot,
            "lidar": decimetres.astype("uint16"),
            "lidar_classification": classes,
        }.items():
            (folder := root / str(year) / name).mkdir(parents=True)
            nodata = 0 if name == "lidar" else None
            file = write(
                folder / "compressed.tif", values, crs=LAMBERT, transform=placed(1.5, WEST, NORTH), nodata=nodata
            )
            copy(file, folder.with_suffix(".vrt"), driver="VRT")
    boxes = [shapely.box(WEST + 100 * n, NORTH - 100, WEST + 100 * n + 100, NORTH) for n in range(6)]
    splits, years = zip(*TILES, strict=True)
    write_shapes(root / "geometries.geojson", boxes, LAMBERT, {"split": splits, "lidar_year": years})
    clearing = shapely.box(WEST + 300, NORTH - 99, WEST + 330, NORTH - 90)  # 20 x 6 pixels of bare ground
    geo = {"primary_column": "geometry", "columns": {"geometry": {"crs": pyproj.CRS(LAMBERT).to_json_dict()}}}
    pq.write_table(
        pa.table({"geometry": [clearing.wkb]}, metadata={"geo": json.dumps(geo)}), root / "forest_mask.parquet"
    )
    return root


def test_it_trains_on_its_own_split_and_is_scored_under_its_own_mask(root, tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(training_job, "CropSampler", lambda *given: made.append(CropSampler(*given)) or made[0])
    with monkeypatch.context() as patched:
        patched.setattr(HeightRaster, "paths", property(lambda _: pytest.fail("The mosaic's files were listed.")))
        result = landgauge.train(open_canopy=root.parent, output=tmp_path / "model", **TINY)
    labels = np.concatenate([made[0][step].targets["height"] for step in range(4)])
    assert set(np.unique(labels[~np.isnan(labels)]).round(3)) == {0, 10}
    description = read_spec(tmp_path / "model")
    assert (result["training_pixels"], description.inputs.mean) == (67 * 67, pytest.approx((40, 60, 20, 160)))
    grid = landgauge.open_scene(root / "2021/spot.vrt").grid
    assert [set(np.nonzero(mask)[1]) for mask in SeenPixels(description.split).masks(grid)] == [
        set(range(67)),
        set(range(67, 133)),
    ]

    scores = landgauge.evaluate(tmp_path / "model", open_canopy=root)
    pixels = {(row["from_m"], row["to_m"]): row["pixels"] for row in scores["height_classes"]}
    assert pixels == {(0, 2): 20 * 6, (10, 15): 67 * 10, (30, 60): 66 * 20}
    assert scores["baseline"]["height"]["mae"] == pytest.approx((120 * 10 + 670 * 3 + 1320 * 24) / 2110)
    assert "1 of 3 tiles" in scores["notes"][0]


def test_a_plan_takes_it(root, tmp_path):
    model = 'backbone = "test_resnet"\npretrained = false\nsteps = 1\nvariables = "agb"'
    (tmp_path / "plan.toml").write_text(f"[tasks.France]\nopen_canopy = '{root}'\n[models.tiny]\n{model}")
    assert [run["state"] for run in landgauge.benchmark(tmp_path / "plan.toml", tmp_path / "out")["runs"]] == ["tested"]


def test_refusals(root, tmp_path):
    for options, message in [({"open_canopy": tmp_path}, "has no geometries"), ({"height_unit": "m"}, "no meaning")]:
        with pytest.raises(LandgaugeError, match=message):
            landgauge.train(**{"open_canopy": root, **options}, output=tmp_path / "model", **TINY)


def samples(folder):
    return list(csv.DictReader((folder / "samples.csv").read_text().splitlines()))


def test_its_pairs_keep_their_splits(root, tmp_path):
    assert landgauge.pairs(open_canopy=root, output=tmp_path / "set")["nominal_scale"] == 1 / 255
    found = [(row["split"], read(tmp_path / "set" / row["targets"])) for row in samples(tmp_path / "set")]
    tallest = [(split, round(np.nanmax(bands["height"]))) for split, bands in found]
    assert tallest == [("train", 10), ("val", 11), ("test", 13), ("test", 34)]
    assert found[0][1]["savi"][0, 0] == pytest.approx(1.5 * 120 / (200 + 127.5))


def test_pairs_hold_the_eight_targets_on_their_own_ground(tmp_path):
    metres = flat(20, shape=(16, 40), dtype="float32")
    metres[..., :16] = np.nan
    data = {"image": write_scene(tmp_path / "a.tif", shape=(16, 40)), "height": write(tmp_path / "h.tif", metres)}
    landgauge.pairs(**data, output=tmp_path / "set", size=16)
    whole, edge = samples(tmp_path / "set")
    assert (whole["labelled_share"], edge["labelled_share"]) == ("1", "0.5")
    with rasterio.open(tmp_path / "set" / edge["image"]) as file:
        assert (file.transform, file.shape) == (placed(x=500_320), (16, 16))
        assert file.read()[:, 0, 0] == pytest.approx([0.1, 0.08, 0.05, 0.4])
    bands, agb = read(tmp_path / "set" / edge["targets"]), 0.067 * 20**2.58
    indices = {"ndvi": 0.6, "gndvi": 2 / 3, "savi": 0.45, "evi": 0.75 / 1.625, "ndwi": -2 / 3}
    expected = indices | {"height": 20, "agb": agb, "carbon": 0.47 * agb}
    assert {name: band[0, 7] for name, band in bands.items()} == pytest.approx(expected, rel=1e-5)
    assert all(np.isnan(band[:, 8:]).all() for band in bands.values())

    for size in (7, 4097):
        with pytest.raises(LandgaugeError, match="8 to 4096"):
            landgauge.pairs(**data, output=tmp_path / "other", size=size)
    for folder, overwrite, message in [
        ("set", False, "--overwrite"),
        (".", True, "inputs"),
        ("set/images", True, "not a data set"),
    ]:
        with pytest.raises(LandgaugeError, match=message):
            landgauge.pairs(**data, output=tmp_path / folder, overwrite=overwrite)
    wrong = data | {"height": write(tmp_path / "dm.tif", metres * 10)}
    with pytest.raises(LandgaugeError, match="cannot be canopy heights"):
        landgauge.pairs(**wrong, output=tmp_path / "set", overwrite=True)
    assert len(samples(tmp_path / "set")) == 2 and not list(tmp_path.glob(".*"))
    assert landgauge.pairs(**data, output=tmp_path / "set", overwrite=True)["samples"] == 1
    assert len(list((tmp_path / "set/images").iterdir())) == 1
