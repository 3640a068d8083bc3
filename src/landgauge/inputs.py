"""Which files a user's paths stand for. Every command treats folders, wildcards and sidecar files by these rules.

- A suffix gives a file's kind, in any letter case. A `.zarr` or `.gdb` folder is one file.
- A folder or a wildcard stands for its files of the kind that is wanted, apart from hidden ones.
- Sidecars are left out when other files are named with them, as a shell does for `folder/*`.
- A zip stands for the rasters in it, and a VRT for the rasters that it reads.
"""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.raster.file import RasterFile

NETCDF_SUFFIXES = (".nc", ".nc4", ".netcdf")
RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2", ".img", ".asc", *NETCDF_SUFFIXES, ".zarr")
VECTOR_SUFFIXES = (".shp", ".gpkg", ".geojson", ".kml", ".kmz", ".fgb", ".gml", ".gdb", ".parquet", ".geoparquet")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", *WORKBOOK_SUFFIXES)
HDF5_SUFFIXES = (".h5", ".hdf5")
SIDECAR_SUFFIXES = (
    *(".xml", ".aux", ".ovr", ".rrd", ".msk", ".prj", ".tfw", ".tifw", ".j2w", ".wld", ".clr", ".qml"),  # of rasters
    *(".dbf", ".shx", ".cpg", ".sbn", ".sbx", ".qix", ".qmd", ".gpkg-wal", ".gpkg-shm"),  # of vector files
    *(".txt", ".md", ".pdf", ".html", ".log", ".png", ".jpg", ".jpeg"),  # documents and previews
)

_FOLDER_FORMATS = (".zarr", ".gdb")
_SYSTEM_FILES = ("__macosx", "lost+found", "thumbs.db", "desktop.ini")
_LAYER_MARK = "|layername="
# A zip stands for the first of these kinds that it holds. The later ones are often just its documentation.
_ZIPPED_KINDS = (VECTOR_SUFFIXES, (".gpx", ".sqlite", ".mif"), TABLE_SUFFIXES, (".json",), (".txt", ".dat"))

FileOrMember = Path | zipfile.Path
"""A file on disk, or a member of an open zip."""


def split_layer(source: str) -> tuple[Path, str | None]:
    """Separate a file from the layer or sheet that follows it, as QGIS writes them."""
    name, _, layer = source.partition(_LAYER_MARK)
    return Path(name), layer or None


def suffix_of(path: parsing.SomePath) -> str:
    """Return the file's suffix in lower case, without any layer."""
    return split_layer(os.fspath(path))[0].suffix.lower()


def is_raster(path: parsing.SomePath) -> bool:
    """Say whether a file's suffix is that of a raster."""
    return suffix_of(path) in RASTER_SUFFIXES


def is_vector(path: parsing.SomePath) -> bool:
    """Say whether a file holds features. A JSON file or a zip is taken to, since the user or `find_files` chose it."""
    return suffix_of(path) in (*VECTOR_SUFFIXES, ".json", ".zip")


def is_points(path: parsing.SomePath) -> bool:
    """Say whether a file may hold scattered measurements: a table, a vector file or a GEDI granule."""
    return is_vector(path) or suffix_of(path) in (*TABLE_SUFFIXES, *HDF5_SUFFIXES, ".txt")


def is_hidden(name: str) -> bool:
    """Say whether a file or folder is the operating system's, or one that an editor or a download left behind."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILES


def is_one_file(name: str) -> bool:
    """Say whether a folder of this name is a single raster or vector file."""
    return name.lower().endswith(_FOLDER_FORMATS)


def is_folder(path: Path) -> bool:
    """Say whether a path is a folder of files, and not one of the formats that are stored as a folder."""
    return path.is_dir() and not is_one_file(path.name)


def without_sidecars(paths: Sequence[Path], keep: Callable[[Path], bool] | None = None) -> list[Path]:
    """Leave out sidecars and hidden files, unless nothing else is named or `keep` accepts them."""
    raster_stems = {path.with_suffix("") for path in paths if is_raster(path)}

    def is_sidecar(path: Path) -> bool:
        if path.name.startswith("._") or path.name.lower() in _SYSTEM_FILES:
            return True
        if keep and keep(path):
            return False
        if suffix_of(path) in (".json", ".hdr"):
            return path.with_suffix("") in raster_stems or is_raster(path.stem)
        return suffix_of(path) in SIDECAR_SUFFIXES and not path.is_dir()

    return [path for path in paths if not is_sidecar(path)] or list(paths)


def find_files(value: parsing.SomePaths, kinds: Sequence[Sequence[str]], what: str) -> list[Path]:
    """List the files that paths, folders and wildcards stand for, once each.

    `kinds` are groups of suffixes, best first: a folder stands for the first kind that it holds, and a wildcard for
    the first kind that it matches. A file that is named outright is kept whatever its kind. `what` says in words what
    is looked for.
    """
    named = []
    for path in parsing.paths(value):
        if split_layer(str(path))[1] or os.path.lexists(path):
            named.append(path)
            continue
        matches = parsing.expanded(path)
        folders = [match for match in matches if is_folder(match)]
        wanted = _first_kind([match for match in matches if not is_folder(match)], kinds)
        named += [*wanted, *folders] if wanted else matches

    takes_text = any(".txt" in kind for kind in kinds) and not any(map(is_raster, named))
    files = []
    for path in without_sidecars(named, keep=lambda path: takes_text and suffix_of(path) == ".txt"):
        inside = _first_kind(list(_walk(path, set())), kinds) if is_folder(path) else [path]
        if not inside:
            raise LandgaugeError(f"{path} holds no {what}. Check the path.")
        for file in inside:
            files += _zipped_rasters(file) or [file]
    unique = {os.path.realpath(file): file for file in files}
    return _without_vrt_sources(list(unique.values()))


def find_rasters(value: parsing.SomePaths) -> list[Path]:
    """List the rasters of heights, targets or masks in these files, folders, zips and wildcards."""
    return find_files(value, (RASTER_SUFFIXES, (".zip",)), "rasters")


def find_raster(value: parsing.SomePath) -> Path:
    """Return the one raster that a file, a folder, a zip or a wildcard stands for."""
    first, *others = find_rasters(value)
    if others:
        raise LandgaugeError(
            f"{value} holds {len(others) + 1} rasters, where one is taken. Name one, or join them (gdalbuildvrt)."
        )
    return first


def find_points(value: parsing.SomePaths) -> list[str]:
    """List the files of scattered heights among these, or none if they are rasters."""
    # Beside GEDI granules, a folder's tables are their metadata.
    granules = (*HDF5_SUFFIXES, ".zip")
    tables = (*TABLE_SUFFIXES, *VECTOR_SUFFIXES)
    files = find_files(value, (RASTER_SUFFIXES, granules, tables, (".txt", ".json")), "rasters or points")
    points = [str(file) for file in files if is_points(file)]
    rasters = [file for file in files if not is_points(file)]
    if points and rasters:
        raise LandgaugeError(
            f"--height has points ({points[0]}) and a raster ({rasters[0]}), which are different kinds of height. "
            "Train on one, then adapt to the other with --from."
        )
    return points


@contextmanager
def located(source: str) -> Iterator[tuple[FileOrMember, str | None]]:
    """Yield the file that `source` stands for, and the layer or sheet that it names.

    A zip stands for the one vector file or table in it, at any depth, and a folder for its one Shapefile. Among
    several, the layer names the file.
    """
    path, layer = split_layer(source)
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    shapefiles = list(path.glob("*.shp", case_sensitive=False)) if is_folder(path) else []
    if shapefiles:
        member, layer = _member(path, [file.name for file in shapefiles], layer)
        yield path / member, layer
        return
    if path.suffix.lower() != ".zip" or not path.is_file():
        yield path, layer
        return
    try:
        with zipfile.ZipFile(path) as archive:
            member, layer = _member(path, archive.namelist(), layer)
            if any(entry.flag_bits & 1 for entry in archive.infolist()):
                raise LandgaugeError(f"{path} has a password. Unpack it, and name the file.")
            yield zipfile.Path(archive, member), layer
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError) as error:
        raise LandgaugeError(f"Cannot read {path} as a zip ({error}). Fetch it again, or unpack it.") from error


def size_of(file: FileOrMember) -> int:
    """Return the file's size in bytes, unpacked."""
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size


def decode(content: bytes) -> str:
    """Return the text of a user's file: in the encoding that its byte-order mark states, UTF-8 or Windows-1252."""
    # Statistical detectors misread short tables, even valid UTF-8. This takes the first encoding that fits.
    from bs4.dammit import UnicodeDammit

    if not content:
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""


def _member(path: Path, names: list[str], layer: str | None) -> tuple[str, str | None]:
    """Return the name of the member to read, and the layer if it remains to be chosen in that member."""
    members = set()
    for name in map(PurePosixPath, names):
        if not any(map(is_hidden, name.parts)):
            members.add(next((folder for folder in name.parents if is_one_file(folder.name)), name))
    for suffixes in _ZIPPED_KINDS:
        found = sorted(member for member in members if member.suffix.lower() in suffixes)
        if len(found) == 1:
            return str(found[0]), layer
        if found:
            chosen = [member for member in found if layer in (str(member), member.name, member.stem)]
            if len(chosen) == 1:
                return str(chosen[0]), None
            raise LandgaugeError(
                f"{path} holds several vector files or tables: {', '.join(map(str, found[:10]))}. "
                f"Choose one, as in '{path}|layername={found[0]}'."
            )
    if any(member.suffix == ".gdbtable" for member in members):
        raise LandgaugeError(f"{path} holds a geodatabase's files without their folder. Zip the .gdb folder itself.")
    raise LandgaugeError(f"{path} holds no vector file or table. Give a zip of a Shapefile, GeoPackage, KML or CSV.")


def _first_kind(files: Sequence[Path], kinds: Sequence[Sequence[str]]) -> list[Path]:
    for suffixes in kinds:
        found = [file for file in files if suffix_of(file) in suffixes]
        if found:
            return found
    return []


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the visible files at any depth. Links to folders are followed, each folder once."""
    visited.add(folder.resolve())
    try:
        entries = sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))
    except OSError as error:
        raise LandgaugeError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    for entry in entries:
        if not is_folder(entry):
            yield entry
        elif entry.resolve() not in visited:
            yield from _walk(entry, visited)


def _zipped_rasters(path: Path) -> list[Path]:
    """List the rasters in a zip, by the names under which GDAL reads them in place."""
    if path.suffix.lower() != ".zip" or split_layer(str(path))[1]:
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            members = [Path(name) for name in sorted(archive.namelist())]
    except (zipfile.BadZipFile, OSError) as error:
        raise LandgaugeError(f"Cannot read {path}: it is truncated, locked or not a zip. Download it again.") from error
    rasters = [member for member in members if is_raster(member) and not any(map(is_hidden, member.parts))]
    return [Path(f"/vsizip/{{{path.absolute()}}}", member) for member in rasters]


def _without_vrt_sources(files: list[Path]) -> list[Path]:
    """Leave out the rasters that a VRT among them already reads."""
    if len(files) < 2:
        return files
    mosaics = [RasterFile(file) for file in files if suffix_of(file) == ".vrt"]
    sources = {source.resolve() for mosaic in mosaics for source in mosaic.paths[1:]}
    return [file for file in files if file.resolve() not in sources]
