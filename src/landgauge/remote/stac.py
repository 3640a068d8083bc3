"""Downloading STAC items as folders that open as scenes: the assets that a scene needs, and the item pointing at them.

Signed URLs are kept in memory only.
"""

import json
import re
import threading
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from landgauge.errors import LandgaugeError
from landgauge.remote.delivery import DownloadJob, DownloadPlan, Query, in_parallel
from landgauge.remote.http import (
    HttpClient,
    RemoteError,
    RemoteFile,
    credential,
    expecting,
    fetch,
    host_of,
    is_web,
    require_success,
    safe_name,
    size_of,
)
from landgauge.remote.stac_search import search
from landgauge.sensors.stac_item import PICTURES
from landgauge.sensors.vendors.sentinel2 import CHANNELS

_PLANETARY_STAC = "/api/stac/v1"
_PLANETARY_TOKENS = "/api/sas/v1/token"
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


def plan_items(
    client: HttpClient, url: str, collections: list[str], words: list[str] | None, query: Query, folder: Path
) -> DownloadPlan:
    """Search a STAC API, and plan the download of the assets that `folder` lacks. `words` name the wanted assets."""
    signer = UrlSigner(client, url)
    scenes: list[_PlannedItem] = []
    keys: dict[str, None] = {}
    without = Counter[str]()
    with expecting("a STAC API", url):
        for item in islice(search(client, url, collections, query), query.limit):
            if len(scenes) == MAX_ITEMS:
                raise LandgaugeError(f"Over {MAX_ITEMS:,} scenes match. Narrow --dates or the area, or pass --limit.")
            keys |= dict.fromkeys(map(safe_name, item["assets"]))
            without.update({word for word in words or () if not key_for(item, word)})
            scenes.append(_plan_item(item, words, signer, folder))
    if unknown := [word for word, count in without.items() if count == len(scenes)]:
        raise LandgaugeError(f"--assets names {', '.join(unknown)}, which no scene has. Choose from {', '.join(keys)}.")
    notes = [f"Scenes without the asset {word}: {count:,}." for word, count in without.items()]
    if not scenes:
        notes.append(f"Check that {host_of(url)} has the collection {' or '.join(collections)}.")
    missing = [scene for scene in scenes if not scene.is_whole]
    return DownloadPlan(
        [scene.folder.name for scene in scenes],
        [scene.folder.name for scene in missing],
        partial(_download_size, client, [file for scene in missing for file in scene.missing_files], notes),
        [[DownloadJob(scene.folder.name, partial(_save, client, scene)) for scene in missing]],
        notes,
    )


class UrlSigner:
    """Gives the URLs of assets that a plain request cannot fetch."""

    def __init__(self, client: HttpClient, catalogue: str) -> None:
        self._client = client
        self._catalogue = catalogue
        self._tokens: dict[str, str] = {}
        self._lock = threading.Lock()

    def address(self, href: str, refused: bool) -> str:
        """Return the URL to fetch for a link. `refused` says that the last one was turned down."""
        if not is_web(href):
            raise RemoteError("Its files are not offered over HTTP (s3:// needs an AWS account). Use another --url.")
        if href.startswith(_EARTHDATA_GATEWAY):
            return self._from_earthdata(href)
        if self._catalogue.endswith(_PLANETARY_STAC) and host_of(href).endswith(_AZURE_STORAGE):
            return self._from_planetary_computer(href.partition("?")[0], refused)
        return href

    def _from_planetary_computer(self, href: str, refused: bool) -> str:
        """Add a token to a link. Tokens are rate-limited, and one serves a whole container."""
        account = host_of(href).partition(".")[0]
        container = urlsplit(href).path.lstrip("/").partition("/")[0]
        url = f"{self._catalogue.removesuffix(_PLANETARY_STAC)}{_PLANETARY_TOKENS}/{account}/{container}"
        with self._lock, expecting("the Planetary Computer", url):
            if refused or url not in self._tokens:
                self._tokens[url] = self._client.json("GET", url)["token"]
            return f"{href}?{self._tokens[url]}"

    def _from_earthdata(self, href: str) -> str:
        """NASA's gateway trades the token for a redirect to a signed URL, and is the only host that sees it."""
        headers = {"Authorization": f"Bearer {credential('EARTHDATA_TOKEN', _NEW_TOKEN)}"}
        with self._client.open("GET", href, follow=False, headers=headers) as reply:
            signed = urljoin(href, reply.headers.get("Location", ""))
        if reply.status_code == 401 or host_of(signed) == _EARTHDATA_LOGIN:
            raise LandgaugeError(f"Earthdata refused EARTHDATA_TOKEN, which may have expired. {_NEW_TOKEN}")
        if not reply.has_redirect_location:
            require_success(reply, "Check that your Earthdata account may read this collection.")
        return signed


class RemoteAsset(NamedTuple):
    """One file of a STAC item, with its name on disk."""

    key: str
    name: str
    href: str
    size: int | None


def list_assets(item: dict[str, Any]) -> list[RemoteAsset]:
    """Return an item's assets. Files keep their own names, by which the readers know them, unless two share one."""
    hrefs = {key: _best_href(asset) for key, asset in item["assets"].items()}
    names = {key: safe_name(unquote(urlsplit(href).path).rpartition("/")[2]) for key, href in hrefs.items()}
    uses = Counter([ITEM_FILE, *(name.lower() for key, name in names.items() if is_web(hrefs[key]))])
    assets = []
    for key, name in names.items():
        unique_name = safe_name(f"{key}_{name}") if uses[name.lower()] > 1 else name
        assets.append(RemoteAsset(key, unique_name, hrefs[key], _size(item, key)))
    return assets


def key_for(item: dict[str, Any], word: str) -> str | None:
    """Return the key that `word` stands for: an asset's own in any letter case, or that of a band's common name."""
    by_key = {key.lower(): key for key in item["assets"]}
    by_band: dict[str, str] = {}
    for key, asset in item["assets"].items():
        bands = asset.get("eo:bands") or asset.get("bands") or []
        if len(bands) == 1:
            by_band.setdefault(str(bands[0].get("common_name") or bands[0].get("eo:common_name")), key)
    known = by_band | by_key
    return known.get(word.lower()) or (known.get("nir08") if word.lower() == "nir" else None)


def choose_assets(item: dict[str, Any], assets: list[RemoteAsset], words: list[str] | None) -> list[RemoteAsset]:
    """Return the assets asked for, or every band, and always those needed to read them rightly."""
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
    """Return JSON content without the query and the password of any URL in it."""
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
class _PlannedItem:
    """One item, and the files that its folder lacks."""

    folder: Path
    missing_files: list[RemoteFile]
    is_whole: bool
    packed: bytes
    """The item and its assets' names on disk, compressed: thousands of parsed items would take gigabytes."""


def _plan_item(item: dict[str, Any], words: list[str] | None, signer: UrlSigner, parent: Path) -> _PlannedItem:
    folder = parent / safe_name(item["id"])
    listed = list_assets(item)
    wanted = choose_assets(item, listed, words)
    missing_files = [
        RemoteFile(asset.name, partial(signer.address, asset.href), asset.size)
        for asset in wanted
        if not _is_downloaded(folder, asset)
    ]
    names = {asset.key: asset.name for asset in listed if asset in wanted or _is_downloaded(folder, asset)}
    packed = zlib.compress(json.dumps([strip_credentials(item), names]).encode(), 1)
    is_whole = bool(wanted) and not missing_files and (folder / ITEM_FILE).is_file()
    return _PlannedItem(folder, missing_files, is_whole, packed)


def _is_downloaded(folder: Path, file: RemoteAsset | RemoteFile) -> bool:
    path = folder / file.name
    return path.is_file() and file.size in (None, path.stat().st_size)


def _save(client: HttpClient, scene: _PlannedItem, staging: Path) -> int:
    """Fetch an item's missing files, put them in place with the item, and return their bytes."""
    item, names = json.loads(zlib.decompress(scene.packed))
    if not names:
        raise RemoteError("It lists none of the wanted images. Name its assets with --assets.")
    paths = [
        staging / file.name if _is_downloaded(staging, file) else fetch(client, file, staging)
        for file in scene.missing_files
    ]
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


def _download_size(client: HttpClient, files: list[RemoteFile], notes: list[str]) -> int | None:
    """Return the bytes to fetch. Unlisted sizes are asked of the hosts, for the first files only if there are many."""

    def ask(file: RemoteFile) -> int | None:
        try:
            return size_of(client, file)
        except LandgaugeError as error:
            faults.append(error.message)
            return None

    faults: list[str] = []
    unsized = [file for file in files if file.size is None]
    with in_parallel(client, lambda file: None if faults else ask(file), unsized[:_MAX_SIZES_ASKED]) as answers:
        sizes = [size for size in answers if size is not None]
    if unsized and not sizes:
        notes.append(" ".join(["The size is unknown.", *faults[:1]]))
        return None
    if len(sizes) < len(unsized):
        notes.append(f"The size is an estimate: {len(sizes):,} files stand for {len(unsized):,} of unlisted size.")
    return sum(file.size or 0 for file in files) + sum(sizes) * len(unsized) // max(len(sizes), 1)
