"""A user's own index. Its text is parsed into arithmetic on bands, and is never run as code."""

import ast
import keyword
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.physics.variables import CLEAR_COUNT, VARIABLES, Variable

MOST_CHARACTERS = 1000
_MOST_DEPTH = 100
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


def parse_index(definition: str) -> Variable:
    """`NAME=FORMULA`, such as `ndre=(nir - rededge1) / (nir + rededge1)`."""
    if len(definition) > MOST_CHARACTERS:
        raise LandgaugeError(f"--index has {len(definition)} characters; the limit is {MOST_CHARACTERS}. Shorten it.")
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
    if depth > _MOST_DEPTH:
        raise ValueError(f"more than {_MOST_DEPTH} operations deep")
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
