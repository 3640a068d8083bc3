"""One run of ingest: every scene that the paths hold is added or removed, and then the catalog is written."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from landgauge.archive.description import read_description
from landgauge.archive.ingestion import Ingestion, Outcome, SentScene
from landgauge.archive.ledger import Entry
from landgauge.archive.repair import repair
from landgauge.errors import LandgaugeError
from landgauge.outputs.watch import watching_inputs
from landgauge.progress import progress_bar
from landgauge.raster.cluster import placed
from landgauge.raster.file import reading
from landgauge.raster.loop import run_blocks
from landgauge.sensors.batch import Batch
from landgauge.sensors.opening import require_one_day
from landgauge.sensors.scene import Scene


def ingest_all(job: Ingestion, paths: Sequence[Path], scheduler: str | None = None) -> Outcome:
    """Here, one scene at a time on every core; on a cluster, one scene on each worker's thread."""
    with reading(), watching_inputs():  # a scene that changes fails by itself, and not the command around it
        batch = Batch(paths)
    require_one_day(batch.opened, job.overrides, paths[0])
    outcome = Outcome(failures=batch.failures)
    sources = deque[Path | Scene | SentScene](_for_workers(batch.opened, outcome) if scheduler else batch.opened)
    sources += [path.absolute() for path in dict.fromkeys(batch.packed)]
    total = len(sources)
    with (
        placed(replace(job, threads=1) if scheduler else job, scheduler) as where,
        job.store.run(),
        progress_bar("Ingesting") as bar,
    ):
        outcome.notes += repair(job.store)
        # The first scene sets the archive's bands, so it never races the others.
        while sources and not (scheduler and read_description(job.store.root)):
            outcome.add(where.work(sources.popleft()))
            bar(1 - len(sources) / total)
        for done, found in enumerate(run_blocks(where.work, sources, threads=where.threads), 1):
            outcome.add(found)
            bar(1 - (len(sources) - done) / total)
    return outcome


def _for_workers(scenes: Sequence[Scene], outcome: Outcome) -> list[SentScene]:
    sent = []
    with reading():
        for scene in scenes:
            try:
                sent.append(SentScene.of(scene))
            except LandgaugeError as error:
                outcome.failures.append(str(error))
    return sent


def remove_all(job: Ingestion, paths: Sequence[Path]) -> Outcome:
    """Remove the scenes that came from these files or folders, which need not exist, or that have these names."""
    outcome = Outcome()
    with reading(), job.store.run():
        outcome.notes += repair(job.store)
        days: dict[str, set[Path]] = {}
        real_paths = {path: Path(os.path.realpath(path)) for path in paths}

        def naming(entry: Entry) -> set[Path]:
            origins = [Path(os.path.realpath(origin)) for origin in (entry.source, entry.file) if origin]
            holders = {holder for origin in origins for holder in (origin, *origin.parents)}
            return {
                path
                for path, real in real_paths.items()
                if str(path) == entry.name or real in holders or any(origin.full_match(real) for origin in origins)
            }

        for name in job.store.day_names():
            with job.store.day(name) as day:
                days[name] = {path for entry in day.entries for path in naming(entry)}
        found = set[Path]().union(*days.values())
        if unknown := [path for path in paths if path not in found]:
            raise LandgaugeError(
                f"{job.store.root} holds no scene from {unknown[0]}. Give the path that it was ingested from, or its "
                "name in the catalog's `scenes`."
            )
        for name in filter(days.get, days):
            with job.store.day(name) as day, watching_inputs():
                outcome.add(job.remove(day, [entry for entry in day.entries if naming(entry)]))
    return outcome


def repair_all(job: Ingestion) -> Outcome:
    """Rebuild the catalog from the patches, whether or not it seems current."""
    with job.store.run():
        return Outcome(notes=repair(job.store, always=True))
