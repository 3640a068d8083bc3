"""The manual against the product. `python -m tests.cli.test_manual` writes the reference of commands again."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from landgauge.cli import benchmarks, commands, downloads, exports  # noqa: F401  (each registers its commands)
from landgauge.cli.app import app
from tests.stored.samples import STORED, add_plots_and_parcels

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs/commands.md"


def reference():
    lines = [
        "# Commands",
        "",
        "`landgauge COMMAND --help` prints the same. Each is also [a Python function](python.md).",
    ]
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        arguments = [each.metavar or each.name.upper() for each in command.params if each.param_type_name == "argument"]
        lines += [
            "",
            f"## {name}",
            "",
            f"`{' '.join(['landgauge', name, *arguments])}`: {' '.join(command.help.split())}",
        ]
        lines += ["", "| Option | Meaning |", "| --- | --- |"]
        for each in (each for each in command.params if each.param_type_name == "option"):
            spelled = " ".join(filter(None, [", ".join(each.opts + each.secondary_opts), each.metavar]))
            cells = (text.replace("|", r"\|") for text in (f"`{spelled}`", "Required. " * each.required + each.help))
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def test_the_reference_of_commands_is_current():
    assert REFERENCE.read_text("utf-8") == reference()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("page", "given", "budget", "result"),
    [
        ("carbon", ["scene.tif", "heights.tif"], "--steps 80 --batch-size 2 --backbone compact", "report.csv"),
        ("research", ["scenes", "cover_2004.tif"], "--steps 2", "cover.png"),
    ],
)
def test_a_journeys_commands_run(tmp_path, monkeypatch, page, given, budget, result):
    for name in given:
        (shutil.copytree if (STORED / name).is_dir() else shutil.copy)(STORED / name, tmp_path / name)
    add_plots_and_parcels(tmp_path)
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"(?m)^landgauge (.*)", (ROOT / f"docs/{page}.md").read_text("utf-8")):
        trains = line.startswith(("train", "pretrain"))
        done = CliRunner().invoke(app, shlex.split(f"{line} {budget * trains}"), catch_exceptions=False)
        assert done.exit_code == 0, done.output
    assert (tmp_path / result).stat().st_size


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
