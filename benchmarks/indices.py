"""The five indices of a large scene, beside Orfeo ToolBox, GDAL and rioxarray.

    python -m benchmarks.indices TEXTURE_SCENE [--gdal PATH_TO_GDAL_3.11_OR_NEWER] [--parts peers,layouts,large,chip]

Every peer gets all cores and writes what landgauge writes: float32 in 256-pixel band-interleaved tiles, ZSTD
level 1 with the floating-point predictor, and averaged overviews down to one tile.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.measure import LANDGAUGE, WORK, Cost, in_python, median_cost, show
from benchmarks.scenes import repeated

SIDE = 10_980
OUTPUT = WORK / "indices.tif"
CORES = str(len(os.sched_getaffinity(0)))
CREATION = {"TILED": "YES", "COMPRESS": "ZSTD", "ZSTD_LEVEL": "1", "PREDICTOR": "3", "INTERLEAVE": "BAND"}
CREATION |= {"BIGTIFF": "IF_SAFER", "NUM_THREADS": CORES}
FACTORS = [2, 4, 8, 16, 32, 64]
PEER_SETTINGS = {"GDAL_NUM_THREADS": CORES, "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": CORES, "ZSTD_LEVEL_OVERVIEW": "1"}
PEER_SETTINGS |= {"GDAL_TIFF_OVR_BLOCKSIZE": "256"}


def ours(scene: Path, *options: str, repeats: int = 3) -> Cost:
    return median_cost([*LANDGAUGE, "map", scene, "-o", OUTPUT, *options], output=OUTPUT, repeats=repeats)


def peers(scene: Path, gdal: str, repeats: int) -> None:
    overviews = ["gdaladdo", "-r", "average", OUTPUT, *FACTORS]
    # Orfeo has no GNDVI or EVI, so two of its cheapest ratios stand in for them.
    listed = ["Vegetation:NDVI", "Vegetation:SAVI", "Water:NDWI2", "Vegetation:IPVI", "Vegetation:RVI"]
    channels = [
        word for place, name in enumerate(("blue", "green", "red", "nir"), 1) for word in (f"-channels.{name}", place)
    ]
    extended = f"{OUTPUT}?" + "".join(f"&gdal:co:{key}={value}" for key, value in CREATION.items())
    orfeo = ["otbcli_RadiometricIndices", "-in", scene, *channels, "-list", *listed, "-out", extended, "float"]
    formulas = [
        "(A[4]-A[3])/(A[4]+A[3])",
        "(A[4]-A[2])/(A[4]+A[2])",
        "1.5*(A[4]-A[3])/(A[4]+A[3]+5000)",
        "2.5*(A[4]-A[3])/(A[4]+6*A[3]-7.5*A[1]+10000)",
        "(A[2]-A[4])/(A[2]+A[4])",
    ]
    calc = [gdal, "raster", "calc", "-i", f"A={scene}", "-o", OUTPUT, "--ot", "Float32"]
    calc += [
        *(f"--calc={formula}" for formula in formulas),
        *(f"--co={key}={value}" for key, value in CREATION.items()),
    ]
    newer_overviews = [
        gdal,
        "raster",
        "overview",
        "add",
        "-r",
        "average",
        "--levels",
        ",".join(map(str, FACTORS)),
        OUTPUT,
    ]

    show("landgauge map", cost := ours(scene))
    show("landgauge.map()", median_cost(in_python(f"map({str(scene)!r}, {str(OUTPUT)!r})"), output=OUTPUT), cost)
    show("landgauge map --cog", ours(scene, "--cog"), cost)
    for label, commands in {
        "Orfeo RadiometricIndices, gdaladdo": [orfeo, overviews],
        "gdal raster calc, overview add": [calc, newer_overviews],
        "rioxarray with Dask, build_overviews": [[sys.executable, "-m", "benchmarks.peer_rioxarray", scene, OUTPUT]],
    }.items():
        show(label, median_cost(*commands, output=OUTPUT, repeats=repeats, env=PEER_SETTINGS), cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texture", type=Path)
    parser.add_argument("--gdal", default="gdal")
    parser.add_argument("--parts", default="peers,layouts,large,chip")
    parser.add_argument("--peer-repeats", type=int, default=1)
    given = parser.parse_args()
    if "peers" in given.parts:
        peers(repeated(given.texture, SIDE), given.gdal, given.peer_repeats)
    if "layouts" in given.parts:
        for layout in ("striped", "uncompressed"):
            show(f"landgauge map, {layout}", ours(repeated(given.texture, SIDE, layout)))
        show("landgauge map, JPEG 2000", ours(repeated(given.texture, SIDE, "jpeg2000"), repeats=1))
    if "large" in given.parts:
        for layout in ("tiled", "striped"):
            show(
                f"landgauge map, ten times the area, {layout}", ours(repeated(given.texture, 34_722, layout), repeats=1)
            )
    if "chip" in given.parts:
        show("landgauge --help", median_cost([*LANDGAUGE, "--help"], repeats=9))
        show("landgauge map, 256-pixel chip", ours(repeated(given.texture, 256), repeats=9))
    OUTPUT.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
