import os
import signal
import subprocess
import sys

import pytest

from landgauge.outputs import atomic, write_whole

KILLED_AT_A_RENAME = """
import itertools, os, pathlib, sys
from landgauge.outputs import atomic_folder, write_together
renames = itertools.count()
sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == {moment} and os.kill(os.getpid(), 9))
{work}
"""
posix = pytest.mark.skipif(os.name != "posix", reason="kills through POSIX")


def killed(folder, work, moment):
    done = subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME.format(work=work, moment=moment)], cwd=folder)
    assert done.returncode == -signal.SIGKILL


@posix
@pytest.mark.parametrize(("moment", "expected"), [(0, ["old", "old"]), (1, ["new", "old"])])
def test_a_kill_leaves_every_file_in_place_and_the_next_write_clears_what_is_hidden(tmp_path, moment, expected):
    for name in "ab":
        (tmp_path / name).write_text("old")
    killed(tmp_path, "write_together({pathlib.Path(name): b'new' for name in 'ab'})", moment)
    assert [(tmp_path / name).read_text() for name in "ab"] == expected and list(tmp_path.glob(".*"))
    write_whole(tmp_path / "c", b"")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


@posix
@pytest.mark.parametrize(("moment", "expected"), [(0, {"old"}), (1, {"old"}), (2, {"old", "new"})])
def test_a_kill_never_hides_an_earlier_folder(tmp_path, moment, expected):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/old").touch()
    killed(tmp_path, "with atomic_folder(pathlib.Path('task')) as new: (new / 'new').touch()", moment)
    write_whole(tmp_path / "other", b"")
    assert {path.name for path in tmp_path.glob("*/*")} == expected and not list(tmp_path.glob(".*"))


def test_the_work_of_a_running_program_is_left_alone(tmp_path):
    other = "import pathlib, landgauge.outputs as outputs; outputs.write_whole(pathlib.Path('b'), b'')"
    with atomic(tmp_path / "a") as scratch:
        scratch.write_text("mine")
        subprocess.run([sys.executable, "-c", other], cwd=tmp_path, check=True)
    assert (tmp_path / "a").read_text() == "mine"
