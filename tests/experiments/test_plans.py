import csv
import datetime as dt
import errno
import shutil
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rasterio
from click.testing import CliRunner
from filelock import FileLock

import landgauge
from landgauge import LandgaugeError
from landgauge.cli.app import app
from landgauge.experiments import runner
from landgauge.experiments.plan import read_plan
from landgauge.experiments.trials import TASK_RATES
from landgauge.models.encoders import encoder_names
from landgauge.outputs import explained
from landgauge.simulation.time_series import SimulatedLand
from landgauge.training import trainer as loop
from tests.rasters import placed, write

ONE = '[tasks.cover]\ntask = "task"\n[models.small]\nbackbone = "conv"\n'
PLUG_IN = """
from torch import nn
from landgauge.models.encoders.base import Encoder, Tokens

class Net(Encoder):
    width, patch = 16, 4
    def __init__(self, spec):
        super().__init__(spec)
        self.embedding = nn.Conv2d(spec.bands, 16, 4, 4)
    def forward(self, image):
        grid = self.embedding(image).permute(0, 2, 3, 1)
        return Tokens(grid, grid.mean((1, 2)))

class Mean(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mixing = nn.Linear(width, width)
    def forward(self, tokens, dates):
        present = dates.present[..., None, None]
        return self.mixing((tokens * present).sum(1) / present.sum(1))
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, scenes = tmp_path_factory.mktemp("made"), tmp_path_factory.mktemp("scenes")
    land, place = SimulatedLand.simulate((64, 96), seed=0), {"transform": placed(30, 480_000, 5_400_000)}
    for month in (5, 8):
        values = land.reflectance(dt.date(2004, month, 1), [480, 560, 660, 830])
        write(scenes / f"2004-0{month}-01.tif", values, names=("blue", "green", "red", "nir"), **place)
    labels = write(folder / "cover_2004.tif", land.cover(2004)[None], **place)
    landgauge.ingest(sorted(scenes.iterdir()), folder / "archive", size=16)
    landgauge.task(folder / "archive", labels, folder / "task", horizon="short", frames=2)
    return folder


@pytest.fixture
def folder(made, tmp_path):
    return Path(shutil.copytree(made, tmp_path / "data"))


def run(folder, text, **options):
    (folder / "plan.toml").write_text(text, "utf-8")
    return landgauge.benchmark(folder / "plan.toml", folder / "out", **options)


@pytest.fixture
def calls(monkeypatch):
    """Stands in for training. A rate of 0.002 validates best and tests worst, and one of 9 diverges."""
    made, network = {"train": [], "evaluate": []}, type("Network", (), {"parameters": list})()

    def train(options):
        made["train"].append((options.learning_rate, options.seed, options.frames))
        if options.learning_rate == 9:
            raise LandgaugeError("Training diverged.")
        options.output.write_text(f"{options.learning_rate or 0} {options.seed}")
        scores = {"task": {"miou": 0.9 if options.learning_rate == 0.002 else 0.5}}
        return {"validation": scores, "backbone": "conv", "start": "scratch", "notes": []}

    def evaluate(options):
        rate, seed = map(float, options.model.read_text().split())
        made["evaluate"].append((rate, seed))
        miou = (0.3 if rate == 0.002 else 0.8) + seed / 10 - options.frames / 100
        return {"metrics": {"task": {"miou": miou}}, "splits": ["test"], "overlap": {}, "notes": []}

    monkeypatch.setattr(runner, "train_on_task", train)
    monkeypatch.setattr(runner, "evaluate_task_model", evaluate)
    monkeypatch.setattr(runner, "load_network", lambda _: (network, None))
    return made


def test_the_rate_is_chosen_on_validation_and_only_it_is_tested(folder, calls):
    result = run(folder, "seeds = [0, 1, 2]\nlearning_rate = [0.001, 0.002, 0.003]\n" + ONE)
    assert [call[:2] for call in calls["train"]] == [(0.001, 0), (0.002, 0), (0.003, 0), (0.002, 1), (0.002, 2)]
    assert calls["evaluate"] == [(0.002, 0), (0.002, 1), (0.002, 2)]
    assert "38.00 ± 10.00" in (folder / "out" / "results.md").read_text("utf-8")
    assert [row["state"] for row in result["runs"]] == ["validated", "tested", "validated", "tested", "tested"]


def test_the_paper_preset_sweeps_its_rates_and_departures_are_listed(folder, calls):
    run(folder, 'preset = "paper"\nepochs = 3\n' + ONE)
    assert [call[0] for call in calls["train"]] == TASK_RATES["paper"]
    page = (folder / "out" / "results.md").read_text("utf-8")
    assert ["epochs to 3" in page, "backbone conv is not" in page, "appendix G" in page] == [True, True, False]


def test_a_result_is_reused_until_what_it_depends_on_changes(folder, calls, monkeypatch):
    def repaint(path):
        with rasterio.open(path, "r+") as file:
            file.write(file.read()[:, ::-1])

    assert run(folder, ONE)["trained"] == 1
    folder = folder.rename(folder.with_name("moved"))
    assert run(folder, ONE.replace("small", "renamed"))["trained"] == 0
    assert run(folder, "seeds = [0, 1]\n" + ONE)["trained"] == 1
    assert run(folder, "steps = 7\n" + ONE)["trained"] == 1
    task = landgauge.Task(folder / "task")
    sample = task.samples("test")[0]
    for changed in (task.folder / sample.label_path, task.archive.root / sample.paths[0]):
        repaint(changed)
        assert run(folder, ONE)["trained"] == 1


def test_a_result_survives_a_change_of_comment_but_not_of_code(folder, calls, monkeypatch, tmp_path_factory):
    module = tmp_path_factory.mktemp("package") / "module.py"
    monkeypatch.setattr(landgauge, "__file__", str(module))
    for source, trained in [
        ("def rate():\n    return 1\n", 1),
        ('"""A module."""\n\n\ndef rate():\n    """Say it."""\n    return (1)  # why\n', 0),
        ("def rate():\n    return 2\n", 1),
    ]:
        module.write_text(source)
        assert run(folder, ONE)["trained"] == trained


def test_shards_divide_the_work_and_the_last_writes_it_all(folder, calls):
    first = run(folder, "seeds = [0, 1, 2]\nframes = [1, 2]\n" + ONE, shard="1/3")
    assert (first["trained"], len(first["unfinished"]), first["tables"].count("[1/3]")) == (2, 2, 2)
    with ThreadPoolExecutor() as pool:
        shards = ["2/3", "3/3", "3/3"]
        list(pool.map(lambda shard: landgauge.benchmark(folder / "plan.toml", folder / "out", shard=shard), shards))
    assert sorted(calls["train"]) == [(None, seed, frames) for seed in range(3) for frames in (1, 2)]
    page = (folder / "out" / "results.md").read_text("utf-8")
    assert "cover T=1 mIoU" in page and "88.00 ± 10.00 ↓" in page and "Unfinished" not in page


def test_a_failed_run_is_reported_and_the_rest_go_on(folder, calls):
    (folder / "plan.toml").write_text(ONE + 'learning_rate = 9\n[models."=SUM(A1)|<b>"]\n')
    result = CliRunner().invoke(app, ["benchmark", str(folder / "plan.toml"), "-o", str(folder / "out")])
    assert result.exit_code == 1 and "small on cover, T=2, seed 0, rate 9: Training diverged" in result.stderr
    assert r"| =SUM(A1)\|\<b> | 78.00" in result.stdout
    with (folder / "out" / "runs.csv").open() as file:
        found = [(row["model"], row["state"]) for row in csv.DictReader(file)]
    assert found == [("small", "failed"), ("'=SUM(A1)|<b>", "tested")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rte = 0.1", "models.last: There is no setting 'learning_rte'. Did you mean learning_rate"),
        ('backbone = "spectralvt"', "Try spectralvit"),
        ('backbone = "spectralvit:dept=1"', "no such option"),
        ('backbone = "satmae-nano"', "weights"),
        ('temporal = ["max", "atention"]', "Did you mean attention"),
        ('temporal = "pretrained"', "--stage temporal"),
        ('archive = "archiv"', r"Did you mean .*archive\?"),
        ('weights = "weights/absent.safetensors"', "does not exist"),
        ('tasks = ["Cover"]', "Did you mean cover"),
        ('split = "tset"', "Did you mean test"),
        ('height_unit = "cm"', "no meaning"),
        ('steps = "many"', "valid integer"),
        ("steps = 0", "above 0"),
        ("frames = [4, 9]", "equal to 8"),
        ("seeds = [1, 1]", "only once"),
        pytest.param(f"seeds = {list(range(2000))}", "past 2000 runs", id="too many"),
        pytest.param(f"seeds = {list(range(50_000))}", "50000 values", id="far too many"),
        ("steps 3", "not TOML"),
        ("batch_size = 1025", "up to 1,024"),
    ],
)
def test_a_mistake_stops_the_plan_before_any_run(folder, calls, line, message):
    with pytest.raises(LandgaugeError, match=f"plan.toml.*{message}"):
        run(folder, f"{ONE}[models.last]\n{line}\n")
    assert not calls["train"] and not (folder / "out").exists()


def test_a_huge_grid_is_refused_before_any_network_is_built(folder, monkeypatch):
    monkeypatch.delattr("landgauge.experiments.trials.build_encoder")
    tasks = "".join(f'[tasks.t{n}]\ntask = "task"\n' for n in range(50))
    with pytest.raises(LandgaugeError, match="past 2000 runs"):
        run(folder, tasks + "".join(f'[models.m{n}]\nbackbone = "conv:width={n + 1}"\n' for n in range(41)))


def test_a_full_disk_stops_the_plan_at_once(folder, calls, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def train(options):
        calls["train"].append(options.output)
        with explained(options.output):
            full()

    monkeypatch.setattr(runner, "train_on_task", train)
    with pytest.raises(LandgaugeError, match=r"Cannot write .*safetensors: No space left on device\. Free"):
        run(folder, "seeds = [0, 1]\n" + ONE)
    assert len(calls["train"]) == 1
    monkeypatch.setattr(FileLock, "acquire", full)
    with pytest.raises(LandgaugeError, match="No space left on device"):
        run(folder, ONE)


@pytest.mark.parametrize("shard", ["0/2", "3/2", "half"])
def test_a_shard_is_counted_from_one(tmp_path, shard):
    with pytest.raises(LandgaugeError, match="I from 1 to N"):
        run(tmp_path, ONE, shard=shard)


def test_a_backbone_and_a_temporal_module_plug_in(folder, monkeypatch):
    (package := folder / "mine-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    entries = "[landgauge.backbones]\nmynet = mine:Net\n[landgauge.temporal]\nmean = mine:Mean\n"
    (package / "entry_points.txt").write_text(entries)
    (folder / "mine.py").write_text(PLUG_IN)
    monkeypatch.syspath_prepend(folder)
    plan = 'steps = 1\nbatch_size = 2\ntemporal = "mean"\n' + ONE.replace("conv", "mynet")
    result = run(folder, plan)
    assert not result["failed"]
    model = folder / "out" / result["runs"][0]["file"]
    assert isinstance(runner.load_network(model)[0].temporal, sys.modules["mine"].Mean)
    assert result["results"][0]["mean"] == landgauge.evaluate(model, task=folder / "task")["metrics"]["task"]["miou"]
    assert run(folder, plan)["trained"] == 0
    (folder / "mine.py").write_text(PLUG_IN + "EDITED = True\n")
    assert run(folder, plan)["trained"] == 1
    del sys.modules["mine"]


def test_an_interrupted_training_continues(folder, monkeypatch):
    step, begun = loop.Trainer._step, []

    def interrupted_once(trainer, *arguments):
        begun.append(trainer.progress.step)
        if len(begun) == 2:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Trainer, "_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run(folder, ONE + "steps = 2\n")
    assert run(folder, ONE + "steps = 2\n")["results"] and begun == [0, 1, 1]


def test_heights_are_compared_too(site, tmp_path):
    data = {"image": "scene", "height": "west", "test_image": "scene", "test_height": "east"}
    plan = "seeds = [0, 1]\n[tasks.forest]\n" + "".join(f"{key} = '{site / name}.tif'\n" for key, name in data.items())
    result = run(tmp_path, plan + '[models.encoder]\nbackbone = "conv"\nsteps = 1\nbatch_size = 2\n')
    assert [row["weights"] for row in result["runs"]] == ["scratch"] * 2
    assert [row["metric"] for row in result["results"]] == ["mae", "parameters", "seconds"]
    last = landgauge.evaluate(
        tmp_path / "out" / result["runs"][1]["file"], image=site / "scene.tif", height=site / "east.tif"
    )
    errors = [result["runs"][0]["mae"], last["metrics"]["height"]["mae"]]
    assert result["results"][0]["sd"] == pytest.approx(statistics.stdev(errors))


@pytest.mark.parametrize(("table", "tasks", "models"), [(3, 6, 8), (4, 5, 1), (5, 4, 7), (6, 3, 6)])
def test_the_shipped_plans_parse(table, tasks, models):
    plan = read_plan(Path(__file__).parents[2] / "plans" / f"table{table}.toml")
    assert (len(plan.tasks), len(plan.models), plan.shared["preset"]) == (tasks, models, "paper")
    assert {each["backbone"] for each in plan.models.values() if "backbone" in each} <= set(encoder_names())
