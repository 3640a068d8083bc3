"""MERGED: rewrite this docstring.

The search of a STAC API.

The URLs of assets that a plain request cannot fetch. They are kept in memory only.

Which of a STAC item's assets make the scene, and their names on disk.

STAC items as folders that open as scenes: the assets, and the item pointing at them.
"""

import datetime as dt
import json
import re
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urljoin, urlsplit

from landgauge.errors import LandgaugeError
from landgauge.remote.delivery import Box, DownloadJob, DownloadPlan, Query, in_parallel
from landgauge.remote.http import (
    MAX_PAGES,
    HttpClient,
    RemoteError,
    RemoteFile,
    credential,
    expecting,
    fetch,
    host_of,
    require_success,
    safe_name,
    size_of,
)
from landgauge.sensors.dates import utc
from landgauge.sensors.vendors.catalogued import PICTURES
from landgauge.sensors.vendors.sentinel2 import CHANNELS

PLANETARY_COMPUTER = "https://planetarycomputer.microsoft.com/api/stac/v1"
_PAGE = 100
_EARLIEST = dt.date(1900, 1, 1)
_LATEST = dt.date(2200, 1, 1)
_PLANETARY_STAC, _PLANETARY_TOKENS = "/api/stac/v1", "/api/sas/v1/token"
_AZURE_STORAGE = ".blob.core.windows.net"
_EARTHDATA_GATEWAY = "https://data.lpdaac.earthdatacloud.nasa.gov/"
_EARTHDATA_LOGIN = "urs.earthdata.nasa.gov"
_NEW_TOKEN = f"Generate a token at https://{_EARTHDATA_LOGIN}, and set EARTHDATA_TOKEN to it."
ITEM_FILE = "item.json"
_BAND_KEYS = {name.lower() for code, channel in CHANNELS.items() for name in (code, channel.name)}
_ESSENTIAL_KEYS = {"scl", "fmask", "qa_pixel", "mtl.txt"}
"""The cloud masks of Sentinel-2, HLS and Landsat, and Landsat's calibration."""
_IMAGE = re.compile(r".*\.(tiff?|jp2)", re.I)
MAX_ITEMS = 20_000
_MAX_SIZES_ASKED = 200


EARTH_SEARCH = "https://earth-search.aws.element84.com/v1"
_SHORT_NAMES = {
    "sentinel-2": (EARTH_SEARCH, ["sentinel-2-c1-l2a"]),
    "landsat": (PLANETARY_COMPUTER, ["landsat-c2-l2"]),
    "hls": (PLANETARY_COMPUTER, ["hls2-l30", "hls2-s30"]),
}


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


def search(web: HttpClient, url: str, collections: list[str], query: Query) -> Iterator[dict[str, Any]]:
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


def _items(web: HttpClient, first: _Request) -> Iterator[dict[str, Any]]:
    request = first
    for _ in range(MAX_PAGES):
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
    raise LandgaugeError(f"{host_of(first.url)} gives over {MAX_PAGES:,} pages. Narrow --dates or the area.")


def _link(document: dict[str, Any], relation: str) -> dict[str, Any] | None:
    return next((link for link in document.get("links") or () if link.get("rel") == relation), None)


def _day(properties: dict[str, Any]) -> dt.date | None:
    """None for an item that spans a period."""
    with suppress(ValueError, OverflowError):
        if not properties.get("end_datetime"):
            return utc(properties.get("datetime") or "").date()
    return None


class Signer:
    def __init__(self, web: HttpClient, catalogue: str) -> None:
        self._web, self._catalogue = web, catalogue
        self._tokens: dict[str, str] = {}
        self._lock = threading.Lock()

    def address(self, href: str, refused: bool) -> str:
        if not is_web(href):
            raise RemoteError("Its files are not offered over HTTP (s3:// needs an AWS account). Use another --url.")
        if href.startswith(_EARTHDATA_GATEWAY):
            return self._from_earthdata(href)
        if self._catalogue.endswith(_PLANETARY_STAC) and host_of(href).endswith(_AZURE_STORAGE):
            return self._from_planetary_computer(href.partition("?")[0], refused)
        return href

    def _from_planetary_computer(self, href: str, refused: bool) -> str:
        """Its tokens are rate-limited, and one serves a whole container."""
        account, container = host_of(href).partition(".")[0], urlsplit(href).path.lstrip("/").partition("/")[0]
        url = f"{self._catalogue.removesuffix(_PLANETARY_STAC)}{_PLANETARY_TOKENS}/{account}/{container}"
        with self._lock, expecting("the Planetary Computer", url):
            if refused or url not in self._tokens:
                self._tokens[url] = self._web.json("GET", url)["token"]
            return f"{href}?{self._tokens[url]}"

    def _from_earthdata(self, href: str) -> str:
        """NASA's gateway trades the token for a redirect to a signed URL, and is the only host that sees it."""
        headers = {"Authorization": f"Bearer {credential('EARTHDATA_TOKEN', _NEW_TOKEN)}"}
        with self._web.open("GET", href, follow=False, headers=headers) as reply:
            signed = urljoin(href, reply.headers.get("Location", ""))
        if reply.status_code == 401 or host_of(signed) == _EARTHDATA_LOGIN:
            raise LandgaugeError(f"Earthdata refused EARTHDATA_TOKEN, which may have expired. {_NEW_TOKEN}")
        if not reply.has_redirect_location:
            require_success(reply, "Check that your Earthdata account may read this collection.")
        return signed


def is_web(href: str) -> bool:
    return href.startswith(("https://", "http://"))


class RemoteAsset(NamedTuple):
    key: str
    name: str
    href: str
    size: int | None


def list_assets(item: dict[str, Any]) -> list[RemoteAsset]:
    """Files keep their own names, by which the readers know them, unless two share one."""
    hrefs = {key: _best_href(asset) for key, asset in item["assets"].items()}
    names = {key: safe_name(unquote(urlsplit(href).path).rpartition("/")[2]) for key, href in hrefs.items()}
    uses = Counter([ITEM_FILE, *(name.lower() for key, name in names.items() if is_web(hrefs[key]))])
    return [
        RemoteAsset(key, safe_name(f"{key}_{name}") if uses[name.lower()] > 1 else name, hrefs[key], _size(item, key))
        for key, name in names.items()
    ]


def key_for(item: dict[str, Any], word: str) -> str | None:
    """The asset with this key, in any letter case, or else the one band with this common name."""
    by_key = {key.lower(): key for key in item["assets"]}
    by_band = {
        str(bands[0].get("common_name") or bands[0].get("eo:common_name")): key
        for key, asset in reversed(item["assets"].items())
        if len(bands := asset.get("eo:bands") or asset.get("bands") or []) == 1
    }
    known = by_band | by_key
    return known.get(word.lower()) or (known.get("nir08") if word.lower() == "nir" else None)


def choose_assets(item: dict[str, Any], assets: list[RemoteAsset], words: list[str] | None) -> list[RemoteAsset]:
    """Those asked for, or every band; and always what is needed to read them rightly."""
    essential = [asset for asset in assets if asset.key.lower() in _ESSENTIAL_KEYS]
    if words:
        keys = {key_for(item, word) for word in words}
        wanted = [asset for asset in assets if asset.key in keys]
    elif essential:
        wanted = [asset for asset in assets if asset.key.lower() in _BAND_KEYS]
    else:
        images = [asset for asset in assets if _IMAGE.fullmatch(asset.name)]
        data = [each for each in images if not PICTURES & {each.key, *item["assets"][each.key].get("roles", ())}]
        wanted = [asset for asset in data if is_web(asset.href)] or data or images
    return list(dict.fromkeys([*wanted, *essential])) if wanted else []


def strip_credentials(content: Any) -> Any:
    """JSON without the query and the password of any URL in it."""
    if isinstance(content, dict):
        return {key: strip_credentials(value) for key, value in content.items()}
    if isinstance(content, list):
        return [strip_credentials(value) for value in content]
    if isinstance(content, str) and re.match(r"\w+://|\.*/", content):
        return re.sub(r"(?<=://)[^/]*@", "", content.partition("?")[0])
    return content


def _best_href(asset: dict[str, Any]) -> str:
    hrefs = [asset["href"], *(other.get("href", "") for other in (asset.get("alternate") or {}).values())]
    return next(filter(is_web, hrefs), hrefs[0])


def _size(item: dict[str, Any], key: str) -> int | None:
    size = item["assets"][key].get("file:size")
    return size if isinstance(size, int) and size > 0 else None


@dataclass(frozen=True)
class _Scene:
    folder: Path
    lacking: list[RemoteFile]
    is_whole: bool
    packed: bytes
    """The item and its assets' names on disk, compressed: thousands of parsed items would take gigabytes."""


def plan_items(
    web: HttpClient, url: str, collections: list[str], words: list[str] | None, query: Query, folder: Path
) -> DownloadPlan:
    signer = Signer(web, url)
    scenes: list[_Scene] = []
    keys: dict[str, None] = {}
    without = Counter[str]()
    with expecting("a STAC API", url):
        for item in islice(search(web, url, collections, query), query.limit):
            if len(scenes) == MAX_ITEMS:
                raise LandgaugeError(f"Over {MAX_ITEMS:,} scenes match. Narrow --dates or the area, or pass --limit.")
            keys |= dict.fromkeys(map(safe_name, item["assets"]))
            without.update({word for word in words or () if not key_for(item, word)})
            scenes.append(_scene(item, words, signer, folder))
    if unknown := [word for word, count in without.items() if count == len(scenes)]:
        raise LandgaugeError(f"--assets names {', '.join(unknown)}, which no scene has. Choose from {', '.join(keys)}.")
    notes = [f"Scenes without the asset {word}: {count:,}." for word, count in without.items()]
    if not scenes:
        notes.append(f"Check that {host_of(url)} has the collection {' or '.join(collections)}.")
    missing = [scene for scene in scenes if not scene.is_whole]
    return DownloadPlan(
        [scene.folder.name for scene in scenes],
        [scene.folder.name for scene in missing],
        partial(_measure, web, [file for scene in missing for file in scene.lacking], notes),
        [[DownloadJob(scene.folder.name, partial(_save, web, scene)) for scene in missing]],
        notes,
    )


def _scene(item: dict[str, Any], words: list[str] | None, signer: Signer, parent: Path) -> _Scene:
    folder, listed = parent / safe_name(item["id"]), list_assets(item)
    wanted = choose_assets(item, listed, words)
    lacking = [
        RemoteFile(asset.name, partial(signer.address, asset.href), asset.size)
        for asset in wanted
        if not _holds(folder, asset)
    ]
    names = {asset.key: asset.name for asset in listed if asset in wanted or _holds(folder, asset)}
    packed = zlib.compress(json.dumps([strip_credentials(item), names]).encode(), 1)
    return _Scene(folder, lacking, bool(wanted) and not lacking and (folder / ITEM_FILE).is_file(), packed)


def _holds(folder: Path, file: RemoteAsset | RemoteFile) -> bool:
    return (path := folder / file.name).is_file() and file.size in (None, path.stat().st_size)


def _save(web: HttpClient, scene: _Scene, staging: Path) -> int:
    item, names = json.loads(zlib.decompress(scene.packed))
    if not names:
        raise RemoteError("It lists none of the wanted images. Name its assets with --assets.")
    paths = [staging / file.name if _holds(staging, file) else fetch(web, file, staging) for file in scene.lacking]
    size = sum(path.stat().st_size for path in paths)
    for key, name in names.items():
        item["assets"][key]["href"] = f"./{name}"
    (staging / ITEM_FILE).write_text(json.dumps(item, indent=1), "utf-8")
    if scene.folder.exists():  # an earlier run took other assets
        for path in [*paths, staging / ITEM_FILE]:
            path.replace(scene.folder / path.name)
    else:
        for path in set(staging.iterdir()) - {*paths, staging / ITEM_FILE}:
            path.unlink()
        staging.rename(scene.folder)
    return size


def _measure(web: HttpClient, files: list[RemoteFile], notes: list[str]) -> int | None:
    """Sizes that the catalogue omits are asked of the hosts: of the first files, where there are many."""

    def ask(file: RemoteFile) -> int | None:
        try:
            return size_of(web, file)
        except LandgaugeError as error:
            faults.append(str(error))
            return None

    faults: list[str] = []
    unsized = [file for file in files if file.size is None]
    with in_parallel(web, lambda file: None if faults else ask(file), unsized[:_MAX_SIZES_ASKED]) as answers:
        sizes = [size for size in answers if size is not None]
    if unsized and not sizes:
        notes.append(" ".join(["The size is unknown.", *faults[:1]]))
        return None
    if len(sizes) < len(unsized):
        notes.append(f"The size is an estimate: {len(sizes):,} files stand for {len(unsized):,} of unlisted size.")
    return sum(file.size or 0 for file in files) + sum(sizes) * len(unsized) // max(len(sizes), 1)
