"""Downloading EO-1 Hyperion L1T scenes through the USGS Machine-to-Machine (M2M) API.

Scenes are selected as for the ChronoEarth archive, and some must be ordered before USGS gives their URL. The API takes
one request at a time from an account, so one thread makes them all.
"""

import datetime as dt
import logging
import math
import re
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.remote.delivery import Box, DownloadJob, DownloadPlan, Query
from landgauge.remote.http import (
    MAX_PAGES,
    HttpClient,
    RemoteError,
    RemoteFile,
    TransientError,
    credential,
    expecting,
    fetch,
    host_of,
    read_object,
    require_json,
    retry_after_s,
    safe_name,
)

_logger = logging.getLogger(__name__)

M2M_URL = "https://m2m.cr.usgs.gov/api/api/json/stable"
SEARCH_CAP = 50_000
_PAGE_SIZE = 1000
_TIMEOUT = httpx.Timeout(300, connect=30)  # a large search takes minutes
_QUOTA_WAIT_S = 905
_QUOTA_WAITS = 4
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TRANSIENT_ERRORS = ("RATE_LIMIT", "SERVER_ERROR", "UNKNOWN")
_EXPIRED = ("AUTH_KEY_INVALID", "AUTH_KEY_EXPIRED")
_LOGIN = "Set USGS_USERNAME to your EarthExplorer user name, and USGS_TOKEN to an application token from its profile."
_ACCESS = "Ask for M2M access at https://ers.cr.usgs.gov/profile/access."
_REMEDIES = {
    **dict.fromkeys(("AUTH_INVALID", *_EXPIRED), _LOGIN),
    **dict.fromkeys(("AUTH_UNAUTHORIZED", "DATASET_AUTH", "DATASET_UNAUTHORIZED"), _ACCESS),
    "RATE_LIMIT_USER_DL": "The download quota is used up. Run the command again later; it keeps what it has.",
}
"""For the errors that would meet every other scene too."""
_LABEL = "landgauge"  # the same in every run, because a product asked for twice keeps its first label
_OPEN_ORDERS = 40
_POLL_S = 30
_MAX_POLLS = 120
_DATASET = "eo1_hyp_pub"
_FIRST_DAY = dt.date(2001, 5, 1)
_LAST_DAY = dt.date(2017, 3, 13)
_L1T = re.compile(r"\bL1T\b", re.I)
_SCENE_ID = re.compile(r"EO1H\d{16}[A-Za-z0-9]{2}")
_CLOUD_CLASS = re.compile(r"\d+%? to (\d+)% Cloud Cover", re.I)
_OPTIONS_AT_ONCE = 1000
_KIND = "the USGS M2M API"


@contextmanager
def plan_hyperion(client: HttpClient, url: str, query: Query, folder: Path) -> Iterator[DownloadPlan]:
    """Log in, search, and yield the plan of what `folder` lacks. The plan holds while the login does."""
    start, end = query.period or (_FIRST_DAY, _LAST_DAY)
    if start > _LAST_DAY or end < _FIRST_DAY:
        raise LandgaugeError(f"--dates misses Hyperion's archive. Choose days from {_FIRST_DAY} to {_LAST_DAY}.")
    period = max(start, _FIRST_DAY), min(end, _LAST_DAY)
    session = M2MSession(client, url)
    try:
        with expecting(_KIND, url):
            session.log_in()
            scenes = {
                str(found["entityId"]): _scene_id(str(found["entityId"]))
                for box in query.boxes
                for found in session.search(_DATASET, period, box, query.max_cloud)
                if query.keeps(found["entityId"], None, _cloud_cover(found), found.get("spatialCoverage"))
            }
            products, without_l1t = _l1t_products(session, scenes, query.limit)
        missing = [product for product in products if not _is_whole(folder / _file_name(product), product)]
        yield DownloadPlan(
            [product.scene for product in products],
            [product.scene for product in missing],
            lambda: sum(product.size for product in missing),
            _jobs(session, missing, folder),
            [f"Scenes left out for having no L1T product to download: {without_l1t:,}."] if without_l1t else [],
        )
    finally:
        session.log_out()


class M2MSession:
    """A login to the M2M API, renewed when it expires."""

    def __init__(self, client: HttpClient, url: str) -> None:
        if httpx.URL(url).scheme != "https" and host_of(url) not in _LOOPBACK:
            raise LandgaugeError(f"--url would send your USGS token to {host_of(url)} unencrypted. Use https.")
        self.client = client
        self.url = url
        self._login = {"username": credential("USGS_USERNAME", _LOGIN), "token": credential("USGS_TOKEN", _LOGIN)}
        self._key = ""

    def log_in(self) -> None:
        """Trade the user's token for a key."""
        self._key = ""
        self._key = str(self._data(self._post("login-token", self._login)))

    def log_out(self) -> None:
        """Give the key back. It is tried once, since a key expires by itself."""
        with suppress(RemoteError, TransientError):
            if self._key:
                self._attempt("logout", {})

    def call(self, endpoint: str, **request: Any) -> Any:
        """Call an endpoint and return its data, waiting if the download quota is used up."""
        reply = self._post(endpoint, request)
        for waits in range(_QUOTA_WAITS + 1):
            if reply.get("errorCode") in _EXPIRED:  # a key lasts two hours
                self.log_in()
                reply = self._post(endpoint, request)
            if reply.get("errorCode") != "RATE_LIMIT_USER_DL" or waits == _QUOTA_WAITS:
                break
            _logger.warning("Waiting 15 minutes for the USGS download quota.")
            self.client.pause(_QUOTA_WAIT_S)
            reply = self._post(endpoint, request)
        return self._data(reply)

    def search(
        self, dataset: str, period: parsing.Period, box: Box | None, max_cloud: float | None
    ) -> Iterator[dict[str, Any]]:
        """Yield every scene, some perhaps twice. A period that holds more than one search returns is halved."""
        wanted = {"datasetName": dataset, "metadataType": "full", "sceneFilter": _filter(period, box, max_cloud)}
        start = 1
        for _ in range(MAX_PAGES):
            page = self.call("scene-search", **wanted, maxResults=_PAGE_SIZE, startingNumber=start)
            results = page["results"] or []
            hits = int(page["totalHits"])
            following = int(page.get("nextRecord") or 0)
            last = start + len(results) - 1
            if max(hits, last) >= SEARCH_CAP:
                for half in _halves(period):
                    yield from self.search(dataset, half, box, max_cloud)
                return
            yield from results
            if not results or following <= start or (last >= hits and page.get("totalHitsAccuracy") != "approximate"):
                return
            start = following
        raise LandgaugeError(f"{host_of(self.url)} gives over {MAX_PAGES:,} pages. Narrow --dates or the area.")

    def _post(self, endpoint: str, request: dict[str, Any]) -> dict[str, Any]:
        return self.client.retried(lambda: self._attempt(endpoint, request))

    def _attempt(self, endpoint: str, request: dict[str, Any]) -> dict[str, Any]:
        headers = {"X-Auth-Token": self._key} if self._key else {}
        url = f"{self.url}/{endpoint}"
        with self.client.open("POST", url, follow=False, json=request, headers=headers, timeout=_TIMEOUT) as reply:
            content = read_object(reply)
        if content and content.get("errorCode"):  # it comes with any HTTP status
            if content["errorCode"] in _TRANSIENT_ERRORS:
                raise TransientError(self._refusal(content), retry_after_s(reply))
            return content
        return require_json(reply, content)

    def _data(self, reply: dict[str, Any]) -> Any:
        if not (code := reply.get("errorCode")):
            return reply["data"]
        if code in _REMEDIES:
            raise LandgaugeError(f"{self._refusal(reply)}. {_REMEDIES[code]}")
        raise RemoteError(f"{self._refusal(reply)}. Check the options, or try later.")

    def _refusal(self, reply: dict[str, Any]) -> str:
        said = f"{reply['errorCode']}: {reply.get('errorMessage') or 'no reason given'}"
        for secret in filter(None, (self._login["token"], self._key)):
            said = said.replace(secret, "...")
        words = ["..." if "://" in word or not word.isprintable() else word for word in said.split()]
        return f"USGS answered {' '.join(words)[:200].rstrip('.')}"


def _filter(period: parsing.Period, box: Box | None, max_cloud: float | None) -> dict[str, Any]:
    filters: dict[str, Any] = {"acquisitionFilter": {"start": str(period[0]), "end": str(period[1])}}
    if max_cloud is not None:
        filters["cloudCoverFilter"] = {"min": 0, "max": math.ceil(max_cloud), "includeUnknown": False}
    if box:
        low, high = ({"longitude": x, "latitude": y} for x, y in (box[:2], box[2:]))
        filters["spatialFilter"] = {"filterType": "mbr", "lowerLeft": low, "upperRight": high}
    return filters


def _halves(period: parsing.Period) -> list[parsing.Period]:
    first, last = period
    if first == last:
        raise LandgaugeError(f"USGS lists over {SEARCH_CAP:,} scenes on {first} alone. Give a smaller --aoi.")
    middle = first + (last - first) // 2
    return [(first, middle), (middle + dt.timedelta(days=1), last)]


class M2MProduct(NamedTuple):
    """One scene's L1T zip, as USGS lists it."""

    scene: str
    entity_id: str
    product_id: str
    size: int


@dataclass
class _Order:
    product: M2MProduct
    outcome: str | RemoteError | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """By download id."""
    polls: int = 0


def order_products(
    session: M2MSession, products: Iterable[M2MProduct]
) -> Iterator[list[tuple[M2MProduct, str | RemoteError]]]:
    """Yield batches of products, each with its URL or why it has none. Those in preparation do not hold up the rest."""
    waiting = deque(products)
    orders: list[_Order] = []
    while waiting or orders:
        while waiting and len(orders) < _OPEN_ORDERS:
            orders.append(_place_order(session, waiting.popleft()))
        _poll(session, [each for each in orders if not each.outcome])
        if settled := [(each.product, each.outcome) for each in orders if each.outcome]:
            orders = [each for each in orders if not each.outcome]
            yield settled
            continue
        session.client.pause(_POLL_S)
        for each in orders:
            each.polls += 1


def _place_order(session: M2MSession, product: M2MProduct) -> _Order:
    """Order one product, alone, because the reply need not say which scene a download belongs to."""
    wanted = {"entityId": product.entity_id, "productId": product.product_id}
    try:
        reply = session.call("download-request", downloads=[wanted], label=_LABEL)
    except RemoteError as error:
        return _Order(product, error)
    if ready := reply.get("availableDownloads"):
        return _Order(product, str(ready[0]["url"]))
    labels = {str(entry["downloadId"]): _LABEL for entry in reply.get("preparingDownloads") or ()}
    labels |= _labels(reply.get("newRecords")) | _labels(reply.get("duplicateProducts"))
    if reply.get("failed") or not labels:
        return _Order(product, RemoteError("USGS turned down the order. Try later, or look it up in EarthExplorer."))
    return _Order(product, labels=labels)


def _labels(records: Any) -> dict[str, str]:
    """Return the label of each download id. USGS gives an object of them, or a list of ids."""
    if isinstance(records, dict):
        return {download: label if isinstance(label, str) else _LABEL for download, label in records.items()}
    return dict.fromkeys(map(str, records or ()), _LABEL)


def _poll(session: M2MSession, orders: list[_Order]) -> None:
    urls = {
        str(entry["downloadId"]): entry.get("url")
        for label in sorted({label for each in orders for label in (_LABEL, *each.labels.values())})
        for entry in session.call("download-retrieve", label=label).get("available") or ()
    }
    for each in orders:
        each.outcome = next(filter(None, map(urls.get, each.labels)), None)
        if not each.outcome and each.polls >= _MAX_POLLS:
            each.outcome = RemoteError("USGS is still preparing it after an hour. Run the command again later.")


def _cloud_cover(found: dict[str, Any]) -> Any:
    """Return the top of a class such as "0 to 9% Cloud Cover", which is surer than the number that stands for it."""
    classes = (_CLOUD_CLASS.match(str(field.get("value"))) for field in found.get("metadata") or ())
    return next((stated[1] for stated in classes if stated), found.get("cloudCover"))


def _scene_id(entity_id: str) -> str:
    """Return an id without its ground station: a scene that two stations received is listed twice."""
    found = _SCENE_ID.match(entity_id)
    return found[0] if found else safe_name(entity_id)


def _l1t_products(session: M2MSession, scenes: dict[str, str], limit: int | None) -> tuple[list[M2MProduct], int]:
    """Return the products, oldest first, and the number of scenes that have none."""
    entities = sorted(scenes, key=lambda entity: (entity[10:17], entity))
    products: dict[str, M2MProduct] = {}
    asked = set()
    for start in range(0, len(entities), _OPTIONS_AT_ONCE):
        batch = entities[start : start + _OPTIONS_AT_ONCE]
        options = {
            option["entityId"]: option
            for option in session.call("download-options", datasetName=_DATASET, entityIds=batch) or ()
            if option["available"] and _L1T.search(option["productName"]) and option.get("downloadSystem") != "folder"
        }
        for entity in batch:
            scene = scenes[entity]
            asked.add(scene)
            if option := options.get(entity):
                products.setdefault(scene, M2MProduct(scene, entity, option["id"], int(option.get("filesize") or 0)))
            if len(products) == limit:
                return list(products.values()), len(asked) - len(products)
    return list(products.values()), len(asked) - len(products)


def _jobs(session: M2MSession, products: list[M2MProduct], folder: Path) -> Iterator[list[DownloadJob]]:
    with expecting(_KIND, session.url):
        for batch in order_products(session, products):
            yield [
                DownloadJob(
                    product.scene, partial(_save, session.client, product, url, folder) if isinstance(url, str) else url
                )
                for product, url in batch
            ]


def _save(client: HttpClient, product: M2MProduct, url: str, folder: Path, staging: Path) -> int:
    file = fetch(client, RemoteFile(_file_name(product), lambda refused: url), staging)
    size = file.stat().st_size
    if not _is_whole(file, product):
        file.unlink()
        raise RemoteError(
            f"USGS sent {size:,} bytes that are not a whole zip, for a listed {product.size:,}. Try later."
        )
    file.replace(folder / file.name)
    return size


def _file_name(product: M2MProduct) -> str:
    return f"{product.scene}_1T.ZIP"


def _is_whole(path: Path, product: M2MProduct) -> bool:
    """Say whether a zip is complete. Listed sizes may be inexact, but a zip that is cut short has no directory."""
    return path.is_file() and (path.stat().st_size == product.size > 0 or zipfile.is_zipfile(path))
