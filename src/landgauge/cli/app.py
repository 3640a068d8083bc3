"""The program that commands register with. Each passes its options, by name, to the function of the same name."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import landgauge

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


class ManyValues(TyperCommand):
    """Lets an option that may be repeated take all the names that a shell's wildcard gives, as in `--image *.tif`.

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
                elif last is None and earlier and earlier.multiple:
                    spelled.append(spelled[-2])
            spelled.append(word)
        return super().parse_args(ctx, spelled)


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
