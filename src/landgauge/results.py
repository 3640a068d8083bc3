"""What each command returns in Python, and prints with `--json`.

Every result is a dictionary, and these types say which keys it has. Paths are text and dates are YYYY-MM-DD.
`notes` holds what the user should know about a result, such as a guess that was made.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

from landgauge.options.declaration import lazy_class

if TYPE_CHECKING:
    from geopandas import GeoDataFrame
    from numpy import ndarray
else:
    GeoDataFrame = lazy_class("geopandas", "GeoDataFrame")
    ndarray = lazy_class("numpy", "ndarray")


class VariableScores(TypedDict):
    """The errors of one continuous variable, in its own unit. A score that is undefined is None."""

    mae: float  # mean absolute error
    rmse: float  # root mean square error
    bias: float  # the mean of predicted minus true
    r2: float | None  # coefficient of determination
    psnr: NotRequired[float | None]  # peak signal-to-noise ratio, in dB
    nmae: NotRequired[float | None]  # of height only: the normalised MAE, in percent
    iou: NotRequired[float | None]  # of height only: the intersection over union of tree cover, in percent


class TaskScores(TypedDict, total=False):
    """The scores on one split of a task. The keys depend on the task's kind, and fractions run from 0 to 1."""

    miou: float | None  # mean intersection over union
    f1: float | None  # mean F1
    accuracy: float
    map: float | None  # mean average precision
    micro_map: float | None  # average precision over all classes at once
    mae: float | None
    rmse: float | None
    bias: float | None
    r2: float | None
    pixels: int  # how many were scored
    samples: int
    classes: dict[str, dict[str, float]]  # each class's own scores, by name
    mse: float  # these three are those of PretrainingScores, for an encoder
    baseline_mse: float
    ratio: float | None


class PretrainingScores(TypedDict):
    """An encoder's squared error on its validation patches, in normalised units."""

    mse: float
    baseline_mse: float  # that of the visible mean spectrum, or of the last frame
    ratio: float | None  # the first over the second


class MapBandStatistics(TypedDict):
    """The statistics of one band of a map. A band that is empty, or holds classes, has only the first."""

    valid_percent: float
    minimum: NotRequired[float]
    maximum: NotRequired[float]
    mean: NotRequired[float]
    stddev: NotRequired[float]


class MapResult(TypedDict):
    """What `map` returns."""

    output: str
    preview: str | None  # the PNG, if one was asked for
    variables: list[str]  # the bands' names, in order
    width: int  # in pixels
    height: int
    crs: str
    statistics: dict[str, MapBandStatistics]  # by band
    notes: list[str]


class HeightTrainResult(TypedDict):
    """What `train` returns for imagery with heights, or with another target."""

    output: str
    pairs: int  # of imagery and measurements
    training_pixels: int
    steps: int
    best_step: int  # the step whose weights were kept
    seconds: float
    validation: dict[str, VariableScores]  # by variable, on the validation blocks
    notes: list[str]


class TaskTrainResult(TypedDict):
    """What `train` returns for a task."""

    output: str
    backbone: str
    temporal: str | None  # how dates are fused
    start: str  # where the first weights came from
    samples: int  # in the training split
    steps: int
    best_step: int  # the step whose weights were kept
    loading_share: float  # the fraction of the time spent waiting for data
    seconds: float
    validation: dict[str, TaskScores]  # under the task's name
    notes: list[str]


TrainResult = HeightTrainResult | TaskTrainResult


class HeightClassScores(TypedDict):
    """The errors, in metres, on the pixels whose true height lies in one range."""

    from_m: float
    to_m: float
    pixels: int
    mae: float
    nmae: float | None  # in percent
    rmse: float
    bias: float


class HeightEvaluateResult(TypedDict):
    """What `evaluate` returns for imagery with heights, or with another target."""

    metrics: dict[str, VariableScores]  # by variable
    baseline: dict[str, VariableScores]  # the same for always predicting the training median
    height_classes: list[HeightClassScores]
    pixels: int  # how many were scored
    training_pixels: int  # in the model's training area, and so left out unless they were asked for
    validation_pixels: int  # scored, but in the blocks that chose the model
    pretraining_pixels: int  # scored, but in imagery that the encoder had seen
    notes: list[str]


class TaskEvaluateResult(TypedDict):
    """What `evaluate` returns for a task."""

    metrics: dict[str, TaskScores]  # under NAME for the first split, and NAME/SPLIT for the others
    splits: list[str]
    overlap: dict[str, dict[str, float]]  # by split and stage, the fraction of samples in cells that the model saw
    notes: list[str]


EvaluateResult = HeightEvaluateResult | TaskEvaluateResult


class CrossValidationScores(TypedDict):
    """How well an allometry predicts plots that it was not fitted to."""

    rmse_t_ha: float
    mae_t_ha: float
    bias_t_ha: float
    bias_percent: float
    r2: float


class DroppedPlot(TypedDict):
    """A plot that `calibrate` could not use."""

    plot: str
    reason: str


class CalibrateResult(TypedDict):
    """What `calibrate` returns: the allometry, biomass (t/ha) = a x height (m) ^ b, and how it was fitted."""

    output: str
    format_version: int
    a: float
    b: float
    covariance: list[list[float]]  # of the logarithm of a, and b
    scatter_t: float  # the variance of a plot's tonnes about the curve, for each tonne on it
    scatter_correlation: Any  # how that scatter is correlated between plots
    plot_area_ha: float  # the median
    heights: str  # "predicted" or "measured"
    model: str | None  # the model that predicted them
    model_sha256: str | None
    pixel_size_m: float
    scenes: list[str]
    file: str  # the name of the file of plots
    source: str  # what kind of plots it held
    plots: int  # how many were used
    height_range_m: list[float]  # the lowest plot's mean height, and the tallest pixel in any plot
    tallest_quantile_m: float | None  # the greatest height that entered the fit
    cross_validation: CrossValidationScores
    survey: dict[str, Any]  # the area and the heights that the plots represent
    dropped: list[DroppedPlot]
    furthest_plot: str  # from the curve
    notes: list[str]


class ReportResult(dict[str, Any]):
    """What `report` returns: a dictionary that can also give its table as a GeoDataFrame.

    Its keys are:

    - `output`, `csv` and `geopackage`: the files that were written, or None if there was no `output`.
    - `zones`: a dictionary for each zone, with the columns of the CSV. A missing value is None.
    - `total`: the same for all the zones together, in which an overlap counts once.
    - `notes`: what to know before quoting the totals.

    Examples
    --------
    >>> result = landgauge.report("map.tif", zones="parcels.gpkg")
    >>> print(result["total"]["carbon_t"], len(result.to_geodataframe()))
    """

    def __init__(self, values: Mapping[str, Any], *, columns: Mapping[str, ndarray], shapes: ndarray, crs: str) -> None:
        super().__init__(values)
        self._columns = columns
        self._shapes = shapes
        self._crs = crs
        self.index: Any = None  # that of the zones, if they were given as a frame

    def to_geodataframe(self) -> GeoDataFrame:
        """Return the table of zones with their shapes.

        Returns
        -------
        geopandas.GeoDataFrame
            One row for each zone, in the order and the CRS in which they were given, with every column of the CSV.
            A missing value is NaN. The total is not among the rows. Zones that were given as a GeoDataFrame keep their
            index, so that columns can be assigned back to them.

        Examples
        --------
        >>> parcels = landgauge.report("map.tif", zones="parcels.gpkg").to_geodataframe()
        >>> parcels.nlargest(3, "carbon_t")[["zone", "carbon_t", "carbon_t_low", "carbon_t_high"]]
        """
        import geopandas

        frame = geopandas.GeoDataFrame(dict(self._columns), geometry=self._shapes.copy(), crs=self._crs, copy=True)
        texts = [name for name, column in self._columns.items() if column.dtype == object]
        frame[texts] = frame[texts].where(frame[texts] != "")
        if self.index is not None:
            frame.index = self.index
        return frame


class ExportResult(TypedDict):
    """What `export` returns, which is also the ONNX file's metadata."""

    output: str
    landgauge_version: str
    bands: list[str]  # the input's channels, in order
    unit: str  # of the input's values
    pixel_size_m: float
    tiling: dict[str, Any]  # window (None for any size), stride and margin, in pixels
    outputs: dict[str, str]  # each output's unit, by name
    coefficients: dict[str, Any]  # of biomass and carbon


class PairsResult(TypedDict):
    """What `pairs` returns."""

    output: str
    samples: int
    size: int  # a sample's side in pixels
    unit: str  # of the images' values
    targets: dict[str, str]  # each target's unit, in band order
    nominal_scale: float | None  # that which was assumed for 8-bit display values
    coefficients: dict[str, Any]  # of biomass and carbon
    notes: list[str]


class FailedScene(TypedDict):
    """A scene that `download` could not fetch."""

    scene: str
    reason: str


class DownloadResult(TypedDict):
    """What `download` returns."""

    output: str
    dry_run: bool
    count: int  # scenes that match
    present: int  # those that were already in the folder
    downloaded: int
    bytes: int | None  # fetched or, in a dry run, to fetch; None if the service does not say
    failed: list[FailedScene]
    scenes: list[str]  # the names of all that match
    notes: list[str]


class IngestResult(TypedDict):
    """What `ingest` returns."""

    output: str
    scenes: int  # added
    skipped: int  # scenes that were already there
    patches: int  # written
    merged: int  # patches that were joined with another of the same cell and day
    removed: int  # scenes taken out
    deleted_patches: int
    failed: list[str]  # a message for each scene that could not be read
    notes: list[str]


class SplitCounts(TypedDict):
    """The size and the period of one split of a task."""

    samples: int
    locations: int
    images: int
    first: str
    last: str


class ClassSummary(TypedDict):
    """One class of a task."""

    name: str
    code: int
    shares: dict[str, float]  # by split, the fraction of pixels or of samples


class TaskInfo(TypedDict):
    """What `info` returns for a task."""

    kind: Literal["task"]
    path: str
    name: str
    task: str  # segmentation, multilabel, regression or change
    horizon: str
    frames: int
    product: str | None
    unit: str | None  # of a regression's labels
    separation: dict[str, Any] | None  # how the splits were kept apart; None for a published task
    splits: dict[str, SplitCounts]
    classes: list[ClassSummary]
    dropped: dict[str, int]  # samples, by reason
    picture: str | None
    notes: list[str]


class TaskResult(TaskInfo):
    """What `task` returns."""

    output: str


class SplitPairAudit(TypedDict):
    """What two splits of a task have in common."""

    splits: list[str]
    shared_cells: int
    overlapping_cells: int
    shared_scenes: int
    distance_m: float  # between their nearest cells


class AuditResult(TypedDict):
    """What `audit` returns."""

    path: str
    passed: bool
    leaks: list[str]
    pairs: list[SplitPairAudit]
    late_frames: int  # frames from the year that their sample must forecast, or later
    missing_classes: dict[str, list[str]]  # by split
    notes: list[str]


class PretrainResult(TypedDict):
    """What `pretrain` returns."""

    output: str
    picture: str  # of rebuilt or predicted patches
    stage: str
    backbone: str
    patches: int  # used
    left_out: int  # patches outside the period, or held out by a task
    steps: int
    best_step: int  # the step whose weights were kept
    loading_share: float  # the fraction of the time spent waiting for data
    seconds: float
    validation: PretrainingScores
    notes: list[str]


class BenchmarkResult(TypedDict):
    """What `benchmark` returns."""

    markdown: str  # these three are the files written
    csv: str
    runs_csv: str
    tables: str  # the scores, as Markdown
    results: list[dict[str, Any]]  # the rows of `csv`: one for each metric of each test split of each trial
    runs: list[dict[str, Any]]  # the rows of `runs_csv`: one for each test split of each run
    trained: int  # models trained by this call
    failed: list[str]  # a message for each run that failed
    unfinished: list[str]  # trials that wait for other shards
    notes: list[str]


class CarbonDemoResult(TypedDict):
    """What the demo of carbon returns: the path of each file, then the model's scores in the test area."""

    simulated: bool
    scene: str
    training_heights: str
    test_heights: str
    model: str
    map: str
    picture: str
    parcels: str
    report: str
    csv: str
    geopackage: str
    metrics: dict[str, VariableScores]
    baseline: dict[str, VariableScores]
    pixels: int
    notes: list[str]


class TemporalDemoResult(TypedDict):
    """What the demo named chronoearth returns: the path of each file and folder, then counts and scores."""

    simulated: bool
    plan: str
    encoder: str
    temporal_encoder: str
    map: str
    scenes: str
    labels: str
    archive: str
    task: str
    benchmark: str
    model: str
    markdown: str
    products: int  # simulated Hyperion products
    patches: int
    audit_passed: bool
    pretraining: dict[str, PretrainingScores]  # by stage
    tables: str  # these two are as in BenchmarkResult
    results: list[dict[str, Any]]
    notes: list[str]


DemoResult = CarbonDemoResult | TemporalDemoResult


class GridInfo(TypedDict):
    """The size and the place of a raster. One with no CRS lacks the last two keys."""

    width: int
    height: int
    crs: str | None
    pixel_size_m: NotRequired[list[float]]
    bounds: NotRequired[list[float]]  # in the CRS


class BandInfo(TypedDict):
    """One band of a scene. Its value is the stored number x scale + offset."""

    name: str
    wavelength_nm: float | None
    scale: float
    offset: float


class SceneInfo(GridInfo):
    """What `info` returns for one scene."""

    kind: Literal["scene"]
    path: str
    sensor: str
    date: str | None
    unit: str
    quality_mask: bool  # whether clouds can be masked
    bands: list[BandInfo]
    broad_bands: dict[str, list[str]]  # the bands that make up blue, green, red and nir
    variables: list[str]  # the indices that can be mapped
    notes: list[str]


class ScenesInfo(TypedDict):
    """What `info` returns for several scenes."""

    kind: Literal["scenes"]
    path: str
    scenes: list[SceneInfo]


class MapInfo(GridInfo):
    """What `info` returns for a map."""

    kind: Literal["map"]
    path: str
    bands: list[dict[str, Any]]  # each band's name, unit and MapBandStatistics
    metadata: dict[str, Any]  # how the map was made


class AllometryInfo(TypedDict):
    """What `info` returns for an allometry. The keys mean what they do in `CalibrateResult`."""

    kind: Literal["allometry"]
    path: str
    a: float
    b: float
    plots: int
    source: str
    file: str
    heights: str
    model: str | None
    pixel_size_m: float
    height_range_m: list[float]
    cross_validation: dict[str, float]


class HeightModelInfo(TypedDict):
    """What `info` returns for a height model."""

    kind: Literal["model"]
    path: str
    format_version: int
    preset: str
    backbone: str
    baseline: str | None
    decoder: str | None
    learned: Any  # the names of the variables that the network predicts
    heights: dict[str, Any]  # the kind of heights that it learned
    bands: list[str]
    encoder_bands: NotRequired[int]  # these three are there if the backbone is an encoder
    frames: NotRequired[int]
    temporal: NotRequired[str | None]
    unit: str  # of the imagery's values
    nominal_scale: float | None  # that which was assumed for 8-bit display values
    pixel_size_m: float
    split: dict[str, float]  # the blocks' side, and how many were for training and for validation
    earlier_splits: int  # of the models that it was adapted from
    coefficients: dict[str, Any]  # of biomass and carbon
    training: dict[str, Any]  # the recipe and the length of the run
    validation: dict[str, VariableScores]


class TemporalModelInfo(TypedDict):
    """What `info` returns for a pretrained encoder, or the model of a task."""

    kind: Literal["model"]
    role: Literal["encoder", "task"]
    path: str
    format_version: int
    preset: str
    backbone: str
    backbone_options: dict[str, Any]
    temporal: dict[str, Any] | None  # the module that fuses dates
    sensor: str
    unit: str
    size: int  # a patch's side in pixels
    resolution: float  # a pixel's side in metres
    bands: list[str]
    seen: dict[str, int]  # patches, by stage of training
    training: dict[str, Any]  # the recipe and the length of the run
    validation: TaskScores
    target: NotRequired[dict[str, Any]]  # what a task's model predicts
    timings: NotRequired[list[dict[str, Any]]]  # the dates of the imagery that it learned from


class ArchiveInfo(TypedDict):
    """What `info` returns for an archive."""

    kind: Literal["archive"]
    path: str
    format_version: int
    sensor: str
    unit: str
    bands: list[dict[str, Any]]
    size: int  # a cell's side in pixels
    resolution: float  # a pixel's side in metres
    max_nodata: float
    patches: int
    locations: int
    with_two_dates: int  # locations that have at least so many
    with_three_dates: int
    first_date: str | None
    last_date: str | None
    regions: dict[str, dict[str, int]]  # locations and patches, by region
    observations: dict[str, int]  # histograms: of dates per location,
    gaps: dict[str, int]  # of the time between dates,
    spans: dict[str, int]  # and of the time from a location's first date to its last
    picture: str | None
    notes: NotRequired[list[str]]


InfoResult = (
    SceneInfo | ScenesInfo | MapInfo | AllometryInfo | HeightModelInfo | TemporalModelInfo | ArchiveInfo | TaskInfo
)
