"""The label products of the ChronoEarth benchmark, such as CDL and CORINE: their classes, years and filters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from landgauge.errors import LandgaugeError
from landgauge.options.per_command import TaskKind

Codes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class LabelProduct:
    """A published map of labels, and the paper's rules for making a task of it."""

    name: str
    kind: TaskKind
    classes: Codes
    """In the paper's order. A class map shows each one's first code."""
    fill: tuple[int, ...]
    background: Sequence[int] = ()
    max_background: float = 1
    min_entropy: float = 0.1
    min_change: float = 0
    year_pattern: str | None = None
    """Finds the year, of four digits or two, in the provider's file names."""
    years_by_name: Mapping[str, int] = field(default_factory=dict)
    """For releases whose files are named after another year than the last that they map."""
    years_before: int = 0
    """A map also labels the imagery of this many earlier years."""
    timeless: bool = False
    other_layers: str | None = None
    """Matches the provider's files that are not the labels."""
    has_other_bands: bool = False
    """Whether its files may hold further bands after the labels."""
    merged_in_forecasts: Mapping[str, str] = field(default_factory=dict)
    event_epoch: int | None = None
    """Set where a code is the year of a change, counted from this one."""
    surely_mapped: int = 0
    """The last year of changes that every release holds."""
    last_training_year: int | None = None
    """Later imagery forms the temporal test sets."""
    training_regions: tuple[str, ...] = ()
    distant_regions: tuple[str, ...] = ()

    def classes_for(self, horizon: str) -> Codes:
        """Return the codes of each class in a task of this horizon."""
        classes = {name: list(codes) for name, codes in self.classes.items()}
        if horizon == "long":
            for name, into in self.merged_in_forecasts.items():
                classes[into] += classes.pop(name)
        return classes


_CROPS = {
    "almonds": [75],
    "rice": [3],
    "soybeans": [5],
    "grapes": [69],
    "winter wheat and soybeans": [26],
    "other hay": [37],
    "winter wheat": [24, 236, 238],
    "fallow": [61],
    "spring wheat": [23],
    "alfalfa": [36],
    "corn": [1, 225, 226, 228, 237, 241],
}
_NOT_CROPS = (63, 64, 65, 81, 82, 83, 87, 88, 111, 112, 121, 122, 123, 124, 131, 141, 142, 143, 152, 176, 190, 195)
_OTHER_CROPS = [44, *sorted(set(range(1, 255)).difference([44], _NOT_CROPS, *_CROPS.values()))]

# CORINE's rasters hold each class's place in this list, from 1; its vectors and some exports hold the code itself.
_CLC = (
    *(111, 112, 121, 122, 123, 124, 131, 132, 133, 141, 142, 211, 212, 213, 221, 222, 223, 231, 241, 242, 243, 244),
    *(311, 312, 313, 321, 322, 323, 324, 331, 332, 333, 334, 335, 411, 412, 421, 422, 423, 511, 512, 521, 522, 523),
)


def _clc(*places: int) -> list[int]:
    return [*places, *(_CLC[place - 1] for place in places)]


_DECLARED = (
    LabelProduct(
        "cdl",
        "segmentation",
        {**_CROPS, "other crops": _OTHER_CROPS},
        fill=(0, 255),
        background=_NOT_CROPS,
        max_background=0.8,
        year_pattern=r"(?<![a-z])cdl[-_]?(\d{4})(?![\dm])",
        other_layers="confidence|cultivated|frequency",
        merged_in_forecasts={"almonds": "other crops"},
    ),
    LabelProduct(
        "clcd",
        "segmentation",
        {"cropland": [1], "forest": [2], "grassland": [4], "water": [5], "snow and ice": [6], "barren": [7]}
        | {"built-up": [8]},
        fill=(0,),
        background=(3, 9),
        max_background=0.1,
    ),
    LabelProduct(
        "nlcd",
        "segmentation",
        {
            "open water": [11],
            "ice and snow": [12],
            "developed, open space": [21],
            "developed, low intensity": [22],
            "developed, medium intensity": [23],
            "developed, high intensity": [24],
            "barren": [31],
            "deciduous forest": [41],
            "evergreen forest": [42],
            "mixed forest": [43],
            "shrub": [52],
            "grassland": [71],
            "pasture": [81],
            "crops": [82],
            "woody wetland": [90],
            "herbaceous wetland": [95],
        },
        fill=(250, 0, 255),
        background=(51, 72, 73, 74),
        max_background=0.1,
        year_pattern=r"(?:nlcde?|lndcov)[-_ ]?(\d{4}|92|0[1468]|1[1369]|21)(?![\dm])",
        other_layers="lndchg|lndcnf|fctimp|impdsc|spcchg|impervious|change_index",
    ),
    LabelProduct(
        "isdasoil",
        "multilabel",
        {"clay": [1], "sandy clay": [3], "clay loam": [4], "sandy clay loam": [6], "loam": [7], "sandy loam": [9]}
        | {"loamy sand": [11], "sand": [12]},
        fill=(255, 0),
        background=(2, 5, 8, 10),
        timeless=True,
        other_layers=r"20(\.\.|[-_])50",
        has_other_bands=True,
    ),
    LabelProduct(
        "corine",
        "multilabel",
        {
            "urban fabric": _clc(1, 2),
            "industrial or commercial units": _clc(3),
            "arable land": _clc(12, 13, 14),
            "permanent crops": _clc(15, 16, 17, 19),
            "pastures": _clc(18),
            "complex cultivation": _clc(20),
            "agriculture with natural vegetation": _clc(21),
            "agro-forestry": _clc(22),
            "broad-leaved forest": _clc(23),
            "coniferous forest": _clc(24),
            "mixed forest": _clc(25),
            "grassland and sparse vegetation": _clc(26, 32),
            "moors and sclerophyllous vegetation": _clc(27, 28),
            "transitional woodland": _clc(29),
            "beaches and dunes": _clc(30),
            "inland wetland": _clc(35, 36),
            "coastal wetland": _clc(37, 38),
            "inland water": _clc(40, 41),
            "marine water": _clc(42, 43, 44),
        },
        fill=(128, 0, 48, 49, 50, -128, 255, 990, 995, 999),
        background=_clc(*range(4, 12), 31, 33, 34, 39),
        # CLC2018_CLC2012 is the map of 2012, as revised for 2018. g100_06 is that of 2006 at 100 m.
        year_pattern=r".*(?:clc[-_ ]?|(?<![a-z])g(?:100|250)_)(\d{4}|90|00|06|12|18|24)(?![\dm])",
        years_before=5,
        other_layers=r"_cha\d|_ch\d\d",
        last_training_year=2012,
    ),
    LabelProduct(
        "gfc",
        "change",
        {"no loss": [0], "forest loss": range(1, 51)},
        fill=(255,),
        min_entropy=0,
        min_change=0.1,
        year_pattern=r"(?:gfc[-_]?|global_forest_change_)(\d{4})",
        years_by_name={"hansen_gfc2013": 2012, "hansen_gfc2014": 2013, "hansen_gfc2015": 2014},
        timeless=True,
        other_layers=r"treecover|_gain|datamask|_first|_last|_loss_\d\d[ns]",
        event_epoch=2000,
        surely_mapped=2012,
        training_regions=("EU", "NA", "EA"),
        distant_regions=("AF", "LA", "OC", "SWA"),
    ),
)
PRODUCTS = {product.name: product for product in _DECLARED}


def find_product(name: str) -> LabelProduct:
    """Return the product that `--product` names."""
    if name.lower() not in PRODUCTS:
        raise LandgaugeError(
            f"--product is {name!r}. Choose from {', '.join(PRODUCTS)}, or leave it out for labels of your own."
        )
    return PRODUCTS[name.lower()]
