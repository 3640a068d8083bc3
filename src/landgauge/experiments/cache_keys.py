"""MERGED: rewrite this docstring.

Shards that share a folder take turns at each file.

What a result depends on, as hashes: the code, the settings and the contents of the data.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.experiments.plan import HEIGHT_DATA, Trial
from landgauge.models.encoders.registry import ENTRY_POINT_GROUP
from landgauge.models.fusion import ENTRY_POINTS
from landgauge.models.spec import checksum, read_temporal_spec
from landgauge.outputs import explained, write_whole
from landgauge.raster.file import reading
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.tasks.task import Task


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with ExitStack() as held:
        with explained(path):
            held.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def trial_keys(trials: Iterable[Trial], ledger: Path) -> dict[Trial, str]:
    """No name or place counts, so data can be moved and a plan reworded. Shards take turns, and share one reading."""
    with locked(ledger), reading():
        contents = _Contents(ledger)
        keys = {trial: digest(code_key(), _plug_ins(trial), contents.of_settings(trial)) for trial in trials}
        write_whole(ledger, json.dumps(contents.known).encode())
    return keys


@cache
def code_key() -> str:
    return digest(_source(Path(landgauge.__file__).parent), version("torch"), version("timm"))


def _source(path: Path) -> list[str]:
    return [checksum(file) for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]


def _plug_ins(trial: Trial) -> list[object]:
    """Their source as well as their version, which nobody raises while they experiment."""
    settings, found = trial.settings, list[object]()
    backbone = read_temporal_spec(settings["encoder"]).encoder.name if "encoder" in settings else None
    backbone = backbone or settings.get("backbone", "").partition(":")[0].strip()
    for group, name in ((ENTRY_POINT_GROUP, backbone), (ENTRY_POINTS, settings.get("temporal", ""))):
        for entry in entry_points(group=group, name=name):
            spec = find_spec(entry.module.partition(".")[0])
            places = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
            found.append([entry.value, entry.dist and entry.dist.version, [_source(Path(each)) for each in places]])
    return found


class _Contents:
    """A file is read again only if its size or its times have changed."""

    def __init__(self, ledger: Path) -> None:
        self.known: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):
            self.known = json.loads(ledger.read_bytes())
        self.of_task, self.of_imagery = cache(self._of_task), cache(self._of_imagery)

    def of_settings(self, trial: Trial) -> dict[str, object]:
        settings = {key: value for key, value in trial.settings.items() if key not in ("task", "archive")}
        for key, value in settings.items():
            paths = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Path)]
            if paths:
                settings[key] = list(map(self.of_imagery if key in (*HEIGHT_DATA, "mask") else self._of_path, paths))
        return settings | {"task": trial.task and self.of_task(trial.task)}

    def _of_task(self, task: Task) -> str:
        samples = [sample for split in task.splits for sample in task.samples(split)]
        files = {task.archive.root / path for sample in samples for path in sample.paths}
        labels = {task.folder / sample.label_path for sample in samples if sample.label_path}
        return digest(
            task.description.model_dump(exclude={"archive"}),
            task.archive.description.model_dump(),
            samples,
            *([self._of_path(file) for file in sorted(each)] for each in (files, labels)),
        )

    def _of_imagery(self, path: Path) -> str:
        """With the files that it points to. Names count here, since a date or a band may be read from one."""
        files = {path}
        with suppress(LandgaugeError):
            files |= {file for scene in open_scenes(path, Overrides()) for file in scene.paths}
        return digest([(file.name, self._of_path(file)) for file in sorted(files)])

    def _of_path(self, path: Path) -> str:
        if not path.is_file():  # a folder, or the authors' template for one file a band
            inside = path.rglob("*") if path.is_dir() else path.parent.glob(path.name.replace("{BAND}", "*"))
            return digest([(file.name, self._of_path(file)) for file in sorted(inside) if file.is_file()])
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if self.known.get(str(path), [""])[0] != stamp:
            self.known[str(path)] = [stamp, checksum(path)]
        return self.known[str(path)][1]
