"""The decorator that turns a function of an options dataclass into a public function of flat keywords."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from landgauge.errors import for_caller, in_python
from landgauge.options.declaration import Options, Parameter, parameters

_KEYS_OF_MESSAGES = ("notes", "failed", "leaks", "reason", "error")
_KEYS_OF_PARTS = ("scenes", "failed", "dropped", "runs")  # lists of dictionaries that hold messages too
_RAISES = """

Raises
------
LandgaugeError
    If an input or an option cannot be used. The message says why, and what to do."""


class RegisteredCommand(NamedTuple):
    """One command, as the command line runs it."""

    options: type[Options]
    run: Callable[[Any], Any]
    summary: str


class _ShortSignature(inspect.Signature):
    """A signature that prints its types without their modules, which would fill the lines of `help`."""

    def format(self, **layout: Any) -> str:
        return re.sub(r"\b(?:[a-z]+\.)+(?=[A-Z])", "", super().format(**layout))


COMMANDS: dict[str, RegisteredCommand] = {}


def command[**Arguments, Group: Options, Result](
    group: Callable[Arguments, Group],
) -> Callable[[Callable[[Group], Result]], Callable[Arguments, Result]]:
    """Give a function the fields of `group` as its parameters, document them, and register it as a command."""
    options_type = cast("type[Options]", group)
    declared = parameters(options_type)

    def decorate(run: Callable[[Group], Result]) -> Callable[Arguments, Result]:
        name = run.__name__
        returned = run.__annotations__["return"]
        signature = _ShortSignature([_signature_parameter(each) for each in declared], return_annotation=returned)
        summary, _, after_returns = (run.__doc__ or "").partition("\n\nReturns\n")

        def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            from landgauge import objects  # neither is needed for `--help`
            from landgauge.progress import log_notes

            arguments = _bind(name, signature, args, kwargs)
            result: Any = objects.call(lambda staged: run(cast("Group", options_type(**staged))), arguments)
            log_notes(result.get("notes", ()))
            _respell_messages(result)
            return cast("Result", result)

        function.__name__ = name
        function.__qualname__ = name
        function.__module__ = "landgauge"  # where users, `help` and pickle find it
        function.__doc__ = _docstring(summary, declared, after_returns)
        function.__signature__ = signature  # type: ignore[attr-defined]
        function.__annotations__ = {each.name: each.type for each in declared} | {"return": returned}
        COMMANDS[name] = RegisteredCommand(options_type, run, summary)
        return function

    return decorate


def _bind(name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, or raise the TypeError that a plain function would."""
    for keyword in kwargs:
        if keyword not in signature.parameters:
            import difflib

            close = difflib.get_close_matches(keyword, signature.parameters, n=1)
            hint = f". Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}{hint}")
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{name}() {error}") from None


def _respell_messages(result: dict[str, Any]) -> None:
    """Spell the notes and failures of a result for the caller, in place."""
    for key in _KEYS_OF_MESSAGES:
        value = result.get(key)
        if isinstance(value, str):
            result[key] = for_caller(value)
        elif isinstance(value, list):
            result[key] = [for_caller(item) if isinstance(item, str) else item for item in value]
    for key in _KEYS_OF_PARTS:
        if isinstance(result.get(key), list):
            for part in result[key]:
                if isinstance(part, dict):
                    _respell_messages(part)


def _signature_parameter(parameter: Parameter) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if parameter.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = inspect.Parameter.empty if parameter.required else parameter.default
    return inspect.Parameter(parameter.name, kind, default=default, annotation=parameter.type)


def _docstring(summary: str, declared: tuple[Parameter, ...], after_returns: str) -> str:
    """Put a NumPy-style list of parameters between a function's summary and its own last sections."""
    lines = [summary, "", "Parameters", "----------"]
    for parameter in declared:
        kind = parameter.type_text
        if parameter.default is None:
            kind += ", optional"
        elif not parameter.required:
            kind += f", default {parameter.default!r}"
        lines.append(f"{parameter.name} : {kind}")
        lines.append(f"    {in_python(parameter.option.help)}")
    returns, heading, examples = after_returns.partition("\n\nExamples\n")
    lines += ["", "Returns", returns + _RAISES + heading + examples]
    return "\n".join(lines)
