"""One scene's patches, merged with what other scenes saw of the same cells on that day, and written aside."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rasterio.env import ensure_env

from landgauge.archive import catalog
from landgauge.archive.cells import Cell
from landgauge.archive.cutting import Cut, Cutter
from landgauge.archive.description import ArchiveDescription
from landgauge.archive.patches import Patch, read_patch, write_patch
from landgauge.archive.store import Day
from landgauge.raster.file import reading
from landgauge.raster.grid import Grid
from landgauge.raster.loop import run_blocks
from landgauge.vector.regions import regions_at

Row = dict[str, Any]
_BATCH_VALUES = 800_000_000  # a swath fills about a quarter of its cells, so some 400 MB are held at once
_MOST_BATCH_CELLS = 4096


class Contributor(NamedTuple):
    name: str
    identity: str
    cutter: Cutter

    def patch(self, cut: Cut | None) -> Patch | None:
        patch = cut() if cut else None
        return patch and replace(patch, scenes=((self.name, self.identity),))


@dataclass(frozen=True)
class Staging:
    own: Contributor
    others: Sequence[Contributor]
    outdated: Collection[str]
    """The identities of what was ingested earlier from this scene's path."""
    day: Day
    description: ArchiveDescription

    def rows(self, covering: Grid) -> list[Row]:
        """Write the patches of these cells, and give their rows of the catalog."""
        cutter = self.own.cutter
        cells = cutter.in_order(cutter.cells.within(covering, cutter.epsg))
        step = min(max(_BATCH_VALUES // cutter.cell_values, 1), _MOST_BATCH_CELLS)
        with reading(cutter.cache_bytes(cells[0])):
            return [row for first in range(0, len(cells), step) for row in self._batch(cells[first : first + step])]

    def _batch(self, cells: Sequence[Cell]) -> list[Row]:
        cutter, least, date = self.own.cutter, 1 - self.description.max_nodata, self.day.date
        lons, lats = cutter.cells.centres(*np.array(cells).T)
        rows = [
            {"uid": cell.uid, "date": date, "path": catalog.patch_path(region, cell, date), "region": region}
            | {**cell._asdict(), "lon": lon, "lat": lat}
            for cell, region, lon, lat in zip(cells, regions_at(lons, lats).tolist(), lons, lats, strict=True)
        ]
        shared = [
            any(other.cutter.reaches(cell) for other in self.others) or (self.day.root / row["path"]).exists()
            for cell, row in zip(cells, rows, strict=True)
        ]
        cuts = cutter.cuts(cells, [0 if is_shared else least for is_shared in shared])
        touched = [position for position, cut in enumerate(cuts) if cut]
        further = [other.cutter.cuts([cells[at] for at in touched], [0] * len(touched)) for other in self.others]

        def work(turn: int) -> Row | None:
            at = touched[turn]
            if (patch := self.own.patch(cuts[at])) is None:
                return None
            row = rows[at]
            if shared[at]:
                parts = [other.patch(their[turn]) for their, other in zip(further, self.others, strict=True)]
                patch = self._merged([patch, *filter(None, parts)], self.day.root / row["path"])
            if (valid := patch.valid.mean()) < least - 1e-9:
                return None
            write_patch(self.day.staged(row["path"]), patch, cells[at], date, self.description)
            return row | {"valid": valid, "scenes": list(dict.fromkeys(name for name, _ in patch.scenes))}

        turns = range(len(touched))
        # The time for a small patch goes on Python, where threads only get in each other's way.
        done = map(work, turns) if cutter.is_small else run_blocks(ensure_env(work), turns, threads=cutter.threads)
        return list(filter(None, done))

    def _merged(self, parts: list[Patch], path: Path) -> Patch:
        """In the order of the scenes' names, not of their arrival.

        A stored patch that cannot be remade comes first, unless this scene is a new version of one in it.
        """
        parts.sort(key=lambda part: part.scenes)
        if path.exists() and (lost := set((stored := read_patch(path)).scenes) - {part.scenes[0] for part in parts}):
            is_revised = any(name == self.own.name and identity in self.outdated for name, identity in lost)
            parts.insert(len(parts) if is_revised else 0, stored)
        return reduce(Patch.filled_from, parts)
