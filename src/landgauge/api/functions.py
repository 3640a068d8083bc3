"""The public function of each command. Each imports its work when called, so that the program starts quickly."""

from typing import Any

from landgauge.api.decorator import COMMANDS as COMMANDS
from landgauge.api.decorator import command
from landgauge.options.per_command import (
    AuditOptions,
    BenchmarkOptions,
    CalibrateOptions,
    DemoOptions,
    DownloadOptions,
    EvaluateOptions,
    ExportOptions,
    ExportPairsOptions,
    InfoOptions,
    IngestOptions,
    MapOptions,
    PretrainOptions,
    ReportOptions,
    TaskOptions,
    TrainOptions,
)


@command(DemoOptions)
def demo(options: DemoOptions) -> dict[str, Any]:
    """Map carbon on a simulated landscape, or pretrain and compare models on simulated Hyperion imagery."""
    from landgauge.simulation.demos import run_demo

    return run_demo(options)


@command(InfoOptions)
def info(options: InfoOptions) -> dict[str, Any]:
    """Say what is understood of a scene, a map, a model, an archive or a task."""
    from landgauge.describe import describe

    return describe(options)


@command(MapOptions)
def map(options: MapOptions) -> dict[str, Any]:
    """Map indices and, with a model or measured heights, also height, biomass and carbon."""
    from landgauge.mapping.map_scenes import map_scenes

    return map_scenes(options)


@command(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Learn canopy height from imagery and measured heights, or learn a task."""
    if options.task:
        from landgauge.temporal.finetune import train_on_task

        return train_on_task(options)
    from landgauge.height.train import train_height_model

    return train_height_model(options)


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> dict[str, Any]:
    """Score a model against measured heights, or on a task."""
    if options.task:
        from landgauge.temporal.scoring import evaluate_task_model

        return evaluate_task_model(options)
    from landgauge.height.evaluate import evaluate_height_model

    return evaluate_height_model(options)


@command(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> dict[str, Any]:
    """Fit an allometry to field plots, for `map` to use."""
    from landgauge.carbon.calibrate import calibrate

    return calibrate(options)


@command(ReportOptions)
def report(options: ReportOptions) -> dict[str, Any]:
    """Total carbon by zone, with intervals, as a page, a CSV and a GeoPackage."""
    from landgauge.carbon.report import write_report

    return write_report(options)


@command(ExportOptions)
def export(options: ExportOptions) -> dict[str, Any]:
    """Write a height model as ONNX."""
    from landgauge.height.export_onnx import export_onnx

    return export_onnx(options)


@command(ExportPairsOptions)
def pairs(options: ExportPairsOptions) -> dict[str, Any]:
    """Write a data set of images, each beside its eight targets."""
    from landgauge.height.export_pairs import export_pairs

    return export_pairs(options)


@command(DownloadOptions)
def download(options: DownloadOptions) -> dict[str, Any]:
    """Fetch Hyperion from USGS, or Sentinel-2, Landsat and HLS from a STAC API.

    For hyperion, set USGS_USERNAME and USGS_TOKEN in the environment.
    """
    from landgauge.remote.download import download

    return download(options)


@command(IngestOptions)
def ingest(options: IngestOptions) -> dict[str, Any]:
    """Cut scenes into a gridded, multi-date archive.

    A scene that has changed replaces its earlier version. With no scenes, the catalog is rebuilt.
    """
    from landgauge.archive.ingest import ingest

    return ingest(options)


@command(TaskOptions)
def task(options: TaskOptions) -> dict[str, Any]:
    """Turn an archive and labels into a benchmark task, split so that no ground is shared."""
    from landgauge.tasks.build import build_task

    return build_task(options)


@command(AuditOptions)
def audit(options: AuditOptions) -> dict[str, Any]:
    """Check a task's splits for leaks.

    The command exits with status 1 if it finds one.
    """
    from landgauge.tasks.audit import audit_task

    return audit_task(options)


@command(PretrainOptions)
def pretrain(options: PretrainOptions) -> dict[str, Any]:
    """Pretrain an encoder on an archive, without labels."""
    from landgauge.temporal.pretrain import pretrain

    return pretrain(options)


@command(BenchmarkOptions)
def benchmark(options: BenchmarkOptions) -> dict[str, Any]:
    """Run a plan of comparisons and write its tables.

    The command exits with status 1 if a run fails.
    """
    from landgauge.experiments.benchmark import run_benchmark

    return run_benchmark(options)
