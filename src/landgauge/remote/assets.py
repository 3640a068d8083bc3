"""Which of a STAC item's assets make the scene, and their names on disk."""

import re
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from landgauge.remote.signing import is_web
from landgauge.remote.transfer import safe_name
from landgauge.sensors.vendors.catalogued import PICTURES
from landgauge.sensors.vendors.sentinel2 import CHANNELS

ITEM_FILE = "item.json"
_BAND_KEYS = {name.lower() for code, channel in CHANNELS.items() for name in (code, channel.name)}
_ESSENTIAL_KEYS = {"scl", "fmask", "qa_pixel", "mtl.txt"}
"""The cloud masks of Sentinel-2, HLS and Landsat, and Landsat's calibration."""
_IMAGE = re.compile(r".*\.(tiff?|jp2)", re.I)


class Asset(NamedTuple):
    key: str
    name: str
    href: str
    size: int | None


def listed(item: dict[str, Any]) -> list[Asset]:
    """Files keep their own names, by which the readers know them, unless two share one."""
    hrefs = {key: _best_href(asset) for key, asset in item["assets"].items()}
    names = {key: safe_name(unquote(urlsplit(href).path).rpartition("/")[2]) for key, href in hrefs.items()}
    uses = Counter([ITEM_FILE, *(name.lower() for key, name in names.items() if is_web(hrefs[key]))])
    return [
        Asset(key, safe_name(f"{key}_{name}") if uses[name.lower()] > 1 else name, hrefs[key], _size(item, key))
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


def chosen(item: dict[str, Any], assets: list[Asset], words: list[str] | None) -> list[Asset]:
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


def unsigned(content: Any) -> Any:
    """JSON without the query and the password of any URL in it."""
    if isinstance(content, dict):
        return {key: unsigned(value) for key, value in content.items()}
    if isinstance(content, list):
        return [unsigned(value) for value in content]
    if isinstance(content, str) and re.match(r"\w+://|\.*/", content):
        return re.sub(r"(?<=://)[^/]*@", "", content.partition("?")[0])
    return content


def _best_href(asset: dict[str, Any]) -> str:
    hrefs = [asset["href"], *(other.get("href", "") for other in (asset.get("alternate") or {}).values())]
    return next(filter(is_web, hrefs), hrefs[0])


def _size(item: dict[str, Any], key: str) -> int | None:
    size = item["assets"][key].get("file:size")
    return size if isinstance(size, int) and size > 0 else None
