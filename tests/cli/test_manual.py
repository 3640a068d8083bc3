"""The manual against the product. `python -m tests.cli.test_manual` writes the reference of commands again."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from landgauge.cli.app import ClickCommand, app
from tests.stored.samples import STORED, add_plots_and_parcels

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs/commands.md"


def reference():
    lines = [
        "# Commands",
        "",
        "`landgauge COMMAND --help` prints the same. Each is also [a Python function](python.md).",
    ]
    for name in app.list_commands(click.Context(app)):
        command = ClickCommand(name)
        arguments = [each.metavar for each in command.params if isinstance(each, click.Argument)]
        lines += [
            "",
            f"## {name}",
            "",
            f"`{' '.join(['landgauge', name, *arguments])}`: {' '.join(command.help.split())}",
        ]
        lines += ["", "| Option | Meaning |", "| --- | --- |"]
        for topic, rows in command.help_rows(click.Context(command)).items():
            lines.append(f"| **{topic.value}** | |")
            for spelled, meaning in rows:
                cells = [f"`{spelled}`", meaning.replace("  [required]", " Required.")]
                lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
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
