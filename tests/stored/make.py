"""Write one of everything that landgauge stores, from simulated land: python -m tests.stored.make FOLDER.

Run it once for each new format version. The folders of released versions are never written again.
"""

import datetime as dt
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import landgauge
from landgauge.archive.store import digest
from landgauge.simulation.landscape import save_heights, save_image, simulate
from landgauge.simulation.time_series import SimulatedLand
from tests.rasters import placed, write, write_scene

folder, nanometres, grid = Path(sys.argv[1]), np.array([490, 560, 665, 840]), placed(30, 480_000, 4_800_000)
folder.mkdir()
landscape, land = simulate(128, seed=1), SimulatedLand.simulate((64, 64), seed=2)
save_image(landscape, folder / "scene.tif")
save_heights(landscape, folder / "heights.tif")
landgauge.train(
    image=folder / "scene.tif",
    height=folder / "heights.tif",
    output=folder / "height.safetensors",
    backbone="compact",
    steps=120,
    batch_size=2,
)

(folder / "scenes").mkdir()
for day in (dt.date(2004, month, 10) for month in (5, 7, 9)):
    numbers = (land.reflectance(day, nanometres) * 1e4).clip(1).astype("uint16")
    write_scene(folder / f"scenes/{day}.tif", numbers, transform=grid, compress="deflate")
write(folder / "cover_2004.tif", land.cover(2004), transform=grid, compress="deflate")
landgauge.ingest(folder / "scenes", folder / "archive", size=16)
landgauge.task(folder / "archive", folder / "cover_2004.tif", folder / "task", horizon="short", buffer=0)
with TemporaryDirectory() as scratch:
    landgauge.pretrain(folder / "archive", first := Path(scratch, "first.safetensors"), steps=5)
    landgauge.pretrain(folder / "archive", folder / "encoder.safetensors", stage="temporal", encoder=first, steps=5)
(folder / "encoder.png").unlink()
landgauge.train(
    task=folder / "task", encoder=folder / "encoder.safetensors", output=folder / "cover.safetensors", steps=120
)
for record in folder.rglob("*.json"):  # as if it had been made elsewhere, so that nothing leans on this path
    record.write_text(record.read_text().replace(str(folder.resolve()), "/data"))
for entry in list(folder.glob("archive/.ingest/days/*/*.json")):  # each is named by the checksum of its text
    entry.rename(entry.with_stem(digest(entry.read_text())))
