"""The `info` command: tell what a path holds, and say what is understood of it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from landgauge import parsing
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.options.per_command import InfoOptions
from landgauge.outputs import check_output
from landgauge.physics.variables import INDICES
from landgauge.raster.checksums import verify_map
from landgauge.raster.file import RasterFile, reading, require_georeferencing
from landgauge.raster.geotiff import decoded_tag
from landgauge.raster.grid import Grid, crs_name
from landgauge.results import (
    AllometryInfo,
    ArchiveInfo,
    GridInfo,
    HeightModelInfo,
    InfoResult,
    MapInfo,
    SceneInfo,
    TaskInfo,
    TemporalModelInfo,
)
from landgauge.sensors.checks import require_valid_scaling
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import BROAD_BANDS_NM, Scene, bands_for

if TYPE_CHECKING:
    from landgauge.models.spec import HeightModelSpec, TemporalSpec

_ARCHIVE_FILES = ("archive.json", "metadata.parquet", "dataset/metadata.parquet", "EO1H/metadata.*")
_TASK_FILES = (
    "task.json",
    "splits/*/train.txt",
    "splits/train.txt",
    *(f"*_{horizon}*.parquet" for horizon in ("static", "sh", "lh", "change", "seasonal")),
)
_ALLOMETRY_KEYS = (b'"a"', b'"b"', b'"covariance"')  # which come first in the file
_STATISTICS_PREFIX = "STATISTICS_"


@guarded
def describe(options: InfoOptions) -> InfoResult:
    """Say what landgauge understands of scenes, a map, a model, an allometry, an archive or a task."""
    if isinstance(options.path, str | os.PathLike):
        path = parsing.pattern(options.path)
        if _is_safetensors(path):
            return _describe_model(path)
        if _is_allometry(path):
            return _describe_allometry(path)
        if _is_task(path) or _is_archive(path):
            return _describe_data_set(path, options)
    return _describe_rasters(options)


def _is_safetensors(path: Path) -> bool:
    """Recognise the format by its suffix, or by its start: the length of a JSON header, then that header."""
    if path.suffix == ".safetensors":
        return True
    return _first_bytes(path, 10)[4:] == b'\0\0\0\0{"'


def _is_allometry(path: Path) -> bool:
    """Recognise what `calibrate` wrote, under any name. Other JSON may be a scene's STAC item."""
    start = _first_bytes(path, 512)
    return start.lstrip().startswith(b"{") and all(key in start for key in _ALLOMETRY_KEYS)


def _first_bytes(path: Path, count: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(count)
    return b""


def _is_task(path: Path) -> bool:
    if (path / "enmap").is_dir() or (path.parent / "enmap").is_dir():
        from landgauge.tasks.published_tasks import find_masks

        if find_masks(path):
            return True
    return any(path.match(name) or any(path.glob(name)) for name in _TASK_FILES)


def _is_archive(path: Path) -> bool:
    return path.suffix == ".parquet" or any(any(path.glob(name)) for name in _ARCHIVE_FILES)


def _describe_rasters(options: InfoOptions) -> InfoResult:
    with reading():
        scenes = open_scenes(options.path, Overrides.parse(options))
        if len(scenes) > 1:
            is_path = isinstance(options.path, str | os.PathLike)
            name = str(parsing.pattern(options.path)) if is_path else ", ".join(str(scene.path) for scene in scenes)
            return {"kind": "scenes", "path": name, "scenes": [_describe_scene(scene) for scene in scenes]}
        file = scenes[0].bands[0].file
        if "landgauge_version" in file.header.tags:
            return _describe_map(file)
        return _describe_scene(scenes[0])


def _describe_scene(scene: Scene) -> SceneInfo:
    present = [name for name in BROAD_BANDS_NM if scene.has(name)]
    indices = [
        index.name
        for index in INDICES
        if set(index.bands) <= set(present) and (scene.unit.is_reflectance or not index.needs_reflectance)
    ]
    return {
        "kind": "scene",
        "path": str(scene.path),
        "sensor": scene.sensor,
        "date": scene.date.isoformat() if scene.date else None,
        "unit": str(scene.unit),
        **_describe_grid(scene.grid),
        "quality_mask": bool(scene.quality),
        "bands": [
            {"name": band.name, "wavelength_nm": band.wavelength_nm, "scale": band.scale, "offset": band.offset}
            for band in scene.bands
        ],
        "broad_bands": {name: [band.name for band in bands_for(name, scene.bands)] for name in present},
        "variables": indices if scene.grid.crs else [],
        "notes": _scene_notes(scene),
    }


def _scene_notes(scene: Scene) -> list[str]:
    """Return a scene's own notes, then what `map` would lack or refuse."""
    notes = list(scene.notes)
    missing = [name for name in BROAD_BANDS_NM if not scene.has(name)]
    if missing:
        notes.append(f"No band is known to be {', '.join(missing)}. {scene.naming_advice}")
    if not scene.unit.is_reflectance:
        notes.append("The values are not known to be reflectance. --scale (and --offset) would give SAVI and EVI.")
    try:
        require_georeferencing(scene.grid, scene)
    except LandgaugeError as error:
        notes.append(error.message)
    try:
        require_valid_scaling(scene, [band.name for band in scene.bands])
    except LandgaugeError as error:
        notes.append(error.message)
    return notes


def _describe_map(file: RasterFile) -> MapInfo:
    verify_map(Path(file.uri), every_tile=True)
    header = file.header
    bands = []
    for band in header.bands:
        statistics = {
            key.removeprefix(_STATISTICS_PREFIX).lower(): float(value)
            for key, value in band.tags.items()
            if key.startswith(_STATISTICS_PREFIX)
        }
        bands.append({"name": band.description, "unit": band.unit, **statistics})
    return {
        "kind": "map",
        "path": str(file),
        **_describe_grid(header.grid),
        "bands": bands,
        "metadata": {key: decoded_tag(value) for key, value in header.tags.items() if not key.isupper()},
    }


def _describe_grid(grid: Grid) -> GridInfo:
    if not grid.crs:
        return {"width": grid.width, "height": grid.height, "crs": None}
    return {
        "width": grid.width,
        "height": grid.height,
        "crs": crs_name(grid.crs),
        "pixel_size_m": [round(side, 3) for side in grid.pixel_size_m],
        "bounds": list(grid.bounds),
    }


def _describe_allometry(path: Path) -> AllometryInfo:
    from landgauge.carbon.fitted_allometry import read_allometry

    fitted = read_allometry(path)
    return {
        "kind": "allometry",
        "path": str(path),
        "a": fitted.a,
        "b": fitted.b,
        "plots": fitted.plots,
        "source": fitted.source,
        "file": fitted.file,
        "heights": fitted.heights,
        "model": fitted.model,
        "pixel_size_m": fitted.pixel_size_m,
        "height_range_m": list(fitted.height_range_m),
        "cross_validation": fitted.cross_validation,
    }


def _describe_model(path: Path) -> HeightModelInfo | TemporalModelInfo:
    from landgauge.models.spec import read_spec

    spec = read_spec(path)
    if spec.kind == "calculator":
        return _describe_height_model(path, spec)
    return _describe_temporal_model(path, spec)


def _describe_height_model(path: Path, spec: HeightModelSpec) -> HeightModelInfo:
    architecture = spec.architecture
    info: dict[str, Any] = {
        "kind": "model",
        "path": str(path),
        "format_version": spec.format_version,
        "preset": spec.preset,
        "backbone": architecture.backbone,
        "baseline": architecture.baseline,
        "decoder": None if architecture.baseline else architecture.decoder,
        "learned": spec.learned,
        "heights": spec.heights.model_dump(),
        "bands": list(spec.inputs.bands),
    }
    encoding = architecture.encoding
    if encoding:
        info["encoder_bands"] = len(encoding.sensing.bands)
        info["frames"] = encoding.frames
        info["temporal"] = encoding.temporal.name if encoding.temporal else None
    split = spec.split
    info |= {
        "unit": str(spec.inputs.unit),
        "nominal_scale": spec.inputs.nominal_scale,
        "pixel_size_m": spec.inputs.pixel_size_m,
        "split": {"block_m": split.block_m, "training": len(split.training), "validation": len(split.validation)},
        "earlier_splits": len(spec.earlier_splits),
        "coefficients": spec.coefficients,
        "training": spec.training,
        "validation": spec.validation,
    }
    return cast("HeightModelInfo", info)


def _describe_temporal_model(path: Path, spec: TemporalSpec) -> TemporalModelInfo:
    from landgauge.models.spec import read_seen_cells

    info = spec.model_dump(mode="json")
    inputs = info.pop("sensing")
    encoder = info.pop("encoder")
    info |= {
        "kind": "model",
        "role": spec.kind,
        "path": str(path),
        "backbone": encoder["name"],
        "backbone_options": encoder["options"],
        **{key: inputs[key] for key in ("sensor", "unit", "size", "resolution")},
        "bands": [band["name"] for band in inputs["bands"]],
        "seen": {stage: len(cells) for stage, cells in read_seen_cells(path).items()},
    }
    return cast("TemporalModelInfo", info)


def _describe_data_set(path: Path, options: InfoOptions) -> ArchiveInfo | TaskInfo:
    """Describe an archive or a task, and draw it where that replaces nothing of the user's."""
    from landgauge.raster.preview import is_replaceable, signed_picture  # which loads matplotlib

    if options.picture:
        picture = parsing.path(options.picture)
        check_output(picture, overwrite=options.overwrite)
        if picture.suffix.lower() != ".png":
            raise LandgaugeError(f"--picture is {picture}. End its name in .png.")
        return _summarise(path, options, picture)

    folder = path if path.is_dir() else path.parent
    picture = folder / "overview.png"
    if not os.access(folder, os.W_OK):
        note = f"{folder} is read-only, so nothing was drawn. Pass --picture FILE."
        return _summarise(path, options, None, note)
    if not (options.overwrite or is_replaceable(picture)):
        note = f"{picture} may be yours, so it was kept and nothing was drawn. Pass --picture FILE or --overwrite."
        return _summarise(path, options, None, note)
    with signed_picture(picture) as scratch:
        summary = _summarise(path, options, scratch)
    if summary["picture"]:
        summary["picture"] = str(picture)
    return summary


def _summarise(path: Path, options: InfoOptions, picture: Path | None, *notes: str) -> ArchiveInfo | TaskInfo:
    summary: ArchiveInfo | TaskInfo
    if _is_task(path):
        from landgauge.tasks.summary import summarise_task
        from landgauge.tasks.task import Task

        summary = summarise_task(Task(path, options.archive), picture)
    else:
        from landgauge.archive.archive import Archive
        from landgauge.archive.overview import summarise_archive

        summary = summarise_archive(Archive(path), picture)
    summary["notes"] = [*notes, *summary.get("notes", ())]
    return summary
