"""Wall time, CPU time and peak memory of whole processes."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

WORK = Path(__file__).parent / "work"
LANDGAUGE = [sys.executable, "-m", "landgauge"]
Command = Sequence[object]


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float = 0.0


def run(*commands: Command, env: Mapping[str, str] | None = None) -> Cost:
    """The commands one after another. GNU time reports each peak, which a forked Python would inflate."""
    started = time.perf_counter()
    peak = cpu_seconds = 0.0
    for command in commands:
        timed = ["/usr/bin/time", "--format=%U %S %M", *map(str, command)]
        done = subprocess.run(timed, capture_output=True, text=True, env=os.environ | dict(env or {}))
        if done.returncode:
            sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        user, system, kilobytes = map(float, done.stderr.split()[-3:])
        peak = max(peak, kilobytes / 1024)
        cpu_seconds += user + system
    return Cost(time.perf_counter() - started, peak, cpu_seconds)


def median_cost(
    *commands: Command, output: Path | None = None, repeats: int = 3, env: Mapping[str, str] | None = None
) -> Cost:
    """Each repeat starts with no output and nothing waiting to be written to disk."""
    costs = []
    for _ in range(repeats):
        if output:
            output.unlink(missing_ok=True)
        os.sync()
        costs.append(run(*commands, env=env))
    return Cost(
        statistics.median(cost.seconds for cost in costs),
        max(cost.megabytes for cost in costs),
        statistics.median(cost.cpu_seconds for cost in costs),
    )


def in_python(call: str) -> Command:
    return [sys.executable, "-c", f"import landgauge; landgauge.{call}"]


def show(label: str, cost: Cost, ours: Cost | None = None) -> None:
    ratio = f"  {cost.seconds / ours.seconds:5.2f}x our time" if ours else ""
    print(f"{label:<52}{cost.seconds:8.2f} s{cost.megabytes:7.0f} MB{ratio}", flush=True)
