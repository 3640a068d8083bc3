"""The groups of options that several commands share, so that each means the same in all of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from landgauge.errors import LandgaugeError
from landgauge.options.declaration import Option, Options, Topic, lazy_class, names_in
from landgauge.parsing import SomeDate, SomeNumbers, SomePath, SomeWords

if TYPE_CHECKING:
    from geopandas import GeoDataFrame, GeoSeries
    from pandas import DataFrame
    from pyproj import CRS as ProjCRS
    from rasterio.crs import CRS
    from shapely import Geometry
    from torch import device as TorchDevice
    from xarray import DataArray, Dataset

    from landgauge import Scene
else:
    GeoDataFrame = lazy_class("geopandas", "GeoDataFrame")
    GeoSeries = lazy_class("geopandas", "GeoSeries")
    DataFrame = lazy_class("pandas", "DataFrame")
    ProjCRS = lazy_class("pyproj", "CRS")
    CRS = lazy_class("rasterio.crs", "CRS")
    Geometry = lazy_class("shapely", "Geometry")
    TorchDevice = lazy_class("torch", "device")
    DataArray = lazy_class("xarray", "DataArray")
    Dataset = lazy_class("xarray", "Dataset")
    Scene = lazy_class("landgauge", "Scene")

MAX_STEPS = 10**9

ForestType = Literal["general", "conifer", "broadleaf", "mixed"]
LengthUnit = Literal["m", "dm", "cm", "mm", "ft", "us-ft"]
Precision = Literal["float32", "bfloat16", "float16"]
PresetName = Literal["default", "paper"]
SomePeriod = str | int | tuple[SomeDate, SomeDate]
# The public functions stage these objects as files before they make the options, which hold only paths and scenes.
# They are plain unions, and not `type` statements, so that signatures and docstrings spell them out.
SomeRaster = SomePath | DataArray
SomeTable: TypeAlias = SomePath | DataFrame | GeoDataFrame
SomeShapes: TypeAlias = SomePath | GeoDataFrame | GeoSeries | Geometry | Sequence[Geometry]
SomeArea: TypeAlias = SomeShapes | Sequence[float]
SomeScene = SomePath | Scene | DataArray | Dataset
SomeScenes = SomeScene | Iterable[SomeScene]
SomeHeight: TypeAlias = SomeRaster | SomeTable
SomeHeights: TypeAlias = SomeHeight | Iterable[SomeHeight]
SomeLayer: TypeAlias = SomeRaster | GeoDataFrame | GeoSeries | Geometry
SomeLayers: TypeAlias = SomeLayer | Iterable[SomeLayer]
SomeTargets = str | Sequence[str] | DataArray | Mapping[str, SomeRaster | Iterable[SomeRaster]]
SomeCrs: TypeAlias = str | int | CRS | ProjCRS

OutputFileOption = Annotated[SomePath, Option(Topic.OUTPUT, "FILE", "The file to write.")]
OutputFolderOption = Annotated[SomePath, Option(Topic.OUTPUT, "DIR", "The folder to write.")]
OverwriteOption = Annotated[bool, Option(Topic.OUTPUT, None, "Replace an existing output.")]
DatesOption = Annotated[SomePeriod | None, Option(Topic.SCENES, "FROM/TO", "Use only the scenes of this period.")]
HeightUnitOption = Annotated[
    LengthUnit | str | None,
    Option(
        Topic.HEIGHTS, "UNIT", "m, dm, cm, mm, ft or us-ft, for heights that state no unit. It also admits tall forest."
    ),
]
CrsOption = Annotated[
    SomeCrs | None,
    Option(Topic.POINTS, "EPSG:CODE", "The CRS of a table's x and y (default: that of the raster)."),
]
MaskOption = Annotated[
    SomeLayers | None,
    Option(
        Topic.FILTERS, "PATH", "Count only what lies in these polygons, or where these rasters are not 0.", many=True
    ),
]
ClassesOption = Annotated[
    SomeNumbers | None, Option(Topic.FILTERS, "CODES", "Keep only these codes of the mask, as in 6,7.")
]
TaskArchiveOption = Annotated[
    SomePath | None, Option(Topic.INPUT, "ARCHIVE", "The task's imagery, if it has been moved.")
]
DeviceOption = Annotated[
    str | TorchDevice | None, Option(Topic.HARDWARE, "NAME", "cpu, cuda or cuda:N (default: a GPU if there is one).")
]
PrecisionOption = Annotated[
    Precision | None, Option(Topic.HARDWARE, "NAME", "float32, bfloat16 or float16 (default: the fastest here).")
]
SchedulerOption = Annotated[str | None, Option(Topic.HARDWARE, "ADDRESS", "Run on the Dask cluster of this scheduler.")]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SceneOptions(Options):
    """What the user states about a scene. Each beats what its files say."""

    bands: Annotated[
        SomeWords | None, Option(Topic.SCENES, "NAMES", "Each band's name in file order, as in blue,green,red,nir.")
    ] = None
    wavelengths: Annotated[
        SomePath | None, Option(Topic.SCENES, "FILE", "A list or table of each band's centre wavelength.")
    ] = None
    scale: Annotated[
        SomeNumbers | None,
        Option(Topic.SCENES, "NUMBER", "Reflectance = number x scale + offset. One, or one for each band."),
    ] = None
    offset: Annotated[SomeNumbers | None, Option(Topic.SCENES, "NUMBER", "Added after the scale.")] = None
    date: Annotated[SomeDate | None, Option(Topic.SCENES, "YYYY-MM-DD", "When the scene was taken.")] = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompositeOptions(SceneOptions):
    """How several scenes are read as one."""

    dates: DatesOption = None
    cloud_buffer: Annotated[
        float, Option(Topic.SCENES, "METRES", "Distance kept from clouds in a composite.", minimum=0)
    ] = 60.0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PointOptions(Options):
    """How heights at scattered points are read."""

    height_field: Annotated[
        str | None,
        Option(Topic.POINTS, "NAME", "The points' column of heights; for GEDI, rh0 to rh100 (default rh98)."),
    ] = None
    radius: Annotated[
        float | None,
        Option(Topic.POINTS, "METRES", "The radius of each point's footprint, in place of any that the file gives."),
    ] = None
    crs: CrsOption = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PairOptions(PointOptions, CompositeOptions):
    """The imagery and measured heights that a height model learns from or is scored on."""

    image: Annotated[SomeScenes | None, Option(Topic.INPUT, "PATH", "Scenes, or folders of them.", many=True)] = None
    height: Annotated[
        SomeHeights | None,
        Option(Topic.INPUT, "PATH", "Canopy heights: rasters, GEDI L2A, points, or folders of them.", many=True),
    ] = None
    open_canopy: Annotated[
        SomePath | None, Option(Topic.INPUT, "DIR", "The Open-Canopy data set, in place of images and heights.")
    ] = None
    height_unit: HeightUnitOption = None
    height_date: Annotated[SomeDate | None, Option(Topic.HEIGHTS, "YYYY-MM-DD", "When heights were measured.")] = None
    max_years: Annotated[
        float,
        Option(Topic.HEIGHTS, "YEARS", "Longest gap allowed between image and heights.", minimum=0, maximum=math.inf),
    ] = 2.0

    def require_pairs(self, other_labels: SomeTargets | None = None, task_options: Sequence[str] = ()) -> None:
        """Require Open-Canopy, or images with heights or `other_labels`, and no option that belongs to another."""
        if self.open_canopy:
            fixed = names_in(PairOptions) - {"open_canopy", "scale", "offset", "date"}
            self.refuse({*fixed, *task_options, "target"}, "--open-canopy")
        elif self.image and (self.height or other_labels):
            self.refuse(task_options, "--image")
            if other_labels:
                self.refuse(["height", "height_unit", "height_date"], "--target")
        else:
            other = "--task" if task_options else "--open-canopy"
            raise LandgaugeError(f"Nothing was given to work on. Pass --image and --height, or {other}.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BiomassOptions(Options):
    """The formula that turns height into biomass and carbon."""

    forest_type: Annotated[
        ForestType | SomeRaster | None,
        Option(Topic.BIOMASS, "TYPE", "general, conifer, broadleaf or mixed. `map` and `pairs` take a raster too."),
    ] = None
    agb_a: Annotated[
        float | None, Option(Topic.BIOMASS, "NUMBER", "Your own a, in biomass (t/ha) = a x height (m) ^ b.")
    ] = None
    agb_b: Annotated[float | None, Option(Topic.BIOMASS, "NUMBER", "Your own b in that formula.")] = None
    carbon_fraction: Annotated[
        float | None,
        Option(Topic.BIOMASS, "NUMBER", "The fraction of biomass that is carbon (default 0.47).", above=0, maximum=1),
    ] = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DistributedOptions(Options):
    """The devices and machines that a network runs on."""

    device: DeviceOption = None
    devices: Annotated[int, Option(Topic.HARDWARE, "N", "Processes on each machine, one for each GPU.", minimum=1)] = 1
    nodes: Annotated[int, Option(Topic.HARDWARE, "N", "Machines that run this same command.", minimum=1)] = 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SupervisedOptions(PairOptions, DistributedOptions):
    """Any labelled data: imagery with heights or another target, or a task."""

    target: Annotated[
        SomeTargets | None,
        Option(Topic.INPUT, "NAME=RASTER", "A variable of your own, in place of heights.", many=True),
    ] = None
    task: Annotated[
        SomePath | None, Option(Topic.INPUT, "TASK", "A task from `task`, in place of images and heights.")
    ] = None
    archive: TaskArchiveOption = None
    frames: Annotated[
        int | None, Option(Topic.INPUT, "T", "Dates in each sample (default: as the task or model says).")
    ] = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RunOptions(DistributedOptions):
    """The recipe, length and seed of a training run."""

    preset: Annotated[PresetName, Option(Topic.TRAINING, "NAME", "paper gives the method as published.")] = "default"
    minutes: Annotated[
        float | None,
        Option(Topic.TRAINING, "N", "Wall-clock budget (default 10 for height, 3 for a task, 5 to pretrain).", above=0),
    ] = None
    steps: Annotated[
        int | None,
        Option(
            Topic.TRAINING, "N", "Train this many steps; the same seed repeats the run.", above=0, maximum=MAX_STEPS
        ),
    ] = None
    epochs: Annotated[
        int | None, Option(Topic.TRAINING, "N", "Train for this many passes over the data.", above=0, maximum=MAX_STEPS)
    ] = None
    seed: Annotated[
        int, Option(Topic.TRAINING, "N", "Seed of the weights and the batches.", minimum=0, maximum=2**32 - 1)
    ] = 0
    learning_rate: Annotated[float | None, Option(Topic.TRAINING, "NUMBER", "Peak learning rate.", above=0)] = None
    batch_size: Annotated[
        int | None, Option(Topic.TRAINING, "N", "Samples in each step, over all devices.", above=0)
    ] = None
    overwrite: OverwriteOption = False
