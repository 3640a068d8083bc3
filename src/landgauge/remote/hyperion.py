"""EO-1 Hyperion L1T scenes from USGS, selected as for the ChronoEarth archive."""

import datetime as dt
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from landgauge.errors import LandgaugeError
from landgauge.remote import m2m
from landgauge.remote.delivery import Job, Plan
from landgauge.remote.orders import Product, order
from landgauge.remote.query import Query
from landgauge.remote.transfer import RemoteFile, fetch, safe_name
from landgauge.remote.web import RemoteError, Web, expecting

_DATASET = "eo1_hyp_pub"
_FIRST_DAY, _LAST_DAY = dt.date(2001, 5, 1), dt.date(2017, 3, 13)
_L1T = re.compile(r"\bL1T\b", re.I)
_SCENE_ID = re.compile(r"EO1H\d{16}[A-Za-z0-9]{2}")
_CLOUD_CLASS = re.compile(r"\d+%? to (\d+)% Cloud Cover", re.I)
_OPTIONS_AT_ONCE = 1000
_KIND = "the USGS M2M API"


@contextmanager
def planned(web: Web, url: str, query: Query, folder: Path) -> Iterator[Plan]:
    """The plan holds while the login does."""
    start, end = query.period or (_FIRST_DAY, _LAST_DAY)
    if start > _LAST_DAY or end < _FIRST_DAY:
        raise LandgaugeError(f"--dates misses Hyperion's archive. Choose days from {_FIRST_DAY} to {_LAST_DAY}.")
    period = max(start, _FIRST_DAY), min(end, _LAST_DAY)
    session = m2m.Session(web, url)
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
        yield Plan(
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


def _l1t_products(session: m2m.Session, scenes: dict[str, str], limit: int | None) -> tuple[list[Product], int]:
    """Oldest first, and the number of scenes that have none."""
    entities = sorted(scenes, key=lambda entity: (entity[10:17], entity))
    products: dict[str, Product] = {}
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
                products.setdefault(scene, Product(scene, entity, option["id"], int(option.get("filesize") or 0)))
            if len(products) == limit:
                return list(products.values()), len(asked) - len(products)
    return list(products.values()), len(asked) - len(products)


def _jobs(session: m2m.Session, products: list[Product], folder: Path) -> Iterator[list[Job]]:
    with expecting(_KIND, session.url):
        for batch in order(session, products):
            yield [
                Job(product.scene, partial(_save, session.web, product, url, folder) if isinstance(url, str) else url)
                for product, url in batch
            ]


def _save(web: Web, product: Product, url: str, folder: Path, staging: Path) -> int:
    file = fetch(web, RemoteFile(_file_name(product), lambda refused: url), staging)
    size = file.stat().st_size
    if not _is_whole(file, product):
        file.unlink()
        raise RemoteError(
            f"USGS sent {size:,} bytes that are not a whole zip, for a listed {product.size:,}. Try later."
        )
    file.replace(folder / file.name)
    return size


def _file_name(product: Product) -> str:
    return f"{product.scene}_1T.ZIP"


def _is_whole(path: Path, product: Product) -> bool:
    """USGS does not promise that its sizes are exact. A zip ends in its directory, so one cut short is no zip."""
    return path.is_file() and (path.stat().st_size == product.size > 0 or zipfile.is_zipfile(path))
