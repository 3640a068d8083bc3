"""The key under which a run is filed: a hash of the code, the settings and the contents of the data."""

import ast
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.experiments.plan import HEIGHT_DATA
from landgauge.experiments.trials import Trial
from landgauge.models.encoders import ENTRY_POINT_GROUP
from landgauge.models.fusion import FUSION_ENTRY_POINT_GROUP
from landgauge.models.spec import checksum, read_spec
from landgauge.outputs import explained, write_whole
from landgauge.raster.file import reading
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.tasks.task import Task


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a file's lock, so that shards which share a folder take turns at it."""
    with ExitStack() as stack:
        with explained(path):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def digest(*values: object) -> str:
    """Return a hash of values that can be written as JSON."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def trial_keys(trials: Iterable[Trial], ledger: Path) -> dict[Trial, str]:
    """Return each trial's key. No name or place counts, so data can be moved and a plan reworded.

    `ledger` keeps the hashes of files, so that shards and later runs need not read them again.
    """
    with locked(ledger), reading():
        hashes = _FileHashes(ledger)
        code = code_key(hashes)
        keys = {trial: digest(code, _plug_ins(trial, hashes), hashes.of_settings(trial)) for trial in trials}
        write_whole(ledger, json.dumps(hashes.known).encode())
    return keys


def code_key(hashes: _FileHashes) -> str:
    """Return a hash of landgauge's code and of the versions of torch and timm."""
    return digest(hashes.of_code(Path(landgauge.__file__).parent), version("torch"), version("timm"))


def _code_hash(path: Path) -> str:
    """Hash a module's syntax tree, so that comments, docstrings and layout do not count."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError, ValueError:  # a compiled module, or a file that is never imported
        return checksum(path)
    return digest(ast.dump(_WithoutDocstrings().visit(tree)))


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _plug_ins(trial: Trial, hashes: _FileHashes) -> list[object]:
    """Return the code of a trial's plug-ins as well as their version, which nobody raises while they experiment."""
    settings = trial.settings
    found: list[object] = []
    backbone = read_spec(settings["encoder"], "temporal").encoder.name if "encoder" in settings else None
    backbone = backbone or settings.get("backbone", "").partition(":")[0].strip()
    for group, name in ((ENTRY_POINT_GROUP, backbone), (FUSION_ENTRY_POINT_GROUP, settings.get("temporal", ""))):
        for entry in entry_points(group=group, name=name):
            spec = find_spec(entry.module.partition(".")[0])
            places = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
            sources = [hashes.of_code(Path(place)) for place in places]
            found.append([entry.value, entry.dist and entry.dist.version, sources])
    return found


class _FileHashes:
    """Hashes of files. A file is read again only if its size or its times have changed."""

    def __init__(self, ledger: Path) -> None:
        self.known: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):
            self.known = json.loads(ledger.read_bytes())
        self.of_task = cache(self._of_task)
        self.of_imagery = cache(self._of_imagery)

    def of_code(self, path: Path) -> list[str]:
        """Return a hash of each module in a package, or of one module."""
        files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
        return [self._of_file(file, _code_hash) for file in files]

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
            task.archive.description.model_dump(exclude={"format_version"}),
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
        return self._of_file(path, checksum)

    def _of_file(self, path: Path, hash_of: Callable[[Path], str]) -> str:
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if self.known.get(str(path), [""])[0] != stamp:
            self.known[str(path)] = [stamp, hash_of(path)]
        return self.known[str(path)][1]
