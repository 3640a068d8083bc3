"""The click program, built from the declared options of each function in `api`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click

import landgauge
from landgauge.api.functions import COMMANDS
from landgauge.cli import display
from landgauge.errors import LandgaugeError
from landgauge.options.declaration import Options, Parameter, Topic, flag, parameters
from landgauge.options.groups import DistributedOptions
from landgauge.parsing import JOIN_FILES

JOURNEYS = {
    "First steps": ("demo", "info"),
    "Carbon by parcel": ("train", "evaluate", "map", "calibrate", "report"),
    "Temporal models (with train, evaluate and map)": ("download", "ingest", "task", "audit", "pretrain", "benchmark"),
    "For other software": ("export", "pairs"),
}
_JOINABLE = ("RASTER", "VECTOR", "PATH", "AREA")  # the metavars of files that can be joined into one
_INTERRUPTED = 130  # as a shell reports Ctrl-C


class _ClickProgram(click.Group):
    """Builds only the command that is run, and lists the commands by journey."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in JOURNEYS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return ClickCommand(cmd_name) if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-"):
            import difflib

            close = difflib.get_close_matches(args[0], COMMANDS, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, as for bad input
            sys.exit(_INTERRUPTED)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for journey, names in JOURNEYS.items():
            with formatter.section(journey):
                formatter.write_dl([(f"{name:<9}", COMMANDS[name].summary.partition("\n\n")[0]) for name in names])


class ClickCommand(click.Command):
    """One command, whose options are listed by topic."""

    def __init__(self, name: str) -> None:
        self._command = COMMANDS[name]
        self._declared = {parameter.name: parameter for parameter in parameters(self._command.options)}
        as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object and nothing else.")
        params = [_click_parameter(parameter) for parameter in self._declared.values()]
        super().__init__(name, params=[*params, as_json], help=self._command.summary)

    def invoke(self, ctx: click.Context) -> None:
        """Run the command, print its result and its notes, and exit with a status if a part of it failed."""
        from landgauge.progress import log_to_stderr  # `--help` need not load logging

        name = str(self.name)
        as_json = ctx.params.pop("as_json")
        given = {key: value for key, value in ctx.params.items() if value != () or self._declared[key].required}
        options = self._command.options(**given)
        with log_to_stderr():
            result = self._command.run(options)
        if not _is_silent_worker(options):
            _print_result(name, result, as_json=as_json)
        if display.has_failed(result):
            for line in display.failure_lines(name, result):
                print(line, file=sys.stderr)
            sys.exit(1)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write one section of `--help` for each topic."""
        for topic, rows in self.help_rows(ctx).items():
            with formatter.section(topic.value):
                formatter.write_dl(rows)

    def help_rows(self, ctx: click.Context) -> dict[Topic, list[tuple[str, str]]]:
        """Return the spelling and the help of each parameter, by topic."""
        rows: dict[Topic, list[tuple[str, str]]] = {topic: [] for topic in Topic}
        for param in self.params:
            declared = self._declared.get(str(param.name))
            if declared and declared.option.argument:
                rows[Topic.INPUT].append((str(param.metavar), declared.option.help))
            elif record := param.get_help_record(ctx):
                rows[declared.option.topic if declared else Topic.OUTPUT].append(record)
        return {topic: listed for topic, listed in rows.items() if listed}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse so that no name from a shell's wildcard is dropped, or taken for something else."""
        options = [param for param in self.params if isinstance(param, click.Option)]
        words = _repeat_flags(args, options, arguments=len(self.params) - len(options))
        _, _, used = self.make_parser(ctx).parse_args(list(words))
        for option in options:
            if used.count(option) > 1 and not (option.multiple or option.is_flag):
                remedy = JOIN_FILES if option.metavar in _JOINABLE else "Give it once."
                raise LandgaugeError(f"{option.opts[0]} takes one value, and was given several. {remedy}")
        return super().parse_args(ctx, words)


def _is_silent_worker(options: Options) -> bool:
    """Tell whether this is one of the processes that torchrun started, other than the first."""
    from landgauge.claims import launcher_rank

    return isinstance(options, DistributedOptions) and bool(launcher_rank())


def _print_result(name: str, result: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    print(display.as_text(name, result))
    for note in result.get("notes", ()):
        print(f"Note: {note}", file=sys.stdout if name == "info" else sys.stderr)


def _repeat_flags(args: Sequence[str], options: Sequence[click.Option], arguments: int) -> list[str]:
    """Turn `--image a b` into `--image a --image b`. A bare word first fills a missing argument."""
    by_flag = {name: option for option in options for name in option.opts}
    words: list[str] = []
    for word in args:
        last = by_flag.get(words[-1]) if words else None
        before_last = by_flag.get(words[-2]) if len(words) > 1 else None
        is_bare = not word.startswith("-") and (last is None or last.is_flag)
        if is_bare and arguments:
            arguments -= 1
        elif is_bare and last is None and before_last and (before_last.multiple or before_last.metavar in _JOINABLE):
            words.append(words[-2])
        words.append(word)
    return words


def _click_parameter(parameter: Parameter) -> click.Parameter:
    """Return the argument, the switch or the option that stands for a declared option."""
    option = parameter.option
    if option.argument and option.many:
        return click.Argument([parameter.name], nargs=-1, metavar=option.metavar, required=option.required_in_shell)
    required = parameter.required or option.required_in_shell
    if option.argument:
        return click.Argument([parameter.name], metavar=option.metavar, required=required)

    name = flag(parameter.name)
    if parameter.alternatives == (bool,):
        spelling = name if parameter.default is False else f"{name}/--no-{name.removeprefix('--')}"
        return click.Option([spelling, parameter.name], is_flag=True, default=None, help=option.help)

    text = option.help
    if option.many:
        text += " Takes several."
    if not parameter.required and parameter.default not in (None, ()):
        text += f" Default: {display.text(parameter.default)}."
    kind = parameter.alternatives[0] if parameter.alternatives in ((int,), (float,)) else str
    flags = [name, "-o"] if parameter.name == "output" else [name]
    return click.Option(
        [*flags, parameter.name], type=kind, metavar=option.metavar, required=required, multiple=option.many, help=text
    )


@click.group(
    cls=_ClickProgram,
    context_settings={"max_content_width": 120},
    epilog="`landgauge COMMAND --help` lists a command's options. Each command is also a Python function.",
)
@click.version_option(landgauge.__version__, message="landgauge %(version)s", help="Show the version.")
def app() -> None:
    """Measure land from satellite imagery: indices, height, biomass and carbon; archives, benchmarks and models."""
