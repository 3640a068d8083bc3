"""The ChronoEarth authors' task tables, read as ours."""

import datetime as dt
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from landgauge.archive.released import days_of
from landgauge.errors import LandgaugeError
from landgauge.tasks.description import DEFAULT_FRAMES, Horizon, TaskDescription
from landgauge.tasks.filters import LEAST_PRESENCE
from landgauge.tasks.legend import coloured
from landgauge.tasks.products import PRODUCTS, Product

Row = dict[str, Any]
_UID = re.compile(r"(32[67]\d\d)[:_](-?\d+)[:_](-?\d+)")
_IMAGE_DAY = re.compile(r"_(\d{7})(?:\.tif|_\{BAND\}.*)?/?$", re.I)
_LABEL_YEAR = re.compile(r"_((?:19|20)\d\d)\.tif$", re.I)
_LABEL_FOLDERS = ("", "land_cover", "land_cover/LndCov", "labels", "..", "../..")


def read_released(path: Path, table: pa.Table) -> tuple[TaskDescription, pa.Table]:
    """The product and the horizon are told by the table's name, as in CDL_metadata_sh.parquet."""
    names = re.split(r"[\W_]+", f"{path.stem} {path.absolute().parent.name}".lower())
    product = next((PRODUCTS[name] for name in names if name in PRODUCTS), None)
    is_change = "timestamp_start" in table.column_names
    horizon: Horizon = "change" if is_change else "long" if "lh" in names else "short" if "sh" in names else "static"
    try:
        frames = _frames(table.to_pylist(), horizon, product)
    except (KeyError, ValueError, TypeError, OverflowError) as error:
        cause = f"it has no column {error}" if isinstance(error, KeyError) else error
        raise LandgaugeError(
            f"{path} is not one of the authors' task tables ({cause}). If `landgauge task` made it, put its "
            "task.json back beside it."
        ) from error
    if "label_path" in frames[0]:
        _find_labels(path.parent, frames)
    description = TaskDescription(
        name=product.name if product else path.stem,
        kind="change" if is_change else "multilabel" if "label" in frames[0] else "segmentation",
        horizon=horizon,
        frames=DEFAULT_FRAMES[horizon],
        classes=coloured(product.classes_for(horizon), {}) if product else (),
        product=product.name if product else None,
        event_epoch=product.event_epoch if product else None,
        archive=("../..", ".."),
        origin="chronoearth",
    )
    return description, pa.Table.from_pylist(frames)


def _frames(rows: list[Row], horizon: Horizon, product: Product | None) -> list[Row]:
    samples: dict[object, list[Row]] = {}
    for number, row in enumerate(rows):
        frames = [_frame(row, end, product) for end in (("_start", "_end") if horizon == "change" else ("",))]
        group = {"short": (frames[0]["uid"], row.get("label_path")), "long": frames[0]["uid"]}.get(horizon, number)
        samples.setdefault((row["split"], group), []).extend(frames)
    for number, frames in enumerate(samples.values()):
        last = max(frames, key=lambda frame: frame["date"])
        label: Row = {key: last[key] for key in ("label_path", "label") if key in last}
        label["label_date"] = dt.date(_label_year(last), 7, 2) if horizon == "long" else last["date"]
        for frame in frames:
            del frame["label_timestamp"]
            frame.update(label, sample=number)
    return [frame for frames in samples.values() for frame in frames]


def _frame(row: Row, end: str, product: Product | None) -> Row:
    """The date in an image's name is preferred: the authors' code has three encodings of `timestamp`."""
    image = row.get(f"image_dir{end}") or row.get(f"image_path{end}") or ""
    if not (cell := _UID.search(image if image and not row.get("location_uid") else str(row["location_uid"]))):
        raise ValueError(f"{row.get('location_uid') or image!r} holds no UID")
    if not isinstance(row["split"], str):
        raise ValueError("a row has no split")
    date = _day(named[1] if (named := _IMAGE_DAY.search(image)) else row[f"timestamp{end}"])
    uid = ":".join(cell.groups())
    frame: Row = {"uid": uid, "split": row["split"], "date": date, "path": f"{uid}_{date:%Y%j}"}
    frame |= {"region": row.get("region") or "NA", "label_timestamp": row.get("label_timestamp")}
    frame |= {"label_path": row["label_path"]} if "label_path" in row else {}
    frame |= {"scenes": [row["scene_id"]]} if "scene_id" in row else {}
    if "fraction_labels" in row:
        frame["label"] = [int(share > LEAST_PRESENCE) for share in row["fraction_labels"][1:]]
    elif isinstance(row.get("label"), list):
        frame["label"] = [int(present) for present in row["label"]]
    if product and len(frame.get("label", product.classes)) != len(product.classes):
        raise ValueError(f"a label has {len(frame['label'])} classes, and {product.name} has {len(product.classes)}")
    return frame


@cache
def _day(stamp: str | float) -> dt.date:
    return days_of(np.array([int(float(stamp))]))[0].item()


def _label_year(frame: Row) -> int:
    if named := _LABEL_YEAR.search(frame.get("label_path") or ""):
        return int(named[1])
    stamp = frame["label_timestamp"]
    return int(stamp) if 1970 <= int(stamp) < 2100 else _day(stamp).year


def _find_labels(folder: Path, frames: list[Row]) -> None:
    """The paper, the documents and the loaders each start the labels' paths in another folder."""
    layouts = [
        f"{start}/{region}{{label_path}}".lstrip("/") for start in _LABEL_FOLDERS for region in ("", "{region}/")
    ]
    for colon in ":_":
        for layout in layouts:
            if (folder / layout.format_map(frames[0]).replace(":", colon)).is_file():
                for frame in frames:
                    frame["label_path"] = layout.format_map(frame).replace(":", colon)
                return
