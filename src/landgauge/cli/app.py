"""The program that commands register with. Each passes its options, by name, to the function of the same name."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import landgauge

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


class ManyValues(TyperCommand):
    """Lets `--labels` and `--exclude` take all the names that a shell's wildcard gives."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in args:
            continues = spelled[-2:-1] in (["--labels"], ["--exclude"]) and not word.startswith("-")
            spelled += [spelled[-2], word] if continues else [word]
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
