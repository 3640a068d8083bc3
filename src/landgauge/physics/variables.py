"""MERGED: rewrite this docstring.

What a scene's values measure.

The five indices. Each formula takes NumPy arrays, xarray DataArrays (lazy ones stay lazy) or torch tensors.

An index is NaN where its denominator is not positive, or is so near zero that the index passes `LIMIT`.
That happens only where reflectance is negative or, for EVI, over snow and haze.

Everything that can be mapped, in the order of a map's bands.

A user's own index. Its text is parsed into arithmetic on bands, and is never run as code.
"""

import ast
import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from landgauge.errors import LandgaugeError

LIMIT = 2.0
_MIN_EVI_DENOMINATOR = 0.1  # land gives 1 or more
MAX_CHARACTERS = 1000
_MAX_DEPTH = 100
_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "tanh": np.tanh,
    "min": np.minimum,
    "max": np.maximum,
}
_Term = Callable[[Mapping[str, np.ndarray]], Any]


class Unit(StrEnum):
    SURFACE = "surface reflectance"
    TOP_OF_ATMOSPHERE = "top-of-atmosphere reflectance"
    REFLECTANCE = "reflectance"
    """On a scale of 0 to 1, with nothing to say whether the atmosphere was removed."""
    RADIANCE = "radiance"
    UNCALIBRATED = "uncalibrated"

    @property
    def is_reflectance(self) -> bool:
        return self in (Unit.SURFACE, Unit.TOP_OF_ATMOSPHERE, Unit.REFLECTANCE)

    def matches(self, other: Unit) -> bool:
        """Whether values in the two units can be mixed."""
        return self is other or (Unit.REFLECTANCE in (self, other) and self.is_reflectance and other.is_reflectance)


def ndvi(*, red: Any, nir: Any) -> Any:
    """Normalised difference vegetation index."""
    return _normalised_difference(nir, red)


def gndvi(*, green: Any, nir: Any) -> Any:
    """Green NDVI."""
    return _normalised_difference(nir, green)


def ndwi(*, green: Any, nir: Any) -> Any:
    """McFeeters' water index, which is the negative of GNDVI."""
    return _normalised_difference(green, nir)


def savi(*, red: Any, nir: Any) -> Any:
    """Soil-adjusted vegetation index with L = 0.5. It needs reflectance from 0 to 1."""
    red, nir = _floats(red), _floats(nir)
    return _ratio(1.5 * (nir - red), nir + red + 0.5)


def evi(*, blue: Any, red: Any, nir: Any) -> Any:
    """Enhanced vegetation index. It needs reflectance from 0 to 1."""
    blue, red, nir = _floats(blue), _floats(red), _floats(nir)
    return _ratio(2.5 * (nir - red), nir + 6 * red - 7.5 * blue + 1, _MIN_EVI_DENOMINATOR)


def _normalised_difference(first: Any, second: Any) -> Any:
    first, second = _floats(first), _floats(second)
    return _ratio(first - second, first + second)


def _floats(values: Any) -> Any:
    """Integers as floats, since unsigned ones wrap when subtracted."""
    if isinstance(values, np.ma.MaskedArray):
        return _floats(values.data) * np.where(values.mask, np.float32("nan"), np.float32(1))
    if not hasattr(values, "dtype"):
        return np.asarray(values, float)
    return values if "float" in str(values.dtype) else values * 1.0


def _ratio(numerator: Any, denominator: Any, least_denominator: float = 0.0) -> Any:
    if hasattr(denominator, "where"):  # xarray and torch
        quotient = numerator / denominator.where(denominator > least_denominator, np.nan)
        return quotient.where(abs(quotient) <= LIMIT, np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        quotient = np.asarray(numerator / denominator)
    np.copyto(quotient, np.nan, where=(denominator <= least_denominator) | (quotient > LIMIT) | (quotient < -LIMIT))
    return quotient[()]


@dataclass(frozen=True)
class Variable:
    name: str
    title: str
    unit: str = ""
    formula: Callable[..., Any] | None = None
    """Takes `bands` by keyword. A variable with no formula comes from heights or from a model."""
    bands: tuple[str, ...] = ()
    needs_reflectance: bool = False
    colours: str = "viridis"

    def compute(self, bands: Mapping[str, Any]) -> Any:
        assert self.formula is not None
        return self.formula(**{name: bands[name] for name in self.bands})


INDICES = (
    Variable("ndvi", "NDVI", "", ndvi, ("red", "nir"), colours="RdYlGn"),
    Variable("gndvi", "GNDVI", "", gndvi, ("green", "nir"), colours="RdYlGn"),
    Variable("savi", "SAVI", "", savi, ("red", "nir"), needs_reflectance=True, colours="RdYlGn"),
    Variable("evi", "EVI", "", evi, ("blue", "red", "nir"), needs_reflectance=True, colours="RdYlGn"),
    Variable("ndwi", "NDWI", "", ndwi, ("green", "nir"), colours="BrBG"),
)
STRUCTURE = (
    Variable("height", "Canopy height", "m"),
    Variable("agb", "Above-ground biomass", "t/ha", colours="YlGn"),
    Variable("carbon", "Above-ground carbon", "t C/ha", colours="YlOrBr"),
)
STRUCTURE_NAMES = tuple(variable.name for variable in STRUCTURE)
UNCERTAINTY = (
    Variable("height_low", "Height, low end of 90%", "m"),
    Variable("height_high", "Height, high end of 90%", "m"),
    Variable("agb_sd", "Standard error of biomass", "t/ha", colours="magma"),
    Variable("unfamiliar", "Unlike the training imagery", "flag", colours="Reds"),
    Variable("remoteness", "Far from the training ground", "share", colours="Reds"),
)
RATIO_INDICES = tuple(index for index in INDICES if not index.needs_reflectance)
"""Those that a scale common to all bands leaves unchanged."""
CLEAR_COUNT = Variable("clear_count", "Clear observations", "count", colours="cividis")
VARIABLES = {variable.name: variable for variable in (*INDICES, *STRUCTURE, *UNCERTAINTY)}


def parse_index(definition: str) -> Variable:
    """`NAME=FORMULA`, such as `ndre=(nir - rededge1) / (nir + rededge1)`."""
    if len(definition) > MAX_CHARACTERS:
        raise LandgaugeError(f"--index has {len(definition)} characters; the limit is {MAX_CHARACTERS}. Shorten it.")
    name, _, text = (part.strip() for part in definition.lower().partition("="))
    if not text or not re.fullmatch(r"[a-z]\w*", name) or keyword.iskeyword(name):
        raise LandgaugeError(f"--index is {definition!r}. Write NAME=FORMULA, as in 'ratio=nir/red'.")
    if name in VARIABLES or name == CLEAR_COUNT.name:
        raise LandgaugeError(f"--index {name} has the name of a built-in variable. Choose another name.")
    bands: list[str] = []
    try:
        # People write ^ for a power, and paste a typographic minus sign from papers.
        tree = ast.parse(text.replace("^", "**").replace("\N{MINUS SIGN}", "-"), mode="eval")
        term = _compile(tree.body, bands, 0)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise LandgaugeError(
            f"--index {name}: cannot use {text!r} ({error.args[0] if error.args else 'too deeply nested'}). "
            f"A formula has band names, numbers, + - * / ^, brackets, and the functions {', '.join(_FUNCTIONS)}."
        ) from None
    if not bands:
        raise LandgaugeError(f"--index {name}: {text!r} uses no band. Name one, such as red or nir.")

    def formula(**values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = term(values)
        usable = np.isfinite(result)
        for layer in values.values():
            usable &= ~np.isnan(layer)  # a power can turn NaN into 1
        return np.where(usable, result, np.nan)

    return Variable(name, f"{name} = {text}", formula=formula, bands=tuple(dict.fromkeys(bands)))


def _compile(node: ast.expr, bands: list[str], depth: int) -> _Term:
    if depth > _MAX_DEPTH:
        raise ValueError(f"more than {_MAX_DEPTH} operations deep")
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            with np.errstate(over="ignore"):
                number = np.float32(value)
            return lambda values: number
        case ast.Name(id=band):
            bands.append(band)
            return lambda values: values[band]
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            function, arguments = _OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            function, arguments = _OPERATORS[type(sign)], [operand]
        case ast.Call(ast.Name(id=name), arguments, []) if (
            name in _FUNCTIONS and len(arguments) == _FUNCTIONS[name].nin
        ):
            function = _FUNCTIONS[name]
        case _:
            raise ValueError(f"{ast.unparse(node)} is not allowed")
    terms = [_compile(argument, bands, depth + 1) for argument in arguments]
    return lambda values: function(*(term(values) for term in terms))
