"""The options of each command. Fields before `KW_ONLY` are those that Python also takes by position."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from landgauge.errors import LandgaugeError
from landgauge.options.declaration import Option, Options, Topic, names_in
from landgauge.options.groups import (
    BiomassOptions,
    ClassesOption,
    CompositeOptions,
    CrsOption,
    DatesOption,
    DeviceOption,
    HeightUnitOption,
    MaskOption,
    OutputFileOption,
    OutputFolderOption,
    OverwriteOption,
    PairOptions,
    PrecisionOption,
    RunOptions,
    SceneOptions,
    SchedulerOption,
    SomeLayers,
    SomeRaster,
    SomeScenes,
    SomeShapes,
    SomeTable,
    SupervisedOptions,
    TaskArchiveOption,
)
from landgauge.options.groups import SomeArea as SomeArea
from landgauge.parsing import SomeDate, SomePath, SomePaths, SomeWords

MAX_TASK_FRAMES = 64

Decoder = Literal["mlp", "unet", "resnet", "transformer"]
Horizon = Literal["static", "short", "long", "change"]
Match = Literal["date", "year", "any"]
TaskKind = Literal["segmentation", "multilabel", "regression", "change"]

MapArgument = Annotated[SomePath, Option(Topic.INPUT, "MAP", "A map from `map`.", argument=True)]
ModelArgument = Annotated[SomePath, Option(Topic.INPUT, "MODEL", "A model from `train`.", argument=True)]
ArchiveArgument = Annotated[SomePath, Option(Topic.INPUT, "ARCHIVE", "An archive from `ingest`.", argument=True)]
_SCENES = Option(Topic.INPUT, "SCENE...", "Scenes as delivered, or folders of them.", many=True, argument=True)


@dataclass(frozen=True, eq=False, repr=False)
class DemoOptions(Options):
    """The options of `demo`."""

    output: Annotated[
        SomePath | None, Option(Topic.OUTPUT, "DIR", "The folder to write (default: in landgauge-demo).")
    ] = None
    _: KW_ONLY
    name: Annotated[
        Literal["chronoearth"] | None,
        Option(Topic.INPUT, "[chronoearth]", "Run the temporal demo, and not the one of carbon.", argument=True),
    ] = None
    steps: Annotated[
        int | None, Option(Topic.TRAINING, "N", "Steps of each training (default 600; chronoearth 300).", above=0)
    ] = None
    overwrite: OverwriteOption = False

    def __post_init__(self) -> None:
        if self.name is not None and str(self.name).lower() != "chronoearth":  # it is most often meant as a folder
            raise LandgaugeError(
                f"There is no demo called {self.name!r}. Name chronoearth or none; a folder goes after -o."
            )
        super().__post_init__()


@dataclass(frozen=True, eq=False, repr=False)
class InfoOptions(SceneOptions):
    """The options of `info`."""

    path: Annotated[
        SomeScenes,
        Option(Topic.INPUT, "PATH", "Scenes, a map, a model, an allometry, an archive or a task.", argument=True),
    ]
    _: KW_ONLY
    archive: TaskArchiveOption = None
    picture: Annotated[
        SomePath | None,
        Option(Topic.OUTPUT, "FILE", "Where to draw an archive or a task (default: overview.png inside it)."),
    ] = None
    overwrite: OverwriteOption = False


@dataclass(frozen=True, eq=False, repr=False)
class MapOptions(BiomassOptions, CompositeOptions):
    """The options of `map`."""

    scenes: Annotated[SomeScenes, _SCENES._replace(required_in_shell=True)]
    output: OutputFileOption
    _: KW_ONLY
    model: Annotated[SomePath | None, Option(Topic.INPUT, "FILE", "Predict with a model from `train`.")] = None
    height: Annotated[
        SomeRaster | None, Option(Topic.INPUT, "RASTER", "Take heights from a raster, in any CRS and pixel size.")
    ] = None
    height_unit: HeightUnitOption = None
    variables: Annotated[
        SomeWords | None, Option(Topic.CONTENT, "NAMES", "Any of ndvi,gndvi,savi,evi,ndwi,height,agb,carbon.")
    ] = None
    index: Annotated[
        str | Sequence[str] | Mapping[str, str] | None,
        Option(Topic.CONTENT, "NAME=FORMULA", "Your own index, as in 'ratio=nir/red'.", many=True),
    ] = None
    aoi: Annotated[
        SomeArea | None, Option(Topic.CONTENT, "AREA", "Map only this: polygons, or west,south,east,north.")
    ] = None
    target_date: Annotated[
        SomeDate | int | None,
        Option(Topic.CONTENT, "DATE", "The day or year that a task's model maps (default: like its training's)."),
    ] = None
    forest_codes: Annotated[
        SomeWords | Mapping[int, str] | None,
        Option(Topic.BIOMASS, "CODES", "Codes in a raster of forest types (default 1=conifer,2=broadleaf,3=mixed)."),
    ] = None
    allometry: Annotated[SomePath | None, Option(Topic.BIOMASS, "FILE", "An allometry from `calibrate`.")] = None
    device: DeviceOption = None
    precision: PrecisionOption = None
    scheduler: SchedulerOption = None
    cog: Annotated[bool, Option(Topic.OUTPUT, None, "Write a cloud-optimised GeoTIFF.")] = False
    preview: Annotated[bool, Option(Topic.OUTPUT, None, "Also draw the map as a PNG beside it.")] = False
    overwrite: OverwriteOption = False


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrainOptions(RunOptions, BiomassOptions, SupervisedOptions):
    """The options of `train`."""

    output: OutputFileOption
    from_: Annotated[
        SomePath | None, Option(Topic.NETWORK, "MODEL", "Adapt this model to the heights, or add the target to it.")
    ] = None
    backbone: Annotated[
        str | None, Option(Topic.NETWORK, "NAME", "An encoder's name or, for height, any timm extractor.")
    ] = None
    pretrained: Annotated[bool, Option(Topic.NETWORK, None, "Start the backbone from its published weights.")] = True
    weights: Annotated[
        SomePath | None, Option(Topic.NETWORK, "FILE", "Those weights as a safetensors file, or a task's by hub name.")
    ] = None
    freeze: Annotated[
        bool | None, Option(Topic.NETWORK, None, "Keep the backbone fixed (default: only the paper's height model).")
    ] = None
    encoder: Annotated[
        SomePath | None, Option(Topic.NETWORK, "FILE", "Take this pretrained encoder as the backbone.")
    ] = None
    temporal: Annotated[
        Literal["max", "attention", "pretrained", "random"] | str | None,
        Option(Topic.NETWORK, "NAME", "How an encoder's dates are fused: max, attention, pretrained or random."),
    ] = None
    baseline: Annotated[
        str | None, Option(Topic.NETWORK, "NAME", "Train a single-task baseline, such as unet-resnet18.")
    ] = None
    decoder: Annotated[Decoder | None, Option(Topic.NETWORK, "NAME", "mlp (default), unet, resnet or transformer.")] = (
        None
    )
    decoder_depth: Annotated[
        int | None, Option(Topic.NETWORK, "N", "Layers of the MLP, 1 to 10 (default 4).", minimum=1, maximum=10)
    ] = None
    variables: Annotated[
        SomeWords | None, Option(Topic.NETWORK, "NAMES", "Learn these of ndvi,gndvi,savi,evi,ndwi,height,agb,carbon.")
    ] = None
    loss_weights: Annotated[
        Literal["paper", "initial"] | None,
        Option(Topic.TRAINING, "NAME", "paper (default), or initial to balance initial losses."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task:
            of_height_models = {"from_", "target", "baseline", "decoder", "decoder_depth", "variables", "loss_weights"}
            self.refuse(names_in(PairOptions, BiomassOptions) | of_height_models, "--task")
            return
        self.require_pairs(other_labels=self.target, task_options=["archive"])
        if self.target:
            self.refuse(names_in(BiomassOptions) | {"freeze"}, "--target")


@dataclass(frozen=True, eq=False, repr=False)
class EvaluateOptions(SupervisedOptions):
    """The options of `evaluate`."""

    model: ModelArgument
    _: KW_ONLY
    split: Annotated[
        SomeWords | None, Option(Topic.FILTERS, "NAMES", "The task's splits to score (default: every test split).")
    ] = None
    mask: MaskOption = None
    classes: ClassesOption = None
    include_training: Annotated[bool, Option(Topic.FILTERS, None, "Also score the model's training area.")] = False
    precision: PrecisionOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task:
            self.refuse(names_in(PairOptions) | {"target", "mask", "classes", "precision"}, "--task")
        else:
            self.require_pairs(
                other_labels=self.target, task_options=["archive", "split", "frames", "devices", "nodes"]
            )


@dataclass(frozen=True, eq=False, repr=False)
class CalibrateOptions(Options):
    """The options of `calibrate`."""

    map: MapArgument
    _: KW_ONLY
    plots: Annotated[
        SomeTable, Option(Topic.INPUT, "FILE", "Measured biomass: a CSV, Excel or vector file, or GEDI L4A.")
    ]
    crs: CrsOption = None
    radius: Annotated[
        float | None, Option(Topic.POINTS, "METRES", "The radius of plots that state none (default 12.5).")
    ] = None
    agb_field: Annotated[
        str | None, Option(Topic.POINTS, "NAME", "The column of biomass in t/ha, if its name is unusual.")
    ] = None
    output: OutputFileOption
    overwrite: OverwriteOption = False


@dataclass(frozen=True, eq=False, repr=False)
class ReportOptions(Options):
    """The options of `report`."""

    map: MapArgument
    _: KW_ONLY
    zones: Annotated[
        SomeShapes, Option(Topic.INPUT, "VECTOR", "Parcels as GeoPackage, Shapefile, GeoJSON or KML, in any CRS.")
    ]
    id_field: Annotated[str | None, Option(Topic.INPUT, "NAME", "The field that names each zone.")] = None
    roots: Annotated[
        str | float | None,
        Option(Topic.CONTENT, "RATIO", "Add roots: a ratio such as 0.24, or a forest such as boreal."),
    ] = None
    since: Annotated[SomePath | None, Option(Topic.CONTENT, "EARLIER_MAP", "Add the change since this map.")] = None
    stable: Annotated[
        SomeLayers | None,
        Option(Topic.CONTENT, "PATH", "Forest known not to have changed (default: found from the maps).", many=True),
    ] = None
    mask: MaskOption = None
    classes: ClassesOption = None
    output: Annotated[
        SomePath | None,
        Option(
            Topic.OUTPUT, "FILE", "The HTML page to write. A .csv and a .gpkg go beside it.", required_in_shell=True
        ),
    ] = None
    overwrite: OverwriteOption = False


@dataclass(frozen=True, eq=False, repr=False)
class ExportOptions(Options):
    """The options of `export`."""

    model: ModelArgument
    output: OutputFileOption
    _: KW_ONLY
    overwrite: OverwriteOption = False


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExportPairsOptions(BiomassOptions, PairOptions):
    """The options of `pairs`."""

    size: Annotated[int, Option(Topic.CONTENT, "PIXELS", "The side of each sample.", minimum=8, maximum=4096)] = 224
    output: OutputFolderOption
    overwrite: OverwriteOption = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_pairs()


@dataclass(frozen=True, eq=False, repr=False)
class DownloadOptions(Options):
    """The options of `download`."""

    service: Annotated[
        Literal["hyperion", "stac"],
        Option(Topic.INPUT, "hyperion|stac", "hyperion for USGS; stac for Sentinel-2, Landsat and HLS.", argument=True),
    ]
    output: Annotated[SomePath, Option(Topic.OUTPUT, "DIR", "The folder to fill. A second run resumes.")]
    _: KW_ONLY
    collection: Annotated[
        SomeWords | None,
        Option(Topic.INPUT, "NAMES", "For stac: sentinel-2 (default), landsat, hls, or collections' ids."),
    ] = None
    assets: Annotated[
        SomeWords | None, Option(Topic.INPUT, "KEYS", "For stac: only these bands, as in red,nir, and the mask.")
    ] = None
    url: Annotated[str | None, Option(Topic.INPUT, "URL", "The root of another STAC or M2M API.")] = None
    dates: DatesOption = None
    aoi: Annotated[SomeArea | None, Option(Topic.FILTERS, "AREA", "Polygons, or degrees west,south,east,north.")] = None
    region: Annotated[
        SomeWords | None, Option(Topic.FILTERS, "CODES", "Any of AF,NA,SWA,LA,EA,OC,EU,AC,SEA, or all.")
    ] = None
    max_cloud: Annotated[
        float, Option(Topic.FILTERS, "PERCENT", "Take scenes with less cloud; 100 takes all.", above=0, maximum=100)
    ] = 10
    limit: Annotated[int | None, Option(Topic.FILTERS, "N", "Take at most this many scenes.", minimum=1)] = None
    dry_run: Annotated[bool, Option(Topic.OUTPUT, None, "Count the scenes and bytes, and write nothing.")] = False


@dataclass(frozen=True, eq=False, repr=False)
class IngestOptions(SceneOptions):
    """The options of `ingest`."""

    scenes: Annotated[SomeScenes, _SCENES]
    output: Annotated[SomePath, Option(Topic.OUTPUT, "ARCHIVE", "The archive to make, or to add to.")]
    _: KW_ONLY
    remove: Annotated[bool, Option(Topic.INPUT, None, "Take these scenes out. Their files need not exist.")] = False
    size: Annotated[
        int | None, Option(Topic.CONTENT, "N", "Pixels along a cell's side (default 128).", minimum=8, maximum=1024)
    ] = None
    resolution: Annotated[float | None, Option(Topic.CONTENT, "METRES", "A pixel's side (default 30).", above=0)] = None
    max_nodata: Annotated[
        float | None,
        Option(Topic.CONTENT, "FRACTION", "How much of a patch may be missing (default 0.1).", minimum=0, maximum=1),
    ] = None
    dates: DatesOption = None
    scheduler: SchedulerOption = None


@dataclass(frozen=True, eq=False, repr=False)
class TaskOptions(Options):
    """The options of `task`."""

    archive: ArchiveArgument
    labels: Annotated[
        SomeLayers, Option(Topic.INPUT, "PATH", "Label rasters or polygons, or folders of them.", many=True)
    ]
    output: OutputFolderOption
    _: KW_ONLY
    product: Annotated[
        Literal["cdl", "clcd", "nlcd", "isdasoil", "corine", "gfc"] | str | None,
        Option(Topic.INPUT, "NAME", "The labels' product: cdl, clcd, nlcd, isdasoil, corine or gfc."),
    ] = None
    horizon: Annotated[Horizon | None, Option(Topic.CONTENT, "NAME", "static (default), short, long or change.")] = None
    frames: Annotated[
        int | None,
        Option(Topic.CONTENT, "T", "Frames in a short or long sample (default 4).", minimum=1, maximum=MAX_TASK_FRAMES),
    ] = None
    kind: Annotated[
        TaskKind | None,
        Option(Topic.CONTENT, "NAME", "segmentation, multilabel or regression (default: inferred from the labels)."),
    ] = None
    classes: Annotated[
        SomePath | None, Option(Topic.LABELS, "FILE", "A table of value and name. The name ignore leaves a code out.")
    ] = None
    field: Annotated[str | None, Option(Topic.LABELS, "NAME", "The polygons' field that holds the labels.")] = None
    unit: Annotated[str | None, Option(Topic.LABELS, "TEXT", "The unit of a regression's labels.")] = None
    year: Annotated[
        int | None,
        Option(Topic.LABELS, "YYYY", "The labels' year, whatever their names say.", minimum=1900, maximum=2200),
    ] = None
    match: Annotated[
        Match | None, Option(Topic.LABELS, "HOW", "Pair labels with images of their date, their year, or any.")
    ] = None
    dates: DatesOption = None
    min_class_share: Annotated[
        float | None,
        Option(Topic.FILTERS, "FRACTION", "Rarer classes are ignored (default 0.01).", minimum=0, maximum=1),
    ] = None
    max_background: Annotated[
        float | None,
        Option(Topic.FILTERS, "FRACTION", "Drop cells with a larger unlabelled fraction.", minimum=0, maximum=1),
    ] = None
    min_entropy: Annotated[
        float | None,
        Option(Topic.FILTERS, "NUMBER", "Drop cells that are less mixed (products: 0.1).", minimum=0, maximum=1),
    ] = None
    min_change: Annotated[
        float | None,
        Option(Topic.FILTERS, "FRACTION", "Drop pairs with less change (default for gfc: 0.1).", minimum=0, maximum=1),
    ] = None
    test_area: Annotated[
        SomeArea | None, Option(Topic.SPLIT, "AREA", "The test area: polygons, or west,south,east,north.")
    ] = None
    buffer: Annotated[
        float | None,
        Option(
            Topic.SPLIT, "METRES", "Least distance between splits (default: one cell).", minimum=0, maximum=1_000_000
        ),
    ] = None
    seed: Annotated[int, Option(Topic.SPLIT, "N", "Seed of the split.", minimum=0)] = 0
    overwrite: OverwriteOption = False


@dataclass(frozen=True, eq=False, repr=False)
class AuditOptions(Options):
    """The options of `audit`."""

    task: Annotated[SomePath, Option(Topic.INPUT, "TASK", "A task's folder or table.", argument=True)]


@dataclass(frozen=True, eq=False, repr=False)
class PretrainOptions(RunOptions):
    """The options of `pretrain`."""

    archive: ArchiveArgument
    output: OutputFileOption
    _: KW_ONLY
    stage: Annotated[
        Literal["static", "temporal"],
        Option(Topic.NETWORK, "NAME", "static, or temporal to add a temporal module to an encoder."),
    ] = "static"
    encoder: Annotated[
        SomePath | None, Option(Topic.NETWORK, "FILE", "The encoder that the temporal stage keeps frozen.")
    ] = None
    backbone: Annotated[
        str | None,
        Option(Topic.NETWORK, "NAME", "conv (default), spectralvit or lessvit, with a size as in lessvit-base."),
    ] = None
    exclude: Annotated[
        SomePaths, Option(Topic.FILTERS, "TASK", "Leave out the cells that these tasks hold out.", many=True)
    ] = ()
    dates: DatesOption = None


@dataclass(frozen=True, eq=False, repr=False)
class BenchmarkOptions(Options):
    """The options of `benchmark`."""

    plan: Annotated[SomePath, Option(Topic.INPUT, "PLAN.toml", "The plan of comparisons.", argument=True)]
    output: Annotated[SomePath, Option(Topic.OUTPUT, "DIR", "The folder of runs and tables. Finished runs are kept.")]
    _: KW_ONLY
    shard: Annotated[str, Option(Topic.HARDWARE, "I/N", "Do only the Ith of N parts of the work, from 1.")] = "1/1"
    device: DeviceOption = None
