"""The search of a STAC API."""

import datetime as dt
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlencode, urljoin

from landgauge.errors import LandgaugeError
from landgauge.remote.query import Box, Query
from landgauge.remote.web import MOST_PAGES, Web, host_of
from landgauge.sensors.dates import utc

EARTH_SEARCH = "https://earth-search.aws.element84.com/v1"
PLANETARY_COMPUTER = "https://planetarycomputer.microsoft.com/api/stac/v1"
_SHORT_NAMES = {
    "sentinel-2": (EARTH_SEARCH, ["sentinel-2-c1-l2a"]),
    "landsat": (PLANETARY_COMPUTER, ["landsat-c2-l2"]),
    "hls": (PLANETARY_COMPUTER, ["hls2-l30", "hls2-s30"]),
}
_PAGE = 100
_EARLIEST = dt.date(1900, 1, 1)
_LATEST = dt.date(2200, 1, 1)


class _Request(NamedTuple):
    method: str
    url: str
    body: dict[str, Any] | None
    headers: dict[str, str]


def locate(names: list[str], url: str | None) -> tuple[str, list[str]]:
    """The API to ask, and the ids of the collections there."""
    if not names:
        raise LandgaugeError(f"--collection is empty. Give {', '.join(_SHORT_NAMES)}, or a collection's id.")
    homes = {each: home for home, ids in _SHORT_NAMES.values() for each in ids}
    ids = [each for name in names for each in _SHORT_NAMES.get(name.lower(), ("", [name]))[1]]
    urls = {url or homes.get(each, EARTH_SEARCH) for each in ids}
    if len(urls) > 1:
        raise LandgaugeError(f"--collection {','.join(names)} spans two catalogues. Download one at a time.")
    return urls.pop().removesuffix("/search"), ids


def search(web: Web, url: str, collections: list[str], query: Query) -> Iterator[dict[str, Any]]:
    """Each wanted item once, with absolute links to its assets."""
    landing = web.json("GET", url)
    links = {link.get("method", "GET"): link["href"] for link in landing.get("links", ()) if link["rel"] == "search"}
    if not links:
        raise LandgaugeError(f"{url} offers no search. Give --url the root of a STAC API.")
    method = "POST" if "POST" in links else "GET"
    endpoint = urljoin(f"{url}/", links[method])
    filters_cloud = any(each.endswith("item-search#query") for each in landing.get("conformsTo", ()))
    seen = set()
    for box in query.boxes:
        wanted = _parameters(collections, query, box, filters_cloud)
        if method == "POST":
            request = _Request(method, endpoint, wanted, {})
        else:
            request = _Request(method, endpoint + "?&"["?" in endpoint] + _query_string(wanted), None, {})
        for item in _items(web, request):
            name, properties = item["id"], item["properties"]
            if name not in seen and query.keeps(
                name, _day(properties), properties.get("eo:cloud_cover"), item.get("geometry")
            ):
                seen.add(name)
                yield item


def _parameters(collections: list[str], query: Query, box: Box | None, filters_cloud: bool) -> dict[str, Any]:
    wanted: dict[str, Any] = {"collections": collections, "limit": _PAGE}
    if box:
        wanted["bbox"] = list(box)
    if query.period:
        start, end = query.period
        first, last = max(start, _EARLIEST), min(end, _LATEST)  # not every server takes an open end
        wanted["datetime"] = f"{first}T00:00:00Z/{last}T23:59:59.999Z"
    if filters_cloud and query.cloud_under is not None:
        wanted["query"] = {"eo:cloud_cover": {"lt": query.cloud_under}}
    return wanted


def _query_string(wanted: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(str, value))
        return json.dumps(value) if isinstance(value, dict) else str(value)

    return urlencode({key: text(value) for key, value in wanted.items()})


def _items(web: Web, first: _Request) -> Iterator[dict[str, Any]]:
    request = first
    for _ in range(MOST_PAGES):
        page = web.json(request.method, request.url, json=request.body, headers=request.headers)
        for item in page["features"]:
            own = _link(item, "self")
            base = urljoin(request.url, own["href"]) if own else request.url
            for asset in item["assets"].values():
                asset["href"] = urljoin(base, asset["href"])
            yield item
        if not (link := _link(page, "next")):
            return
        method, body, headers = link.get("method", "GET").upper(), link.get("body") or {}, link.get("headers") or {}
        if link.get("merge"):
            body, headers = (first.body or {}) | body, first.headers | headers
        following = _Request(method, urljoin(request.url, link["href"]), body if method == "POST" else None, headers)
        if following == request:
            raise LandgaugeError(
                f"{host_of(first.url)} gives a page as its own next page. Try later, or another --url."
            )
        request = following
    raise LandgaugeError(f"{host_of(first.url)} gives over {MOST_PAGES:,} pages. Narrow --dates or the area.")


def _link(document: dict[str, Any], relation: str) -> dict[str, Any] | None:
    return next((link for link in document.get("links") or () if link.get("rel") == relation), None)


def _day(properties: dict[str, Any]) -> dt.date | None:
    """None for an item that spans a period."""
    with suppress(ValueError, OverflowError):
        if not properties.get("end_datetime"):
            return utc(properties.get("datetime") or "").date()
    return None
