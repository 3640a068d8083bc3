"""Roots, and carbon as carbon dioxide."""

import math
from contextlib import suppress
from dataclasses import dataclass

from landgauge.errors import LandgaugeError

CO2_PER_CARBON = 44 / 12

_ROOT_TO_SHOOT = {  # IPCC 2006, volume 4, table 4.4: (up to this many t/ha above ground, ratio)
    "tropical-rainforest": ((math.inf, 0.37),),
    "tropical-mountain": ((math.inf, 0.27),),
    "tropical-shrubland": ((math.inf, 0.40),),
    "tropical-moist": ((125, 0.20), (math.inf, 0.24)),
    "tropical-dry": ((20, 0.56), (math.inf, 0.28)),
    "temperate-conifer": ((50, 0.40), (150, 0.29), (math.inf, 0.20)),
    "temperate-broadleaf": ((75, 0.46), (150, 0.23), (math.inf, 0.24)),
    "boreal": ((75, 0.39), (math.inf, 0.24)),
}


@dataclass(frozen=True)
class Roots:
    source: str
    classes: tuple[tuple[float, float], ...]

    @classmethod
    def parse(cls, value: str | float) -> Roots:
        if (name := str(value).lower()) in _ROOT_TO_SHOOT:
            return cls(f"IPCC 2006, table 4.4, {name}", _ROOT_TO_SHOOT[name])
        with suppress(ValueError):
            if 0 < (ratio := float(value)) <= 5:
                return cls(f"a stated ratio of {ratio:g}", ((math.inf, ratio),))
        raise LandgaugeError(
            f"--roots is {value!r}. Give a ratio with a decimal point, such as 0.24, "
            f"or one of {', '.join(_ROOT_TO_SHOOT)}."
        )

    def ratio(self, agb_t_ha: float) -> float:
        return next(ratio for limit, ratio in self.classes if agb_t_ha < limit)
