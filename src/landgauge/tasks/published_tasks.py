"""Other people's tasks, read as ours: the ChronoEarth authors' tables, and SpectralEarth's EnMAP tasks.

SpectralEarth distributes a folder of images, a folder of masks and three lists of names.
"""

import datetime as dt
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from landgauge.archive import catalog
from landgauge.archive.archive import ArchiveContents, days_of
from landgauge.archive.cells import CellGrid
from landgauge.archive.manifest import ArchiveBand, ArchiveManifest
from landgauge.archive.patches import Calibration, Patch
from landgauge.errors import LandgaugeError
from landgauge.options.per_command import Horizon, TaskKind
from landgauge.physics.variables import Unit
from landgauge.raster.file import RasterFile
from landgauge.tasks.classes import MIN_PRESENCE, assign_colours
from landgauge.tasks.definition import DEFAULT_FRAMES, TaskContents, TaskDefinition
from landgauge.tasks.products import PRODUCTS, Codes, LabelProduct

_FrameRow = dict[str, Any]
_UID = re.compile(r"(32[67]\d\d)[:_](-?\d+)[:_](-?\d+)")
_IMAGE_DAY = re.compile(r"_(\d{7})(?:\.tif|_\{BAND\}.*)?/?$", re.I)
_LABEL_YEAR = re.compile(r"_((?:19|20)\d\d)\.tif$", re.I)
_LABEL_FOLDERS = ("", "land_cover", "land_cover/LndCov", "labels", "..", "../..")
_IMAGES = "enmap"
_NOMINAL_DATE = dt.date(2023, 7, 2)
_SCALE = 1e-4
_FILL = -32768
_CROPS = {"corn": 1, "cotton": 2, "rice": 3, "sorghum": 4, "soybeans": 5, "sunflower": 6, "sugarcane": 45}
_CROPS |= {"tomatoes": 54, "grapes": 69, "citrus": 72, "almonds": 75, "walnuts": 76, "pistachios": 204, "prunes": 210}
_UNNAMED_CODES = {
    "bdforet": (1, 2, 3, 4, 5, 7, 9, 10, 11, 12, 14, 16),
    "bnetd": (1, 2, 3, 6, 9, 10, 13, 15, 16, 21),
    "eurocrops": (
        *(3301090205, 3301010600, 3301090303, 3301010800, 3301090301, 3303060000, 3303030600, 3303050000),
        *(3303030100, 3301060500, 3301060300, 3303010000, 3301020000, 3301160000, 3301029900),
    ),
}
_CLASSES: dict[str, Codes] = {
    **{name: {str(code): [code] for code in codes} for name, codes in _UNNAMED_CODES.items()},
    "corine": {name: [code for code in codes if code > 100] for name, codes in PRODUCTS["corine"].classes.items()},
    "cdl": {name: [code] for name, code in _CROPS.items()},
}

# The 202 bands that SpectralEarth keeps of EnMAP's 224, in its order, to the nearest nanometre.
_CENTRES_NM = """
418 424 429 435 440 445 449 454 459 464 468 473 478 482 487 492 496 501 506 511 516 520 525 530 535 540 545 551 556 561
566 572 577 582 588 594 599 605 611 617 623 629 635 641 647 654 660 666 673 679 686 693 700 706 713 720 727 734 742 749
756 763 771 778 786 793 801 809 816 824 832 840 848 856 863 871 879 887 896 902 904 912 912 920 922 928 932 936 942 944
952 952 960 962 969 972 977 983 985 993 993 1004 1015 1026 1037 1048 1059 1071 1082 1094 1105 1117 1128 1140 1152 1164
1176 1188 1199 1211 1223 1235 1247 1259 1271 1283 1531 1542 1553 1565 1653 1664 1675 1686 1697 1707 1718 1728 1739 1749
1760 1939 1949 1958 1968 1977 1987 1996 2005 2015 2024 2033 2042 2051 2060 2069 2078 2087 2096 2105 2114 2122 2131 2140
2149 2157 2166 2174 2183 2191 2200 2208 2217 2225 2233 2241 2250 2258 2266 2274 2282 2290 2298 2306 2314 2322 2330 2338
2346 2354 2362 2369 2377 2385 2393 2400 2408 2415 2423 2431 2438 2446
"""


_ENMAP = ArchiveManifest(
    sensor="EnMAP L2A",
    unit=Unit.SURFACE,
    bands=tuple(
        ArchiveBand(name=f"{nm} nm ({at})", wavelength_nm=int(nm)) for at, nm in enumerate(_CENTRES_NM.split(), 1)
    ),
    size=CellGrid.size,
    resolution=CellGrid.resolution,
)


def read_released_task(path: Path, table: pa.Table) -> TaskContents:
    """Read one of the authors' tables. Its name tells its product and horizon, as in CDL_metadata_sh.parquet."""
    names = re.split(r"[\W_]+", f"{path.stem} {path.absolute().parent.name}".lower())
    product = next((PRODUCTS[name] for name in names if name in PRODUCTS), None)
    horizon = _horizon(table, names)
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
    kind: TaskKind = "multilabel" if "label" in frames[0] else "segmentation"
    stored = pa.Table.from_pylist(frames)
    usable = _usable_frames(stored, horizon)
    left_out = len(stored) - len(usable)
    note = f"{left_out} row(s) are left out: they are a sample's only frame, or too late for its forecast."
    description = TaskDefinition(
        name=product.name if product else path.stem,
        kind="change" if horizon == "change" else kind,
        horizon=horizon,
        frames=DEFAULT_FRAMES[horizon],
        classes=assign_colours(product.classes_for(horizon), {}) if product else (),
        product=product.name if product else None,
        event_epoch=product.event_epoch if product else None,
        archive=("../..", ".."),
        origin="chronoearth",
        notes=(note,) if left_out else (),
    )
    # The authors' imagery comes in several layouts. Their tables count the images' own years as no change, and their
    # scores rest on that.
    return TaskContents(path.parent, description, usable, stored, has_image_paths=False, label_of_image_years=0)


def _horizon(table: pa.Table, names: list[str]) -> Horizon:
    if "timestamp_start" in table.column_names:
        return "change"
    if "lh" in names:
        return "long"
    return "short" if "sh" in names else "static"


def _usable_frames(table: pa.Table, horizon: Horizon) -> pa.Table:
    """Apply the rules that the paper's tables leave to the reader: no frame of a forecast year, and two at least."""
    if horizon not in ("short", "long"):
        return table
    if horizon == "long":
        table = table.filter(pc.less(pc.year(table["date"]), pc.year(table["label_date"])))
    numbers = table["sample"].to_numpy()
    return table.filter(np.bincount(numbers)[numbers] >= 2)


def _frames(rows: list[_FrameRow], horizon: Horizon, product: LabelProduct | None) -> list[_FrameRow]:
    samples: dict[object, list[_FrameRow]] = {}
    ends = ("_start", "_end") if horizon == "change" else ("",)
    for number, row in enumerate(rows):
        frames = [_frame(row, end, product) for end in ends]
        group = {"short": (frames[0]["uid"], row.get("label_path")), "long": frames[0]["uid"]}.get(horizon, number)
        samples.setdefault((row["split"], group), []).extend(frames)
    for number, frames in enumerate(samples.values()):
        last = max(frames, key=lambda frame: frame["date"])
        label: _FrameRow = {key: last[key] for key in ("label_path", "label") if key in last}
        label["label_date"] = dt.date(_label_year(last), 7, 2) if horizon == "long" else last["date"]
        for frame in frames:
            del frame["label_timestamp"]
            frame.update(label, sample=number)
    return [frame for frames in samples.values() for frame in frames]


def _frame(row: _FrameRow, end: str, product: LabelProduct | None) -> _FrameRow:
    """The date in an image's name is preferred: the authors' code has three encodings of `timestamp`."""
    image = row.get(f"image_dir{end}") or row.get(f"image_path{end}") or ""
    cell = _UID.search(image if image and not row.get("location_uid") else str(row["location_uid"]))
    if not cell:
        raise ValueError(f"{row.get('location_uid') or image!r} holds no UID")
    if not isinstance(row["split"], str):
        raise ValueError("a row has no split")
    named = _IMAGE_DAY.search(image)
    date = _day(named[1] if named else row[f"timestamp{end}"])
    uid = ":".join(cell.groups())
    frame: _FrameRow = {"uid": uid, "split": row["split"], "date": date, "path": f"{uid}_{date:%Y%j}"}
    frame |= {"region": row.get("region") or "NA", "label_timestamp": row.get("label_timestamp")}
    if "label_path" in row:
        frame["label_path"] = row["label_path"]
    if "scene_id" in row:
        frame["scenes"] = [row["scene_id"]]
    if "fraction_labels" in row:
        frame["label"] = [int(fraction > MIN_PRESENCE) for fraction in row["fraction_labels"][1:]]
    elif isinstance(row.get("label"), list):
        frame["label"] = [int(present) for present in row["label"]]
    if product and len(frame.get("label", product.classes)) != len(product.classes):
        raise ValueError(f"a label has {len(frame['label'])} classes, and {product.name} has {len(product.classes)}")
    return frame


@cache
def _day(stamp: str | float) -> dt.date:
    return days_of(np.array([int(float(stamp))]))[0].item()


def _label_year(frame: _FrameRow) -> int:
    if named := _LABEL_YEAR.search(frame.get("label_path") or ""):
        return int(named[1])
    stamp = frame["label_timestamp"]
    return int(stamp) if 1970 <= int(stamp) < 2100 else _day(stamp).year


def _find_labels(folder: Path, frames: list[_FrameRow]) -> None:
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


def find_masks(path: Path) -> Path | None:
    """Find SpectralEarth's masks: a folder beside the images, or the only one in a folder that holds both."""
    if path.name in _CLASSES and (path.parent / _IMAGES).is_dir():
        return path
    masks = [path / name for name in _CLASSES if (path / name).is_dir() and (path / _IMAGES).is_dir()]
    if len(masks) > 1:
        raise LandgaugeError(f"{path} holds several of SpectralEarth's tasks. Name one, as in {masks[0]}.")
    return masks[0] if masks else None


def read_spectral_earth(masks: Path) -> TaskContents:
    """Read the task of a folder of SpectralEarth's masks, with the lists that split it."""
    name = f"enmap_{masks.name}"
    places = [
        root / way for root in masks.parents[:2] for way in (f"splits/{name}", f"data/splits/{name}", "splits", "")
    ]
    splits = ("train", "val", "test")
    lists = next((place for place in places if all((place / f"{split}.txt").is_file() for split in splits)), None)
    if lists is None:
        raise LandgaugeError(
            f"{masks} has no train.txt, val.txt and test.txt. Copy data/splits/{name} from SpectralEarth's code "
            f"to {places[0]}."
        )
    listed = [(split, file) for split in splits for file in (lists / f"{split}.txt").read_text("utf-8-sig").split()]
    if not listed:
        raise LandgaugeError(f"The lists in {lists} are empty. Copy them again from SpectralEarth's code.")
    rows = [
        {"uid": file.partition("/")[0], "split": split, "sample": number, "path": file, "label_path": file}
        | {"date": _NOMINAL_DATE, "label_date": _NOMINAL_DATE}
        for number, (split, file) in enumerate(listed)
    ]
    description = TaskDefinition(
        name=name,
        kind="multilabel" if masks.name == "corine" else "segmentation",
        horizon="static",
        frames=1,
        classes=assign_colours(_CLASSES[masks.name], {}),
        archive=(f"../{_IMAGES}",),
        origin="spectralearth",
        notes=(f"The split is SpectralEarth's own. Its files carry no date, so {_NOMINAL_DATE} stands for all.",),
    )
    table = pa.Table.from_pylist(rows)
    return TaskContents(masks, description, table, table, read_images=_read_enmap_images)


def _read_enmap_images(root: Path) -> ArchiveContents:
    return ArchiveContents(root, _ENMAP, catalog.table_of([]), _read_enmap_patch, is_on_cells=False)


def _read_enmap_patch(path: Path) -> Patch:
    file = RasterFile(path)
    count = len(_ENMAP.bands)
    if len(file.header.bands) != count:
        raise LandgaugeError(f"{file} has {len(file.header.bands)} bands, not {count}. Download it again.")
    values = file.read_values(range(1, count + 1), file.grid.window, [_FILL])
    return Patch.rounded(values, "int16", Calibration((_SCALE,) * count, (0.0,) * count))
