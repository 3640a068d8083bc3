"""The one error that users see, and the spelling of its messages for Python.

Messages and notes are written with the command line's flags, as in `Pass --height-unit ft`. `in_python` turns that
into `Pass height_unit="ft"`, and is the only place that does.
"""

import re
from typing import ClassVar

COMMAND_NAMES = (
    *("audit", "benchmark", "calibrate", "demo", "download", "evaluate", "export", "info"),
    *("ingest", "map", "pairs", "pretrain", "report", "task", "train"),
)
SWITCHES = ("cog", "dry_run", "freeze", "include_training", "overwrite", "pretrained", "preview", "remove")

# A plain word after one of these is its value, as in `--preset paper`, unless the sentence goes on with it.
_TAKE_A_WORD = (
    *("backbone", "baseline", "collection", "decoder", "device", "height_unit", "horizon"),
    *("index", "kind", "match", "precision", "preset", "stage", "target", "temporal"),
)
_PROSE = r"(?:[a-z]*[a-km-z]s|a|an|and|another|for|go|if|in|instead|need|of|on|or|out|that|the|to|too|with|would)"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_FLAG = r"(?<![^\s(`])(?P<flag>--[a-z]+(?:-[a-z]+)*|-o)(?![\w/\\-]|\.\w)"
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|(?!--[a-z]|-o\b|\()[^\s`]*[^\s`.,;:)])"""
_NAME_WITH_SPACES = r"(?:^(?![-`])|(?<!\S)\S*[/\\])[^\s.,;:`]*(?: [^\s.,;:`]+){1,6}\.[A-Za-z]\w+"
_COMMAND = "|".join(COMMAND_NAMES)
_QUOTED_CALL = rf"`(?:landgauge )?(?P<quoted>(?:{_COMMAND})(?: [^`]*)?)`"
_FINAL_CALL = rf"(?<=: )landgauge (?P<final>(?:{_COMMAND}) -.*)$"
_SHELL_WORDS = rf"{_QUOTED_CALL}|{_FINAL_CALL}|{_NAME_WITH_SPACES}|{_FLAG}(?: {_VALUE})?(?P<more>(?= --[a-z]))?"


class LandgaugeError(Exception):
    """A problem that the user can fix. Its message names the file, the cause and the remedy.

    Examples
    --------
    >>> try:
    ...     landgauge.map("scene.tif", "map.tif")
    ... except landgauge.LandgaugeError as error:
    ...     print(error)
    map.tif already exists. Pass overwrite=True to replace it, or choose another name.
    """

    shows_flags: ClassVar[bool] = False
    """Whether messages keep the command line's spelling. The program sets it, for its whole process."""

    @property
    def message(self) -> str:
        """The message with the command line's flags, as it is written to files."""
        return super().__str__()

    def __str__(self) -> str:
        return for_caller(self.message)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


def for_caller(text: str) -> str:
    """Return a message as it is on the command line, and otherwise in Python's spelling."""
    return text if LandgaugeError.shows_flags else in_python(text)


def in_python(text: str) -> str:
    """Return a message with Python's parameters and functions in place of flags and commands."""
    if "--" not in text and "-o" not in text and "`" not in text:
        return text
    return re.sub(_SHELL_WORDS, _respell, text)


def _respell(found: re.Match[str]) -> str:
    if command_line := found["quoted"] or found["final"]:
        return _call(command_line)
    if not found["flag"]:
        return found[0]  # a file's name

    name = _parameter(found["flag"])
    value = found["value"] or ""
    comma = "" if found["more"] is None else ","
    if not value or _is_value(name, value):
        return _keyword(name, value) + comma
    if value == "is":
        return f"{name} is"
    return f"{_keyword(name, '')} {value}"


def _call(command_line: str) -> str:
    """Turn `train --task a` into `landgauge.train(task="a")`."""
    head, *flagged = re.split(r" (?=--[a-z]|-o\b)", command_line)
    command, _, positional = head.partition(" ")
    arguments = [f'"{positional}"'] if positional else []
    for words in flagged:
        flag, _, value = words.partition(" ")
        arguments.append(_keyword(_parameter(flag), value))
    return f"landgauge.{command}({', '.join(arguments)})" if arguments else f"landgauge.{command}"


def _parameter(flag: str) -> str:
    return {"-o": "output", "--from": "from_"}.get(flag) or flag.removeprefix("--").replace("-", "_")


def _is_value(name: str, word: str) -> bool:
    """Tell whether the word after a flag is its value, and not the rest of the sentence."""
    if name.removeprefix("no_") in SWITCHES:
        return False
    if re.fullmatch(r"[a-z]+", word):
        return name in _TAKE_A_WORD and not re.fullmatch(_PROSE, word)
    return True


def _keyword(name: str, value: str) -> str:
    if name.removeprefix("no_") in SWITCHES:
        return f"{name.removeprefix('no_')}={not name.startswith('no_')}"
    if not value or re.fullmatch(rf"{_NUMBER}|[A-Z]+|\".*\"|'.*'", value):  # capitals are a placeholder
        return f"{name}={value}"
    return f'{name}="{value}"'
