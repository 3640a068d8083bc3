import datetime as dt
from email.utils import format_datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from landgauge.remote import http
from landgauge.remote.http import RemoteError, RemoteFile, connect, safe_name
from tests.remote.servers import SIGNATURE, Reply

CONTENT = bytes(range(250)) * 4


@pytest.fixture
def fetch(host, tmp_path):
    url = host.offer("/a", CONTENT)
    with connect() as web:
        yield lambda size=None: http.fetch(web, RemoteFile("a.tif", lambda refused: url, size), tmp_path)


def ranges(host):
    return [request.headers.get("Range") for request in host.requests]


def interrupt(host, fetch):
    host.faults["/a"] += [400, Reply(status=404)]
    with pytest.raises(RemoteError, match="404"):
        fetch()
    host.requests.clear()


def test_a_line_that_drops_more_often_than_there_are_attempts(host, fetch, tmp_path):
    host.faults["/a"] += [100] * 9
    assert fetch().read_bytes() == CONTENT
    assert ranges(host) == [None, *(f"bytes={start}-" for start in range(100, 1000, 100))]
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


def test_a_later_run_resumes(host, fetch, tmp_path):
    interrupt(host, fetch)
    assert all(path.name.startswith(".") for path in tmp_path.iterdir())
    assert (fetch().read_bytes(), ranges(host)) == (CONTENT, ["bytes=400-"])


@pytest.mark.parametrize("changed", [CONTENT[::-1], CONTENT[:300]], ids=["same size", "shorter than the part"])
def test_a_file_that_changed_is_not_spliced(host, fetch, changed):
    interrupt(host, fetch)
    host.files["/a"] = changed
    assert fetch().read_bytes() == changed


def test_a_host_that_ignores_ranges(host, fetch):
    interrupt(host, fetch)
    host.ranges = False
    assert fetch().read_bytes() == CONTENT


def test_a_short_reply_of_unstated_length_is_fetched_again(host, fetch):
    host.faults["/a"].append(Reply(CONTENT[:10], headers={"Content-Length": None}))
    assert fetch(1000).read_bytes() == CONTENT


def test_waits_double_until_the_attempts_run_out(host, fetch, pauses):
    host.faults["/a"] += [Reply(status=503)] * 7
    with pytest.raises(RemoteError, match=r"127\.0\.0\.1 answered 503 .* 7 attempts") as caught:
        fetch()
    assert [int(seconds) for seconds in pauses] == [2, 4, 8, 16, 32, 60]
    assert SIGNATURE not in str(caught.value)


def test_retry_after_is_obeyed_up_to_a_quarter_of_an_hour(host, fetch, pauses):
    tomorrow = format_datetime(dt.datetime.now(dt.UTC) + dt.timedelta(days=1), usegmt=True)
    host.faults["/a"] += [Reply(status=429, headers={"Retry-After": value}) for value in ("120", tomorrow, "soon")]
    assert fetch().read_bytes() == CONTENT
    assert [int(seconds) for seconds in pauses] == [120, 900, 8]


@pytest.mark.parametrize(
    ("reply", "size", "message"),
    [
        (Reply(CONTENT), 999, "1,000 bytes of a.tif, not the listed 999"),
        (Reply(CONTENT, headers={"Content-Length": None}), 999, "more than 999 bytes"),
        (Reply(headers={"Content-Length": 17 << 30}), None, "more than 17,179,869,184 bytes"),
        (Reply(b"<p>Log in", headers={"Content-Type": "text/html"}), None, "web page"),
        (Reply(status=302, headers={"Location": "/a"}), None, "redirects without end"),
    ],
)
def test_what_is_not_the_file_is_refused(host, fetch, tmp_path, reply, size, message):
    host.faults["/a"] += [reply] * 10
    with pytest.raises(RemoteError, match=message):
        fetch(size)
    assert not (tmp_path / "a.tif").exists()


@given(st.lists(st.text("./\\:\0 aé") | st.sampled_from(["NUL", "con.tif", "a" * 300, "b" + "a" * 300]), unique=True))
def test_names_are_visible_distinct_and_in_one_folder(names):
    safe = [safe_name(name) for name in names]
    assert len(set(safe)) == len(names)
    for name in safe:
        assert 0 < len(name) < 200 and not set(name) & set("/\\:\0") and "." not in (name[0], name[-1])
        assert name not in ("NUL", "con.tif")
