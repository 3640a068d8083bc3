"""The settings of each preset."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from landgauge.models.description import Decoder
from landgauge.physics.allometry import QUANTILES


@dataclass(frozen=True)
class Optimisation:
    learning_rate: float
    weight_decay: float
    anneals: bool
    """The rate falls to zero over the budget. Otherwise it halves on a plateau, and a longer one ends the run."""
    averages_weights: bool
    most_epochs: int = 0
    default_minutes: float | None = None
    warm_up: float = 0.04
    betas: tuple[float, float] = (0.9, 0.999)
    clip: float | None = None
    """The largest norm of a gradient."""
    orthogonalises: bool = False
    """Muon steps the hidden layers, and AdamW the rest."""
    tolerance: float = 0.0
    """Later weights are kept unless they validate worse than the best by this share. A few blocks judge noisily."""


@dataclass(frozen=True)
class Recipe:
    name: str
    backbone: str
    freeze: bool
    coarsest_stage: int
    token_stride: int
    width: int | None
    """None is the width of the backbone's last stage."""
    decoder_width: int
    attention_radius: int | None
    quantiles: tuple[float, ...]
    optimisation: Optimisation
    crop: int
    batch_size: int
    zoom: float = 1.0
    """Half of the crops are scaled by a factor between this and its inverse."""
    turns: bool = False
    """Quarter turns throughout."""
    tumbling: float = 0.0
    """The share of the run in which crops are turned and flipped. The rest learns which way shadows fall."""
    jitter: float = 0.0
    """Standard deviation of the logarithm of a crop's random gain."""
    loss_weights: Mapping[str, float] = field(default_factory=lambda: {"height": 1.0})
    balances: bool = False
    """The weights give way to ones derived from the initial losses."""
    decoder: Decoder = "mlp"
    decoder_depth: int = 4
    baseline: str | None = None

    def quantiles_of(self, name: str) -> tuple[float, ...]:
        """Only height has intervals, and only where biomass is worked out from them."""
        return self.quantiles if name == "height" and "agb" not in self.loss_weights else (0.5,)


DEFAULT = Recipe(
    name="default",
    backbone="resnet18.a1_in1k",
    freeze=False,
    coarsest_stage=16,
    token_stride=4,
    width=64,
    decoder_width=64,
    attention_radius=2,
    quantiles=QUANTILES,
    optimisation=Optimisation(
        2e-3, 0.05, anneals=True, averages_weights=True, most_epochs=400, default_minutes=10, tolerance=0.05
    ),
    crop=96,
    batch_size=8,
    jitter=0.05,
)

COMPACT = replace(
    DEFAULT,
    backbone="compact",
    width=32,
    decoder_width=32,
    tumbling=0.7,
    optimisation=replace(DEFAULT.optimisation, learning_rate=4e-3, weight_decay=0.1, orthogonalises=True),
)
"""The default preset for that backbone, which gets enough steps to gain by turns and to repay Muon's cost."""

PAPER = Recipe(
    name="paper",
    backbone="swin_base_patch4_window7_224.ms_in22k",
    freeze=True,
    coarsest_stage=32,
    token_stride=32,
    width=None,
    decoder_width=1024,
    attention_radius=None,
    quantiles=(0.5,),
    optimisation=Optimisation(1e-4, 0.0, anneals=False, averages_weights=False, most_epochs=25, default_minutes=None),
    crop=224,
    batch_size=8,
    zoom=2.0,
    turns=True,
    loss_weights={  # the paper's table II
        "ndvi": 0.0386,
        "gndvi": 0.0440,
        "savi": 0.0501,
        "evi": 0.1700,
        "ndwi": 0.0418,
        "height": 0.2052,
        "agb": 0.2121,
        "carbon": 0.2381,
    },
)

RECIPES = {recipe.name: recipe for recipe in (DEFAULT, PAPER)}
