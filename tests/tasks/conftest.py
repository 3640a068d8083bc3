from itertools import count

import pytest

import landgauge
from tests.tasks.sites import three_swaths, write_archive


@pytest.fixture
def make(tmp_path):
    """A task from labels and catalog rows."""
    numbers = count()

    def make(labels, rows=None, **options):
        number = next(numbers)
        archive = write_archive(tmp_path / f"archive{number}", rows or three_swaths())
        landgauge.task(archive, labels, tmp_path / f"task{number}", **options)
        return landgauge.Task(tmp_path / f"task{number}")

    return make
