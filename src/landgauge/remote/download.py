"""The `download` command."""

import os
from contextlib import ExitStack

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.options.per_command import DownloadOptions
from landgauge.remote import usgs
from landgauge.remote.delivery import Delivery, Query, deliver
from landgauge.remote.http import connect, service_url
from landgauge.results import DownloadResult


def download(options: DownloadOptions) -> DownloadResult:
    """Fetch the scenes that the folder `output` lacks, from `hyperion` (USGS) or `stac`.

    A scene that fails does not raise: it is listed under `failed`, and the others go on.
    """
    if options.service == "hyperion" and (options.collection or options.assets):
        raise LandgaugeError("--collection and --assets are for `download stac`. Hyperion comes as whole L1T zips.")
    folder = parsing.path(options.output)
    if os.path.lexists(folder) and not folder.is_dir():
        raise LandgaugeError(f"{folder} is not a folder. Give -o a folder's name.")
    query = Query.from_options(options)
    url = None if options.url is None else service_url(options.url)

    with connect() as client, ExitStack() as stack:
        if options.service == "hyperion":
            plan = stack.enter_context(usgs.plan_hyperion(client, url or usgs.M2M_URL, query, folder))
        else:
            from landgauge.remote.stac import plan_items
            from landgauge.remote.stac_search import locate

            names = parsing.words("sentinel-2" if options.collection is None else options.collection)
            url, collections = locate(names, url)
            plan = plan_items(client, url, collections, parsing.words(options.assets or ()), query, folder)
        delivery = deliver(client, plan, folder) if plan.missing and not options.dry_run else Delivery()
        size = plan.measure() if options.dry_run else delivery.bytes

    notes = [] if plan.scenes else ["No scene matches. Widen --dates, the area or --max-cloud."]
    if unknown := len(query.unknown_cloud):
        notes.append(f"Scenes left out for stating no cloud cover: {unknown:,}. --max-cloud 100 takes them.")
    return {
        "output": str(folder),
        "dry_run": options.dry_run,
        "count": len(plan.scenes),
        "present": len(plan.scenes) - len(plan.missing),
        "downloaded": delivery.done,
        "bytes": size,
        "failed": [{"scene": scene, "reason": reason} for scene, reason in delivery.failed.items()],
        "scenes": plan.scenes,
        "notes": notes + plan.notes,
    }
