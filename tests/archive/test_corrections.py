"""An archive equals one made afresh from its current scenes, whatever has happened to them or to its own files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from hypothesis import given, settings
from hypothesis import strategies as st

import landgauge
from landgauge import LandgaugeError
from landgauge.archive import cutting
from landgauge.archive.patches import read_patch
from landgauge.archive.store import digest
from landgauge.simulation.time_series import product_grid
from tests.archive.scenes import contents, ingest, scene
from tests.archive.test_ingest import repacked
from tests.archive.test_resilience import visible
from tests.cli.test_commands import run

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1"


def holdings(root):
    """The catalog and every patch's pixels, once it is checked that the catalog lists just the patches on the disk."""
    archive = landgauge.Archive(root)
    rows = archive.catalog.to_pylist()
    on_disk = {name for name in visible(archive.root) if name.endswith(".TIF")}
    assert on_disk == {str(Path(row["path"])) for row in rows}
    return [(row, archive.read(row["path"]).tobytes()) for row in rows]


def flip_a_bit(path, position):
    content, before = bytearray(path.read_bytes()), path.stat()
    content[position] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


class Version(NamedTuple):
    col: int
    width: int
    cloud_rows: int
    value: int
    scale: float
    date: str

    def ingest(self, folder, name, root):
        values = np.full((4, 16, self.width), self.value, "uint16")
        values[:, : self.cloud_rows] = 0
        source = scene(folder, name, values, col=self.col)
        landgauge.ingest(source, root, scale=self.scale, date=self.date)
        return source


VERSIONS = st.builds(
    Version,
    col=st.sampled_from([0, 7, 15, 24]),
    width=st.sampled_from([24, 9, 16, 33]),
    cloud_rows=st.sampled_from([0, 1, 5, 16]),
    value=st.sampled_from([1000, 2001]),
    scale=st.sampled_from([1e-4, 2e-4]),
    date=st.sampled_from(["2020-06-01", "2020-06-01", "2020-06-01", "2020-06-02"]),
)
STEPS = st.tuples(st.sampled_from("abc"), st.sampled_from(["put", "put", "revert", "remove"]), VERSIONS, st.booleans())


@settings(max_examples=20, derandomize=True, deadline=None)
@given(steps=st.lists(STEPS, min_size=6, max_size=10))
def test_any_history_leaves_what_a_fresh_archive_would_hold(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("history")
    for root in ("archive", "fresh"):
        ingest(scene(folder, "first_2019-01-01", shape=(16, 16)), folder / root)
    history, current = {name: [] for name in "abc"}, {}
    for name, action, version, deletes_the_file in steps:
        if action == "remove" and name in current:
            landgauge.ingest(folder / f"{name}.tif", folder / "archive", remove=True)
            del current[name]
            continue
        current[name] = history[name][-2:][0] if action == "revert" and history[name] else version
        history[name].append(current[name])
        source = current[name].ingest(folder, name, folder / "archive")
        if deletes_the_file:
            source.unlink()
    for name in sorted(current, reverse=True):
        current[name].ingest(folder, name, folder / "fresh")
    assert holdings(folder / "archive") == holdings(folder / "fresh")
    parts = [len(list(folder.glob(f"{root}/.ingest/parts/*/*"))) for root in ("archive", "fresh")]
    assert parts[0] == parts[1]


def test_a_scale_that_is_put_back_is_not_already_there(tmp_path):
    source = scene(tmp_path)
    for scale in (1e-4, 2e-4, 1e-4):
        assert landgauge.ingest(source, tmp_path / "archive", size=16, scale=scale)["scenes"] == 1
        assert landgauge.Archive(tmp_path / "archive").read(0) == pytest.approx(1000 * scale)


def test_a_changed_header_is_seen(tmp_path):
    rasterio.shutil.copy(scene(tmp_path, "source"), source := tmp_path / "a_2020-06-01.img", driver="ENVI")
    source.with_suffix(".img.aux.xml").unlink(missing_ok=True)
    options = {"scale": 1e-4, "bands": "blue,green,red,nir"}
    assert "32631:1000:10000" in ingest(source, tmp_path / "archive", **options).sequences
    header = source.with_suffix(".hdr")
    header.write_text(header.read_text().replace(" 480000,", " 480960,"))
    assert {uid.split(":")[1] for uid in ingest(source, tmp_path / "archive", **options).sequences} == {"1002", "1003"}


def test_a_scale_that_cannot_give_reflectance_is_refused(tmp_path):
    with pytest.raises(LandgaugeError, match=r"typical values of 10 .* reflectance runs from 0 to 1"):
        ingest(scene(tmp_path), tmp_path / "archive", scale=0.01)
    assert not (tmp_path / "archive").exists()


@pytest.mark.parametrize("damaged", ["metadata.parquet", "EU/*/*.TIF"])
def test_every_way_of_reading_refuses_a_flipped_bit(tmp_path, damaged):
    root = ingest(scene(tmp_path, shape=(16, 16)), tmp_path / "archive").root
    (path,) = root.glob(damaged)
    flip_a_bit(path, -12)
    for read in (
        lambda archive: archive.patch(0),
        lambda archive: archive.read(0),
        lambda archive: archive.picture(0),
        lambda archive: archive.sequence("32631:1000:10000"),
        lambda archive: archive.statistics(),
        lambda archive: landgauge.ArchiveDataset(archive)[0],
        lambda archive: landgauge.ArchiveDataset(archive, frames=2)[0],
    ):
        with pytest.raises(LandgaugeError, match=f"{path.name}(: it)? is damaged"):
            read(landgauge.Archive(root))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_changed_source_of_a_vrt_is_seen(tmp_path, depth):
    source = scene(tmp_path, "source")
    vrt = tmp_path / "a_2020-06-01.vrt"
    rasterio.shutil.copy(source, vrt, driver="VRT")
    if depth == 2:
        shutil.copy(vrt, tmp_path / "inner.vrt")
        vrt.write_text(vrt.read_text().replace("source.tif", "inner.vrt"))
    ingest(vrt, tmp_path / "archive")
    scene(tmp_path, "source", value=3000)
    assert ingest(vrt, tmp_path / "archive").read(0) == pytest.approx(0.3)


def test_a_mask_that_is_added_beside_a_scene_and_then_deleted_is_seen(tmp_path):
    source = scene(tmp_path, nodata=None)
    ingest(source, tmp_path / "archive")
    masked = shutil.copy(source, tmp_path / "masked.tif")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(masked, "r+") as file:
        file.write_mask(np.repeat([True, False], 512).reshape(32, 32))
    mask = (tmp_path / "masked.tif.msk").rename(f"{source}.msk")
    assert len(ingest(source, tmp_path / "archive")) == 2
    mask.unlink()
    assert len(ingest(source, tmp_path / "archive")) == 4


def test_a_zip_that_is_put_back_is_not_already_there(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for value in (1000, 2000):
        scene(folder, value=value)
        shutil.make_archive(tmp_path / str(value), "zip", folder)
    for value in (1000, 2000, 1000):
        shutil.copy2(tmp_path / f"{value}.zip", tmp_path / "order.zip")
        assert ingest(tmp_path / "order.zip", tmp_path / "archive").read(0) == pytest.approx(value * 1e-4)


def test_a_corrected_product_replaces_the_first_from_another_folder(products, tmp_path):
    for value in (1000, 2000):
        (tmp_path / str(value)).mkdir()
        product = repacked(products[0], tmp_path / str(value), lambda _, v=value: np.full((40, 40), v, "int16"))
        assert ingest(product, tmp_path / "archive").patch(0).numbers.max() == value


def test_tiles_that_are_deleted_once_ingested_lose_no_shared_cell(tmp_path):
    for tile in range(4):
        source = scene(tmp_path, f"t{tile}_2020-06-01", shape=(32, 20), col=20 * tile, value=1000 + tile)
        archive = ingest(source, tmp_path / "archive")
        source.unlink()
    top_row = [archive.patch(archive.sequences[f"32631:{1000 + col}:10000"][0]).numbers[0, 0] for col in range(5)]
    assert len(archive) == 10
    np.testing.assert_array_equal(np.concatenate(top_row), np.repeat(1000 + np.arange(4), 20))
    assert len(list(archive.root.glob(".ingest/parts/*/*"))) == 2 * 6  # two halves of each shared cell, and no more


def test_a_swath_that_has_gone_is_named_and_completes_its_cells_when_it_is_back(products, tmp_path):
    halves = []
    for number, product in enumerate(products[:2]):
        layer = np.full((64, 64), 1000, "int16")
        layer[:, :32] *= number
        layer[:, 32:] *= 1 - number
        halves.append(repacked(product, tmp_path, lambda _, layer=layer: layer, product_grid((64, 64))))
    options = {"date": "2004-05-09"}
    for half in halves:
        ingest(half, tmp_path / "kept", **options)
    ingest(halves[0], tmp_path / "archive", **options)
    away = halves[0].rename(tmp_path / "away")
    notes = landgauge.ingest(halves[1], tmp_path / "archive", **options)["notes"]
    assert any(halves[0].name in note and "are missing" in note and "Ingest it again" in note for note in notes)
    assert len(landgauge.Archive(tmp_path / "archive")) < len(landgauge.Archive(tmp_path / "kept"))
    halves[1].unlink()
    ingest(away.rename(halves[0]), tmp_path / "archive", **options)
    assert holdings(tmp_path / "archive") == holdings(tmp_path / "kept")


@pytest.mark.parametrize("named", ["in/a_2020-06-01.tif", "in", "in/a*.tif", "a_2020-06-01"])
def test_a_scene_is_removed_by_its_path_folder_or_name_when_its_file_is_gone(tmp_path, monkeypatch, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    staying = scene(tmp_path, "b_2020-06-01", value=2000, col=16)
    ingest([scene(tmp_path / "in"), staying], "archive")
    expected = visible(ingest(staying, "fresh").root)
    shutil.rmtree("in")
    staying.unlink()
    result = landgauge.ingest(named, "archive", remove=True)
    assert (result["removed"], result["deleted_patches"], result["patches"]) == (1, 2, 2)
    assert visible(tmp_path / "archive") == expected


def test_nothing_is_removed_if_one_scene_is_unknown(tmp_path):
    before = contents(ingest(source := scene(tmp_path), tmp_path / "archive").root)
    with pytest.raises(LandgaugeError, match=r"holds no scene from .*other\.tif"):
        landgauge.ingest([source, tmp_path / "other.tif"], tmp_path / "archive", remove=True)
    assert contents(tmp_path / "archive") == before
    assert "1 removed" in run("ingest", "--remove", source, "-o", tmp_path / "archive").stdout
    assert holdings(tmp_path / "archive") == []


@pytest.mark.parametrize("fault", ["deleted", "restored", "damaged"])
@pytest.mark.parametrize("with_scenes", [True, False])
def test_a_catalog_that_is_not_current_is_refused_and_rebuilt(tmp_path, fault, with_scenes):
    root, catalog = tmp_path / "archive", tmp_path / "archive/metadata.parquet"
    ingest(first := scene(tmp_path), root)
    older = catalog.read_bytes()
    expected = visible(ingest(scene(tmp_path, "b_2021-01-01"), root).root)
    if fault == "deleted":
        catalog.unlink()
    elif fault == "restored":
        catalog.write_bytes(older)
    else:
        flip_a_bit(catalog, 30)
    with pytest.raises(LandgaugeError, match=r"metadata.parquet is .* `landgauge ingest -o "):
        landgauge.Archive(root)
    assert "8 patches" in landgauge.ingest([first] if with_scenes else [], root)["notes"][0]
    assert visible(root) == expected


def test_no_part_of_a_patch_can_change_unnoticed(tmp_path):
    (path,) = ingest(scene(tmp_path, shape=(16, 16)), tmp_path / "archive").root.glob("EU/*/*.TIF")
    for position in range(0, path.stat().st_size, 3):
        flip_a_bit(path, position)
        with pytest.raises(LandgaugeError, match=f"{path.name}: it is damaged"):
            read_patch(path)
        flip_a_bit(path, position)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip_a_bit(path, -3)])
def test_lost_and_damaged_patches_are_made_again(tmp_path, harm, packed):
    (folder := tmp_path / "in").mkdir()
    scene(folder, "a_2020-06-01", shape=(16, 24))
    scene(folder, "b_2020-06-01", shape=(16, 28), col=20, value=2000)
    source = shutil.make_archive(folder, "zip", folder) if packed else folder
    root = ingest(source, tmp_path / "archive").root
    expected = {path: path.read_bytes() for path in root.rglob("*.TIF")}
    for harmed in [*([path] for path in expected), expected]:
        for path in harmed:
            harm(path)
        ingest(source, root)
        assert {path: path.read_bytes() for path in root.rglob("*.TIF")} == expected
    assert len(holdings(root)) == 3


def test_an_archive_of_format_1_takes_corrections_and_removals(tmp_path):
    stored = shutil.copytree(FORMAT_1 / "archive", tmp_path / "archive")
    scenes = shutil.copytree(FORMAT_1 / "scenes", tmp_path / "scenes")
    scene(scenes, "2004-05-10", shape=(16, 16))
    (scenes / "2004-07-10.tif").unlink()
    landgauge.ingest(["2004-07-10", "/data/scenes/2004-05-10.tif"], stored, remove=True)
    ingest(scenes, stored)
    assert holdings(stored) == holdings(ingest(scenes, tmp_path / "fresh").root)
    assert json.loads((stored / "archive.json").read_text())["format_version"] == 2


def test_a_swath_in_a_ledger_of_format_1_is_not_cut_again(products, tmp_path, monkeypatch):
    root = ingest(products[0], tmp_path / "archive").root
    (path,) = root.glob(".ingest/days/*/*.json")
    entry = {key: json.loads(path.read_text())[key] for key in ("identity", "source", "bounds")}
    shutil.rmtree(root / ".ingest")
    path.parent.parent.mkdir(parents=True)
    path.parent.with_suffix(".json").write_text(json.dumps([entry]))
    monkeypatch.delattr(cutting.PatchCutter, "cuts")
    assert landgauge.ingest(products[0], root)["skipped"] == 1


def test_old_pixels_that_cannot_be_told_from_those_of_a_lost_scene_are_not_kept(tmp_path):
    halves = [scene(tmp_path, f"{name}_2020-06-01", shape=(16, 8), col=col) for name, col in (("a", 0), ("b", 8))]
    root = ingest(halves, tmp_path / "archive").root
    shutil.rmtree(root / ".ingest/parts")
    halves[1].unlink()
    with pytest.raises(LandgaugeError, match="those of b_2020-06-01, whose file has gone"):
        ingest(scene(tmp_path, "a_2020-06-01", shape=(16, 8), value=2000), root)
    landgauge.ingest(halves, root, remove=True)
    assert holdings(root) == []


def clouded(rows, value=1000):
    values = np.full((4, 32, 32), value, "uint16")
    values[:, rows] = 0
    return values


@pytest.mark.parametrize("cloud", [slice(0), slice(16), slice(32)], ids=["none", "half", "all"])
@pytest.mark.parametrize("has_footprints", [True, False])
def test_a_corrected_scene_in_a_moved_folder_replaces_the_first(tmp_path, cloud, has_footprints):
    (folder := tmp_path / "in").mkdir()
    scene(folder)
    scene(folder, "b_2020-06-01", col=24)
    root = ingest(folder, tmp_path / "archive").root
    for path in [] if has_footprints else list(root.glob(".ingest/days/*/*.json")):
        text = json.dumps(json.loads(path.read_text()) | {"footprint": None, "file_version": None})
        path.unlink()
        path.with_stem(digest(text)).write_text(text)
    moved = folder.rename(tmp_path / "moved")
    scene(moved, values=clouded(cloud, 2000))
    assert any("replaces" in note for note in landgauge.ingest(moved, root)["notes"])
    assert holdings(root) == holdings(ingest(moved, tmp_path / "fresh").root)
    assert landgauge.ingest(moved, root)["skipped"] == 2


def test_a_scene_that_is_renamed_and_later_corrected_leaves_nothing_behind(tmp_path):
    root = ingest(source := scene(tmp_path), tmp_path / "archive").root
    ingest(source.rename(tmp_path / "z_2020-06-01.tif"), root)
    corrected = scene(tmp_path, "z_2020-06-01", clouded(slice(16)))
    assert holdings(ingest(corrected, root).root) == holdings(ingest(corrected, tmp_path / "fresh").root)


@pytest.mark.parametrize("deleted", [True, False])
@pytest.mark.parametrize(
    ("first", "second", "patches"),
    [
        ({"shape": (32, 24)}, {"shape": (32, 24), "col": 24}, 6),
        ({}, {"col": 8, "shape": (32, 40)}, 6),
        ({"values": clouded(slice(8))}, {"values": clouded(slice(8, 32))}, 4),
    ],
    ids=["side by side", "overlapping", "on one grid"],
)
def test_different_scenes_of_one_name_are_both_kept(tmp_path, first, second, patches, deleted):
    for name, options in (("north", first), ("south", second)):
        (folder := tmp_path / name).mkdir()
        archive = ingest(scene(folder, **options), tmp_path / "archive")
        if deleted:
            shutil.rmtree(folder)
    assert len(archive) == patches


def test_a_copy_in_another_folder_is_reported(tmp_path):
    ingest(scene(tmp_path), tmp_path / "archive")
    (folder := tmp_path / "copy").mkdir()
    (note,) = [note for note in landgauge.ingest(scene(folder), tmp_path / "archive")["notes"] if "--remove" in note]
    assert "both are kept" in note


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"II")])
def test_the_catalog_drops_a_patch_that_was_lost_with_the_ledger(tmp_path, harm):
    root = ingest(scene(tmp_path), tmp_path / "archive").root
    shutil.rmtree(root / ".ingest")
    harm(next(root.glob("EU/32631_1000_10000/*.TIF")))
    notes = " ".join(landgauge.ingest(scene(tmp_path, values=clouded(slice(16))), root)["notes"])
    assert "1 patches are lost or damaged" in notes
    assert ".ingest was lost" in notes
    assert landgauge.Archive(root).statistics().pixels.tolist() == [2 * 16 * 16] * 4


def test_the_catalog_drops_a_lost_patch_that_a_neighbour_cannot_fill(tmp_path):
    root = ingest(source := scene(tmp_path, shape=(16, 32)), tmp_path / "archive").root
    source.unlink()
    next(root.glob("EU/32631_1001_10000/*.TIF")).unlink()
    ingest(scene(tmp_path, "b_2020-06-01", shape=(16, 24), col=24), root)
    assert [row["col"] for row, _ in holdings(root)] == [1000, 1002]


@pytest.mark.parametrize("stored", ["format-1", "new"])
@pytest.mark.parametrize(
    "layout",
    [{}, {"compress": "deflate", "tiled": True, "interleave": "pixel"}, {"compress": "zstd", "interleave": "band"}],
)
def test_a_patch_that_gdal_has_recompressed_is_read(tmp_path, stored, layout):
    values = np.random.default_rng(0).integers(500, 3000, (4, 16, 16), "uint16")
    root = FORMAT_1 / "archive" if stored == "format-1" else ingest(scene(tmp_path, values=values), tmp_path / "a").root
    original = next(root.glob("EU/*/*.TIF"))
    rasterio.shutil.copy(original, tmp_path / "copy.tif", driver="GTiff", **layout)
    assert read_patch(tmp_path / "copy.tif").equals(read_patch(original))


def test_a_recompressed_patch_whose_numbers_were_changed_is_refused(tmp_path):
    (path,) = ingest(scene(tmp_path, shape=(16, 16)), tmp_path / "archive").root.glob("EU/*/*.TIF")
    rasterio.shutil.copy(path, tmp_path / "copy.tif", driver="GTiff")
    with rasterio.open(tmp_path / "copy.tif", "r+") as file:
        file.write(np.full((16, 16), 1001, "uint16"), 1)
    with pytest.raises(LandgaugeError, match="has been altered"):
        read_patch(tmp_path / "copy.tif")


def test_ingest_does_not_load_pandas(tmp_path):
    program = "import sys, landgauge; landgauge.ingest(sys.argv[2:], sys.argv[1], size=16); print(*sys.modules)"
    scenes = [scene(tmp_path), scene(tmp_path, "b_2020-06-01", col=8)]
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path / "archive", *scenes], text=True).split()
    assert "pyarrow" in loaded
    assert "pandas" not in loaded
