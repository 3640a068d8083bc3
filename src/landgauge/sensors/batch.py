"""Finding the scenes of a long job, in which one bad scene must not stop the others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from landgauge.errors import LandgaugeError
from landgauge.sensors.archives import is_archive
from landgauge.sensors.folders import File, Folder
from landgauge.sensors.scene import Scene
from landgauge.sensors.search import Finds, Search, without_twins


class Batch(Search):
    """Zips and tars are left unopened, since a mission has thousands and most may be done already."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        self.packed = [path for path in paths if not path.is_dir() and is_archive(path.name)]
        self.failures: list[str] = []
        loose = self.locate([path for path in paths if path.is_dir() or not is_archive(path.name)])
        scenes: dict[str, Scene] = {}
        for place in loose:
            self._known = len(self.packed) + len(self.failures)
            with self._noting_failure():
                scenes |= {scene.bands[0].file.uri: scene for scene in self.scenes(place)}
        self.opened = self.with_notes(without_twins(list(scenes.values())))
        if not self.opened:
            self.failures += self.left_out

    def _opened(self, open_one: Callable[[Any], Scene | None], found: Sequence[Any]) -> list[Scene]:
        scenes = []
        for each in found:
            with self._noting_failure():
                scenes += super()._opened(open_one, [each])
        return scenes

    def _enter_archive(self, file: File, depth: int, finds: Finds) -> None:
        self.packed.append(file.path)

    def _accounts_for(self, folder: Folder) -> bool:
        return len(self.packed) + len(self.failures) > self._known

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except LandgaugeError as error:
            self.failures.append(str(error))
