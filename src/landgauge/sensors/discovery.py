"""Which scenes a file, a folder or an archive holds, and what to say of an input that is not imagery.

Each file is offered to the vendors' readers, then to the STAC items beside it, and is otherwise a plain raster.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landgauge.errors import LandgaugeError
from landgauge.inputs import HDF5_SUFFIXES, NETCDF_SUFFIXES, RASTER_SUFFIXES, TABLE_SUFFIXES, VECTOR_SUFFIXES, is_folder
from landgauge.raster.file import RasterFile
from landgauge.sensors.filesystem import File, Folder, file_name, is_archive, open_archive
from landgauge.sensors.plain import (
    BandFiles,
    CubeFile,
    group_band_files,
    is_cube,
    is_zarr,
    open_plain,
    without_pictures,
)
from landgauge.sensors.product import NoImageError, VendorProduct
from landgauge.sensors.scene import PLAIN, Scene
from landgauge.sensors.vendors import READERS, envi, planet

if TYPE_CHECKING:
    from landgauge.sensors.stac_item import StacItem

_USES_OF_VECTORS = "areas go to `map --aoi` or `report --zones`, and points to `train --height` or `calibrate --plots`"
_USES_OF_TABLES = (
    "heights go to `train --height`, biomass plots to `calibrate --plots`, and band centres to --wavelengths"
)
_GEDI = {
    "GEDI02_A": ("a GEDI L2A granule of canopy heights", "it goes to `train --height` or `evaluate --height`"),
    "GEDI04_A": ("a GEDI L4A granule of biomass", "it goes to `calibrate --plots`"),
}
_USES_OF_HDF5 = "GEDI L2A goes to `train --height`, and L4A to `calibrate --plots`; export imagery as a GeoTIFF"
_MAY_BE_RASTERS = {
    **dict.fromkeys((".gpkg", ".kmz"), ("a vector file", _USES_OF_VECTORS)),
    **dict.fromkeys(HDF5_SUFFIXES, ("an HDF5 file", _USES_OF_HDF5)),
    ".txt": ("text", f"if it is a table, {_USES_OF_TABLES}"),
}
MAX_DEPTH = 6
"""Levels of folders searched below the one named."""
_BAND_FILE = re.compile(r"(.*[_.-])?(b\d\d?|b8a|scl|blue|green|red|nir)(_\d\dm)?\.(tiff?|jp2)", re.I)
_INSIDE_SAFE = re.compile(r".*_(b\d\d|b8a|scl)(_\d\dm)?\.jp2|mtd_tl\.xml|manifest\.safe", re.I)
_SAFE_LEVELS = 5
_MAX_EXPLAINED = 100
_PATTERNS = [(reader, re.compile(reader.pattern, re.I)) for reader in READERS]


type SceneLocation = Folder | File | BandFiles


@dataclass
class FolderContents:
    """What a folder holds, before any raster is opened."""

    products: list[VendorProduct] = field(default_factory=list)
    items: list[StacItem] = field(default_factory=list)
    rasters: dict[int, list[File]] = field(default_factory=lambda: defaultdict(list))
    """By how many folders down they lie."""
    others: list[File] = field(default_factory=list)
    errors: list[LandgaugeError] = field(default_factory=list)
    """Faults in files that may belong to no scene. They explain a search that contents nothing."""


class SceneSearch:
    """A search that lists each folder and opens each product once, however many of its files are named."""

    def __init__(self) -> None:
        self._disk = Folder(Path())
        self._products: dict[Folder, dict[File, VendorProduct]] = {}
        self._items: dict[Folder, FolderContents] = {}
        self._item_by_file: dict[File, StacItem] = {}
        self._open_product = cache(VendorProduct.open)
        self._open_item = cache(_open_item)
        self.left_out: dict[str, NoImageError] = {}
        """Products with no image that were passed over, by their messages."""

    def locate(self, paths: Sequence[Path]) -> dict[SceneLocation, Path | None]:
        """Return what the paths name, each with its path unless several paths name it together."""
        places = {self._locate(path): path for path in paths}
        files = [place for place in places if isinstance(place, File)]
        loose = [file for file in files if not (self._product_of(file) or self._item_of(file))]
        groups = group_band_files(loose, keep_order=True)
        located: dict[SceneLocation, Path | None] = {}
        for place, path in places.items():
            if isinstance(place, File) and place in groups:
                located[groups[place]] = None
            else:
                located[place] = path
        return located

    def _locate(self, path: Path) -> Folder | File:
        if not path.is_dir() and is_archive(path.name):
            return open_archive(path)
        directory = path if is_folder(path) and not is_zarr(path) else path.parent
        folder = self._disk.at(directory)
        if directory is path:
            return folder
        file = folder.find(path.name) or File(folder, path.name)
        if product := self._product_of(file):
            product.named.append(file)
        return file

    def scenes(self, place: SceneLocation) -> list[Scene]:
        """Open what a place holds. A product with no image adds to `left_out` instead."""
        if isinstance(place, Folder):
            return self._in_folder(place)
        if isinstance(place, BandFiles):
            return [place.open()]
        if product := self._product_of(place) or self._product_above(place):
            return self._of_products([product])
        return [self._of_file(place)]

    def with_notes(self, scenes: list[Scene]) -> list[Scene]:
        """Have the first scene say what was left out."""
        if not (scenes and self.left_out):
            return scenes
        others = f" So were {len(self.left_out) - 1} more." if len(self.left_out) > 1 else ""
        note = f"A product was left out: {next(iter(self.left_out))}{others}"
        return [replace(scenes[0], notes=(*scenes[0].notes, note)), *scenes[1:]]

    def _of_products(self, products: Sequence[VendorProduct]) -> list[Scene]:
        def open_one(product: VendorProduct) -> Scene | None:
            try:
                return self._open_product(product)
            except NoImageError as error:
                if not planet.is_composited(product):
                    self.left_out[error.message] = error
                return None

        return self._open_each(open_one, products)

    def _of_file(self, file: File) -> Scene:
        if file.suffix == ".json":
            item = _read_item(file)
            if item is None:
                raise LandgaugeError(
                    f"{file} is neither one STAC item nor a product's metadata. Name the product. "
                    f"If it is GeoJSON: {_USES_OF_VECTORS}."
                )
            item.require_local()
            product = self._product_listed_by(item)
            return product.open() if product else _open_item(item)
        if item := self._item_of(file):
            return self._open_item(item)
        if error := explain_wrong_input(file):
            raise error
        return _open_raster(file)

    def _item_of(self, file: File) -> StacItem | None:
        """Return the STAC item beside a band's file that lists it."""
        if _is_band_file(file) and self._items_in(file.folder).items:
            return self._item_by_file.get(file)
        return None

    def _in_folder(self, folder: Folder) -> list[Scene]:
        """Open a folder's products and STAC items, and the plain rasters of its highest level that has an image."""
        contents = FolderContents()
        left_out_before = len(self.left_out)
        self._collect(folder, 0, contents)
        listed = _files_listed(contents.items)
        scenes = [*self._of_products(contents.products), *self._open_each(_open_item, contents.items)]
        for _, files in sorted(contents.rasters.items()):
            unlisted = [file for file in files if not listed or file.path.resolve() not in listed]
            groups = group_band_files(unlisted)
            rasters = self._open_each(BandFiles.open, list(dict.fromkeys(groups.values())))
            rasters += self._open_each(_open_raster, [file for file in unlisted if file not in groups])
            rasters = [scene for scene in rasters if not _is_map(scene)]
            scenes += rasters
            if any(map(_is_image, rasters)):
                break
        scenes = without_twins(scenes)
        images = [scene for scene in scenes if _is_image(scene)]
        if images:
            return images
        if self._has_other_results(folder) or len(self.left_out) > left_out_before:
            return []
        if contents.errors:
            raise contents.errors[0]
        if not scenes:
            candidates = [file for file in contents.others if file.suffix not in (".txt", ".dbf")][:_MAX_EXPLAINED]
            nothing = LandgaugeError(f"{folder} holds no known product, STAC item or raster image. Check the path.")
            raise next(filter(None, map(explain_wrong_input, candidates)), nothing)
        names = [file_name(scene.bands[0].file) for scene in scenes]
        loose = [name for name in names if _BAND_FILE.fullmatch(name)]
        if loose:
            raise LandgaugeError(
                f"{folder} holds single bands, such as {loose[0]}, without the metadata file or STAC item that "
                "calibrates them. Add it, or stack them (gdalbuildvrt -separate) and give --bands, --scale, --offset."
            )
        return scenes

    def _open_each(self, open_one: Callable[[Any], Scene | None], found: Sequence[Any]) -> list[Scene]:
        scenes = [open_one(each) for each in found]
        return [scene for scene in scenes if scene]

    def _enter_archive(self, file: File, depth: int, contents: FolderContents) -> None:
        self._collect(open_archive(file.path), depth, contents)

    def _has_other_results(self, folder: Folder) -> bool:
        """Say whether the folder gave something other than an open scene, so that it is not empty."""
        return False

    def _collect(self, folder: Folder, depth: int, contents: FolderContents) -> None:
        """Sort the files of a folder and its subfolders into `contents`, without opening any raster."""
        if depth and folder.find("archive.json") and folder.find("metadata.parquet"):
            return  # an earlier ingest's output, left beside its input
        products = list(dict.fromkeys(self._products_in(folder).values()))
        contents.products += products
        if any(product.reader.owns_subfolders for product in products):
            return
        beside = self._items_in(folder)
        contents.items += [item for item in beside.items if not self._product_listed_by(item)]
        if beside.errors and not beside.items and not products and any(map(_is_band_file, folder.files)):
            raise beside.errors[0]  # these bands' own item
        contents.errors += beside.errors
        for file in folder.files:
            if self._product_of(file):
                continue
            if is_archive(file.name) and folder.archive:
                contents.errors.append(LandgaugeError(f"{file} is an archive inside an archive. Unpack the outer one."))
            elif is_archive(file.name):
                self._enter_archive(file, depth + 1, contents)
            elif file.suffix == ".hdr" or (file.suffix in RASTER_SUFFIXES and not envi.header_of(file)):
                contents.rasters[depth].append(file)
            else:
                contents.others.append(file)
        for child in folder.folders if depth < MAX_DEPTH else ():
            if is_zarr(child.path):
                contents.rasters[depth].append(File(folder, child.path.name))
            else:
                self._collect(child, depth + 1, contents)

    def _products_in(self, folder: Folder) -> dict[File, VendorProduct]:
        if folder not in self._products:
            by_id: dict[tuple[str, str], VendorProduct] = {}
            for file in folder.files:
                for reader, pattern in _PATTERNS:
                    if match := pattern.fullmatch(file.name):
                        key = (reader.pattern, match["id"].lower())
                        by_id.setdefault(key, VendorProduct(reader, folder, match["id"])).files.append(file)
            claimed = [each for each in by_id.values() if not each.reader.claims or each.reader.claims(each)]
            self._products[folder] = {file: product for product in claimed for file in product.files}
        return self._products[folder]

    def _product_of(self, file: File) -> VendorProduct | None:
        if any(pattern.fullmatch(file.name) for _, pattern in _PATTERNS):
            return self._products_in(file.folder).get(file)
        return None

    def _product_above(self, file: File) -> VendorProduct | None:
        """Return the SAFE product that holds this file in one of its subfolders."""
        folder = file.folder
        for _ in range(_SAFE_LEVELS if _INSIDE_SAFE.fullmatch(file.name) else 0):
            for product in self._products_in(folder).values():
                if product.reader.owns_subfolders:
                    return product
            folder = folder.parent
        return None

    def _product_listed_by(self, item: StacItem) -> VendorProduct | None:
        """Return the vendor's product whose files an item lists, since its own reader knows them better."""
        product = next(filter(None, map(self._product_of, item.local.values())), None)
        if product:
            product.acquired = item.acquired
        return product

    def _items_in(self, folder: Folder) -> FolderContents:
        if folder not in self._items:
            contents = FolderContents()
            self._items[folder] = contents
            for file in folder.files:
                if file.suffix != ".json":
                    continue
                try:
                    item = None if self._product_of(file) else _read_item(file)
                    if item:
                        item.require_local()
                        contents.items.append(item)
                        for listed in item.local.values():
                            self._item_by_file.setdefault(listed, item)
                except LandgaugeError as error:
                    contents.errors.append(error)
        return self._items[folder]


def explain_wrong_input(file: File) -> LandgaugeError | None:
    """Return the error for a file that belongs to another option, or None if it may be a raster."""
    found = _kind_and_use(file)
    if found is None:
        return None
    kind, use = found
    return LandgaugeError(f"{file} is {kind}, not a scene: {use}.")


def is_companion(path: Path) -> bool:
    """Say whether a file is a vector file, a granule or an order's list of contents."""
    name = path.name.lower()
    return name.endswith((*VECTOR_SUFFIXES, *HDF5_SUFFIXES, "manifest.json", "collection.json"))


def _kind_and_use(file: File) -> tuple[str, str] | None:
    if file.suffix in TABLE_SUFFIXES:  # GDAL would open evenly spaced points as a raster
        return "a table", _USES_OF_TABLES
    if file.suffix == ".onnx":
        return "an exported model", "landgauge reads the safetensors file that it came from"
    if file.suffix in (*VECTOR_SUFFIXES, ".shx", ".dbf") and file.suffix not in _MAY_BE_RASTERS:
        return "a vector file", _USES_OF_VECTORS
    if file.suffix not in _MAY_BE_RASTERS:
        return None
    for prefix, kind in _GEDI.items():
        if prefix in file.name.upper() and file.suffix in HDF5_SUFFIXES:
            return kind
    with suppress(LandgaugeError):
        if file.raster.header:
            return None
    return _MAY_BE_RASTERS[file.suffix]


def is_metadata(path: Path) -> bool:
    """Say whether a file that looks like a sidecar can stand for a scene."""
    is_vendors = any(pattern.fullmatch(path.name) for _, pattern in _PATTERNS) or _INSIDE_SAFE.fullmatch(path.name)
    return bool(is_vendors) or path.suffix.lower() in (".json", ".hdr")


def _read_item(file: File) -> StacItem | None:
    from landgauge.sensors.stac_item import read_item  # pydantic takes a tenth of a second to import

    return read_item(file)


def _open_item(item: StacItem) -> Scene:
    from landgauge.sensors.stac_item import open_item

    return open_item(item)


def _files_listed(items: list[StacItem]) -> dict[Path, StacItem]:
    owners: dict[Path, StacItem] = {}
    for item in items:
        for file in item.local.values():
            owner = owners.setdefault(file.path.resolve(), item)
            if owner.id != item.id:
                raise LandgaugeError(
                    f"{file} could belong to {owner.file.name} or to {item.file.name}. "
                    "Give each STAC item and its rasters a folder of their own."
                )
    return owners


def _open_raster(file: File) -> Scene:
    if file.folder.archive and file.suffix in (*NETCDF_SUFFIXES, ".zarr"):
        raise LandgaugeError(f"{file} cannot be read inside an archive. Unpack it.")
    if is_cube(file.path):
        return open_plain(CubeFile(file.path.absolute().as_posix()), file.path)
    if file.suffix == ".hdr":
        return envi.open_envi(file)
    if header := envi.header_of(file):
        return envi.open_envi(header, file)
    return open_plain(file.raster, file.origin)


def _is_band_file(file: File) -> bool:
    return bool(_BAND_FILE.fullmatch(file.name))


def _is_image(scene: Scene) -> bool:
    """Say whether a scene has several bands. Beside one that has, a single band is a mask, labels or heights."""
    return len(scene.bands) > 1 or bool(scene.missing_files)


def _is_map(scene: Scene) -> bool:
    """Say whether a raster is an earlier run's output, left beside its input."""
    return scene.bands[0].file.header.tags.get("TIFFTAG_SOFTWARE") == "landgauge"


def without_twins(scenes: list[Scene]) -> list[Scene]:
    """Leave out the scenes that only repeat the pixels of others."""
    return without_pictures(_without_vrt_twins(scenes))


def _without_vrt_twins(scenes: list[Scene]) -> list[Scene]:
    """Keep a VRT in place of the plain rasters that it reads, and a product, with its masks, in place of a VRT."""
    files = [scene.bands[0].file for scene in scenes]
    vrts = [file for file in files if file.uri.lower().endswith(".vrt")]
    sources = {vrt: {path.resolve() for path in vrt.paths[1:]} for vrt in vrts}
    if not sources:
        return scenes
    in_vrts = set().union(*sources.values())
    in_products = {Path(band.file.uri).resolve() for scene in scenes if scene.sensor != PLAIN for band in scene.bands}

    def is_twin(file: RasterFile) -> bool:
        return Path(file.uri).resolve() in in_vrts or bool(sources.get(file, set()) & in_products)

    return [scene for scene in scenes if scene.sensor != PLAIN or not is_twin(scene.bands[0].file)]
