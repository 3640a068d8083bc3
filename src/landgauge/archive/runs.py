"""One run of ingest: every scene that the paths hold, then the catalog."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from landgauge.archive.description import read_description
from landgauge.archive.ingestion import Ingestion, Outcome
from landgauge.progress import progress_bar
from landgauge.raster.cluster import placed
from landgauge.raster.file import reading
from landgauge.raster.loop import run_blocks
from landgauge.sensors.batch import Batch
from landgauge.sensors.opening import require_one_day
from landgauge.sensors.scene import Scene


def ingest_all(job: Ingestion, paths: Sequence[Path], scheduler: str | None = None) -> Outcome:
    """Here, one scene at a time on every core; on a cluster, one scene on each worker's thread."""
    with reading():
        batch = Batch(paths)
    require_one_day(batch.opened, job.overrides, paths[0])
    outcome = Outcome(failures=batch.failures)
    sources = deque[Path | Scene]([*batch.opened, *(path.absolute() for path in dict.fromkeys(batch.packed))])
    total = len(sources)
    with (
        placed(replace(job, threads=1) if scheduler else job, scheduler) as where,
        job.store.run(),
        progress_bar("Ingesting") as bar,
    ):
        # The first scene sets the archive's bands, so it never races the others.
        while sources and not (scheduler and read_description(job.store.root)):
            outcome.add(where.work(sources.popleft()))
            bar(1 - len(sources) / total)
        for done, found in enumerate(run_blocks(where.work, sources, threads=where.threads), 1):
            outcome.add(found)
            bar(1 - (len(sources) - done) / total)
    return outcome
