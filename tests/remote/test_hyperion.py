import json
import logging
import subprocess
import sys

import pytest
from filelock import FileLock

import landgauge
from landgauge.errors import LandgaugeError
from landgauge.remote import usgs as m2m
from tests.remote.servers import SIGNATURE, TOKEN, Reply, refusal
from tests.sensors import products


@pytest.fixture
def download(usgs, out):
    return lambda **options: landgauge.download("hyperion", out, **{"url": usgs.url, "region": "AF"} | options)


def zips(folder):
    return sorted(path.name.removesuffix("_1T.ZIP") for path in folder.iterdir() if not path.name.startswith("."))


def test_all_regions_select_what_the_paper_did(usgs, download, out):
    wanted = [
        usgs.add("2001121"),
        usgs.add("2017072", cloud=9),
        usgs.add(at=(42.9, 13.6)),  # in Africa and in Southwest Asia
        usgs.add(at=(-178, -38)),  # Oceania and the Arctic go on past the antimeridian
        usgs.add(at=(-175, 66)),
        usgs.add(cloud=10, metadata=[{"fieldName": "Cloud Cover", "value": "0 to 9% Cloud Cover"}]),
    ]
    usgs.add("2001121", station="PF2", scene=wanted[0])
    usgs.add("2001120"), usgs.add("2017073"), usgs.add(cloud=10), usgs.add(cloud=None)
    usgs.add(cloud=10, metadata=[{"fieldName": "Cloud Cover", "value": "10% to 19% Cloud Cover"}])
    usgs.add(product="L1Gst Product in GeoTiff format")
    usgs.add(at=(-10, -20))  # at sea, inside Africa's box
    result = download(region="all")
    assert zips(out) == sorted(result["scenes"]) == wanted
    assert len(usgs.host.requests) == result["downloaded"] == 6
    assert ["no cloud cover: 1." in result["notes"][0], "no L1T product" in result["notes"][1]] == [True, True]
    assert not usgs.keys


@pytest.mark.parametrize("last_next", [None, 0, 1])
@pytest.mark.parametrize("count", [6, 7])
def test_paging_ends_however_the_last_page_says_so(usgs, download, last_next, count):
    usgs.last_next = last_next
    wanted = [usgs.add() for _ in range(count)]
    assert download(dry_run=True)["scenes"] == wanted
    assert len(usgs.to("/scene-search")) == count - 4


def test_a_search_past_the_cap_is_split_by_date(usgs, download, monkeypatch):
    monkeypatch.setattr(m2m, "SEARCH_CAP", 4)
    usgs.cap = 4
    wanted = [usgs.add(f"2010{day:03}") for day in range(1, 12)]
    assert download(dates="2010-01", dry_run=True)["scenes"] == wanted
    for _ in range(3):
        usgs.add("2010001")
    with pytest.raises(LandgaugeError, match="on 2010-01-01 alone"):
        download(dates="2010-01", dry_run=True)


def test_a_dry_run_counts_what_is_lacking_and_orders_nothing(usgs, download, out):
    newer, older = usgs.add("2012001", content=bytes(700)), usgs.add("2003001", content=bytes(300))
    result = download(dry_run=True)
    assert (result["count"], result["bytes"], out.exists(), usgs.orders) == (2, 1000, False, {})
    assert download(limit=1)["scenes"] == [older]
    assert [download(dry_run=True)[key] for key in ("scenes", "present", "bytes")] == [[older, newer], 1, 700]


def test_the_zip_opens_as_a_scene(usgs, download, out, tmp_path):
    packed = products.pack(products.hyperion(tmp_path / "product").parent, tmp_path / "product.zip")
    usgs.add(scene="EO1H1970292010004110Kt", content=packed.read_bytes())
    download()
    assert landgauge.open_scene(out).sensor == "Hyperion L1T"


def test_scenes_in_preparation_are_awaited_and_hold_up_no_other(usgs, download, out, pauses):
    slow, ready, never, earlier = (usgs.add() for _ in range(4))
    usgs.polls_needed = {slow: 4, never: 1000}
    usgs.orders[f"{earlier}_SGS_01"] = "another label"
    result = download()
    assert zips(out) == [slow, ready, earlier]
    assert [request.path for request in usgs.host.requests][2:] == [f"/{slow}"]
    assert [(each["scene"], "still preparing" in each["reason"]) for each in result["failed"]] == [(never, True)]
    assert sum(pauses) == 3600


def test_failed_scenes_leave_the_rest_and_only_they_are_fetched_again(usgs, download, out):
    gone, cut, _, good = usgs.add(), usgs.add(), usgs.add(refused=True), usgs.add(size=1)
    usgs.host.faults[f"/{gone}"].append(Reply(status=404))
    usgs.host.faults[f"/{cut}"].append(Reply(usgs.host.files[f"/{cut}"][:500]))
    reasons = [each["reason"] for each in download()["failed"]]
    assert all(part in reason for part, reason in zip(["404", "not a whole zip", "turned down"], reasons, strict=True))
    assert zips(out) == [good]
    download()
    assert (zips(out), len(usgs.host.to(f"/{good}"))) == ([gone, cut, good], 1)


def test_an_outage_stops_the_run(usgs, download):
    usgs.page = 100
    for _ in range(45):
        usgs.host.faults[f"/{usgs.add()}"] += [Reply(status=503)] * 7
    with pytest.raises(LandgaugeError, match=r"20 scenes in a row.*503"):
        download()
    assert len(usgs.orders) == 40


@pytest.mark.parametrize("endpoint", ["/scene-search", "/download-request"])
@pytest.mark.parametrize(
    ("fault", "least_wait", "logins"),
    [
        (refusal("RATE_LIMIT", 500), 2, 1),
        (refusal("RATE_LIMIT", 429, **{"Retry-After": "45"}), 45, 1),
        (refusal("RATE_LIMIT_USER_DL"), 900, 1),
        (refusal("AUTH_KEY_INVALID", 401), 0, 2),
        (Reply(b"<h1>Maintenance</h1>"), 2, 1),
        (10, 2, 1),
    ],
)
def test_passing_refusals(usgs, download, pauses, endpoint, fault, least_wait, logins):
    usgs.add()
    usgs.faults[endpoint].append(fault)
    assert download()["downloaded"] == 1
    assert (least_wait <= sum(pauses) < least_wait + 10, len(usgs.to("/login-token"))) == (True, logins)


@pytest.mark.parametrize(
    ("endpoint", "fault", "message"),
    [
        ("/download-options", refusal("AUTH_UNAUTHORIZED", 403), "Ask for M2M access"),
        ("/download-request", refusal("RATE_LIMIT_USER_DL"), "quota is used up"),
        ("/scene-search", refusal("AUTH_KEY_INVALID"), "USGS_TOKEN"),
        ("/scene-search", refusal("INPUT_INVALID", message="Bad filter"), "INPUT_INVALID: Bad filter"),
        ("/scene-search", Reply({"data": [1]}), "not that of the USGS M2M API"),
    ],
)
def test_lasting_refusals(usgs, download, endpoint, fault, message):
    usgs.add()
    usgs.faults[endpoint] += [fault] * 10
    with pytest.raises(LandgaugeError, match=message):
        download()


def test_secrets_reach_no_host_file_log_or_result(usgs, download, out, caplog):
    caplog.set_level(logging.DEBUG)
    moved, broken = usgs.add(), usgs.add()
    target = usgs.host.offer("/moved", usgs.host.files[f"/{moved}"])
    usgs.host.faults[f"/{moved}"].append(Reply(status=302, headers={"Location": target}))
    usgs.host.faults[f"/{broken}"] += [100, Reply(status=404)]
    result = download()
    assert (result["downloaded"], len(result["failed"])) == (1, 1)
    stored = [(path, path.read_bytes()) for path in out.rglob("*") if path.is_file()]
    assert "-secret" not in f"{result} {caplog.text} {stored}"
    assert "-secret" not in str(usgs.host.requests).replace(SIGNATURE, "")


def test_the_token_follows_no_redirect(usgs, download):
    usgs.faults["/login-token"].append(Reply(status=307, headers={"Location": f"{usgs.host.url}/login-token"}))
    with pytest.raises(LandgaugeError, match=r"307.*--url"):
        download()
    assert not usgs.host.requests


def test_the_token_travels_in_the_clear_only_on_loopback(usgs, download, monkeypatch):
    monkeypatch.setattr(m2m, "_LOOPBACK", ())
    with pytest.raises(LandgaugeError, match="unencrypted"):
        download()
    assert not usgs.requests


@pytest.mark.parametrize(
    ("token", "message"),
    [("", "USGS_TOKEN is not set"), ("a-secret\nb", "cannot be sent"), ("a-secret", "AUTH_INVALID")],
)
def test_bad_tokens_are_explained_and_not_repeated(download, monkeypatch, token, message):
    monkeypatch.setenv("USGS_TOKEN", token)
    with pytest.raises(LandgaugeError, match=message) as caught:
        download()
    assert "a-secret" not in str(caught.value)


def test_two_downloads_do_not_share_a_folder(usgs, download, out):
    usgs.add()
    (out / ".partial").mkdir(parents=True)
    with FileLock(out / ".partial" / ".lock"), pytest.raises(LandgaugeError, match="Another download"):
        download()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": None}, "Nothing narrows"),
        ({"region": "Atlantis"}, "Choose from AF"),
        ({"dates": "2020"}, "--dates misses"),
        ({"aoi": "2,48,3,49"}, "outside --region"),
        ({"aoi": "600000,5000000,600100,5000100"}, "not in degrees"),
        ({"max_cloud": 0}, "--max-cloud is 0"),
        ({"limit": 0}, "--limit is 0"),
        ({"assets": "red"}, "for `download stac`"),
    ],
)
def test_bad_options_are_refused_before_any_request(usgs, download, options, message):
    with pytest.raises(LandgaugeError, match=message):
        download(**options)
    assert not usgs.requests


def test_the_command_reports_a_failed_scene_and_exits_non_zero(usgs, out):
    good, bad = usgs.add(), usgs.add(refused=True)
    command = [
        sys.executable,
        "-m",
        "landgauge",
        "download",
        "hyperion",
        "--region",
        "AF",
        "--url",
        usgs.url,
        "-o",
        out,
    ]
    text, data = (subprocess.run(command + more, capture_output=True, text=True) for more in ([], ["--json"]))
    assert (text.returncode, data.returncode, zips(out)) == (1, 1, [good])
    assert "Downloaded 1 (1.2 kB)" in text.stdout and f"Failed {bad}: USGS" in text.stdout
    assert text.stderr == "Error: 1 of 2 scenes failed. Run again to retry them.\n"
    assert json.loads(data.stdout)["present"] == 1 and TOKEN not in data.stdout


def test_a_search_of_too_many_pages_is_refused(usgs, download, monkeypatch):
    monkeypatch.setattr(m2m, "MAX_PAGES", 2)
    for _ in range(2 * usgs.page + 1):
        usgs.add()
    with pytest.raises(LandgaugeError, match="over 2 pages"):
        download()
