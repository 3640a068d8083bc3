"""`landgauge download`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.remote import hyperion, items, m2m, stac
from landgauge.remote.delivery import Delivery, deliver
from landgauge.remote.query import Query
from landgauge.remote.web import connect, service_url


def download(
    service: str,
    output: parsing.SomePath,
    *,
    dates: str | tuple[parsing.SomeDate, parsing.SomeDate] | None = None,
    aoi: parsing.SomePath | Sequence[float] | None = None,
    region: parsing.SomeWords | None = None,
    max_cloud: float = 10,
    collection: parsing.SomeWords | None = None,
    assets: parsing.SomeWords | None = None,
    url: str | None = None,
    limit: int | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Fetch the scenes that the folder `output` lacks, from `hyperion` (USGS) or `stac`.

    A scene that fails does not raise: it is listed under `failed`, and the others go on.
    """
    if service not in ("hyperion", "stac"):
        raise LandgaugeError(f"The service is {service!r}. Choose hyperion, or stac for Sentinel-2, Landsat and HLS.")
    if service == "hyperion" and (collection or assets):
        raise LandgaugeError("--collection and --assets are for `download stac`. Hyperion comes as whole L1T zips.")
    folder = parsing.path(output)
    if os.path.lexists(folder) and not folder.is_dir():
        raise LandgaugeError(f"{folder} is not a folder. Give -o a folder's name.")
    query = Query.parse(dates, aoi, region, max_cloud, limit)
    url = None if url is None else service_url(url)

    with connect() as web, ExitStack() as stack:
        if service == "hyperion":
            plan = stack.enter_context(hyperion.planned(web, url or m2m.URL, query, folder))
        else:
            url, collections = stac.locate(parsing.words("sentinel-2" if collection is None else collection), url)
            plan = items.plan(web, url, collections, parsing.words(assets or ()), query, folder)
        delivery = deliver(web, plan, folder) if plan.missing and not dry_run else Delivery()
        size = plan.measure() if dry_run else delivery.bytes

    notes = [] if plan.scenes else ["No scene matches. Widen --dates, the area or --max-cloud."]
    if unknown := len(query.unknown_cloud):
        notes.append(f"Scenes left out for stating no cloud cover: {unknown:,}. --max-cloud 100 takes them.")
    return {
        "output": str(folder),
        "dry_run": dry_run,
        "count": len(plan.scenes),
        "present": len(plan.scenes) - len(plan.missing),
        "downloaded": delivery.done,
        "bytes": size,
        "failed": [{"scene": scene, "reason": reason} for scene, reason in delivery.failed.items()],
        "scenes": plan.scenes,
        "notes": notes + plan.notes,
    }
