"""The variables that can be mapped: the five indices, the user's own formulas, and height, biomass and carbon.

An index is NaN where its denominator is not positive, or is so near zero that the index passes `MAX_INDEX`. That
happens only where reflectance is negative or, for EVI, over snow and haze.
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

MAX_INDEX = 2.0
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
    """What a scene's values measure. Each member is also its own description in words.

    Examples
    --------
    >>> landgauge.open_scene("scene.tif").unit.is_reflectance
    True
    """

    SURFACE = "surface reflectance"
    TOP_OF_ATMOSPHERE = "top-of-atmosphere reflectance"
    REFLECTANCE = "reflectance"
    """On a scale of 0 to 1, with nothing to say whether the atmosphere was removed."""
    RADIANCE = "radiance"
    UNCALIBRATED = "uncalibrated"

    @property
    def is_reflectance(self) -> bool:
        """Whether the values are reflectance of any kind, from 0 to 1."""
        return self in (Unit.SURFACE, Unit.TOP_OF_ATMOSPHERE, Unit.REFLECTANCE)

    def matches(self, other: Unit) -> bool:
        """Say whether values in two units can be mixed.

        Parameters
        ----------
        other : Unit
            The other unit.

        Returns
        -------
        bool
            True for the same unit, and for plain reflectance with either other kind of reflectance.
        """
        return self is other or (Unit.REFLECTANCE in (self, other) and self.is_reflectance and other.is_reflectance)


def ndvi(*, red: Any, nir: Any) -> Any:
    """Compute the normalised difference vegetation index, (nir - red) / (nir + red).

    Parameters
    ----------
    red, nir : number, numpy.ndarray, xarray.DataArray or torch.Tensor
        Reflectance, or any values on one scale, in the red and near-infrared bands.

    Returns
    -------
    number, numpy.ndarray, xarray.DataArray or torch.Tensor
        The index, of the same kind and shape as the bands, and NaN where it is undefined. Lazy arrays stay lazy.

    Examples
    --------
    >>> round(float(landgauge.ndvi(red=0.1, nir=0.4)), 2)
    0.6
    """
    return _normalised_difference(nir, red)


def gndvi(*, green: Any, nir: Any) -> Any:
    """Compute the green NDVI, (nir - green) / (nir + green).

    Parameters
    ----------
    green, nir : number, numpy.ndarray, xarray.DataArray or torch.Tensor
        Reflectance, or any values on one scale, in the green and near-infrared bands.

    Returns
    -------
    number, numpy.ndarray, xarray.DataArray or torch.Tensor
        The index, of the same kind and shape as the bands, and NaN where it is undefined. Lazy arrays stay lazy.

    Examples
    --------
    >>> round(float(landgauge.gndvi(green=0.08, nir=0.4)), 2)
    0.67
    """
    return _normalised_difference(nir, green)


def ndwi(*, green: Any, nir: Any) -> Any:
    """Compute McFeeters' water index, (green - nir) / (green + nir), which is the negative of GNDVI.

    Parameters
    ----------
    green, nir : number, numpy.ndarray, xarray.DataArray or torch.Tensor
        Reflectance, or any values on one scale, in the green and near-infrared bands.

    Returns
    -------
    number, numpy.ndarray, xarray.DataArray or torch.Tensor
        The index, of the same kind and shape as the bands, and NaN where it is undefined. Lazy arrays stay lazy.

    Examples
    --------
    >>> round(float(landgauge.ndwi(green=0.08, nir=0.4)), 2)
    -0.67
    """
    return _normalised_difference(green, nir)


def savi(*, red: Any, nir: Any) -> Any:
    """Compute the soil-adjusted vegetation index, 1.5 (nir - red) / (nir + red + 0.5).

    Parameters
    ----------
    red, nir : number, numpy.ndarray, xarray.DataArray or torch.Tensor
        Reflectance from 0 to 1 in the red and near-infrared bands.

    Returns
    -------
    number, numpy.ndarray, xarray.DataArray or torch.Tensor
        The index, of the same kind and shape as the bands, and NaN where it is undefined. Lazy arrays stay lazy.

    Examples
    --------
    >>> round(float(landgauge.savi(red=0.1, nir=0.4)), 2)
    0.45
    """
    red = _floats(red)
    nir = _floats(nir)
    return _ratio(1.5 * (nir - red), nir + red + 0.5)


def evi(*, blue: Any, red: Any, nir: Any) -> Any:
    """Compute the enhanced vegetation index, 2.5 (nir - red) / (nir + 6 red - 7.5 blue + 1).

    Parameters
    ----------
    blue, red, nir : number, numpy.ndarray, xarray.DataArray or torch.Tensor
        Reflectance from 0 to 1 in the blue, red and near-infrared bands.

    Returns
    -------
    number, numpy.ndarray, xarray.DataArray or torch.Tensor
        The index, of the same kind and shape as the bands, and NaN where it is undefined. Lazy arrays stay lazy.

    Examples
    --------
    >>> round(float(landgauge.evi(blue=0.05, red=0.1, nir=0.4)), 2)
    0.46
    """
    blue = _floats(blue)
    red = _floats(red)
    nir = _floats(nir)
    return _ratio(2.5 * (nir - red), nir + 6 * red - 7.5 * blue + 1, _MIN_EVI_DENOMINATOR)


def _normalised_difference(first: Any, second: Any) -> Any:
    first = _floats(first)
    second = _floats(second)
    return _ratio(first - second, first + second)


def _floats(values: Any) -> Any:
    """Return integers as floats, since unsigned ones wrap when subtracted."""
    if isinstance(values, np.ma.MaskedArray):
        return _floats(values.data) * np.where(values.mask, np.float32("nan"), np.float32(1))
    if not hasattr(values, "dtype"):
        return np.asarray(values, float)
    return values if "float" in str(values.dtype) else values * 1.0


def _ratio(numerator: Any, denominator: Any, min_denominator: float = 0.0) -> Any:
    if hasattr(denominator, "where"):  # xarray and torch
        quotient = numerator / denominator.where(denominator > min_denominator, np.nan)
        return quotient.where(abs(quotient) <= MAX_INDEX, np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        quotient = np.asarray(numerator / denominator)
    is_undefined = (denominator <= min_denominator) | (quotient > MAX_INDEX) | (quotient < -MAX_INDEX)
    np.copyto(quotient, np.nan, where=is_undefined)
    return quotient[()]


@dataclass(frozen=True)
class Variable:
    """One band of a map: its name, its unit, how it is drawn, and for an index how it is computed."""

    name: str
    title: str
    unit: str = ""
    formula: Callable[..., Any] | None = None
    """Takes `bands` by keyword. A variable with no formula comes from heights or from a model."""
    bands: tuple[str, ...] = ()
    needs_reflectance: bool = False
    colours: str = "viridis"

    def compute(self, bands: Mapping[str, Any]) -> Any:
        """Apply the formula to the bands, which are given by name."""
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
"""Every built-in variable, in the order of a map's bands."""


def parse_index(definition: str) -> Variable:
    """Read a user's own index, such as `ndre=(nir - rededge1) / (nir + rededge1)`.

    The text is parsed into arithmetic on bands, and is never run as code.
    """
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
    """Return the function that evaluates one node of a formula, and add the bands that it names to `bands`."""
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
            function = _OPERATORS[type(operator)]
            arguments = [left, right]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            function = _OPERATORS[type(sign)]
            arguments = [operand]
        case ast.Call(ast.Name(id=name), arguments, []) if (
            name in _FUNCTIONS and len(arguments) == _FUNCTIONS[name].nin
        ):
            function = _FUNCTIONS[name]
        case _:
            raise ValueError(f"{ast.unparse(node)} is not allowed")
    terms = [_compile(argument, bands, depth + 1) for argument in arguments]
    return lambda values: function(*(term(values) for term in terms))
