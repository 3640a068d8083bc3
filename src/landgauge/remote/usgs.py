"""MERGED: rewrite this docstring.

The USGS Machine-to-Machine API. It takes one request at a time from an account, so one thread makes them all.

From M2M products to their URLs, some of which USGS must first prepare.

EO-1 Hyperion L1T scenes from USGS, selected as for the ChronoEarth archive.
"""

import datetime as dt
import math
import re
import sys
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
    accepted,
    credential,
    expecting,
    fetch,
    host_of,
    read_object,
    retry_after_s,
    safe_name,
)

M2M_URL = "https://m2m.cr.usgs.gov/api/api/json/stable"
SEARCH_CAP = 50_000
_PAGE = 1000
_SILENCE = httpx.Timeout(300, connect=30)  # a large search takes minutes
_QUOTA_WAIT_S, _QUOTA_WAITS = 905, 4
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PASSING = ("RATE_LIMIT", "SERVER_ERROR", "UNKNOWN")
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
_POLL_S, _MAX_POLLS = 30, 120
_DATASET = "eo1_hyp_pub"
_FIRST_DAY, _LAST_DAY = dt.date(2001, 5, 1), dt.date(2017, 3, 13)
_L1T = re.compile(r"\bL1T\b", re.I)
_SCENE_ID = re.compile(r"EO1H\d{16}[A-Za-z0-9]{2}")
_CLOUD_CLASS = re.compile(r"\d+%? to (\d+)% Cloud Cover", re.I)
_OPTIONS_AT_ONCE = 1000
_KIND = "the USGS M2M API"


class M2MSession:
    def __init__(self, web: HttpClient, url: str) -> None:
        if httpx.URL(url).scheme != "https" and host_of(url) not in _LOOPBACK:
            raise LandgaugeError(f"--url would send your USGS token to {host_of(url)} unencrypted. Use https.")
        self.web, self.url = web, url
        self._login = {"username": credential("USGS_USERNAME", _LOGIN), "token": credential("USGS_TOKEN", _LOGIN)}
        self._key = ""

    def log_in(self) -> None:
        self._key = ""
        self._key = str(self._data(self._post("login-token", self._login)))

    def log_out(self) -> None:
        """Tried once, since a key expires by itself."""
        with suppress(RemoteError, TransientError):
            if self._key:
                self._attempt("logout", {})

    def call(self, endpoint: str, **request: Any) -> Any:
        reply = self._post(endpoint, request)
        for waits in range(_QUOTA_WAITS + 1):
            if reply.get("errorCode") in _EXPIRED:  # a key lasts two hours
                self.log_in()
                reply = self._post(endpoint, request)
            if reply.get("errorCode") != "RATE_LIMIT_USER_DL" or waits == _QUOTA_WAITS:
                break
            print("Waiting 15 minutes for the USGS download quota.", file=sys.stderr)
            self.web.pause(_QUOTA_WAIT_S)
            reply = self._post(endpoint, request)
        return self._data(reply)

    def search(
        self, dataset: str, period: parsing.Period, box: Box | None, cloud_under: float | None
    ) -> Iterator[dict[str, Any]]:
        """Every scene, some perhaps twice. A period that holds more than one search returns is halved."""
        wanted = {"datasetName": dataset, "metadataType": "full", "sceneFilter": _filter(period, box, cloud_under)}
        start = 1
        for _ in range(MAX_PAGES):
            page = self.call("scene-search", **wanted, maxResults=_PAGE, startingNumber=start)
            results, hits, following = page["results"] or [], int(page["totalHits"]), int(page.get("nextRecord") or 0)
            last = start + len(results) - 1
            if max(hits, last) >= SEARCH_CAP:
                for half in _halves(period):
                    yield from self.search(dataset, half, box, cloud_under)
                return
            yield from results
            if not results or following <= start or (last >= hits and page.get("totalHitsAccuracy") != "approximate"):
                return
            start = following
        raise LandgaugeError(f"{host_of(self.url)} gives over {MAX_PAGES:,} pages. Narrow --dates or the area.")

    def _post(self, endpoint: str, request: dict[str, Any]) -> dict[str, Any]:
        return self.web.retried(lambda: self._attempt(endpoint, request))

    def _attempt(self, endpoint: str, request: dict[str, Any]) -> dict[str, Any]:
        headers = {"X-Auth-Token": self._key} if self._key else {}
        url = f"{self.url}/{endpoint}"
        with self.web.open("POST", url, follow=False, json=request, headers=headers, timeout=_SILENCE) as reply:
            content = read_object(reply)
        if content and content.get("errorCode"):  # it comes with any HTTP status
            if content["errorCode"] in _PASSING:
                raise TransientError(self._refusal(content), retry_after_s(reply))
            return content
        return accepted(reply, content)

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


def _filter(period: parsing.Period, box: Box | None, cloud_under: float | None) -> dict[str, Any]:
    filters: dict[str, Any] = {"acquisitionFilter": {"start": str(period[0]), "end": str(period[1])}}
    if cloud_under is not None:
        filters["cloudCoverFilter"] = {"min": 0, "max": math.ceil(cloud_under), "includeUnknown": False}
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


def order(session: M2MSession, products: Iterable[M2MProduct]) -> Iterator[list[tuple[M2MProduct, str | RemoteError]]]:
    """Batches of products, each with its URL or why it has none. Those in preparation do not hold up the rest."""
    waiting = deque(products)
    orders: list[_Order] = []
    while waiting or orders:
        while waiting and len(orders) < _OPEN_ORDERS:
            orders.append(_place(session, waiting.popleft()))
        _poll(session, [each for each in orders if not each.outcome])
        if settled := [(each.product, each.outcome) for each in orders if each.outcome]:
            orders = [each for each in orders if not each.outcome]
            yield settled
            continue
        session.web.pause(_POLL_S)
        for each in orders:
            each.polls += 1


def _place(session: M2MSession, product: M2MProduct) -> _Order:
    """One product to a request, because the reply need not say which scene a download belongs to."""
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
    """An object of labels by download id, or a list of ids."""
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


@contextmanager
def plan_hyperion(web: HttpClient, url: str, query: Query, folder: Path) -> Iterator[DownloadPlan]:
    """The plan holds while the login does."""
    start, end = query.period or (_FIRST_DAY, _LAST_DAY)
    if start > _LAST_DAY or end < _FIRST_DAY:
        raise LandgaugeError(f"--dates misses Hyperion's archive. Choose days from {_FIRST_DAY} to {_LAST_DAY}.")
    period = max(start, _FIRST_DAY), min(end, _LAST_DAY)
    session = M2MSession(web, url)
    try:
        with expecting(_KIND, url):
            session.log_in()
            scenes = {
                str(found["entityId"]): _scene_id(str(found["entityId"]))
                for box in query.boxes
                for found in session.search(_DATASET, period, box, query.cloud_under)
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


def _cloud_cover(found: dict[str, Any]) -> Any:
    """Hyperion's is a class, such as "0 to 9% Cloud Cover". Its top is surer than the number that stands for it."""
    classes = (_CLOUD_CLASS.match(str(field.get("value"))) for field in found.get("metadata") or ())
    return next((stated[1] for stated in classes if stated), found.get("cloudCover"))


def _scene_id(entity_id: str) -> str:
    """Without the ground station: a scene that two stations received is listed twice."""
    return found[0] if (found := _SCENE_ID.match(entity_id)) else safe_name(entity_id)


def _l1t_products(session: M2MSession, scenes: dict[str, str], limit: int | None) -> tuple[list[M2MProduct], int]:
    """Oldest first, and the number of scenes that have none."""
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
            asked.add(scene := scenes[entity])
            if option := options.get(entity):
                products.setdefault(scene, M2MProduct(scene, entity, option["id"], int(option.get("filesize") or 0)))
            if len(products) == limit:
                return list(products.values()), len(asked) - len(products)
    return list(products.values()), len(asked) - len(products)


def _jobs(session: M2MSession, products: list[M2MProduct], folder: Path) -> Iterator[list[DownloadJob]]:
    with expecting(_KIND, session.url):
        for batch in order(session, products):
            yield [
                DownloadJob(
                    product.scene, partial(_save, session.web, product, url, folder) if isinstance(url, str) else url
                )
                for product, url in batch
            ]


def _save(web: HttpClient, product: M2MProduct, url: str, folder: Path, staging: Path) -> int:
    file = fetch(web, RemoteFile(_file_name(product), lambda refused: url), staging)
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
    """USGS does not promise that its sizes are exact. A zip ends in its directory, so one cut short is no zip."""
    return path.is_file() and (path.stat().st_size == product.size > 0 or zipfile.is_zipfile(path))
