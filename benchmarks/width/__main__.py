"""Every command and its function, on small and ten times larger inputs, beside a peer or a floor.

python -m benchmarks.width [WORD...] runs the rows whose names hold any of the words, and prints a Markdown table.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import LANDGAUGE, WORK, Command, Cost, in_python, run
from benchmarks.width import inputs
from tests.remote.servers import Catalogue, Host

_ROOT = Path(__file__).parents[2]
_TIF, _MODEL = {"output": "out/map.tif"}, {"output": "out/model.safetensors", "steps": 10}
_FOLDER, _PHOTO = {"output": "out/folder"}, {"image": "photo.tif", "height": "photo-heights.tif"}


class Row(NamedTuple):
    name: str
    """Its first word is the command."""
    argument: str | None
    options: dict[str, Any]
    peer: str


def rows(times: int, url: str) -> list[Row]:
    photo, archive = "torch_and photo.tif photo-heights.tif", "torch_and"
    return [
        Row("map one-row LZW strips", "striped.tif", _TIF, "indices striped.tif"),
        Row("map with heights", "striped.tif", _TIF | {"height": "heights.tif"}, "indices striped.tif heights.tif"),
        Row("map Landsat, 85% nodata", "landsat", _TIF, "landsat landsat"),
        Row("map small files", "chips", _TIF, "mosaic chips"),
        Row("map a median of dates", "dates", _TIF, "median dates"),
        Row("info small files", "chips", {}, "headers chips"),
        Row("calibrate", "map.tif", {"plots": "plots.csv", "output": "out/a.json"}, "curve map.tif plots.csv"),
        Row("report", "map.tif", {"zones": "zones.gpkg", "output": "out/a.html"}, "zonal map.tif zones.gpkg"),
        Row("pairs", None, _PHOTO | _FOLDER, "pairs photo.tif photo-heights.tif"),
        Row("download", "stac", _FOLDER | {"url": url, "aoi": "4,45,5,46"}, "fetch urls.json"),
        Row("ingest Hyperion", "hyperion", _FOLDER, "authors hyperion"),
        Row("ingest dates", "dates", _FOLDER | {"size": 32}, "patches dates"),
        Row("task", "archive", _FOLDER | {"labels": "wide-cover.tif"}, "labels archive wide-cover.tif"),
        Row("audit", "task", {}, "tables task"),
        Row("info archive", "archive", {"picture": "out/a.png"}, "tables archive"),
        Row("map with a height model", "photo.tif", _TIF | {"model": "height.safetensors"}, "torch_and photo.tif"),
        Row("map with a task's model", "wide", _TIF | {"model": "cover.safetensors"}, "torch_and wide"),
        Row("train height", None, _PHOTO | _MODEL, photo),
        Row("evaluate height", "height.safetensors", _PHOTO, photo),
        Row("train a task", None, _MODEL | {"task": "task"}, archive),
        Row("evaluate a task", "cover.safetensors", {"task": "task"}, archive),
        Row("pretrain", "archive", _MODEL, archive),
        Row("benchmark", "plan.toml", _FOLDER, archive),
        Row("export", f"{'height' if times > 1 else 'compact'}.safetensors", {"output": "out/a.onnx"}, archive),
        Row("demo", None, _FOLDER | {"steps": 5 * times}, archive),
    ]


@contextmanager
def served(scenes: int) -> Iterator[str]:
    """A STAC API on loopback, with three 1 MB files for each scene."""
    content = np.random.default_rng(0).bytes(1 << 20)
    with closing(Host()) as host, closing(Catalogue(host)) as catalogue:
        items = [catalogue.add(f"scene{at}", dict.fromkeys(("red", "nir", "scl"), content)) for at in range(scenes)]
        Path("urls.json").write_text(json.dumps([each["href"] for item in items for each in item["assets"].values()]))
        yield catalogue.root


def afresh(command: Command) -> Cost:
    shutil.rmtree("out", ignore_errors=True)
    os.sync()
    return run(command, env={"PYTHONPATH": str(_ROOT), "no_proxy": "127.0.0.1"})


def costs(row: Row) -> list[Cost]:
    """Of the command, the function and the peer."""
    command, given = row.name.split()[0], [row.argument] if row.argument else []
    typed = [word for name, value in row.options.items() for word in (f"--{name}", value)]
    return [
        afresh([*LANDGAUGE, command, *given, *typed]),
        afresh(in_python(f"{command}(*{given}, **{row.options})")),
        afresh([sys.executable, "-m", "benchmarks.width.peers", *row.peer.split()]),
    ]


def main(words: list[str]) -> None:
    found: dict[str, list[list[Cost]]] = {}
    for times in (1, 10):
        folder = WORK / f"width-{times}"
        if not (folder / "made").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            with chdir(folder):
                inputs.make(times)
            (folder / "made").touch()
        with chdir(folder), served(15 * times) as url:
            for row in rows(times, url):
                if not words or any(word in row.name for word in words):
                    found.setdefault(row.name, []).append(costs(row))
                    print(row.name, *(f"{cost.seconds:.1f}" for cost in found[row.name][-1]), file=sys.stderr)
    print("| Work | Command, s | Function, s | MB | Peer or floor, s | Its MB |\n" + "| --- " * 6 + "|")
    for name, (small, large) in found.items():
        command, function, peer = (f"{a.seconds:.1f}, {b.seconds:.1f}" for a, b in zip(small, large, strict=True))
        ours, theirs = (f"{small[at].megabytes:,.0f}, {large[at].megabytes:,.0f}" for at in (0, 2))
        print(f"| {name} | {command} | {function} | {ours} | {peer} | {theirs} |")


main(sys.argv[1:])
