"""One file, fetched so that it can be resumed, and named only once it is whole."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from landgauge.remote.web import RemoteError, TransientError, Web, require_success

MOST_FILE_BYTES = 16 << 30
_LONGEST_NAME = 120
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.I)


@dataclass(frozen=True)
class RemoteFile:
    name: str
    address: Callable[[bool], str]
    """Gives the URL, which may be signed. Its argument says that the last one was refused."""
    size: int | None = None


def safe_name(name: str) -> str:
    """A server's name as one visible file name on any system. Names that differ stay different."""
    plain = re.sub(r"[^\w.+-]|^\.|\.$", "_", name, flags=re.ASCII)[-_LONGEST_NAME:]
    if plain and plain == name and not _DEVICE.match(name):
        return name
    return f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}_{plain}"


def size_of(web: Web, file: RemoteFile) -> int | None:
    """By asking for one byte, since a URL that is signed for GET refuses HEAD."""

    def attempt() -> int | None:
        with _opened(web, file, "0-0") as reply:
            require_success(reply, "Try later.")
            return _span(reply)[1]

    return web.retried(attempt)


def fetch(web: Web, file: RemoteFile, folder: Path) -> Path:
    """Go on from what an earlier attempt or run left in `folder`."""
    part, version = folder / f".{file.name}.part", folder / f".{file.name}.version"
    furthest = _length(part)

    def attempt() -> bool:
        nonlocal furthest
        try:
            _continue(web, file, part, version)
        except TransientError:
            if _length(part) <= furthest:
                raise
            furthest = _length(part)  # a poor line that still advances does not use up the attempts
            return False
        return True

    while not web.retried(attempt):
        pass
    version.unlink()
    return part.replace(folder / file.name)


def _continue(web: Web, file: RemoteFile, part: Path, version: Path) -> None:
    held = _length(part) if version.exists() else 0
    with _opened(web, file, f"{held}-" if held else None) as reply:
        host = reply.url.host
        start, total = _span(reply)
        served = ascii((total, reply.headers.get("ETag") or reply.headers.get("Last-Modified")))
        if reply.status_code == 416 or (start and (start != held or served != version.read_text("ascii"))):
            part.unlink(missing_ok=True)
            raise TransientError(f"{host} would not resume {file.name}")
        require_success(reply, f"Try later, or check that {file.name} is still offered.")
        if reply.headers.get("Content-Type", "").startswith("text/html") and ".htm" not in file.name:
            raise RemoteError(
                f"{host} sent a web page in place of {file.name}. It may need a login; try another --url."
            )
        if total is not None and file.size not in (None, total):
            raise RemoteError(f"{host} has {total:,} bytes of {file.name}, not the listed {file.size:,}. Try later.")
        expected = file.size if total is None else total
        most = min(expected or MOST_FILE_BYTES, MOST_FILE_BYTES)
        too_large = RemoteError(f"{host} sends more than {most:,} bytes for {file.name}. Use another catalogue.")
        if (expected or 0) > most:
            raise too_large
        with part.open("ab" if start else "wb") as target:
            version.write_text(served, "ascii")
            for chunk in reply.iter_bytes():
                web.require_running()
                if target.tell() + len(chunk) > most:
                    target.truncate(0)
                    raise too_large
                target.write(chunk)
            web.require_running()  # a reply of unstated length that was broken off looks complete
            if target.tell() < (expected or 1):
                raise TransientError(f"{host} stopped after {target.tell():,} bytes of {file.name}")
            target.flush()
            os.fsync(target.fileno())


@contextmanager
def _opened(web: Web, file: RemoteFile, span: str | None) -> Iterator[httpx.Response]:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
    with ExitStack() as stack:
        reply = stack.enter_context(web.open("GET", file.address(False), headers=headers))
        if reply.status_code in (401, 403):  # signatures expire
            reply = stack.enter_context(web.open("GET", file.address(True), headers=headers))
        yield reply


def _span(reply: httpx.Response) -> tuple[int, int | None]:
    """Where the reply starts in the file, and the whole file's length."""
    if reply.status_code == 206:
        if not (stated := re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18})", reply.headers.get("Content-Range", ""))):
            raise TransientError(f"{reply.url.host} sent part of a file without saying which")
        return int(stated[1]), int(stated[2])
    length = reply.headers.get("Content-Length", "")
    return 0, int(length) if length.isdigit() and reply.headers.get("Content-Encoding") in (None, "identity") else None


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
