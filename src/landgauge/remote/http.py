"""HTTP with retries, bounded replies and downloads that resume.

A message names a host and never a URL, since URLs may be signed.
"""

import datetime as dt
import hashlib
import json
import logging
import os
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import httpx
import tenacity

from landgauge import __version__
from landgauge.errors import LandgaugeError

MAX_REPLY_BYTES = 64 << 20
MAX_PAGES = 1000
_ATTEMPTS = 7
_MAX_WAIT_S = 900
_MAX_REDIRECTS = 10
_TIMEOUT_S = 60
_BACK_OFF = tenacity.wait_exponential(2, max=60) + tenacity.wait_random(0, 1)
_LOGGERS_OF_URLS = ("httpx", "httpcore.http11")
MAX_FILE_BYTES = 16 << 30
_MAX_NAME_LENGTH = 120
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.I)


class RemoteError(LandgaugeError):
    """A failed request, which need not stop the other scenes."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class UnreachableError(RemoteError):
    """Every attempt failed."""


class TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, wait_s: float = 0) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


class HttpClient:
    """One pool of connections, shared by threads. It holds no credentials."""

    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        self._stopping = threading.Event()
        self._replies: set[httpx.Response] = set()

    def pause(self, seconds: float) -> None:
        """Wait, unless the download is stopped."""
        self._stopping.wait(seconds)

    def stop(self) -> None:
        """End every wait, and wake the threads that are reading from a host that has gone silent."""
        self._stopping.set()
        for reply in self._replies.copy():
            with suppress(OSError):
                reply.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    def require_running(self) -> None:
        """Raise if the download has been stopped."""
        if self._stopping.is_set():
            raise RemoteError("The download was stopped. Run the command again to go on.")

    def retried[Result](self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt` until it raises no `TransientError`, waiting longer each time."""
        retrying = tenacity.Retrying(
            sleep=self.pause,
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=_wait_s,
            retry=tenacity.retry_if_exception_type(TransientError),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except TransientError as error:
            raise UnreachableError(f"{error}, in {_ATTEMPTS} attempts. Check the connection, or try later.") from None

    @contextmanager
    def open(self, method: str, url: str, *, follow: bool = True, **options: Any) -> Iterator[httpx.Response]:
        """Yield an unread reply of any status. A request that carries a credential must not `follow` redirects."""
        host = host_of(url)
        try:
            request = self._client.build_request(method, url, **options)
            for _ in range(_MAX_REDIRECTS):
                self.require_running()
                with closing(self._client.send(request, stream=True)) as reply:
                    if not (follow and reply.next_request):
                        self._replies.add(reply)
                        try:
                            self.require_running()
                            yield reply
                        finally:
                            self._replies.discard(reply)
                        return
                    request = reply.next_request
        except httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError:
            raise RemoteError(f"The link to {host} is not a web address. Use another catalogue.") from None
        except httpx.RequestError as error:
            # The text of other errors can quote a header.
            cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
            raise TransientError(f"The connection to {host} failed ({cause})") from None
        raise RemoteError(f"{host} redirects without end. Try later.")

    def json(self, method: str, url: str, **options: Any) -> dict[str, Any]:
        """Send a request, with retries, and return its reply as a JSON object."""

        def attempt() -> dict[str, Any]:
            with self.open(method, url, **options) as reply:
                return require_json(reply, read_object(reply))

        return self.retried(attempt)


@contextmanager
def connect() -> Iterator[HttpClient]:
    """Yield a client, and keep httpx from logging its URLs meanwhile."""

    def never(record: logging.LogRecord) -> bool:
        return False

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS_OF_URLS):
            logger.addFilter(never)
            stack.callback(logger.removeFilter, never)
        client = httpx.Client(timeout=_TIMEOUT_S, headers={"User-Agent": f"landgauge/{__version__}"})
        yield HttpClient(stack.enter_context(client))


def read_object(reply: httpx.Response) -> dict[str, Any] | None:
    """Read a reply, and return it if it is one JSON object, or else None."""
    body = bytearray()
    for chunk in reply.iter_bytes():
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise RemoteError(f"{reply.url.host} sent a reply of over {MAX_REPLY_BYTES >> 20} MiB. Check --url.")
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(body), dict):
            return content
    return None


def require_json(reply: httpx.Response, content: dict[str, Any] | None) -> dict[str, Any]:
    """Return the content of a successful JSON reply, and raise for any other."""
    require_success(reply, "Check --url and the other options.")
    if content is None:
        raise TransientError(f"{reply.url.host} did not answer in JSON (it may be under maintenance, or --url wrong)")
    return content


def require_success(reply: httpx.Response, remedy: str) -> None:
    """Raise for a failed reply: a `TransientError` if another attempt may succeed, or else a `RemoteError`."""
    status = reply.status_code
    cause = f"{reply.url.host} answered {status} {httpx.codes.get_reason_phrase(status)}".rstrip()
    if status in (408, 429) or status >= 500:
        raise TransientError(cause, retry_after_s(reply))
    if not reply.is_success:
        raise RemoteError(f"{cause}. {remedy}", status)


def retry_after_s(reply: httpx.Response) -> float:
    """Return the seconds that a reply asks us to wait. Its header holds seconds or a date."""
    header = reply.headers.get("Retry-After", "")
    with suppress(ValueError, TypeError, OverflowError):
        if header.isdigit():
            return min(int(header), _MAX_WAIT_S)
        return min((parsedate_to_datetime(header) - dt.datetime.now(dt.UTC)).total_seconds(), _MAX_WAIT_S)
    return 0


def _wait_s(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return max(_BACK_OFF(state), error.wait_s if isinstance(error, TransientError) else 0)


@contextmanager
def expecting(kind: str, url: str) -> Iterator[None]:
    """Turn a reply of the wrong shape into one message."""
    try:
        yield
    except LookupError, TypeError, ValueError, AttributeError:
        raise RemoteError(f"The reply of {host_of(url)} is not that of {kind}. Check --url.") from None


def host_of(url: str) -> str:
    """Return the host of a URL, which is all of it that a message may show."""
    with suppress(httpx.InvalidURL, UnicodeError):
        return httpx.URL(url).host or "an unnamed host"
    return "an unnamed host"


def is_web(href: str) -> bool:
    """Say whether a link can be fetched over HTTP."""
    return href.startswith(("https://", "http://"))


def service_url(url: str) -> str:
    """Check that a user's URL is the root of an API, and return it with no trailing slash."""
    with suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and not (parsed.userinfo or parsed.query):
            return url.rstrip("/")
    raise LandgaugeError("--url is not the root of an API. Give https://HOST/PATH, with no password and no query.")


def credential(variable: str, remedy: str) -> str:
    """Return the secret in an environment variable."""
    value = os.environ.get(variable, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        fault = "holds characters that cannot be sent" if value else "is not set"
        raise LandgaugeError(f"The environment variable {variable} {fault}. {remedy}")
    return value


@dataclass(frozen=True)
class RemoteFile:
    """A file to download."""

    name: str
    address: Callable[[bool], str]
    """Gives the URL, which may be signed. Its argument says that the last one was refused."""
    size: int | None = None


def safe_name(name: str) -> str:
    """Turn a server's name into one visible file name on any system. Names that differ stay different."""
    plain = re.sub(r"[^\w.+-]|^\.|\.$", "_", name, flags=re.ASCII)[-_MAX_NAME_LENGTH:]
    if plain and plain == name and not _WINDOWS_DEVICE.match(name):
        return name
    return f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}_{plain}"


def size_of(client: HttpClient, file: RemoteFile) -> int | None:
    """Return a remote file's size. It asks for one byte, since a URL that is signed for GET refuses HEAD."""

    def attempt() -> int | None:
        with _open_range(client, file, "0-0") as reply:
            require_success(reply, "Try later.")
            return _content_range(reply)[1]

    return client.retried(attempt)


def fetch(client: HttpClient, file: RemoteFile, folder: Path) -> Path:
    """Download a file into `folder`, going on from what an earlier attempt left there. It is named only once whole."""
    part = folder / f".{file.name}.part"
    version = folder / f".{file.name}.version"
    furthest = _length(part)

    def attempt() -> bool:
        nonlocal furthest
        try:
            _resume(client, file, part, version)
        except TransientError:
            if _length(part) <= furthest:
                raise
            furthest = _length(part)  # a poor line that still advances does not use up the attempts
            return False
        return True

    while not client.retried(attempt):
        pass
    version.unlink()
    return part.replace(folder / file.name)


def _resume(client: HttpClient, file: RemoteFile, part: Path, version: Path) -> None:
    resume_at = _length(part) if version.exists() else 0
    with _open_range(client, file, f"{resume_at}-" if resume_at else None) as reply:
        host = reply.url.host
        start, total = _content_range(reply)
        served = ascii((total, reply.headers.get("ETag") or reply.headers.get("Last-Modified")))
        if reply.status_code == 416 or (start and (start != resume_at or served != version.read_text("ascii"))):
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
        max_bytes = min(expected or MAX_FILE_BYTES, MAX_FILE_BYTES)
        too_large = RemoteError(f"{host} sends more than {max_bytes:,} bytes for {file.name}. Use another catalogue.")
        if (expected or 0) > max_bytes:
            raise too_large
        with part.open("ab" if start else "wb") as target:
            version.write_text(served, "ascii")
            for chunk in reply.iter_bytes():
                client.require_running()
                if target.tell() + len(chunk) > max_bytes:
                    target.truncate(0)
                    raise too_large
                target.write(chunk)
            client.require_running()  # a reply of unstated length that was broken off looks complete
            if target.tell() < (expected or 1):
                raise TransientError(f"{host} stopped after {target.tell():,} bytes of {file.name}")
            target.flush()
            os.fsync(target.fileno())


@contextmanager
def _open_range(client: HttpClient, file: RemoteFile, span: str | None) -> Iterator[httpx.Response]:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
    with ExitStack() as stack:
        reply = stack.enter_context(client.open("GET", file.address(False), headers=headers))
        if reply.status_code in (401, 403):  # signatures expire
            reply = stack.enter_context(client.open("GET", file.address(True), headers=headers))
        yield reply


def _content_range(reply: httpx.Response) -> tuple[int, int | None]:
    """Return where the reply starts in the file, and the whole file's length."""
    if reply.status_code == 206:
        header = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18})", reply.headers.get("Content-Range", ""))
        if not header:
            raise TransientError(f"{reply.url.host} sent part of a file without saying which")
        return int(header[1]), int(header[2])
    length = reply.headers.get("Content-Length", "")
    return 0, int(length) if length.isdigit() and reply.headers.get("Content-Encoding") in (None, "identity") else None


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
