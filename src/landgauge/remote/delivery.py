"""What every service's download shares: the query, the plan, and fetching its scenes a few at a time.

Catalogues are asked by box and may ignore a filter, so the query tests each answer again. Each scene is put together
under a hidden name, where no search for scenes sees it.
"""

import datetime as dt
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from filelock import FileLock, Timeout
from shapely.affinity import translate
from shapely.errors import ShapelyError
from shapely.geometry import shape

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.options.per_command import DownloadOptions
from landgauge.outputs import explained
from landgauge.progress import progress_bar
from landgauge.raster.grid import LONLAT
from landgauge.remote.http import HttpClient, RemoteError, UnreachableError
from landgauge.vector.aoi import AreaOfInterest
from landgauge.vector.features import repaired, reproject
from landgauge.vector.regions import outlines, parse_regions

Box = tuple[float, float, float, float]
_WORLD = shapely.box(-180, -90, 180, 90)
_HEMISPHERES = shapely.box([-180, 0], -90, [0, 180], 90)
_MAX_BOXES = 16
_STAGING = ".partial"
_TRANSFERS = 4
_MAX_UNREACHABLE_IN_A_ROW = 20


@dataclass
class Query:
    """Which scenes are wanted."""

    period: parsing.Period | None
    area: shapely.Geometry | None
    """In degrees, cut at the antimeridian."""
    max_cloud: float | None
    limit: int | None
    unknown_cloud: set[str] = field(default_factory=set)
    """The scenes that were left out for stating no cloud cover."""

    @classmethod
    def from_options(cls, options: DownloadOptions) -> Query:
        """Check the options that narrow a search, and return their query."""
        if all(option is None for option in (options.dates, options.aoi, options.region, options.limit)):
            raise LandgaugeError("Nothing narrows the search. Pass --aoi, --region, --dates or --limit.")
        areas = []
        if options.aoi is not None:
            areas.append(_in_degrees(AreaOfInterest.parse(options.aoi)))
        if options.region is not None:
            areas.append(shapely.union_all([outlines()[code] for code in parse_regions(options.region)]))
        area = shapely.intersection_all(areas) if areas else None
        if area is not None and not area.area:
            raise LandgaugeError("--aoi lies outside --region. Pass one of them.")
        shapely.prepare(area)
        max_cloud = options.max_cloud if options.max_cloud < 100 else None
        return cls(parsing.period(options.dates), area, max_cloud, options.limit)

    @property
    def boxes(self) -> Sequence[Box | None]:
        """The boxes to ask for, as west, south, east, north. None crosses the antimeridian, which servers get wrong."""
        if self.area is None:
            return [None]
        parts = shapely.get_parts(shapely.union_all(shapely.envelope(shapely.get_parts(self.area))))
        if len(parts) > _MAX_BOXES:
            parts = shapely.intersection(self.area, _HEMISPHERES)
        return [part.bounds for part in parts if part.area]

    def keeps(self, scene: str, day: dt.date | None, cloud: Any, footprint: Any) -> bool:
        """Say whether a scene matches. Where its day or its GeoJSON footprint is unknown, the catalogue is trusted."""
        if (self.period and day and not self.period[0] <= day <= self.period[1]) or not self._touches(footprint):
            return False
        if self.max_cloud is None:
            return True
        with suppress(TypeError, ValueError):
            if float(cloud) >= 0:
                return float(cloud) < self.max_cloud
        self.unknown_cloud.add(scene)
        return False

    def _touches(self, footprint: Any) -> bool:
        with suppress(ShapelyError, LookupError, TypeError, ValueError, AttributeError):
            parts = shapely.get_parts(shape(footprint))
            if self.area is not None and len(parts):
                # Corners can be listed in an order that crosses itself.
                return any(self.area.intersects(_wrapped(_unwrapped(part).convex_hull)) for part in parts)
        return True


def _in_degrees(area: AreaOfInterest) -> shapely.Geometry:
    if area.crs is None:
        raise LandgaugeError(f"--aoi ({area.name}) is not in degrees. Give west,south,east,north, longitude first.")
    parts = shapely.get_parts(reproject(area.shapes, area.crs, LONLAT))
    if not area.crs.is_geographic:
        parts = repaired(np.array([_unwrapped(part) for part in parts]))
    return _wrapped(shapely.union_all(parts))


def _unwrapped(part: shapely.Geometry) -> shapely.Geometry:
    """Continue a small shape past 180 degrees, where it jumped from 180 to -180."""
    west, _, east, _ = part.bounds
    if not east - west > 180:
        return part
    moved = shapely.transform(part, lambda points: points + (points[:, :1] < 0) * (360, 0))
    return moved if 0 < moved.bounds[2] - moved.bounds[0] < 90 else part


def _wrapped(area: shapely.Geometry) -> shapely.Geometry:
    """Cut an area at the antimeridian, and move its parts into -180 to 180 degrees."""
    if _WORLD.covers(area):
        return area
    return shapely.union_all([translate(area, shift) & _WORLD for shift in (-360, 0, 360)])


class DownloadJob(NamedTuple):
    """The download of one scene."""

    scene: str
    work: Callable[[Path], int] | RemoteError
    """Puts the scene in place by way of a folder of its own, and gives its bytes; or why it cannot be had."""


@dataclass
class DownloadPlan:
    """What a search found, and how to get what the folder lacks."""

    scenes: list[str]
    missing: list[str]
    measure: Callable[[], int | None]
    """The bytes still to fetch."""
    jobs: Iterable[Sequence[DownloadJob]]
    """In batches, each made only when the one before is done."""
    notes: list[str]


@dataclass
class Delivery:
    """What a download fetched, and why each failed scene did."""

    done: int = 0
    bytes: int = 0
    failed: dict[str, str] = field(default_factory=dict)


def deliver(client: HttpClient, plan: DownloadPlan, folder: Path) -> Delivery:
    """Run a plan's jobs. A failed scene does not stop the others, unless the service seems to be down."""

    def run_job(job: DownloadJob) -> tuple[str, int | RemoteError]:
        if isinstance(job.work, RemoteError):
            return job.scene, job.work
        staging = folder / _STAGING / job.scene
        try:
            with explained(folder):
                staging.mkdir(exist_ok=True)
                size = job.work(staging)
        except RemoteError as error:
            return job.scene, error
        shutil.rmtree(staging, ignore_errors=True)
        return job.scene, size

    delivery = Delivery()
    in_a_row = 0
    with _lock_folder(folder), progress_bar("Downloading") as report:
        for batch in plan.jobs:
            with in_parallel(client, run_job, batch) as outcomes:
                for scene, outcome in outcomes:
                    if isinstance(outcome, int):
                        delivery.done += 1
                        delivery.bytes += outcome
                        in_a_row = 0
                    else:
                        delivery.failed[scene] = outcome.message
                        if isinstance(outcome, UnreachableError):
                            in_a_row += 1
                        if in_a_row == _MAX_UNREACHABLE_IN_A_ROW:
                            raise LandgaugeError(
                                f"Stopped after {in_a_row} scenes in a row failed. The last: {outcome.message}"
                            )
                    report((delivery.done + len(delivery.failed)) / len(plan.missing))
    return delivery


@contextmanager
def in_parallel[Item, Result](
    client: HttpClient, work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Iterator[Result]]:
    """Yield the results of `work`, run on threads. An interruption breaks off running work, which can take an hour."""
    pool = ThreadPoolExecutor(_TRANSFERS)
    try:
        yield pool.map(work, items)
    except BaseException:
        client.stop()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _STAGING / ".lock", timeout=0)
    with explained(folder):
        (folder / _STAGING).mkdir(parents=True, exist_ok=True)
        probe = folder / f".{os.urandom(4).hex()}"  # the hidden folder proves nothing: an earlier run may have made it
        probe.touch()
        probe.unlink()
        try:
            lock.acquire()
        except Timeout:
            raise LandgaugeError(f"Another download is writing to {folder}. Wait for it, or use another -o.") from None
    try:
        yield
    finally:
        lock.release()
