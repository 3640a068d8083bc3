"""MERGED: rewrite this docstring.

What to say of an input that is not imagery, and belongs to another option.

Which scenes a file, a folder or an archive holds.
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
from landgauge.sensors import cubes
from landgauge.sensors.band_files import BandFiles, group_band_files, without_pictures
from landgauge.sensors.filesystem import File, Folder, file_name, is_archive, open_archive
from landgauge.sensors.plain import open_plain
from landgauge.sensors.product import NoImageError, VendorProduct
from landgauge.sensors.scene import PLAIN, Scene
from landgauge.sensors.vendors import READERS, envi, planetscope

if TYPE_CHECKING:
    from landgauge.sensors.stac_item import StacItem

USES_OF_VECTORS = "areas go to `map --aoi` or `report --zones`, and points to `train --height` or `calibrate --plots`"
_USES_OF_TABLES = (
    "heights go to `train --height`, biomass plots to `calibrate --plots`, and band centres to --wavelengths"
)
_GEDI = {
    "GEDI02_A": ("a GEDI L2A granule of canopy heights", "it goes to `train --height` or `evaluate --height`"),
    "GEDI04_A": ("a GEDI L4A granule of biomass", "it goes to `calibrate --plots`"),
}
_USES_OF_HDF5 = "GEDI L2A goes to `train --height`, and L4A to `calibrate --plots`; export imagery as a GeoTIFF"
_MAY_BE_RASTERS = {
    **dict.fromkeys((".gpkg", ".kmz"), ("a vector file", USES_OF_VECTORS)),
    **dict.fromkeys(HDF5_SUFFIXES, ("an HDF5 file", _USES_OF_HDF5)),
    ".txt": ("text", f"if it is a table, {_USES_OF_TABLES}"),
}
DEEPEST = 6
"""Levels of folders searched below the one named."""
_BAND_FILE = re.compile(r"(.*[_.-])?(b\d\d?|b8a|scl|blue|green|red|nir)(_\d\dm)?\.(tiff?|jp2)", re.I)
_INSIDE_SAFE = re.compile(r".*_(b\d\d|b8a|scl)(_\d\dm)?\.jp2|mtd_tl\.xml|manifest\.safe", re.I)
_SAFE_LEVELS = 5
_MAX_EXPLAINED = 100
_PATTERNS = [(reader, re.compile(reader.pattern, re.I)) for reader in READERS]


def explain_wrong_input(file: File) -> LandgaugeError | None:
    """None if the file may be a raster."""
    if not (found := _kind(file)):
        return None
    return LandgaugeError(f"{file} is {found[0]}, not a scene: {found[1]}.")


def is_companion(path: Path) -> bool:
    """Say whether a file is a vector file, a granule or an order's list of contents."""
    name = path.name.lower()
    return name.endswith((*VECTOR_SUFFIXES, *HDF5_SUFFIXES, "manifest.json", "collection.json"))


def _kind(file: File) -> tuple[str, str] | None:
    if file.suffix in TABLE_SUFFIXES:  # GDAL would open evenly spaced points as a raster
        return "a table", _USES_OF_TABLES
    if file.suffix == ".onnx":
        return "an exported model", "landgauge reads the safetensors file that it came from"
    if file.suffix in (*VECTOR_SUFFIXES, ".shx", ".dbf") and file.suffix not in _MAY_BE_RASTERS:
        return "a vector file", USES_OF_VECTORS
    if file.suffix not in _MAY_BE_RASTERS:
        return None
    for prefix, kind in _GEDI.items():
        if prefix in file.name.upper() and file.suffix in HDF5_SUFFIXES:
            return kind
    with suppress(LandgaugeError):
        if file.raster.header:
            return None
    return _MAY_BE_RASTERS[file.suffix]


type Place = Folder | File | BandFiles


@dataclass
class FolderContents:
    """What a folder holds, before any raster is opened."""

    products: list[VendorProduct] = field(default_factory=list)
    items: list[StacItem] = field(default_factory=list)
    rasters: dict[int, list[File]] = field(default_factory=lambda: defaultdict(list))
    """By how many folders down they lie."""
    others: list[File] = field(default_factory=list)
    doubts: list[LandgaugeError] = field(default_factory=list)
    """Faults in files that may belong to no scene. They explain a search that finds nothing."""


class SceneSearch:
    """Lists each folder and opens each product once, however many of its files are named."""

    def __init__(self) -> None:
        self._disk = Folder(Path())
        self._products: dict[Folder, dict[File, VendorProduct]] = {}
        self._items: dict[Folder, FolderContents] = {}
        self._listers: dict[File, StacItem] = {}
        self._open_product = cache(VendorProduct.open)
        self._open_item = cache(_open_item)
        self.left_out: dict[str, NoImageError] = {}
        """Products with no image that were passed over, by their messages."""

    def locate(self, paths: Sequence[Path]) -> dict[Place, Path | None]:
        """Return what the paths name, each with its path unless several paths name it together."""
        places = {self._locate(path): path for path in paths}
        files = [place for place in places if isinstance(place, File)]
        loose = [file for file in files if not (self._product_of(file) or self._item_of(file))]
        groups = group_band_files(loose, keep_order=True)
        located: dict[Place, Path | None] = {}
        for place, path in places.items():
            if isinstance(place, File) and place in groups:
                located[groups[place]] = None
            else:
                located[place] = path
        return located

    def _locate(self, path: Path) -> Folder | File:
        if not path.is_dir() and is_archive(path.name):
            return open_archive(path)
        directory = path if is_folder(path) and not cubes.is_zarr(path) else path.parent
        folder = self._disk.at(directory)
        if directory is path:
            return folder
        file = folder.find(path.name) or File(folder, path.name)
        if product := self._product_of(file):
            product.named.append(file)
        return file

    def scenes(self, place: Place) -> list[Scene]:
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
                if not planetscope.is_composited(product):
                    self.left_out[str(error)] = error
                return None

        return self._opened(open_one, products)

    def _of_file(self, file: File) -> Scene:
        if file.suffix == ".json":
            if not (item := _read_item(file)):
                raise LandgaugeError(
                    f"{file} is neither one STAC item nor a product's metadata. Name the product. "
                    f"If it is GeoJSON: {USES_OF_VECTORS}."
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
        return self._listers.get(file) if _is_band_file(file) and self._items_in(file.folder).items else None

    def _in_folder(self, folder: Folder) -> list[Scene]:
        finds = FolderContents()
        left_out_before = len(self.left_out)
        self._collect(folder, 0, finds)
        listed = _files_listed(finds.items)
        scenes = [*self._of_products(finds.products), *self._opened(_open_item, finds.items)]
        for _, files in sorted(finds.rasters.items()):
            unlisted = [file for file in files if not listed or file.path.resolve() not in listed]
            groups = group_band_files(unlisted)
            rasters = self._opened(BandFiles.open, list(dict.fromkeys(groups.values())))
            rasters += self._opened(_open_raster, [file for file in unlisted if file not in groups])
            rasters = [scene for scene in rasters if not _is_map(scene)]
            scenes += rasters
            if any(map(_is_image, rasters)):
                break
        scenes = without_twins(scenes)
        if images := [scene for scene in scenes if _is_image(scene)]:
            return images
        if self._accounts_for(folder) or len(self.left_out) > left_out_before:
            return []
        if finds.doubts:
            raise finds.doubts[0]
        if not scenes:
            telling = [file for file in finds.others if file.suffix not in (".txt", ".dbf")][:_MAX_EXPLAINED]
            nothing = LandgaugeError(f"{folder} holds no known product, STAC item or raster image. Check the path.")
            raise next(filter(None, map(explain_wrong_input, telling)), nothing)
        if loose := [name for scene in scenes if _BAND_FILE.fullmatch(name := file_name(scene.bands[0].file))]:
            raise LandgaugeError(
                f"{folder} holds single bands, such as {loose[0]}, without the metadata file or STAC item that "
                "calibrates them. Add it, or stack them (gdalbuildvrt -separate) and give --bands, --scale, --offset."
            )
        return scenes

    def _opened(self, open_one: Callable[[Any], Scene | None], found: Sequence[Any]) -> list[Scene]:
        return [scene for each in found if (scene := open_one(each))]

    def _enter_archive(self, file: File, depth: int, finds: FolderContents) -> None:
        self._collect(open_archive(file.path), depth, finds)

    def _accounts_for(self, folder: Folder) -> bool:
        """Whether something other than an open scene explains what the folder holds."""
        return False

    def _collect(self, folder: Folder, depth: int, finds: FolderContents) -> None:
        if depth and folder.find("archive.json") and folder.find("metadata.parquet"):
            return  # an earlier ingest's output, left beside its input
        products = list(dict.fromkeys(self._products_in(folder).values()))
        finds.products += products
        if any(product.reader.owns_subfolders for product in products):
            return
        beside = self._items_in(folder)
        finds.items += [item for item in beside.items if not self._product_listed_by(item)]
        if beside.doubts and not beside.items and not products and any(map(_is_band_file, folder.files)):
            raise beside.doubts[0]  # these bands' own item
        finds.doubts += beside.doubts
        for file in folder.files:
            if self._product_of(file):
                continue
            if is_archive(file.name) and folder.archive:
                finds.doubts.append(LandgaugeError(f"{file} is an archive inside an archive. Unpack the outer one."))
            elif is_archive(file.name):
                self._enter_archive(file, depth + 1, finds)
            elif file.suffix == ".hdr" or (file.suffix in RASTER_SUFFIXES and not envi.header_of(file)):
                finds.rasters[depth].append(file)
            else:
                finds.others.append(file)
        for child in folder.folders if depth < DEEPEST else ():
            if cubes.is_zarr(child.path):
                finds.rasters[depth].append(File(folder, child.path.name))
            else:
                self._collect(child, depth + 1, finds)

    def _products_in(self, folder: Folder) -> dict[File, VendorProduct]:
        if folder not in self._products:
            by_id: dict[tuple[str, str], VendorProduct] = {}
            for file in folder.files:
                for reader, pattern in _PATTERNS:
                    if match := pattern.fullmatch(file.name):
                        key = reader.pattern, match["id"].lower()
                        by_id.setdefault(key, VendorProduct(reader, folder, match["id"])).files.append(file)
            claimed = [each for each in by_id.values() if not each.reader.claims or each.reader.claims(each)]
            self._products[folder] = {file: product for product in claimed for file in product.files}
        return self._products[folder]

    def _product_of(self, file: File) -> VendorProduct | None:
        if any(pattern.fullmatch(file.name) for _, pattern in _PATTERNS):
            return self._products_in(file.folder).get(file)
        return None

    def _product_above(self, file: File) -> VendorProduct | None:
        folder = file.folder
        for _ in range(_SAFE_LEVELS if _INSIDE_SAFE.fullmatch(file.name) else 0):
            for product in self._products_in(folder).values():
                if product.reader.owns_subfolders:
                    return product
            folder = folder.parent
        return None

    def _product_listed_by(self, item: StacItem) -> VendorProduct | None:
        """An item that lists a known vendor's files leaves the reading to that vendor's module."""
        product = next(filter(None, map(self._product_of, item.local.values())), None)
        if product:
            product.acquired = item.acquired
        return product

    def _items_in(self, folder: Folder) -> FolderContents:
        if folder not in self._items:
            finds = self._items[folder] = FolderContents()
            for file in folder.files:
                try:
                    if file.suffix == ".json" and not self._product_of(file) and (item := _read_item(file)):
                        item.require_local()
                        finds.items.append(item)
                        for listed in item.local.values():
                            self._listers.setdefault(listed, item)
                except LandgaugeError as error:
                    finds.doubts.append(error)
        return self._items[folder]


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
            if (owner := owners.setdefault(file.path.resolve(), item)).id != item.id:
                raise LandgaugeError(
                    f"{file} could belong to {owner.file.name} or to {item.file.name}. "
                    "Give each STAC item and its rasters a folder of their own."
                )
    return owners


def _open_raster(file: File) -> Scene:
    if file.folder.archive and file.suffix in (*NETCDF_SUFFIXES, ".zarr"):
        raise LandgaugeError(f"{file} cannot be read inside an archive. Unpack it.")
    if cubes.is_cube(file.path):
        return cubes.open_cube(file.path)
    if header := file if file.suffix == ".hdr" else envi.header_of(file):
        return envi.open_envi(header, None if header is file else file)
    return open_plain(file.raster, file.origin)


def _is_band_file(file: File) -> bool:
    return bool(_BAND_FILE.fullmatch(file.name))


def _is_image(scene: Scene) -> bool:
    """Beside an image, a raster of one band is a mask, labels, heights or the panchromatic band."""
    return len(scene.bands) > 1 or bool(scene.missing_files)


def _is_map(scene: Scene) -> bool:
    """An earlier run's output, left beside its input."""
    return scene.bands[0].file.header.tags.get("TIFFTAG_SOFTWARE") == "landgauge"


def without_twins(scenes: list[Scene]) -> list[Scene]:
    """Leave out the scenes that only repeat the pixels of others."""
    return without_pictures(_without_vrt_twins(scenes))


def _without_vrt_twins(scenes: list[Scene]) -> list[Scene]:
    """A VRT stands for the plain rasters that it reads, and gives way to a product, which also has its masks."""
    sources = {
        file: {path.resolve() for path in file.paths[1:]}
        for scene in scenes
        if (file := scene.bands[0].file).uri.lower().endswith(".vrt")
    }
    if not sources:
        return scenes
    in_vrts = set().union(*sources.values())
    in_products = {Path(band.file.uri).resolve() for scene in scenes if scene.sensor != PLAIN for band in scene.bands}
    return [
        scene
        for scene in scenes
        if scene.sensor != PLAIN
        or not (
            Path(scene.bands[0].file.uri).resolve() in in_vrts or sources.get(scene.bands[0].file, set()) & in_products
        )
    ]
