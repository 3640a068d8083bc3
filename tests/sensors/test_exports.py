"""Stacks without their vendor's metadata. Expected values follow from the vendors' formulas."""

import zipfile

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.crs import CRS

import landgauge
from landgauge import open_scene
from landgauge.errors import LandgaugeError
from landgauge.physics.variables import Unit
from tests.rasters import BGRN, SHARED, flat, needs_shared, placed, read, write
from tests.sensors import products

REFLECTANCE = [0.05, 0.08, 0.1, 0.4]
COUNTS = [500, 800, 1000, 4000]
LANDSAT = [round((value + 0.2) / 2.75e-5) for value in REFLECTANCE]
GLI = "gli=(2*green-red-blue)/(2*green+red+blue)"


def stack(folder, names, numbers, dtype="uint16", size=30, name="export.tif"):
    return write(folder / name, flat(*numbers, dtype=dtype), names=names.split(), transform=placed(size))


def means(path, **options):
    result = landgauge.map(path, path.parent / "map.tif", overwrite=True, **options)
    return {name: found.get("mean") for name, found in result["statistics"].items()}, " ".join(result["notes"])


@pytest.mark.parametrize(
    ("names", "numbers", "dtype", "size"),
    [
        ("B4 B3 B2 B8", [1000, 800, 500, 4000], "uint16", 10),
        ("B2 B3 B4 B8", COUNTS, "float64", 30),
        ("B2_median B3_median B4_median B8_median", REFLECTANCE, "float32", 10),
        ("B2 B3 B4 B8A AOT", [*COUNTS, 60000], "uint16", 20),
        ("SR_B2 SR_B3 SR_B4 SR_B5", LANDSAT, "uint16", 30),
        ("SR_B5 SR_B4 SR_B3 SR_B2", REFLECTANCE[::-1], "float32", 30),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5", [*LANDSAT, 14000], "uint16", 30),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5", [8800, *LANDSAT], "uint16", 30),
        ("B02 B03 B04 B05 B08", [*REFLECTANCE, 0.09], "float32", 30),
        ("B1 B2 B3 B4 B5 B7 B8", [*REFLECTANCE, 0.2, 0.1, 0.25], "float32", 30),
        ("B2 B3 B4 B5 QA_PIXEL", [*REFLECTANCE, 21824], "float32", 30),
        ("B1 B2 B3 B4 QA_PIXEL", [*REFLECTANCE, 5440], "float32", 30),
    ],
)
def test_band_names_give_colours_and_reflectance(tmp_path, names, numbers, dtype, size):
    scene = open_scene(stack(tmp_path, names, numbers, dtype, size))
    assert_allclose(scene.read(BGRN)[:, 0, 0], REFLECTANCE, atol=2e-5)
    assert scene.unit.is_reflectance
    assert "The bands are taken as those of" in " ".join(scene.notes)


def test_stated_names_mean_what_descriptions_do(tmp_path):
    path = write(tmp_path / "a.tif", flat(*LANDSAT, 21824), transform=placed(30))
    labels = "SR_B2,SR_B3,SR_B4,SR_B5,QA_PIXEL"
    assert_allclose(open_scene(path, bands=labels).read("red,sr_b5")[:, 0, 0], [0.1, 0.4], atol=2e-5)
    assert open_scene(path, bands=labels, offset=0).calibration("red") == [(2.75e-5, 0)]


def test_landsat_keeps_its_offset_when_the_bands_are_named(tmp_path):
    found, _ = means(stack(tmp_path, "SR_B2 SR_B3 SR_B4 SR_B5", LANDSAT), bands=BGRN)
    assert found["ndvi"] == pytest.approx(0.6, abs=1e-3)


def test_landsat_counts_under_bare_names_need_their_offset_stated(tmp_path):
    with pytest.raises(LandgaugeError, match=r"--offset -0\.2"):
        means(stack(tmp_path, "B2 B3 B4 B5 QA_PIXEL", [*LANDSAT, 21824]))


def test_bare_ground_does_not_say_which_landsat_and_the_hint_fits_the_file(tmp_path):
    path = stack(tmp_path, "SR_B5 SR_B4 SR_B3 SR_B2", [0.35, 0.3, 0.22, 0.15], "float32")
    with pytest.raises(LandgaugeError, match="--bands nir,red,green,blue for Landsat 8 or 9"):
        means(path)
    named = path.rename(tmp_path / "LC08_desert.tif")
    assert means(named)[0]["ndvi"] == pytest.approx(0.05 / 0.65, abs=1e-5)


def test_a_panchromatic_band_8_is_not_near_infrared(tmp_path):
    forest = stack(tmp_path, "B04 B05 B08", [0.03, 0.3, 0.05], "float32", size=10)
    assert means(forest)[0]["ndvi"] == pytest.approx(0.27 / 0.33, abs=1e-5)


def test_bands_that_are_only_counted_name_no_colour(tmp_path):
    superdove = [400, 500, 700, 800, 900, 1000, 2000, 4000]
    assert not open_scene(stack(tmp_path, "b1 b2 b3 b4 b5 b6 b7 b8", superdove, size=10)).has("red")


def test_the_sentinel2_offset_is_seen_in_vegetation_or_asked_for(tmp_path):
    forest = stack(tmp_path, "B2 B3 B4 B8 SCL", [1200, 1450, 1250, 4500, 4])
    assert_allclose(open_scene(forest).read("red,nir")[:, 0, 0], [0.025, 0.35], rtol=1e-5)
    bright = stack(tmp_path, "B2 B3 B4 B8", [count + 1000 for count in COUNTS], name="bright.tif")
    with pytest.raises(LandgaugeError, match=r"--offset 0 if .* --offset -0\.1 if not"):
        means(bright)
    assert means(bright, offset=-0.1)[0]["ndvi"] == pytest.approx(0.6)
    assert means(bright, offset=0)[0]["ndvi"] == pytest.approx(3 / 7, abs=1e-5)


@needs_shared
@pytest.mark.parametrize(
    ("product", "pattern", "names"),
    [
        ("sentinel2-l2a-safe", "*_{}_60m.jp2", "B04 B03 B02 B8A SCL"),  # with the offset, and shadows below it
        ("sentinel2-l2a-stac", "{}.tif", "B04 B03 B02 B08 SCL"),
        ("landsat8-c2-l2", "*_{}.TIF", "SR_B4 SR_B3 SR_B2 SR_B5 QA_PIXEL"),
    ],
)
def test_a_stack_of_a_real_product_reads_as_the_product(tmp_path, product, pattern, names):
    folder = SHARED / "scenes" / product
    scene = open_scene(folder)
    layers = []
    for name in names.split():
        with rasterio.open(next(folder.rglob(pattern.format(name)))) as source:
            layers.append(source.read(1, out_shape=scene.grid.shape))
    place = {"crs": scene.grid.crs, "transform": scene.grid.transform}
    path = write(tmp_path / "export.tif", np.stack(layers), names=names.split(), **place)
    offset = None
    if product == "sentinel2-l2a-stac":  # it is bright throughout, so the offset must be stated
        with pytest.raises(LandgaugeError, match="--offset 0"):
            open_scene(path)
        offset = 0
    assert_allclose(open_scene(path, offset=offset).read(BGRN), scene.read(BGRN), atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize(
    ("names", "numbers", "clear", "cloud"),
    [
        ("B2 B3 B4 B8 SCL", COUNTS, 4, 9),
        ("B2 B3 B4 B8 QA60", COUNTS, 0, 1024),
        ("SR_B2 SR_B3 SR_B4 SR_B5 QA_PIXEL", LANDSAT, 21824, 22280),
    ],
)
def test_a_quality_band_is_a_mask(tmp_path, names, numbers, clear, cloud, dtype):
    values = flat(*numbers, clear, dtype=dtype)
    values[:4, :, :4] = 30000
    values[4, :, :4] = cloud
    path = write(tmp_path / "a.tif", values, names=names.split())
    for options in ({}, {"bands": "blue,green,red,nir,-"}):
        red = open_scene(path, **options).read("red")
        assert_allclose(red[0], [np.nan] * 4 + [0.1] * 4, atol=2e-5)


@pytest.mark.parametrize(
    ("names", "numbers", "clear", "cloud", "scale", "offset"),
    [
        ("B2 B3 B4 B8 SCL", COUNTS, 4, 9, 1e-4, 0),
        ("B2 B3 B4 B8 QA60", COUNTS, 0, 1024, 1e-4, 0),
        ("B2_median B3_median B4_median B8_median SCL_median", COUNTS, 4.5, 9, 1e-4, 0),
        ("blue green red nir Fmask", COUNTS, 64, 66, 1e-4, 0),
        ("SR_B2 SR_B3 SR_B4 SR_B5 QA_PIXEL", LANDSAT, 21824, 22280, 2.75e-5, -0.2),
        ("blue green red nir pixel_qa", REFLECTANCE, 21824, 21762, 1, 0),  # Collection 2's dilated cloud
        ("blue green red nir pixel_qa", REFLECTANCE, 322, 480, 1, 0),  # Collection 1, where that bit means clear
    ],
)
def test_a_quality_band_masks_when_scaled_with_the_image(tmp_path, names, numbers, clear, cloud, scale, offset):
    values = flat(*numbers, clear, dtype="float64", shape=(200, 200))
    values[4, 0, :4] = cloud  # which no sample of the image finds
    values[4, 100:] = int(clear)  # some medians lie between two classes, but not all
    path = write(tmp_path / "a.tif", (values * scale + offset).astype("float32"), names=names.split())
    assert_allclose(open_scene(path).read("red")[0, :8], [np.nan] * 4 + [0.1] * 4, atol=2e-5)


def test_a_quality_band_that_cannot_be_used_is_refused_or_named(tmp_path):
    with pytest.raises(LandgaugeError, match=r"Band 5 .* fractions"):
        open_scene(stack(tmp_path, "B2 B3 B4 B8 SCL", [*REFLECTANCE, 4 / 255], "float32"))
    notes = means(stack(tmp_path, "blue green red nir BQA", [*COUNTS, 2720]))[1]
    assert "the codes of the band bqa are unknown" in notes


@pytest.mark.parametrize(
    ("dtype", "code"), [("uint16", 65535), ("int16", 32767), ("uint16", 4095), ("uint8", 255), ("float32", -0.2)]
)
def test_a_collar_that_is_saturated_in_every_band_is_fill(tmp_path, dtype, code):
    values = flat(5, 8, 10, 40, dtype=dtype)
    values[:, :, :4] = code
    values[2:, :, 4] = code  # a bright pixel, since blue and green have values
    scene = open_scene(write(tmp_path / "a.tif", values, names=BGRN))
    for bands in (["red"], ["red", "nir"], ["red", "blue", "green", "nir"]):
        assert_allclose(scene.read(bands)[0, 0, 3:6], [np.nan, code, 10])


def test_a_white_roof_is_not_a_collar(tmp_path):
    values = flat(90, 120, 70, dtype="uint8")
    values[:, 2:6, 2:6] = 255
    assert open_scene(write(tmp_path / "a.tif", values, photometric="RGB")).read("red")[3, 3] == 255


FOREST = np.array([0.02, 0.045, 0.025, 0.35])
S2_FOREST = (FOREST + 0.1) * 1e4
LANDSAT_FOREST = (FOREST + 0.2) / 2.75e-5


@pytest.mark.parametrize(
    ("names", "numbers", "options"),
    [
        ("B2 B3 B4 B8 SCL", [*S2_FOREST / 1e4, 4], {}),
        ("B2 B3 B4 B8 SCL", [*S2_FOREST / 1e4, 4e-4], {}),
        ("blue green red nir SCL", [*S2_FOREST, 4], {}),
        ("blue green red nir SCL", [*S2_FOREST, 4], {"scale": 1e-4}),
        ("SR_B2 SR_B3 SR_B4 SR_B5", LANDSAT_FOREST / 1e4, {"bands": BGRN}),
    ],
)
def test_an_offset_is_removed_from_divided_or_renamed_counts(tmp_path, names, numbers, options):
    scene = open_scene(stack(tmp_path, names, numbers, "float32"), **options)
    assert_allclose(scene.read(BGRN)[:, 0, 0], FOREST, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "numbers", "scale", "offset"),
    [
        ("B2 B3 B4 B8", S2_FOREST / 1e4, 1, -0.1),
        ("blue green red nir", S2_FOREST, 0.0001, -0.1),
        ("blue green red nir", S2_FOREST / 1e4, 1, -0.1),
        ("blue green red nir", LANDSAT_FOREST, 0.0000275, -0.2),
        ("blue green red nir", LANDSAT_FOREST / 1e4, 0.275, -0.2),
        ("SR_B2 SR_B3 SR_B4 SR_B5", LANDSAT_FOREST * 2.75e-5, 1, -0.2),
        ("blue green red nir QA_PIXEL", [*LANDSAT_FOREST, 21824], 0.0000275, -0.2),
    ],
)
def test_an_offset_that_only_the_pixels_show_is_asked_for(tmp_path, names, numbers, scale, offset):
    path = stack(tmp_path, names, numbers, "float32")
    for options in ({}, {"scale": scale}):
        with pytest.raises(
            LandgaugeError, match=f"--scale {np.format_float_positional(scale, trim='-')} --offset {offset}"
        ):
            means(path, **options)
    assert_allclose(open_scene(path, scale=scale, offset=offset).read(BGRN)[:, 0, 0], FOREST, atol=1e-6)


def test_landsat_counts_of_a_desert_are_asked_about(tmp_path):
    counts = (np.array([0.15, 0.22, 0.3, 0.35]) + 0.2) / 2.75e-5
    with pytest.raises(LandgaugeError, match=r"--scale 0\.0000275 --offset -0\.2"):
        means(stack(tmp_path, " ".join(BGRN), counts))


def test_raw_level1_counts_open_with_a_note_until_they_are_scaled(tmp_path):
    path = stack(tmp_path, " ".join(BGRN), [9500, 9000, 8000, 20000])
    assert "Level 1 counts" in means(path)[1]
    with pytest.raises(LandgaugeError, match=r"--offset -0\.1"):
        means(path, scale=2e-5)
    found, notes = means(path, scale=2e-5, offset=-0.1)
    assert found["ndvi"] == pytest.approx(0.24 / 0.36) and "Level 1" not in notes


@pytest.mark.parametrize("names", ["B2 B3 B4 B8", "blue green red nir"])
@pytest.mark.parametrize(
    "reflectance",
    [FOREST, [0.15, 0.22, 0.3, 0.35], [0.15, 0.13, 0.11, 0.35], [0.11, 0.13, 0.14, 0.36], [0.9, 0.9, 0.88, 0.8]],
    ids=["forest", "desert", "haze", "dry grass", "snow"],
)
def test_ordinary_reflectance_is_taken_as_stored(tmp_path, names, reflectance):
    path = stack(tmp_path, names, reflectance, "float32", size=10)
    assert_allclose(open_scene(path).read(BGRN)[:, 0, 0], reflectance, rtol=1e-6)


@pytest.mark.parametrize(
    ("prefix", "names", "numbers", "day"),
    [
        ("20221005T115411_20221005T115410_T29UNU_", "B2 B3 B4 B8 SCL", [*COUNTS, 4], "2022-10-05"),
        ("LC08_008059_20191201_", "SR_B2 SR_B3 SR_B4 SR_B5", LANDSAT, "2019-12-01"),
        ("0_", "B2 B3 B4 B8", COUNTS, "None"),
    ],
)
def test_the_prefix_of_to_bands_is_dropped_and_gives_the_date(tmp_path, prefix, names, numbers, day):
    scene = open_scene(stack(tmp_path, " ".join(prefix + name for name in names.split()), numbers))
    assert_allclose(scene.read(BGRN)[:, 0, 0], REFLECTANCE, atol=2e-5)
    assert str(scene.date) == day


@pytest.mark.parametrize("flags", [{"photometric": "RGB", "alpha": "YES"}, {"photometric": "MINISBLACK"}])
@pytest.mark.parametrize("shape", [(8, 8), (200, 200)])
def test_a_true_alpha_is_a_mask_and_never_near_infrared(tmp_path, flags, shape):
    values = flat(90, 120, 70, 255, dtype="uint8", shape=shape)
    values[:3, :, 3:] = 255
    values[3, :, 3:] = 0
    path = write(tmp_path / "ortho.tif", values, **flags)
    for bands in ("red,green,blue,-", "red,green,blue,alpha", "red,green,blue"):
        found, notes = means(path, bands=bands, index=GLI)
        assert found == {"gli": pytest.approx(0.2)}
        assert "alpha" in notes
    with pytest.raises(LandgaugeError, match=r"Band 4 .* transparency"):
        open_scene(path, bands="red,green,blue,nir")


def test_an_rgb_picture_gives_carbon_from_heights(tmp_path):
    path = write(tmp_path / "ortho.tif", flat(90, 120, 70, dtype="uint8"), photometric="RGB")
    heights = write(tmp_path / "chm.tif", flat(20, dtype="float32"))
    found, notes = means(path, height=heights, agb_a=10, agb_b=1, carbon_fraction=0.5)
    assert found == {"height": 20, "agb": pytest.approx(200), "carbon": pytest.approx(100)}
    assert "NDVI, GNDVI, SAVI, EVI and NDWI are left out" in notes
    with pytest.raises(LandgaugeError, match=r"only red, green and blue.*--height.*--index"):
        means(path)


def test_a_camera_without_blue_gives_all_but_evi(tmp_path):
    path = stack(tmp_path, "Green Red RedEdge NIR", [0.08, 0.1, 0.25, 0.4], "float32")
    found, notes = means(path, scale=1)
    assert list(found) == ["ndvi", "gndvi", "savi", "ndwi"] and found["savi"] == pytest.approx(0.45)
    assert "EVI is left out" in notes
    with pytest.raises(LandgaugeError, match="no band known as blue"):
        means(path, scale=1, variables="evi")


def test_fill_is_zero_in_every_band_whichever_are_read(tmp_path):
    values = flat(*COUNTS)
    values[:, 0, 0] = 0
    values[2:, 0, 1] = 0
    scene = open_scene(write(tmp_path / "a.tif", values, names=BGRN))
    for bands in (["red"], ["red", "nir"], ["red", "blue", "green", "nir"]):
        assert_array_equal(scene.read(bands)[0, 0, :3], [np.nan, 0, 1000])


@pytest.mark.parametrize(
    ("numbers", "scale", "message"),
    [
        (REFLECTANCE, 1e-4, "applied twice: pass --scale 1"),
        (COUNTS, 1e-3, "near 4000"),
        ([150, 250, 150, 1500], 1e-3, "near 1500"),  # dark conifers
        ([8000, 8000, 8000, 7000], 1e-3, "near 8000"),
    ],
)
def test_a_scale_that_cannot_give_reflectance_is_refused(tmp_path, numbers, scale, message):
    with pytest.raises(LandgaugeError, match=message):
        means(stack(tmp_path, " ".join(BGRN), numbers, "float32"), scale=scale)


@pytest.mark.parametrize(
    "numbers", [[120, 60, 10, -20], [13000, 13500, 14000, 12500], [9000, 9000, 9500, 11500], [300, 700, 300, 7500]]
)
def test_water_snow_cloud_and_crops_are_not_refused(tmp_path, numbers):
    path = stack(tmp_path, " ".join(BGRN), numbers, "int16")
    assert_allclose(open_scene(path, scale=1e-4).read("nir")[0, 0], numbers[3] / 1e4, rtol=1e-6)
    assert "savi" in means(path, scale=1e-4)[0]


def test_radiance_with_a_scale_tag_gives_the_ratio_indices(tmp_path):
    path = write(tmp_path / "a.tif", flat(*COUNTS), names=BGRN, scale=0.01)
    found, notes = means(path)
    assert list(found) == ["ndvi", "gndvi", "ndwi"] and found["ndvi"] == pytest.approx(0.6)
    assert "not taken as reflectance" in notes
    doubtful = write(tmp_path / "b.tif", flat(*COUNTS), names=BGRN, scale=0.001)
    with pytest.raises(LandgaugeError, match="--variables ndvi,gndvi,ndwi"):
        means(doubtful)
    assert means(doubtful, variables="ndvi")[0] == {"ndvi": pytest.approx(0.6)}


@pytest.mark.parametrize(
    ("gain", "fields"),
    [
        (1e-4, {"reflectance_scale_factor": 10000}),
        (1e-4, {"reflectance_scale_factor": 1}),
        (0.025, {"reflectance_scale_factor": 10000}),
        (0.025, {"data_reflectance_gain_values": "{1e-4,1e-4,1e-4,1e-4,1e-4}"}),
    ],
)
def test_envi_calibrations_are_never_chained(tmp_path, gain, fields):
    gains = "{" + ",".join([str(gain)] * 5) + "}"
    scene = open_scene(products.envi(tmp_path, data_gain_values=gains, **fields))
    assert_allclose(scene.read("band1")[-1, -1], 0.1, rtol=1e-6)
    assert scene.unit is Unit.REFLECTANCE


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_world_file_and_a_prj_place_a_tiff(tmp_path):
    path = tmp_path / "ortho.tif"
    with rasterio.open(path, "w", driver="GTiff", count=4, height=8, width=8, dtype="uint16") as file:
        file.write(flat(*COUNTS))
    path.with_suffix(".tfw").write_text("10\n0\n0\n-10\n500005\n4999995\n")
    path.with_suffix(".prj").write_text(CRS.from_epsg(32631).to_wkt(version="WKT1_ESRI"))
    with zipfile.ZipFile(tmp_path / "ortho.zip", "w") as packed:
        for suffix in (".tif", ".tfw", ".prj"):
            packed.write(path.with_suffix(suffix), f"ortho{suffix}")
    for source in (path, tmp_path / "ortho.zip"):
        grid = open_scene(source).grid
        assert (grid.crs.to_epsg(), grid.transform) == (32631, placed())
    landgauge.map(path, tmp_path / "map.tif", bands=BGRN)
    assert_allclose(read(tmp_path / "map.tif")["ndvi"], 0.6, rtol=1e-6)
    path.with_suffix(".prj").write_text("not a CRS")
    with pytest.raises(LandgaugeError, match=r"ortho\.prj does not hold a CRS"):
        open_scene(path)


def test_bands_does_not_swap_files_that_name_their_own(tmp_path):
    for name, count in zip(BGRN, COUNTS, strict=True):
        write(tmp_path / f"flight_{name}.tif", flat(count))
    with pytest.raises(LandgaugeError, match="would swap them"):
        open_scene(tmp_path, bands="blue,green,nir,red")


def test_reflectance_that_the_offset_would_blacken_is_not_doubted(tmp_path):
    path = stack(tmp_path, "blue green red nir", [0.1, 0.15, 0.1, 0.5], "float32", 10)
    assert means(path)[0]["ndvi"] == pytest.approx(0.4 / 0.6)


def test_a_quality_band_named_with_its_pixel_size_masks(tmp_path):
    values = flat(*COUNTS, 4)
    values[:4, :, :4] = 7000
    values[4, :, :4] = 9
    path = write(tmp_path / "export.tif", values, names=["B2", "B3", "B4", "B8", "SCL_20m"])
    assert means(path)[0]["ndvi"] == pytest.approx(0.6)


@pytest.mark.parametrize("code", [-28672, -999, -1])
def test_a_negative_code_in_every_band_is_fill(tmp_path, code):
    values = flat(*COUNTS, dtype="int16")
    values[:, :, :2] = code
    assert means(write(tmp_path / "export.tif", values, names=BGRN), scale=1e-4)[0]["ndvi"] == pytest.approx(0.6)
