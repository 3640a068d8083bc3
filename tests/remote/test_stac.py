import json
from contextlib import closing

import numpy as np
import pytest
import shapely
from shapely.geometry import mapping

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.remote import http, stac, stac_search
from tests.remote.servers import SIGNATURE, Host, Reply, square
from tests.sensors import products

BANDS = {"red": b"red", "nir": b"nir!", "scl": b"s"}
SEARCH = "/api/stac/v1/search"


@pytest.fixture
def download(catalogue, out):
    return lambda **options: landgauge.download("stac", out, **{"url": catalogue.root, "aoi": "4,45,5,46"} | options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def ndvi(folder, tmp_path):
    return landgauge.map(folder, tmp_path / "map.tif", variables="ndvi", overwrite=True)["statistics"]["ndvi"]


def sentinel2(catalogue, folder, name="S2B_31TFK_20220413_0_L2A", day="2022-04-13", red=1500):
    products.sentinel2_item(folder, red=red)
    files = {"red": folder / "B04.tif", "nir": folder / "B08.tif", "scl": folder / "SCL.tif", "visual": b"picture"}
    return catalogue.add(name, files, day=day, **{"s2:processing_baseline": "05.00"})


def landsat(catalogue, folder):
    endings = {"blue": "B2.TIF", "green": "B3.TIF", "red": "B4.TIF", "nir08": "B5.TIF", "qa_pixel": "QA_PIXEL.TIF"}
    files = {key: next(folder.glob(f"*_{ending}")) for key, ending in (endings | {"mtl.txt": "MTL.txt"}).items()}
    return catalogue.add("LC08_L2SP_197029_20100710_02_T1", files | {"lwir11": b"thermal"})


def hls(catalogue, folder):
    files = {file.suffixes[-2][1:]: file for file in folder.glob("*.tif")}
    return catalogue.add(files["Fmask"].name.removesuffix(".Fmask.tif"), files | {"SZA": b"angles"})


@pytest.mark.parametrize("paging", ["GET", "POST", "merge"])
def test_pages_are_followed_and_filtered_again(catalogue, download, paging):
    catalogue.paging = paging
    wanted = [catalogue.add(f"clear{n}", BANDS, day="2022-04-30", cloud=9.9)["id"] for n in range(5)]
    catalogue.add("cloudy", BANDS, cloud=10), catalogue.add("unknown", BANDS, cloud=None)
    catalogue.add("late", BANDS, day="2022-05-01")
    catalogue.add("beside", BANDS, geometry=mapping(shapely.Polygon([(3, 45.1), (4.1, 44), (3, 44)])))
    catalogue.faults[SEARCH] += [None, Reply(status=429), None, Reply(status=502)]
    result = download(dates="2022-04", dry_run=True)
    assert (result["scenes"], result["bytes"]) == (wanted, 40)
    assert all("eo:cloud_cover" in str(request) for request in catalogue.to(SEARCH))
    assert download(max_cloud=100, dry_run=True)["count"] == 8


def test_an_empty_page_does_not_end_the_search(catalogue, download):
    catalogue.add("later", BANDS)
    following = {"rel": "next", "href": SEARCH, "method": "POST", "merge": True, "body": {"page": 2}}
    catalogue.faults[SEARCH].append(Reply({"features": [], "links": [following]}))
    assert download(dry_run=True)["scenes"] == ["later"]


def test_a_limit_ends_the_search(catalogue, download):
    for n in range(9):
        catalogue.add(f"s{n}", BANDS)
    assert (download(limit=2)["downloaded"], len(catalogue.to(SEARCH))) == (2, 1)


@pytest.mark.parametrize("in_utm", [False, True])
def test_an_area_across_the_antimeridian(catalogue, download, tmp_path, in_utm):
    across = shapely.Polygon([(179.98, -17.1), (-179.98, -17.1), (-179.98, -16.9), (179.98, -16.9)])
    footprints = {"west": square(179.94, -17), "east": square(-179.94, -17), "across": mapping(across)}
    for name, geometry in (footprints | {"far": square(0, -17)}).items():
        catalogue.add(name, BANDS, geometry=geometry)
    aoi = "179.9,-17.1,-179.9,-16.9"
    if in_utm:
        system = {"type": "name", "properties": {"name": "EPSG:32760"}}
        area = mapping(shapely.box(809_000, 8_110_000, 830_000, 8_125_000))
        aoi = products.write_text(tmp_path / "fiji.geojson", json.dumps(area | {"crs": system}))
    assert sorted(download(aoi=aoi, dry_run=True)["scenes"]) == ["across", "east", "west"]
    assert max(request.body["bbox"][2] - request.body["bbox"][0] for request in catalogue.to(SEARCH)) < 0.11
    assert download(aoi="-1,-18,1,-16", dry_run=True)["scenes"] == ["far"]


def test_a_dry_run_asks_for_unlisted_sizes(catalogue, download, out, monkeypatch):
    catalogue.add("listed", {"red": bytes(1000)})
    for n in range(3):
        catalogue.add(f"unlisted{n}", {"red": bytes(100 * (n + 1))}, sized=False)
    assert (download(dry_run=True)["bytes"], out.exists()) == (1600, False)
    assert {request.headers["Range"] for request in catalogue.host.requests} == {"bytes=0-0"}
    monkeypatch.setattr(stac, "_MAX_SIZES_ASKED", 2)
    result = download(dry_run=True)
    assert (result["bytes"], "estimate" in result["notes"][0]) == (1450, True)


def test_sentinel2_maps_with_its_offset_and_mask(catalogue, download, out, tmp_path):
    name = sentinel2(catalogue, tmp_path / "source")["id"]
    download()
    assert names(out / name) == ["B04.tif", "B08.tif", "SCL.tif", "item.json"]
    assert ndvi(out, tmp_path)["mean"] == pytest.approx(0.35 / 0.45)
    assert np.isnan(landgauge.open_scene(out).read("red")[0]).tolist() == [True] + [False] * 11
    assert SIGNATURE not in (out / name / "item.json").read_text()


@pytest.mark.parametrize(
    ("write", "offer", "sensor", "expected"),
    [(products.landsat, landsat, "Landsat OLI L2", 0.1375 / 0.8375), (products.hls, hls, "HLS S30", 3500 / 4500)],
)
def test_landsat_and_hls_map_as_they_are(catalogue, download, out, tmp_path, write, offer, sensor, expected):
    source = write(tmp_path / "source").parent
    item = offer(catalogue, source)
    download()
    assert len(catalogue.host.requests) == len(item["assets"]) - 1
    assert (landgauge.open_scene(out).sensor, ndvi(out, tmp_path)["mean"]) == (sensor, pytest.approx(expected))


@products.needs_real_data
@pytest.mark.parametrize("name", ["sentinel2-l2a-stac", "landsat8-c2-l2", "hls"])
def test_real_scenes_read_the_same_after_download(catalogue, download, out, name):
    source, options = products.SHARED / "scenes" / name, {}
    if name == "sentinel2-l2a-stac":
        item = json.loads(next(source.glob("*.json")).read_text())
        for key, asset in item["assets"].items():
            file = source / asset["href"].rpartition("/")[2]
            asset["href"] = catalogue.host.offer(f"/{file.name}", file.read_bytes()) if file.exists() else f"/{key}.jp2"
        catalogue.items.append(item | {"links": []})
        options = {"aoi": "-12,24,-11,25", "assets": "blue,green,red,nir"}
    else:
        (hls if name == "hls" else landsat)(catalogue, source)
    assert download(**options)["downloaded"] == 1
    found, expected = (landgauge.open_scene(path).read(window=(200, 200, 64, 64)) for path in (out, source))
    assert np.isfinite(expected).any()
    np.testing.assert_array_equal(found, expected)


def test_an_unfinished_scene_is_invisible_until_a_rerun_ends_it(catalogue, download, out, tmp_path):
    sentinel2(catalogue, tmp_path / "first")
    late = sentinel2(catalogue, tmp_path / "second", "S2B_31TFK_20220423_0_L2A", "2022-04-23", red=2000)["id"]
    catalogue.host.faults["/1/SCL.tif"] += [50, Reply(status=404)]
    assert [each["scene"] for each in download()["failed"]] == [late]
    assert str(landgauge.open_scene(out).date) == "2022-04-13"
    catalogue.host.requests.clear()
    result = download()
    assert (result["present"], result["downloaded"]) == (1, 1)
    assert [(each.path, each.headers["Range"]) for each in catalogue.host.requests] == [("/1/SCL.tif", "bytes=50-")]
    assert landgauge.open_scene(out / late).read("red")[0, 1] == pytest.approx(0.1)


def test_assets_bring_their_mask_and_add_to_an_earlier_run(catalogue, download, out, tmp_path):
    item = landsat(catalogue, products.landsat(tmp_path / "source").parent)
    download(assets="RED")
    assert [name[41:] for name in names(out / item["id"])] == ["MTL.txt", "QA_PIXEL.TIF", "SR_B4.TIF", ""]
    download(assets="nir")
    assert (len(catalogue.host.requests), ndvi(out, tmp_path)["mean"]) == (4, pytest.approx(0.1375 / 0.8375))
    with pytest.raises(LandgaugeError, match=r"--assets names B99, which no scene has\. Choose from blue, green"):
        download(assets="red,B99")


def test_a_file_cut_short_on_disk_is_fetched_again(catalogue, download, out):
    catalogue.add("scene", BANDS)
    download()
    (out / "scene" / "nir.tif").write_bytes(b"n")
    assert (download()["bytes"], (out / "scene" / "nir.tif").read_bytes()) == (4, b"nir!")


def test_names_from_the_server_stay_inside_the_folder(catalogue, download, out, tmp_path):
    item = catalogue.add("../escaped", {"a": b"1", "b": b"2", "c": b"3"}, sized=False)
    for key, path in {"a": "/x/B.tif", "b": "/y/b.tif", "c": "/..\\..\\c.tif"}.items():
        item["assets"][key]["href"] = catalogue.host.offer(path, key.encode()).replace("\\", "%5C")
    (scene,) = download()["scenes"]
    assert (names(tmp_path), names(out)) == (["out"], [".partial", scene])
    assets = json.loads((out / scene / "item.json").read_text())["assets"]
    assert [(out / scene / assets[key]["href"]).read_text() for key in "abc"] == ["a", "b", "c"]


def test_links_that_are_not_http_are_not_followed(catalogue, download, out, tmp_path):
    local = products.write_text(tmp_path / "private.tif", "private")
    catalogue.add("local", {"red": b"r"})["assets"]["red"]["href"] = local.as_uri()
    asset = catalogue.add("mirrored", {"red": b"r"})["assets"]["red"]
    asset |= {"alternate": {"https": {"href": asset["href"]}}, "href": "s3://bucket/red.tif"}
    assert ["not offered over HTTP" in each["reason"] for each in download()["failed"]] == [True]
    assert (out / "mirrored" / "red.tif").read_bytes() == b"r"
    assert SIGNATURE not in (out / "mirrored" / "item.json").read_text()


def test_planetary_computer_tokens_are_shared_and_renewed(catalogue, download, monkeypatch):
    monkeypatch.setattr(stac, "_AZURE_STORAGE", ".0.0.1")  # so the storage account is "127"
    for asset in catalogue.add("scene", BANDS)["assets"].values():
        asset["href"] = asset["href"].partition("?")[0]
    catalogue.faults["/api/sas/v1/token/127/0"].append(Reply({"token": "sig=expired"}))
    assert download()["downloaded"] == 1
    assert len(catalogue.to("/api/sas/v1/token/127/0")) == 2


def test_the_earthdata_token_goes_to_the_gateway_alone(catalogue, download, monkeypatch):
    with closing(Host()) as gateway:
        monkeypatch.setattr(stac, "_EARTHDATA_GATEWAY", f"{gateway.url}/")
        asset = catalogue.add("scene", {"B04": b"red"}, sized=False)["assets"]["B04"]
        gateway.faults["/B04.tif"] += [Reply(status=401), Reply(status=303, headers={"Location": asset["href"]})]
        asset["href"] = f"{gateway.url}/B04.tif"
        result = download(dry_run=True)
        assert (result["bytes"], "EARTHDATA_TOKEN is not set" in result["notes"][0]) == (None, True)
        monkeypatch.setenv("EARTHDATA_TOKEN", "earthdata-secret")
        with pytest.raises(LandgaugeError, match="refused EARTHDATA_TOKEN"):
            download()
        assert download()["downloaded"] == 1
    assert gateway.requests[-1].headers["Authorization"] == "Bearer earthdata-secret"
    assert "earthdata-secret" not in str(catalogue.requests + catalogue.host.requests)


@pytest.mark.parametrize(
    ("module", "limit", "value", "message"),
    [
        (stac_search, "MAX_PAGES", 2, "over 2 pages"),
        (stac, "MAX_ITEMS", 8, "Over 8 scenes"),
        (http, "MAX_REPLY_BYTES", 1000, "a reply of over"),
    ],
)
def test_replies_past_a_limit_are_refused(catalogue, download, out, monkeypatch, module, limit, value, message):
    monkeypatch.setattr(module, limit, value)
    for n in range(9):
        catalogue.add(f"s{n}", BANDS)
    with pytest.raises(LandgaugeError, match=message):
        download()
    assert not out.exists()


@pytest.mark.parametrize(
    ("path", "reply", "message"),
    [
        ("/api/stac/v1", Reply({"links": []}), "offers no search"),
        (SEARCH, Reply(status=400), "400 Bad Request. Check --url"),
        (SEARCH, Reply({"features": [7]}), "not that of a STAC API"),
        (SEARCH, Reply({"features": [], "links": [{"rel": "next", "href": SEARCH}]}), "its own next page"),
    ],
)
def test_a_catalogue_that_misbehaves(catalogue, download, path, reply, message):
    catalogue.faults[path] += [reply] * 3
    with pytest.raises(LandgaugeError, match=message):
        download()


def test_a_password_in_the_url_is_refused_and_not_repeated(catalogue, download):
    with pytest.raises(LandgaugeError, match="--url") as caught:
        download(url=catalogue.root.replace("//", "//user:a-secret@"))
    assert "a-secret" not in str(caught.value)


def test_short_names_of_collections():
    assert stac_search.locate(["HLS", "landsat"], None) == (
        stac_search.PLANETARY_COMPUTER,
        ["hls2-l30", "hls2-s30", "landsat-c2-l2"],
    )
    assert stac_search.locate(["sentinel-2-l2a"], None) == (stac_search.EARTH_SEARCH, ["sentinel-2-l2a"])
    with pytest.raises(LandgaugeError, match="two catalogues"):
        stac_search.locate(["sentinel-2", "hls"], None)
