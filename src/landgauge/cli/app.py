"""The program that commands register with. Each passes its options, by name, to the function of the same name."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.parsing import JOIN_FILES

_JOINABLE = ("RASTER", "VECTOR", "PATH", "AREA")
_JOURNEYS = "demo info map train evaluate calibrate report download ingest task audit pretrain benchmark export pairs"


class _InJourneyOrder(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands, key=lambda name: f"{_JOURNEYS} {name}".split().index(name))


app = typer.Typer(
    cls=_InJourneyOrder,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


class _Command(TyperCommand):
    """Sees that no name from a shell's wildcard is dropped, or taken for something else.

    An option that may be repeated takes them all, as in `--image *.tif`, and any other refuses a second value.
    A bare word is the command's argument first, if that is still missing.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, Any] = {name: each for each in self.params for name in each.opts if name.startswith("-")}
        missing = sum(each.param_type_name == "argument" for each in self.params)
        spelled: list[str] = []
        for word in args:
            earlier, last = (options.get(each) for each in ["", "", *spelled][-2:])
            if not word.startswith("-") and (last is None or last.is_flag):
                if missing:
                    missing -= 1
                elif last is None and earlier and (earlier.multiple or earlier.metavar in _JOINABLE):
                    spelled.append(spelled[-2])
            spelled.append(word)
        _, _, used = self.make_parser(ctx).parse_args(list(spelled))
        for option in options.values():
            if used.count(option) > 1 and not (option.multiple or option.is_flag):
                remedy = JOIN_FILES if option.metavar in _JOINABLE else "Give it once."
                raise LandgaugeError(f"{option.opts[0]} takes one value, and was given several. {remedy}")
        return super().parse_args(ctx, spelled)


command = app.command(cls=_Command)


def run(name: str, show: Callable[[dict[str, Any]], str], given: dict[str, Any]) -> dict[str, Any]:
    """Options left at None take the function's own defaults."""
    given = dict(given)
    as_json = given.pop("as_json")
    result = getattr(landgauge, name)(**{key: value for key, value in given.items() if value is not None})
    print(json.dumps(result) if as_json else show(result))
    if not as_json:
        for note in result.get("notes", ()):
            print(f"Note: {note}", file=sys.stdout if name == "info" else sys.stderr)
    return result


def _show_version(asked: bool) -> None:
    if asked:
        print(f"landgauge {landgauge.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Measure land from satellite imagery: indices, height, biomass and carbon; archives, benchmarks and models."""
