"""`landgauge info`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.height.open_pairs import check_stated_scaling
from landgauge.options.per_command import InfoOptions
from landgauge.outputs import check_output, guarded
from landgauge.physics.variables import INDICES
from landgauge.raster.checksums import verify_map
from landgauge.raster.file import RasterFile, reading
from landgauge.raster.geotiff import decoded_tag
from landgauge.raster.grid import Grid, crs_name
from landgauge.raster.header import require_georeferencing
from landgauge.raster.preview import is_replaceable, signed_picture
from landgauge.sensors.opening import open_scenes
from landgauge.sensors.overrides import Overrides
from landgauge.sensors.scene import BROAD_BANDS_NM, Scene, bands_for

_ARCHIVE_FILES = ("archive.json", "metadata.parquet", "dataset/metadata.parquet", "EO1H/metadata.*")
_TASK_FILES = (
    "task.json",
    "splits/*/train.txt",
    "splits/train.txt",
    *(f"*_{horizon}*.parquet" for horizon in ("static", "sh", "lh", "change", "seasonal")),
)


@guarded
def describe(options: InfoOptions) -> dict[str, Any]:
    """What landgauge understands of a scene, a folder of scenes, a map, a model, an archive or a task."""
    source = parsing.pattern(options.path)
    if _is_safetensors(source):
        return _model(source)
    if source.suffix == ".parquet" or _is_task(source) or any(any(source.glob(name)) for name in _ARCHIVE_FILES):
        if options.picture:
            check_output(parsing.path(options.picture), overwrite=options.overwrite)
        return _collection(source, options.picture, options.archive, overwrite=options.overwrite)
    overrides = Overrides.parse(options.bands, options.wavelengths, options.scale, options.offset, options.date)
    with reading():
        scenes = open_scenes(source, overrides)
        if len(scenes) > 1:
            return {"kind": "scenes", "path": str(source), "scenes": [_scene(scene, overrides) for scene in scenes]}
        file = scenes[0].bands[0].file
        return _map(file) if "landgauge_version" in file.header.tags else _scene(scenes[0], overrides)


def _is_task(path: Path) -> bool:
    if (path / "enmap").is_dir() or (path.parent / "enmap").is_dir():
        from landgauge.tasks.published_tasks import find_masks

        if find_masks(path):
            return True
    return any(path.match(name) or any(path.glob(name)) for name in _TASK_FILES)


def _collection(
    path: Path, picture: parsing.SomePath | None, archive: parsing.SomePath | None, *, overwrite: bool
) -> dict[str, Any]:
    if picture:
        if parsing.path(picture).suffix.lower() != ".png":
            raise LandgaugeError(f"--picture is {picture}. End its name in .png.")
        return _summary(path, archive, parsing.path(picture), [])
    folder = path if path.is_dir() else path.parent
    target = folder / "overview.png"
    if not os.access(folder, os.W_OK):
        return _summary(path, archive, None, [f"{folder} is read-only, so nothing was drawn. Pass --picture FILE."])
    if not (overwrite or is_replaceable(target)):
        note = f"{target} may be yours, so it was kept and nothing was drawn. Pass --picture FILE or --overwrite."
        return _summary(path, archive, None, [note])
    with signed_picture(target) as scratch:
        summary = _summary(path, archive, scratch, [])
    return summary | {"picture": str(target) if summary["picture"] else None}


def _summary(path: Path, archive: parsing.SomePath | None, target: Path | None, notes: list[str]) -> dict[str, Any]:
    if _is_task(path):
        from landgauge.tasks.summary import summarise_task
        from landgauge.tasks.task import Task

        return {"notes": notes} | summarise_task(Task(path, archive), target)
    from landgauge.archive.archive import Archive
    from landgauge.archive.overview import summarise_archive

    return {"notes": notes} | summarise_archive(Archive(path), target)


def _is_safetensors(path: Path) -> bool:
    """The format opens with the length of a JSON header, then that header."""
    with suppress(OSError), path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(10)[4:] == b'\0\0\0\0{"'
    return path.suffix == ".safetensors"


def _scene(scene: Scene, overrides: Overrides) -> dict[str, Any]:
    notes = list(scene.notes)
    present = [name for name in BROAD_BANDS_NM if scene.has(name)]
    if missing := [name for name in BROAD_BANDS_NM if name not in present]:
        notes.append(f"No band is known to be {', '.join(missing)}. {scene.naming_advice}")
    if not scene.unit.is_reflectance:
        notes.append("The values are not known to be reflectance. --scale (and --offset) would give SAVI and EVI.")
    for check in (
        lambda: require_georeferencing(scene.grid, scene),
        lambda: check_stated_scaling(scene, [band.name for band in scene.bands], overrides),
    ):
        try:
            check()
        except LandgaugeError as problem:
            notes.append(str(problem))
    return {
        "kind": "scene",
        "path": str(scene.path),
        "sensor": scene.sensor,
        "date": scene.date and scene.date.isoformat(),
        "unit": str(scene.unit),
        **_grid(scene.grid),
        "quality_mask": bool(scene.quality),
        "bands": [
            {"name": band.name, "wavelength_nm": band.wavelength_nm, "scale": band.scale, "offset": band.offset}
            for band in scene.bands
        ],
        "broad_bands": {name: [band.name for band in bands_for(name, scene.bands)] for name in present},
        "variables": [
            index.name
            for index in INDICES
            if scene.grid.crs
            and set(index.bands) <= set(present)
            and (scene.unit.is_reflectance or not index.needs_reflectance)
        ],
        "notes": notes,
    }


def _map(file: RasterFile) -> dict[str, Any]:
    verify_map(Path(file.uri), every_tile=True)
    header = file.header
    return {
        "kind": "map",
        "path": str(file),
        **_grid(header.grid),
        "bands": [
            {
                "name": band.description,
                "unit": band.unit,
                **{k.removeprefix("STATISTICS_").lower(): float(v) for k, v in band.tags.items() if "STATISTICS_" in k},
            }
            for band in header.bands
        ],
        "metadata": {key: decoded_tag(value) for key, value in header.tags.items() if not key.isupper()},
    }


def _model(path: Path) -> dict[str, Any]:
    from landgauge.models.spec import model_kind, read_height_spec

    if model_kind(path) != "calculator":
        return _series_model(path)
    description = read_height_spec(path)
    split, inputs, encoding = description.split, description.inputs, description.architecture.encoding
    return {
        "kind": "model",
        "path": str(path),
        "format_version": description.format_version,
        "preset": description.preset,
        "backbone": description.architecture.backbone,
        "baseline": description.architecture.baseline,
        "decoder": None if description.architecture.baseline else description.architecture.decoder,
        "learned": description.learned,
        "heights": description.heights.model_dump(),
        "bands": list(inputs.bands),
        **(
            {
                "encoder_bands": len(encoding.sensing.bands),
                "frames": encoding.frames,
                "temporal": encoding.temporal and encoding.temporal.name,
            }
            if encoding
            else {}
        ),
        "unit": str(inputs.unit),
        "nominal_scale": inputs.nominal_scale,
        "pixel_size_m": inputs.pixel_size_m,
        "split": {"block_m": split.block_m, "training": len(split.training), "validation": len(split.validation)},
        "earlier_splits": len(description.earlier_splits),
        "coefficients": description.coefficients,
        "training": description.training,
        "validation": description.validation,
    }


def _series_model(path: Path) -> dict[str, Any]:
    from landgauge.models.spec import read_seen_cells, read_temporal_spec

    stated = read_temporal_spec(path).model_dump(mode="json")
    sensing, encoder = stated.pop("sensing"), stated.pop("encoder")
    return stated | {
        "kind": "model",
        "role": stated["kind"],
        "path": str(path),
        "backbone": encoder["name"],
        "backbone_options": encoder["options"],
        **{key: sensing[key] for key in ("sensor", "unit", "size", "resolution")},
        "bands": [band["name"] for band in sensing["bands"]],
        "seen": {stage: len(rows) for stage, rows in read_seen_cells(path).items()},
    }


def _grid(grid: Grid) -> dict[str, Any]:
    placed = (
        {"pixel_size_m": [round(side, 3) for side in grid.pixel_size_m], "bounds": list(grid.bounds)}
        if grid.crs
        else {}
    )
    return {"width": grid.width, "height": grid.height, "crs": grid.crs and crs_name(grid.crs), **placed}
