"""The USGS Machine-to-Machine API. It takes one request at a time from an account, so one thread makes them all."""

import datetime as dt
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.remote.query import Box
from landgauge.remote.web import (
    MOST_PAGES,
    RemoteError,
    TransientError,
    Web,
    accepted,
    credential,
    host_of,
    read_object,
    retry_after_s,
)

URL = "https://m2m.cr.usgs.gov/api/api/json/stable"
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


class Session:
    def __init__(self, web: Web, url: str) -> None:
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
        for _ in range(MOST_PAGES):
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
        raise LandgaugeError(f"{host_of(self.url)} gives over {MOST_PAGES:,} pages. Narrow --dates or the area.")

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
