"""The decorator that turns a function of an options dataclass into a public function of flat keywords."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from landgauge.options.declaration import Options, Parameter, parameters


class RegisteredCommand(NamedTuple):
    """One command, as the command line runs it."""

    options: type[Options]
    run: Callable[[Any], Any]
    summary: str


COMMANDS: dict[str, RegisteredCommand] = {}


def command[**Arguments, Group: Options, Result](
    group: Callable[Arguments, Group],
) -> Callable[[Callable[[Group], Result]], Callable[Arguments, Result]]:
    """Give a function the fields of `group` as its parameters, document them, and register it as a command."""
    options_type = cast("type[Options]", group)
    declared = parameters(options_type)

    def decorate(run: Callable[[Group], Result]) -> Callable[Arguments, Result]:
        signature = inspect.Signature(
            [_signature_parameter(parameter) for parameter in declared], return_annotation=run.__annotations__["return"]
        )

        def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return run(group(*args, **kwargs))

        prose, separator, rest = (run.__doc__ or "").partition("\n\nReturns\n")
        function.__name__ = function.__qualname__ = run.__name__
        function.__module__ = run.__module__
        function.__doc__ = f"{prose}\n\n{_parameters_section(declared)}{separator}{rest}"
        function.__signature__ = signature  # type: ignore[attr-defined]
        function.__annotations__ = {each.name: each.type for each in declared} | {"return": signature.return_annotation}
        COMMANDS[run.__name__] = RegisteredCommand(options_type, run, prose)
        return function

    return decorate


def _signature_parameter(parameter: Parameter) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if parameter.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = inspect.Parameter.empty if parameter.required else parameter.default
    return inspect.Parameter(parameter.name, kind, default=default, annotation=parameter.type)


def _parameters_section(declared: tuple[Parameter, ...]) -> str:
    lines = ["Parameters", "----------"]
    for parameter in declared:
        lines += [parameter.name, textwrap.indent(parameter.option.help, "    ")]
    return "\n".join(lines)
