"""Pretraining and fine-tuning on the real data sets, for three seeds. Two runs go at once, each on one core.

python -m benchmarks.series [jiamusi cdl taizhou ankara aviris]
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import landgauge
from benchmarks import real_tasks
from benchmarks.forest import forest_scores
from benchmarks.measure import WORK

SEEDS, MODELS = (0, 1, 2), WORK / "series"
Rows = Iterator[tuple[str, dict[str, Any]]]


def pretrained(folder: Path, name: str, **options: Any) -> tuple[Path, dict[str, Any]]:
    path, task = MODELS / f"{name}.safetensors", folder / "task"
    result = landgauge.pretrain(folder / "archive", path, exclude=task, overwrite=True, **options)
    (scores,) = landgauge.evaluate(path, task=task)["metrics"].values()
    return path, {"test": scores["ratio"], "seconds": result["seconds"], "loading": result["loading_share"]}


def tuned(folder: Path, name: str, key: str, scored_frames: int | None = None, **options: Any) -> dict[str, Any]:
    path, task = MODELS / f"{name}.safetensors", folder / "task"
    result = landgauge.train(task=task, output=path, overwrite=True, **options)
    val, test = landgauge.evaluate(path, task=task, split="val,test", frames=scored_frames)["metrics"].values()
    return {"val": val[key], "test": test[key], "seconds": result["seconds"], "loading": result["loading_share"]}


def jiamusi(seed: int) -> Rows:
    """Trained on 8 random dates of the 24, and scored on all of them, as the forest is."""
    folder = real_tasks.jiamusi()
    first, scores = pretrained(folder, f"jiamusi-one-{seed}", backbone="conv", steps=150, seed=seed)
    yield "reconstruction", scores
    second, scores = pretrained(folder, f"jiamusi-two-{seed}", stage="temporal", encoder=first, steps=400, seed=seed)
    yield "next frame", scores
    settings = {
        "one frame": {"temporal": "max", "frames": 1},
        "max": {"temporal": "max", "scored_frames": 24},
        "attention": {"temporal": "attention", "scored_frames": 24},
        "pretrained": {"encoder": second, "temporal": "pretrained", "scored_frames": 24},
        "random": {"encoder": second, "temporal": "random", "scored_frames": 24},
    }
    for name, options in settings.items():
        yield name, tuned(folder, f"jiamusi-{name}-{seed}", "miou", steps=1500, seed=seed, **options)


def cdl(seed: int) -> Rows:
    yield "default", tuned(real_tasks.landsat_cdl(), f"cdl-{seed}", "miou", steps=1500, seed=seed)


def taizhou(seed: int) -> Rows:
    yield "default", tuned(real_tasks.taizhou(), f"taizhou-{seed}", "f1", steps=600, seed=seed)


def ankara(seed: int) -> Rows:
    folder, pines = real_tasks.ankara(), real_tasks.indian_pines()
    encoders = {}
    for backbone in ("spectralvit", "spectralvit:patch=2", "lessvit"):
        name = f"ankara-{backbone.replace(':patch=', '')}-{seed}"
        if seed == SEEDS[0]:
            yield f"{backbone}, untrained", pretrained(folder, name, backbone=backbone, steps=1, seed=seed)[1]
        encoders[backbone], scores = pretrained(folder, name, backbone=backbone, steps=300, seed=seed)
        yield f"{backbone}, reconstruction", scores
    for start, options in (
        ("scratch", {"backbone": "spectralvit"}),
        ("pretrained", {"encoder": encoders["spectralvit"]}),
    ):
        yield f"mAP, {start}", tuned(folder, f"ankara-{start}-{seed}", "map", steps=150, seed=seed, **options)
    for start, options in (("scratch", {"backbone": "lessvit"}), ("pretrained", {"encoder": encoders["lessvit"]})):
        yield f"AVIRIS, {start}", tuned(pines, f"pines-{start}-{seed}", "miou", steps=250, seed=seed, **options)


def aviris(seed: int) -> Rows:
    """The same transfer with the default backbone."""
    encoder, _ = pretrained(real_tasks.ankara(), f"ankara-conv-{seed}", backbone="conv", steps=150, seed=seed)
    for start, options in (("scratch", {}), ("pretrained", {"encoder": encoder})):
        yield (
            start,
            tuned(real_tasks.indian_pines(), f"pines-conv-{start}-{seed}", "miou", steps=250, seed=seed, **options),
        )


SETS = {each.__name__: each for each in (jiamusi, cdl, taizhou, ankara, aviris)}
FORESTS = {"jiamusi": real_tasks.jiamusi, "cdl": real_tasks.landsat_cdl, "taizhou": real_tasks.taizhou}
FORESTS["aviris"] = real_tasks.indian_pines


def forests(name: str) -> Rows:
    task = landgauge.Task(FORESTS[name]() / "task")
    for label, balanced in (("forest", False), ("forest, classes balanced", True)):
        yield label, {"test": forest_scores(task, "test", balanced=balanced)["f1" if name == "taizhou" else "miou"]}


def rows_of(job: tuple[str, int | None]) -> list[tuple[str, dict[str, Any]]]:
    name, seed = job
    rows = []
    for label, scores in forests(name) if seed is None else SETS[name](seed):
        print(name, seed, label, json.dumps(scores), file=sys.stderr, flush=True)
        rows.append((f"{name}: {label}", scores))
    return rows


if __name__ == "__main__":
    for make in (*FORESTS.values(), real_tasks.ankara, real_tasks.indian_pines):
        make()
    names = sys.argv[1:] or list(SETS)
    jobs = [(name, seed) for name in names for seed in (*SEEDS, *[None] * (name in FORESTS))]
    os.environ["OMP_NUM_THREADS"] = "1"
    table = defaultdict(lambda: defaultdict(list))
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for label, scores in (row for rows in pool.map(rows_of, jobs) for row in rows):
            for key, value in scores.items():
                table[label][key].append(f"{value:.3f}")
    for label, columns in table.items():
        print(label, *(f"{key} {', '.join(values)}" for key, values in columns.items()), sep=" | ")
