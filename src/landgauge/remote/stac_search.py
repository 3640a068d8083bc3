"""The search of a STAC API, through pystac-client."""

import datetime as dt
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

import httpx
from pystac import Link
from pystac_client import ItemSearch
from pystac_client.stac_api_io import StacApiIO

from landgauge.errors import LandgaugeError
from landgauge.remote.delivery import Query
from landgauge.remote.http import MAX_PAGES, HttpClient, host_of, is_web
from landgauge.sensors.dates import utc

EARTH_SEARCH = "https://earth-search.aws.element84.com/v1"
PLANETARY_COMPUTER = "https://planetarycomputer.microsoft.com/api/stac/v1"
_SHORT_NAMES = {
    "sentinel-2": (EARTH_SEARCH, ["sentinel-2-c1-l2a"]),
    "landsat": (PLANETARY_COMPUTER, ["landsat-c2-l2"]),
    "hls": (PLANETARY_COMPUTER, ["hls2-l30", "hls2-s30"]),
}
_PAGE_SIZE = 100
_EARLIEST = dt.date(1900, 1, 1)
_LATEST = dt.date(2200, 1, 1)


def locate(names: list[str], url: str | None) -> tuple[str, list[str]]:
    """Return the API that holds these collections, and their ids there. A given `url` beats the usual API."""
    if not names:
        raise LandgaugeError(f"--collection is empty. Give {', '.join(_SHORT_NAMES)}, or a collection's id.")
    usual_urls = {each: api for api, ids in _SHORT_NAMES.values() for each in ids}
    ids = []
    for name in names:
        ids += _SHORT_NAMES[name.lower()][1] if name.lower() in _SHORT_NAMES else [name]
    urls = {url or usual_urls.get(each, EARTH_SEARCH) for each in ids}
    if len(urls) > 1:
        raise LandgaugeError(f"--collection {','.join(names)} spans two catalogues. Download one at a time.")
    return urls.pop().removesuffix("/search"), ids


def search(client: HttpClient, url: str, collections: list[str], query: Query) -> Iterator[dict[str, Any]]:
    """Yield each item that matches the query once, with absolute links to its assets."""
    landing = client.json("GET", url)
    links = {link.get("method", "GET"): link["href"] for link in landing.get("links", ()) if link["rel"] == "search"}
    method = "POST" if "POST" in links else "GET"
    endpoint = urljoin(f"{url}/", links[method]) if links else ""
    if not is_web(endpoint):
        raise LandgaugeError(f"{url} offers no search. Give --url the root of a STAC API.")

    filters: dict[str, Any] = {"collections": collections, "limit": _PAGE_SIZE}
    if query.period:
        first = max(query.period[0], _EARLIEST)  # not every server takes an open end
        last = min(query.period[1], _LATEST)
        filters["datetime"] = f"{first}T00:00:00Z/{last}T23:59:59.999Z"
    filters_cloud = any(each.endswith("item-search#query") for each in landing.get("conformsTo", ()))
    if filters_cloud and query.max_cloud is not None:
        filters["query"] = {"eo:cloud_cover": {"lt": query.max_cloud}}

    seen = set()
    for box in query.boxes:
        transport = _Transport(client, endpoint)
        for item in ItemSearch(endpoint, method=method, stac_io=transport, bbox=box, **filters).items_as_dicts():
            properties = item["properties"]
            cloud = properties.get("eo:cloud_cover")
            if item["id"] not in seen and query.keeps(item["id"], _day(properties), cloud, item.get("geometry")):
                seen.add(item["id"])
                own_url = urljoin(transport.url, (_link(item, "self") or {}).get("href", ""))
                for asset in item["assets"].values():
                    asset["href"] = urljoin(own_url, asset["href"])
                yield item


class _Transport(StacApiIO):
    """Sends pystac-client's requests through our client, which bounds replies and keeps URLs out of messages."""

    def __init__(self, client: HttpClient, url: str) -> None:
        super().__init__()
        self.url = url
        self._client = client
        self._sent: list[object] = []

    def request(
        self,
        href: str,
        method: str | None = None,
        headers: dict[str, str] | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> str:
        self.url = urljoin(self.url, href)
        request = (self.url, headers or {}, parameters or {})
        if request in self._sent[-1:]:
            raise LandgaugeError(f"{host_of(self.url)} gives a page as its own next page. Try later, or another --url.")
        if len(self._sent) == MAX_PAGES:
            raise LandgaugeError(f"{host_of(self.url)} gives over {MAX_PAGES:,} pages. Narrow --dates or the area.")
        self._sent.append(request)
        if (method or "GET").upper() == "POST":
            page = self._client.json("POST", self.url, headers=headers, json=parameters)
        else:
            url = str(httpx.URL(self.url).copy_merge_params(parameters)) if parameters else self.url
            page = self._client.json("GET", url, headers=headers)
        return json.dumps(page)

    def read_json(self, source: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        page = super().read_json(source, *args, **kwargs)
        # pystac-client stops at an empty page, but a server that filters after paging can have more to come.
        while not page["features"] and (following := _link(page, "next")):
            page = super().read_json(Link.from_dict(following), parameters=kwargs.get("parameters"))
        return page


def _link(document: dict[str, Any], relation: str) -> dict[str, Any] | None:
    return next((link for link in document.get("links") or () if link.get("rel") == relation), None)


def _day(properties: dict[str, Any]) -> dt.date | None:
    """Return the day of an item, or None if it spans a period."""
    with suppress(ValueError, OverflowError):
        if not properties.get("end_datetime"):
            return utc(properties.get("datetime") or "").date()
    return None
