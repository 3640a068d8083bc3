"""STAC items as folders that open as scenes: the assets, and the item pointing at them."""

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from landgauge.errors import LandgaugeError
from landgauge.remote import assets, stac
from landgauge.remote.assets import ITEM_FILE, Asset
from landgauge.remote.delivery import Job, Plan, in_parallel
from landgauge.remote.query import Query
from landgauge.remote.signing import Signer
from landgauge.remote.transfer import RemoteFile, fetch, safe_name, size_of
from landgauge.remote.web import RemoteError, Web, expecting, host_of

MOST_ITEMS = 20_000
_MOST_SIZES_ASKED = 200


@dataclass(frozen=True)
class _Scene:
    folder: Path
    lacking: list[RemoteFile]
    is_whole: bool
    packed: bytes
    """The item and its assets' names on disk, compressed: thousands of parsed items would take gigabytes."""


def plan(web: Web, url: str, collections: list[str], words: list[str] | None, query: Query, folder: Path) -> Plan:
    signer = Signer(web, url)
    scenes: list[_Scene] = []
    keys: dict[str, None] = {}
    without = Counter[str]()
    with expecting("a STAC API", url):
        for item in islice(stac.search(web, url, collections, query), query.limit):
            if len(scenes) == MOST_ITEMS:
                raise LandgaugeError(f"Over {MOST_ITEMS:,} scenes match. Narrow --dates or the area, or pass --limit.")
            keys |= dict.fromkeys(map(safe_name, item["assets"]))
            without.update({word for word in words or () if not assets.key_for(item, word)})
            scenes.append(_scene(item, words, signer, folder))
    if unknown := [word for word, count in without.items() if count == len(scenes)]:
        raise LandgaugeError(f"--assets names {', '.join(unknown)}, which no scene has. Choose from {', '.join(keys)}.")
    notes = [f"Scenes without the asset {word}: {count:,}." for word, count in without.items()]
    if not scenes:
        notes.append(f"Check that {host_of(url)} has the collection {' or '.join(collections)}.")
    missing = [scene for scene in scenes if not scene.is_whole]
    return Plan(
        [scene.folder.name for scene in scenes],
        [scene.folder.name for scene in missing],
        partial(_measure, web, [file for scene in missing for file in scene.lacking], notes),
        [[Job(scene.folder.name, partial(_save, web, scene)) for scene in missing]],
        notes,
    )


def _scene(item: dict[str, Any], words: list[str] | None, signer: Signer, parent: Path) -> _Scene:
    folder, listed = parent / safe_name(item["id"]), assets.listed(item)
    wanted = assets.chosen(item, listed, words)
    lacking = [
        RemoteFile(asset.name, partial(signer.address, asset.href), asset.size)
        for asset in wanted
        if not _holds(folder, asset)
    ]
    names = {asset.key: asset.name for asset in listed if asset in wanted or _holds(folder, asset)}
    packed = zlib.compress(json.dumps([assets.unsigned(item), names]).encode(), 1)
    return _Scene(folder, lacking, bool(wanted) and not lacking and (folder / ITEM_FILE).is_file(), packed)


def _holds(folder: Path, file: Asset | RemoteFile) -> bool:
    return (path := folder / file.name).is_file() and file.size in (None, path.stat().st_size)


def _save(web: Web, scene: _Scene, staging: Path) -> int:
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


def _measure(web: Web, files: list[RemoteFile], notes: list[str]) -> int | None:
    """Sizes that the catalogue omits are asked of the hosts: of the first files, where there are many."""

    def ask(file: RemoteFile) -> int | None:
        try:
            return size_of(web, file)
        except LandgaugeError as error:
            faults.append(str(error))
            return None

    faults: list[str] = []
    unsized = [file for file in files if file.size is None]
    with in_parallel(web, lambda file: None if faults else ask(file), unsized[:_MOST_SIZES_ASKED]) as answers:
        sizes = [size for size in answers if size is not None]
    if unsized and not sizes:
        notes.append(" ".join(["The size is unknown.", *faults[:1]]))
        return None
    if len(sizes) < len(unsized):
        notes.append(f"The size is an estimate: {len(sizes):,} files stand for {len(unsized):,} of unlisted size.")
    return sum(file.size or 0 for file in files) + sum(sizes) * len(unsized) // max(len(sizes), 1)
