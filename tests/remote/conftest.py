from contextlib import closing

import pytest

from landgauge.remote.http import HttpClient
from tests.remote.servers import TOKEN, Catalogue, Host, Usgs


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that would have been slept."""
    asked = []
    monkeypatch.setattr(HttpClient, "pause", lambda web, seconds: asked.append(seconds))
    return asked


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in {"USGS_USERNAME": "user", "USGS_TOKEN": TOKEN, "EARTHDATA_TOKEN": "", "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def host():
    with closing(Host()) as server:
        yield server


@pytest.fixture
def usgs(host):
    with closing(Usgs(host)) as server:
        yield server


@pytest.fixture
def catalogue(host):
    with closing(Catalogue(host)) as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
