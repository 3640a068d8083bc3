import pytest

import landgauge
from tests.rasters import UTM, write_shapes


@pytest.fixture
def report(tmp_path):
    def run(source, shapes, crs=UTM, fields=None, name="zones.gpkg", **options):
        (tmp_path / name).unlink(missing_ok=True)
        zones = write_shapes(tmp_path / name, shapes, crs, fields)
        return landgauge.report(source, zones=zones, output=tmp_path / "report.html", overwrite=True, **options)

    return run


@pytest.fixture
def no_page(monkeypatch):
    """Drawing takes most of a small report's time."""
    monkeypatch.setattr("landgauge.carbon.page.render_page", lambda *_: b"")
