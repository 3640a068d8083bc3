import os

from landgauge.archive import ingest as ingestion
from tests.archive.scenes import ingest, scene


def test_a_scene_keeps_the_identity_that_format_1_gave_it(tmp_path, monkeypatch):
    source, realpath = scene(tmp_path), os.path.realpath
    monkeypatch.setattr(ingestion, "file_version", lambda _: (1000, 2000))
    monkeypatch.setattr(
        os.path, "realpath", lambda path, **options: "/data/a.tif" if path == str(source) else realpath(path, **options)
    )
    assert ingest(source, tmp_path / "archive").patch(0).scenes == (("a_2020-06-01", "e3ea06bd2bf3c7d4b8e8e1b6"),)
