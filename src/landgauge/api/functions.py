"""The public function of each command.

Each imports its work when called, so that the program starts quickly. The decorator gives it the fields of its options
as parameters, and documents them. The text before "Returns" is also the command's `--help`.
"""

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
from landgauge.results import (
    AuditResult,
    BenchmarkResult,
    CalibrateResult,
    DemoResult,
    DownloadResult,
    EvaluateResult,
    ExportResult,
    InfoResult,
    IngestResult,
    MapResult,
    PairsResult,
    PretrainResult,
    ReportResult,
    TaskResult,
    TrainResult,
)


@command(DemoOptions)
def demo(options: DemoOptions) -> DemoResult:
    """Map carbon on a simulated landscape, or pretrain and compare models on simulated Hyperion imagery.

    Returns
    -------
    DemoResult
        The path of each file, and the scores of the model.

    Examples
    --------
    >>> result = landgauge.demo("demo")
    >>> print(result["report"])
    """
    from landgauge.simulation.demos import run_demo

    return run_demo(options)


@command(InfoOptions)
def info(options: InfoOptions) -> InfoResult:
    """Say what is understood of a scene, a map, a model, an allometry, an archive or a task.

    Returns
    -------
    InfoResult
        `kind` says what was found, and decides the other keys. An archive or a task is also drawn.

    Examples
    --------
    >>> scene = landgauge.info("scene.tif")
    >>> print(scene["unit"], scene["variables"])
    """
    from landgauge.describe import describe

    return describe(options)


@command(MapOptions)
def map(options: MapOptions) -> MapResult:
    """Map indices and, with a model or measured heights, also height, biomass and carbon.

    Returns
    -------
    MapResult
        The map's size and CRS, the names of its bands as `variables`, and their `statistics`.

    Examples
    --------
    >>> result = landgauge.map("scene.tif", "carbon.tif", height="heights.tif", index={"ratio": "nir / red"})
    >>> print(result["statistics"]["carbon"]["mean"])
    """
    from landgauge.mapping.map_scenes import map_scenes

    return map_scenes(options)


@command(TrainOptions)
def train(options: TrainOptions) -> TrainResult:
    """Learn canopy height from imagery and measured heights, or learn a task.

    Returns
    -------
    TrainResult
        The length of the run, and the scores in `validation` of the weights that were kept.

    Examples
    --------
    >>> result = landgauge.train(image="scene.tif", height="heights.tif", output="new.safetensors", minutes=5)
    >>> print(result["validation"]["height"]["mae"])
    """
    if options.task:
        from landgauge.temporal.commands import train_on_task

        return train_on_task(options)
    from landgauge.height.train import train_height_model

    return train_height_model(options)


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateResult:
    """Score a model against measured heights, or on a task.

    Returns
    -------
    EvaluateResult
        `metrics` by variable or by split. For heights, `baseline` has those of always predicting the training median.

    Examples
    --------
    >>> scores = landgauge.evaluate("model.safetensors", image="scene.tif", height="test-heights.tif")
    >>> print(scores["metrics"]["height"]["mae"], scores["baseline"]["height"]["mae"])
    """
    if options.task:
        from landgauge.temporal.commands import evaluate_task_model

        return evaluate_task_model(options)
    from landgauge.height.evaluate import evaluate_height_model

    return evaluate_height_model(options)


@command(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> CalibrateResult:
    """Fit an allometry to field plots, for `map` to use.

    Returns
    -------
    CalibrateResult
        The coefficients `a` and `b`, their `cross_validation`, and the plots that were `dropped`.

    Examples
    --------
    >>> fit = landgauge.calibrate("map.tif", plots="plots.csv", output="allometry.json")
    >>> print(fit["a"], fit["b"], fit["cross_validation"]["rmse_t_ha"])
    """
    from landgauge.carbon.calibrate import calibrate

    return calibrate(options)


@command(ReportOptions)
def report(options: ReportOptions) -> ReportResult:
    """Total carbon by zone, with intervals, as a page, a CSV and a GeoPackage.

    Returns
    -------
    ReportResult
        A dictionary with a row for each of the `zones`, and their `total`. Its `to_geodataframe()` gives the rows with
        their shapes. With no `output`, no file is written.

    Examples
    --------
    >>> result = landgauge.report("map.tif", zones="parcels.gpkg")
    >>> print(result["total"]["carbon_t"])
    >>> parcels = result.to_geodataframe()
    """
    from landgauge.carbon.report import write_report

    return write_report(options)


@command(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    """Write a height model as ONNX.

    Returns
    -------
    ExportResult
        What a program needs to run the file: its input's `bands`, `unit` and `tiling`, and its `outputs`.

    Examples
    --------
    >>> result = landgauge.export("model.safetensors", "model.onnx")
    >>> print(result["bands"], result["outputs"])
    """
    from landgauge.height.export_onnx import export_onnx

    return export_onnx(options)


@command(ExportPairsOptions)
def pairs(options: ExportPairsOptions) -> PairsResult:
    """Write a data set of images, each beside its eight targets.

    Returns
    -------
    PairsResult
        The number of `samples`, and the names and units of the `targets`.

    Examples
    --------
    >>> result = landgauge.pairs(image="scene.tif", height="heights.tif", output="pairs", size=64)
    >>> print(result["samples"])
    """
    from landgauge.height.export_pairs import export_pairs

    return export_pairs(options)


@command(DownloadOptions)
def download(options: DownloadOptions) -> DownloadResult:
    """Fetch Hyperion from USGS, or Sentinel-2, Landsat and HLS from a STAC API.

    For hyperion, set USGS_USERNAME and USGS_TOKEN in the environment.

    Returns
    -------
    DownloadResult
        The counts of scenes. One that fails does not raise: it is listed under `failed`, and the others go on.

    Examples
    --------
    >>> found = landgauge.download("stac", "scenes", aoi=(8.5, 47.3, 8.6, 47.4), dates="2024-07", dry_run=True)
    >>> print(found["count"], found["bytes"])
    """
    from landgauge.remote.download import download

    return download(options)


@command(IngestOptions)
def ingest(options: IngestOptions) -> IngestResult:
    """Cut scenes into a gridded, multi-date archive.

    A scene that has changed replaces its earlier version. With no scenes, the catalog is rebuilt.

    Returns
    -------
    IngestResult
        The counts of scenes and patches. A scene that fails is listed under `failed`, and the others go on.

    Examples
    --------
    >>> result = landgauge.ingest("scenes", "archive", size=64)
    >>> print(result["patches"], result["failed"])
    """
    from landgauge.archive.ingest import ingest

    return ingest(options)


@command(TaskOptions)
def task(options: TaskOptions) -> TaskResult:
    """Turn an archive and labels into a benchmark task, split so that no area is shared.

    Returns
    -------
    TaskResult
        The size of each of the `splits`, the `classes`, and how many samples were `dropped` and why.

    Examples
    --------
    >>> result = landgauge.task("archive", "cover_2004.tif", "cover", horizon="short")
    >>> print(result["splits"]["train"]["samples"])
    """
    from landgauge.tasks.build import build_task

    return build_task(options)


@command(AuditOptions)
def audit(options: AuditOptions) -> AuditResult:
    """Check a task's splits for leaks.

    The command exits with status 1 if it finds one.

    Returns
    -------
    AuditResult
        `passed` gives the verdict, and `leaks` the reasons. A leak does not raise.

    Examples
    --------
    >>> result = landgauge.audit("cover")
    >>> print(result["passed"], result["leaks"])
    """
    from landgauge.tasks.audit import audit_task

    return audit_task(options)


@command(PretrainOptions)
def pretrain(options: PretrainOptions) -> PretrainResult:
    """Pretrain an encoder on an archive, without labels.

    Returns
    -------
    PretrainResult
        The length of the run, and the error in `validation`. Repeat the call to resume a run that was stopped.

    Examples
    --------
    >>> result = landgauge.pretrain("archive", "encoder.safetensors", exclude="cover", minutes=5)
    >>> print(result["validation"]["ratio"])
    """
    from landgauge.temporal.commands import pretrain

    return pretrain(options)


@command(BenchmarkOptions)
def benchmark(options: BenchmarkOptions) -> BenchmarkResult:
    """Run a plan of comparisons and write its tables.

    The command exits with status 1 if a run fails.

    Returns
    -------
    BenchmarkResult
        The `tables`, and their rows as `results` and `runs`. A run that fails is listed under `failed`, and the
        others go on. Repeat the call to resume.

    Examples
    --------
    >>> result = landgauge.benchmark("plan.toml", "comparison")
    >>> print(result["tables"])
    """
    from landgauge.experiments.benchmark import run_benchmark

    return run_benchmark(options)
