"""Downloads in a process of their own, which is interrupted, killed, or cannot write."""

import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest

import landgauge
from tests.remote.servers import Reply

resource = pytest.importorskip("resource")
CONTENT = bytes(range(250)) * 2400  # half of it is more than a file's buffer holds
NOBODY = 65534
PATIENCE_S = 20  # less than a download waits on a silent host


@pytest.fixture(params=["stac", "hyperion"])
def offer(request, host, tmp_path, monkeypatch):
    """One scene: how to download it, its largest file's path at the host, and that file's place in the output."""
    monkeypatch.chdir(tmp_path)
    if request.param == "stac":
        catalogue = request.getfixturevalue("catalogue")
        catalogue.add("scene", {"red": b"red", "nir": CONTENT}, sized=False)
        url, served, saved = catalogue.root, "/0/nir.tif", "scene/nir.tif"
    else:
        usgs = request.getfixturevalue("usgs")
        scene = usgs.add(content=CONTENT)
        url, served, saved = usgs.url, f"/{scene}", f"{scene}_1T.ZIP"

    def download(**options):
        return landgauge.download(request.param, "out", url=url, limit=1, **options)

    download(dry_run=True)  # so that the child has nothing to import
    return download, served, Path("out", saved)


def start(download, prepare=lambda: None):
    """The process, and a function that waits for what it raised."""
    context = multiprocessing.get_context("fork")
    raised = context.SimpleQueue()

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        prepare()
        try:
            download()
        except BaseException as error:
            raised.put(repr(error))

    def finish():
        process.join(PATIENCE_S)
        hung = process.is_alive()
        process.kill()
        return "hung" if hung else "" if raised.empty() else raised.get()

    process = context.Process(target=run)
    process.start()
    return process, finish


def visible():
    return [path.name for path in Path("out").iterdir() if not path.name.startswith(".")]


@pytest.mark.parametrize(
    ("number", "length", "raised"),
    [
        (signal.SIGINT, len(CONTENT), "KeyboardInterrupt()"),
        (signal.SIGINT, None, "KeyboardInterrupt()"),
        (signal.SIGKILL, len(CONTENT), ""),
    ],
)
def test_a_run_stopped_in_the_middle_of_a_file(offer, host, number, length, raised):
    download, served, saved = offer
    over = threading.Event()
    reply = Reply(CONTENT, headers={"Content-Length": length}, cut=300_000, stall=lambda: over.wait(2 * PATIENCE_S))
    host.faults[served].append(reply)
    process, finish = start(download)
    while process.is_alive() and not any(part.stat().st_size for part in Path().rglob(f".{saved.name}.part")):
        over.wait(0.005)
    os.kill(process.pid, number)
    assert (finish(), visible()) == (raised, [])
    over.set()
    assert (download()["downloaded"], saved.read_bytes()) == (1, CONTENT)


def test_a_disk_that_fills_up(offer, host):
    download, served, saved = offer
    _, finish = start(download, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert "Cannot write out: File too large. Free some disk space" in finish()
    assert visible() == []
    assert (download()["downloaded"], saved.read_bytes()) == (1, CONTENT)
    assert host.to(served)[-1].headers["Range"] == "bytes=50000-"


def test_a_read_only_folder_is_refused_before_any_file_is_fetched(offer, host):
    Path("out/.partial").mkdir(parents=True)
    for folder, mode in (("out/.partial", 0o777), ("out", 0o555), (".", 0o755)):
        Path(folder).chmod(mode)
    host.requests.clear()
    _, finish = start(offer[0], lambda: os.getuid() or os.seteuid(NOBODY))  # root may write anywhere
    assert "Cannot write out: Permission denied" in finish()
    assert (visible(), host.requests) == ([], [])
