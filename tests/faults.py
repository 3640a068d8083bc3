"""Real faults in every command that writes: python -m tests.faults [COMMAND...]. It takes some minutes, on Linux.

Each command runs over its own earlier output. It is interrupted and killed at moments spread over its changes to the
disk, and meets limits on file size and a read-only folder. Root ignores the last, unless this is started under
`setpriv --bounding-set -dac_override`.
"""

import importlib
import json
import os
import resource
import shutil
import signal
import sys
import traceback
import zipfile
from contextlib import chdir, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pyogrio
import tifffile
from matplotlib.image import imread
from pyarrow import parquet
from safetensors.numpy import load_file

import landgauge
from landgauge.cli import main
from tests.remote.servers import Catalogue, Host
from tests.stored.samples import STORED, add_plots_and_parcels

PAIR = "--image scene.tif --height heights.tif"
COMMANDS = {  # with what the earlier run added, if not --overwrite to this one
    "map": ("map scene.tif --model height.safetensors --cog --preview -o out/a.tif", None),
    "class-map": ("map scenes --model cover.safetensors -o out/a.tif", None),
    "train": (f"train {PAIR} --steps 1 --batch-size 2 --backbone compact -o out/a.safetensors", None),
    "fine-tune": ("train --task task --steps 1 -o out/a.safetensors", None),
    "pretrain": ("pretrain archive --steps 1 -o out/a.safetensors", None),
    "pairs": (f"pairs {PAIR} -o out/a", None),
    "export": ("export height.safetensors -o out/a.onnx", None),
    "calibrate": ("calibrate map.tif --plots plots.csv -o out/a.json", None),
    "report": ("report map.tif --zones parcels.gpkg -o out/a.html", None),
    "task": ("task archive --labels cover_2004.tif --buffer 0 -o out/a", None),
    "info": ("info archive --picture out/a.png", None),
    "demo": ("demo --steps 1 -o out/a", None),
    "ingest": ("ingest scenes --size 16 -o out/a", "--dates ../2004-06"),
    "download": ("download stac --url {url} --aoi 4,45,5,46 -o out/a", "--limit 1"),
    "benchmark": ("benchmark plan.toml -o out/a", "--shard 1/2"),
}
READERS = {
    ".tif": tifffile.imread,
    ".safetensors": load_file,
    ".onnx": onnx.load,
    ".png": imread,
    ".parquet": parquet.read_table,
    ".gpkg": pyogrio.raw.read,
    ".zip": zipfile.ZipFile,
    **dict.fromkeys((".json", ".geojson"), lambda path: json.loads(path.read_bytes())),
    ".html": lambda path: path.read_bytes().index(b"</html>"),
    **dict.fromkeys((".csv", ".md"), lambda path: path.read_bytes()[-1:].index(b"\n")),
}
MOMENTS, OUT = 4, Path("out")


def launch(line, *, stop=None, most_bytes=None):
    """In a fork, which spares loading torch each time. Gives the status, the errors and the changes to the disk."""
    errors, changes = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(errors[1], 2)
        count = iter(range(1 << 30))

        def watch(event, given):
            writes = event == "open" and given[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event == "os.rename") and "out/" in str(given[0]):
                os.write(changes[1], b".")
                if stop and next(count) == stop[1]:
                    os.kill(os.getpid(), stop[0])

        sys.addaudithook(watch)
        if most_bytes is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        sys.argv = ["landgauge", *line.split()]
        try:
            main()
        except SystemExit as end:
            os.write(2, f"{end.code}\n".encode() if isinstance(end.code, str) else b"")
            os._exit(int(bool(end.code)))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    for _, end in (errors, changes):
        os.close(end)
    with os.fdopen(errors[0]) as text, os.fdopen(changes[0]) as dots:
        said, done = text.read(), len(dots.read())
    return os.waitpid(child, 0)[1], said, done


def visible():
    return {path for path in OUT.rglob("*") if path.is_file() and not any(part[0] == "." for part in path.parts)}


def problems(before):
    """A folder that a kill caught between two renames is beside its place, under a name that says so."""
    now = visible()
    kept = {Path(*(part.partition(".earlier-")[0] for part in path.parts)) for path in now}
    found = [f"lost {path}" for path in before - kept]
    for path in now:
        try:
            READERS.get(path.suffix.lower(), Path.stat)(path)
        except Exception as error:
            found.append(f"{path} is not whole: {error}")
    return found


def set_modes(mode):
    for folder in [OUT, *filter(Path.is_dir, OUT.rglob("*"))]:
        folder.chmod(mode)


def examine(line, earlier):
    shutil.rmtree(OUT, ignore_errors=True)
    status, said, _ = launch(f"{line} {earlier or ''}")
    assert not status, said
    line, before = line if earlier else f"{line} --overwrite", visible()
    shutil.rmtree("earlier", ignore_errors=True)
    shutil.copytree(OUT, "earlier")
    changes, whole = launch(line)[2], visible()
    largest = max(path.stat().st_size for path in whole)
    moments = sorted({*np.linspace(1, changes - 1, MOMENTS).astype(int).tolist(), max(changes - 2, 0)})
    faults = [{"stop": (number, at)} for number in (signal.SIGINT, signal.SIGKILL) for at in moments]
    for fault in [*faults, {"most_bytes": 100}, {"most_bytes": largest // 2}, {}]:
        shutil.rmtree(OUT)
        shutil.copytree("earlier", OUT)
        set_modes(0o755 if fault else 0o555)
        if not fault and os.access(OUT, os.W_OK):
            continue
        status, said, _ = launch(line, **fault)
        set_modes(0o755)
        found = problems(before)
        found += ["no failure"] * (not status) + ["a traceback"] * ("Traceback" in said)
        if "stop" not in fault and not ("Cannot write" in said and len(said.splitlines()) == 1):
            found.append("not one message")
        if fault.get("stop") == (signal.SIGKILL, moments[len(moments) // 2]):
            found += ["the next run failed"] * bool(launch(line)[0]) + problems(whole)
            found += [f"left {path}" for path in OUT.rglob(".?*.partial")]
        yield fault or "read-only", found, said


if __name__ == "__main__":
    for name in landgauge.__all__:
        getattr(landgauge, name)
    for name in ("timm", "torch.onnx", "torch._dynamo", "onnxscript"):
        importlib.import_module(name)
    with TemporaryDirectory() as scratch, closing(Host()) as host, closing(Catalogue(host)) as catalogue:
        for number in range(3):
            catalogue.add(f"scene{number}", dict.fromkeys(("red", "nir", "scl"), (STORED / "scene.tif").read_bytes()))
        with chdir(shutil.copytree(STORED, Path(scratch, "Forêt [1] é"))):
            add_plots_and_parcels(Path())
            plan = 'seeds = [0, 1]\nsteps = 1\n[tasks.A]\ntask = "task"\n[models.B]\nbackbone = "conv"\n'
            Path("plan.toml").write_text(plan)
            launch("map scene.tif --height heights.tif -o map.tif")
            failed = False
            for name in sys.argv[1:] or COMMANDS:
                results = list(examine(COMMANDS[name][0].format(url=catalogue.root), COMMANDS[name][1]))
                print(f"{name}: {sum(not found for _, found, _ in results)} of {len(results)} passed", flush=True)
                for fault, found, said in results:
                    if found:
                        failed = True
                        print(f"  {fault}: {'; '.join(found)}\n{said[-1200:]}", flush=True)
    sys.exit(failed)
