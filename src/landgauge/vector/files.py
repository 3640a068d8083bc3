"""A vector file or a table where it lies, on disk or inside a zip."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from landgauge.errors import LandgaugeError
from landgauge.inputs import TABLE_SUFFIXES, VECTOR_SUFFIXES, is_folder, is_hidden, is_one_file, split_layer

File = Path | zipfile.Path

# A zip stands for the first of these kinds that it holds. The later ones are often just its documentation.
_KINDS = (VECTOR_SUFFIXES, (".gpx", ".sqlite", ".mif"), TABLE_SUFFIXES, (".json",), (".txt", ".dat"))


@contextmanager
def located(source: str) -> Iterator[tuple[File, str | None]]:
    """Yield the file that `source` stands for, and the layer or sheet that it names.

    A zip stands for the one vector file or table in it, at any depth, and a folder for its one Shapefile. Among
    several, the layer names the file.
    """
    path, layer = split_layer(source)
    if not path.exists():
        raise LandgaugeError(f"{path} does not exist. Check the path.")
    if is_folder(path) and (shapefiles := list(path.glob("*.shp", case_sensitive=False))):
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


def size_of(file: File) -> int:
    """Return the file's size in bytes, unpacked."""
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size


def has_sidecar(file: File, suffix: str) -> bool:
    """Say whether a file of the same name and another suffix lies beside this one."""
    folder = file.parent if isinstance(file, Path) else zipfile.Path(file.root, file.at.removesuffix(file.name))
    return any((folder / (file.stem + each)).exists() for each in (suffix, suffix.upper()))


def gdal_name(file: File) -> str:
    """pyogrio takes `!` and `;` for parts of a URL, unless the name is one of GDAL's virtual paths."""
    if isinstance(file, zipfile.Path):
        return f"/vsizip/{{{Path(str(file.root.filename)).absolute().as_posix()}}}/{file.at}".removesuffix("/")
    name = file.absolute().as_posix()
    return f"/vsicached?file={quote(name)}" if "!" in name or ";" in file.name else name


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
    for suffixes in _KINDS:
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
