"""Tiny products in the vendors' layouts, written from their specifications.

Each writer takes stored numbers: one number fills the raster, and a row is repeated down it.
"""

import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine

SHARED = Path(__file__).parents[2].parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not SHARED.is_dir(), reason="the real samples are not on this machine")

WEST, NORTH, CRS = 600_000, 5_000_040, "EPSG:32631"
SIDE = 12


def write_raster(path, *layers, dtype="uint16", pixel=10, shape=(SIDE, SIDE), west=WEST, **options):
    """Options that rasterio sets as attributes, such as `descriptions`, are set so; the rest go to the driver."""
    attributes = {key: options.pop(key) for key in ("descriptions", "scales", "offsets", "units") if key in options}
    tags = options.pop("tags", {})
    profile = {"crs": CRS, "transform": Affine(pixel, 0, west, 0, -pixel, NORTH), "driver": "GTiff"}
    if path.suffix.lower() == ".jp2":
        profile |= {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}
    path.parent.mkdir(parents=True, exist_ok=True)
    size = {"height": shape[0], "width": shape[1], "count": len(layers), "dtype": dtype}
    with rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.open(path, "w", **size, **profile | options) as target:
        target.write(np.stack([np.broadcast_to(layer, shape) for layer in layers]).astype(dtype))
        for key, value in attributes.items():
            setattr(target, key, value)
        if tags:
            target.update_tags(**tags)
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def row(*numbers, rest, width=SIDE):
    return [*numbers, *[rest] * (width - len(numbers))]


def pack(folder, archive, top="", tar_format=tarfile.GNU_FORMAT):
    """The folder's files in a zip or tar, under `top`."""
    members = {top + file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as target:
            for name, file in members.items():
                target.write(file, name)
    else:
        with tarfile.open(archive, "w" if archive.suffix == ".tar" else "w:gz", format=tar_format) as target:
            for name, file in members.items():
                target.add(file, name)
    return archive


def xml(**elements):
    """Nested elements. A list repeats its element."""
    return "".join(
        f"<{tag}>{xml(**entry) if isinstance(entry, dict) else entry}</{tag}>"
        for tag, value in elements.items()
        for entry in (value if isinstance(value, list) else [value])
    )


def odl(**groups):
    return "".join(
        f"GROUP = {key}\n{odl(**value)}END_GROUP = {key}\n" if isinstance(value, dict) else f'  {key} = "{value}"\n'
        for key, value in groups.items()
    )


def write_gml(path, *boxes, system="urn:ogc:def:crs:EPSG::32631"):
    """Rectangles, as (left, top, right, bottom) in metres from the corner of the scene."""
    features = ""
    for left, top, right, bottom in boxes:
        corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        ring = " ".join(f"{WEST + x} {NORTH - y} 0" for x, y in corners)
        features += (
            '<eop:MaskFeature><gml:Polygon><gml:exterior><gml:LinearRing><gml:posList srsDimension="3">'
            f"{ring}</gml:posList></gml:LinearRing></gml:exterior></gml:Polygon></eop:MaskFeature>"
        )
    return write_text(
        path,
        '<eop:Mask xmlns:eop="http://www.opengis.net/eop/2.0" xmlns:gml="http://www.opengis.net/gml/3.2">'
        f'<gml:Envelope srsName="{system}"/><eop:maskMembers>{features}</eop:maskMembers></eop:Mask>',
    )


def sentinel2(folder, *, level="L2A", baseline="04.00", day="20220413", red=1500, nir=5000, scl=4, classes=(0, 0, 0)):
    """Returns the metadata file. The 20 m copy of red holds 9999, to show if it is ever used."""
    name = f"S2B_MSI{level}_{day}T104619_N{baseline.replace('.', '')}_R051_T31TFK_{day}T120000.SAFE"
    safe, granule = folder / name, f"GRANULE/{level}_T31TFK_A026649_{day}T104900"
    layers = [("B02", 10, 1300), ("B03", 10, 1800), ("B04", 10, red), ("B08", 10, nir), ("B8A", 20, 5200)]
    layers += [("B11", 20, row(2000, rest=3000, width=6)), ("B01", 60, 1200)]
    layers += [("B04", 20, 9999), ("SCL", 20, scl)] if level == "L2A" else []
    images = []
    for code, pixel, numbers in layers:
        stem = f"T31TFK_{day}T104619_{code}"
        images.append(f"{granule}/IMG_DATA/" + (f"R{pixel}m/{stem}_{pixel}m" if level == "L2A" else stem))
        write_raster(safe / f"{images[-1]}.jp2", numbers, pixel=pixel, shape=(120 // pixel,) * 2)
    masks = safe / granule / "QI_DATA"
    write_raster(masks / "MSK_DETFOO_B04.jp2", 7, dtype="uint8")
    has_offset = float(baseline) >= 4
    if level == "L1C" and has_offset:
        write_raster(masks / "MSK_CLASSI_B00.jp2", *classes, dtype="uint8", pixel=60, shape=(2, 2))
    elif level == "L1C":
        write_gml(masks / "MSK_CLOUDS_B00.gml", (0, 0, 60, 60), system="urn:ogc:def:crs:EPSG:8.7:32631")
    prefix, offset_tag = ("BOA_", "BOA_ADD_OFFSET") if level == "L2A" else ("", "RADIO_ADD_OFFSET")
    content = xml(
        PRODUCT_START_TIME=f"{day[:4]}-{day[4:6]}-{day[6:]}T10:46:19.024Z",
        PROCESSING_BASELINE=baseline,
        Granule={"IMAGE_FILE": images},
        **{f"{prefix}QUANTIFICATION_VALUE": 10000},
    )
    content += "".join(f'<{offset_tag} band_id="{n}">-1000</{offset_tag}>' for n in range(13) if has_offset)
    root = f"n1:Level-{level[1:]}_User_Product"
    return write_text(safe / f"MTD_MSI{level}.xml", f'<{root} xmlns:n1="urn:psd">{content}</{root}>')


def write_item(path, assets, **properties):
    properties = {"datetime": "2022-04-13T10:49:00Z"} | properties
    item = {"type": "Feature", "stac_version": "1.0.0", "id": path.stem, "properties": properties, "assets": assets}
    return write_text(path, json.dumps(item))


def sentinel2_item(
    folder, *, keys=("red", "nir", "scl"), red=1500, nir=5000, fields=None, baseline="05.00", **properties
):
    """`fields` are set on each band's asset."""
    assets = {}
    for key, code, numbers in zip(keys, ("B04", "B08", "SCL"), (red, nir, row(9, rest=4)), strict=True):
        write_raster(folder / f"{code}.tif", numbers)
        assets[key] = {"href": f"https://example.invalid/tiles/{code}.tif?token=a/b"}
        assets[key] |= {} if code == "SCL" else fields or {}
    properties["s2:processing_baseline"] = baseline
    return write_item(folder / "item.json", assets, platform="Sentinel-2B", **properties)


def landsat(folder, *, satellite="LC08", level="L2SP", form="txt", flags=21824):
    """Band n holds 5000 n at Level 2 or from OLI, and 20 n otherwise. The sun is 30 degrees high."""
    name = f"{satellite}_{level}_197029_20100710_20200908_02_T1"
    numbers = range(1, 8)
    step, dtype = (5000, "uint16") if level == "L2SP" or satellite == "LC08" else (20, "uint8")
    for n in numbers:
        write_raster(folder / f"{name}_{'SR_' * (level == 'L2SP')}B{n}.TIF", step * n, dtype=dtype, pixel=30)
    write_raster(folder / f"{name}_QA_PIXEL.TIF", flags, pixel=30, nodata=1)

    def rescaling(gain, bias):
        return {f"REFLECTANCE_{key}_BAND_{n}": v for n in range(1, 10) for key, v in (("MULT", gain), ("ADD", bias))}

    groups = {
        "PRODUCT_CONTENTS": {"LANDSAT_PRODUCT_ID": name},
        "IMAGE_ATTRIBUTES": {
            "DATE_ACQUIRED": "2010-07-10",
            "SCENE_CENTER_TIME": "10:20:30.1234560Z",
            "SUN_ELEVATION": 30,
        },
        **({"LEVEL2_SURFACE_REFLECTANCE_PARAMETERS": rescaling(2.75e-5, -0.2)} if level == "L2SP" else {}),
        "LEVEL1_RADIOMETRIC_RESCALING": rescaling(2e-5, -0.1) if step == 5000 else rescaling(2e-3, -0.005),
    }
    write = {"txt": odl, "xml": xml, "json": lambda **content: json.dumps(content)}[form]
    return write_text(folder / f"{name}_MTL.{form}", write(LANDSAT_METADATA_FILE=groups))


def hls(folder, *, kind="S30", day="2021185", red=500, flags=64):
    name = f"HLS.{kind}.T31TFK.{day}T104919.v2.0"
    layers = {"B02": 300, "B03": 600, "B04": red, "B05": 1500} | ({"B08": 3800, "B8A": 4000} if kind == "S30" else {})
    write_raster(folder / f"{name}.Fmask.tif", flags, dtype="uint8", pixel=30)
    for code, numbers in layers.items():
        write_raster(folder / f"{name}.{code}.tif", numbers, dtype="int16", pixel=30)
    return folder / f"{name}.B04.tif"


def planetscope(folder, *, count=4, surface=True):
    """Band n holds 1000 n and has the coefficient n / 100,000. The first columns are shadow, cloud and unimaged."""
    name, eight = "20230823_101732_60_24b5_3B", "_8b" * (count == 8)
    numbers = range(1, count + 1)
    marks = [row(0, 0, 0, rest=1), 0, row(1, rest=0), 0, 0, row(0, 1, rest=0), 90, row(0, 0, 1, rest=0)]
    write_raster(folder / f"{name}_udm2_clip.tif", *marks, dtype="uint8", pixel=3)
    write_raster(folder / f"{name}_Visual_clip.tif", 1, 2, 3, dtype="uint8", pixel=3)
    entries = [{"bandNumber": n, "reflectanceCoefficient": n * 1e-5} for n in reversed(numbers)]
    write_text(
        folder / f"{name}_AnalyticMS{eight}_metadata_clip.xml", xml(EarthObservation={"bandSpecificMetadata": entries})
    )
    image = folder / f"{name}_AnalyticMS{'_SR' * surface}{eight}_clip.tif"
    return write_raster(image, *(1000 * n for n in numbers), pixel=3)


def naip(folder, *, layers=(100, 80, 60, 200)):
    name = "m_3807511_ne_18_060_20181104_20190605.tif"
    return write_raster(folder / name, *layers, dtype="uint8", pixel=0.6, photometric="RGB", alpha="YES")


def dimap(folder, *, mission="PHR1A", geometry="ORT", processing="BASIC", order=("B2", "B1", "B0", "B3")):
    """Two tiles side by side: band Bn holds 100 (n + 1), plus 10 in the second. Its gain is 10 + n and its bias n."""
    name = f"{mission}_MS_202001041030000_{geometry}_123-2"
    folder = folder / "PROD_001" / f"IMG_{mission}_MS_001"
    tiles = [f"IMG_{name}_R1C{column + 1}.TIF" for column in range(2)]
    for column, tile in enumerate(tiles):
        layers = [100 * (int(code[1]) + 1) + 10 * column for code in order]
        write_raster(folder / tile, *layers, pixel=2, shape=(SIDE, 6), west=WEST + 12 * column)
    write_gml(folder / "MASKS" / f"CLD_{name}_MSK.GML", (0, 0, 4, 2))
    write_gml(folder / "MASKS" / f"ROI_{name}_MSK.GML", (0, 0, 24, 22))
    content = {
        "RADIOMETRIC_PROCESSING": processing,
        "Data_File": [f'<DATA_FILE_PATH href="{tile}"/>' for tile in tiles],
        "Band_Display_Order": dict(
            zip(("RED_CHANNEL", "GREEN_CHANNEL", "BLUE_CHANNEL", "ALPHA_CHANNEL"), order, strict=False)
        ),
        "Band_Radiance": [{"BAND_ID": f"B{n}", "GAIN": 10 + n, "BIAS": n} for n in range(4)],
        "Band_Solar_Irradiance": [{"BAND_ID": f"B{n}", "VALUE": 1900 - 200 * n} for n in range(4)],
        "Located_Geometric_Values": [
            {"LOCATION_TYPE": "Top Center", "SUN_ELEVATION": 29},
            {"LOCATION_TYPE": "Center", "SUN_ELEVATION": 30},
        ],
        "Strip_Source": {"IMAGING_DATE": "2020-01-04", "IMAGING_TIME": "10:30:00.0Z"},
    }
    return write_text(folder / f"DIM_{name}.XML", xml(Dimap_Document=content))


def hyperion(folder, *, level="L1T", numbers=(*range(10, 57), 150), name="EO1H1970292010004110Kt"):
    """Band n holds 100 n, beside a first column of fill. It is 4 January, and the sun is 30 degrees high."""
    for n in numbers:
        write_raster(folder / f"{name}_B{n:03}_{level}.TIF", row(0, rest=100 * n), dtype="int16", pixel=30)
    groups = {
        "PRODUCT_METADATA": {"PRODUCT_TYPE": level, "SENSOR_ID": "HYPERION", "START_TIME": "2010 004 10:15:00"},
        "RADIANCE_SCALING": {"SCALING_FACTOR_VNIR": 40, "SCALING_FACTOR_SWIR": 80},
        "PRODUCT_PARAMETERS": {"SUN_ELEVATION": 30},
    }
    write_text(folder / "README.txt", "About Hyperion")
    return write_text(folder / f"{name}_MTL_{level}.TXT", odl(L1_METADATA_FILE=groups) + "END\n")


def enmap(folder):
    """Each band holds its wavelength, but the one at 820 nm is all fill. The first four columns are flagged."""
    name = "ENMAP01-____L2A-DT0000001867_20220724T104526Z_008_V010302_20230628T165614Z"
    centres = (470, 500, 560, 655, 675, 800, 820, 880, 1400)
    layers = [-32768 if centre == 820 else centre for centre in centres]
    write_raster(folder / f"{name}-SPECTRAL_IMAGE_COG.TIF", *layers, dtype="int16", pixel=30)
    write_raster(folder / f"{name}-QL_VNIR_COG.TIF", 1, 2, 3, dtype="uint8", pixel=30)
    masks = {"CLASSES": (3, 1, 1, 2), "CLOUD": (0, 1), "CLOUDSHADOW": (0, 0, 1), "CIRRUS": (0, 0, 0, 2)}
    for kind, marks in masks.items():
        write_raster(folder / f"{name}-QL_QUALITY_{kind}_COG.TIF", row(*marks, rest=0), dtype="uint8", pixel=30)
    entries = "".join(
        f'<bandID number="{n}">'
        f"{xml(wavelengthCenterOfBand=centre, FWHMOfBand=7, GainOfBand=0.0001, OffsetOfBand=0)}</bandID>"
        for n, centre in enumerate(centres, 1)
    )
    return write_text(folder / f"{name}-METADATA.XML", xml(level_X={"specific": {"bandCharacterisation": entries}}))


def envi(folder, *, data="cube.img", header="cube.hdr", **fields):
    """Five big-endian bands interleaved by line: band n holds 1000 n, beside a first column of fill."""
    numbers = np.array([[row(-9999, rest=1000 * n) for n in range(1, 6)]] * SIDE, ">i2")
    fields = {
        "samples": SIDE,
        "lines": SIDE,
        "bands": 5,
        "header_offset": 16,
        "data_type": 2,
        "interleave": "bil",
        "byte_order": 1,
        "map_info": f"{{UTM, 1, 1, {WEST}, {NORTH}, 30, 30, 31, North, WGS-84}}",
        "data_ignore_value": -9999,
        "wavelength_units": "Micrometers",
        "wavelength": "{0.48, 0.56,\n 0.66, 0.80, 0.86}",
    } | fields
    lines = [f"{key.replace('_', ' ')} = {value}" for key, value in fields.items() if value is not None]
    path = write_text(folder / header, "\n".join(["ENVI", "; a comment", *lines, ""]))
    (folder / data).write_bytes(bytes(16) + numbers.tobytes())
    return path


WRITERS = (sentinel2, sentinel2_item, landsat, hls, planetscope, naip, dimap, hyperion, enmap, envi)
