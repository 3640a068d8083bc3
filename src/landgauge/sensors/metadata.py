"""A vendor's metadata file, in XML, JSON or ODL text, as one kind of tree whose errors name the file."""

import datetime as dt
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, ParseError, SubElement

import defusedxml.ElementTree

from landgauge.errors import LandgaugeError
from landgauge.sensors.dates import utc
from landgauge.sensors.folders import File

MOST_BYTES = 32 << 20


@dataclass(frozen=True)
class Metadata:
    """One element of the file. Paths such as `GROUP/KEY` match at any depth below it, without namespaces."""

    file: File
    kind: str
    element: Element

    def all(self, path: str) -> list[Metadata]:
        return [Metadata(self.file, self.kind, element) for element in self.element.iterfind(f".//{path}")]

    def one(self, path: str) -> Metadata:
        if found := self.all(path):
            return found[0]
        raise self.invalid(f"it has no {path}")

    def get(self, path: str) -> str:
        """The text at `path`, or nothing."""
        return (self.element.findtext(f".//{path}") or "").strip()

    def text(self, path: str) -> str:
        if text := self.get(path):
            return text
        raise self.invalid(f"it has no {path}")

    def number(self, path: str, above: float = -math.inf) -> float:
        with claiming(self.file, self.kind):
            number = float(self.text(path))
        if not above < number < math.inf:
            raise self.invalid(f"its {path} is {number:g}")
        return number

    def time(self, *paths: str) -> dt.datetime:
        """From one ISO timestamp, or from a date and a time of day."""
        with claiming(self.file, self.kind):
            return utc("T".join(map(self.text, paths)))

    def invalid(self, reason: str) -> LandgaugeError:
        return not_what_it_claims(self.file, self.kind, reason)


def read_metadata(file: File, kind: str, root: str) -> Metadata:
    """`kind` says in words what the file should be, and `root` is how its top element's name ends."""
    with claiming(file, kind):
        content = read_bounded(file)
        if file.suffix == ".json":
            top = _from_json(Element("document"), json.loads(content))[0]
        elif file.suffix == ".txt":
            top = _from_odl(content.decode("utf-8-sig"))
        else:
            top = defusedxml.ElementTree.fromstring(content)
            for element in top.iter():
                element.tag = element.tag.rpartition("}")[2]
    if not top.tag.endswith(root):
        raise not_what_it_claims(file, kind, f"it starts with {top.tag[:40]}, not {root}")
    return Metadata(file, kind, top)


def read_bounded(file: File) -> bytes:
    try:
        if file.size > MOST_BYTES:
            raise LandgaugeError(
                f"{file} is larger than the limit of {MOST_BYTES >> 20} MiB for a metadata file, "
                "so it is not the vendor's. Download it again."
            )
        return file.read_bytes()
    except OSError as error:
        raise LandgaugeError(f"Cannot read {file}: {error.strerror}. Check the file and its permissions.") from error


@contextmanager
def claiming(file: File, kind: str) -> Iterator[None]:
    """Report a failure to parse or convert as the file not being of this kind."""
    try:
        yield
    except (ValueError, LookupError, ParseError, RecursionError, OverflowError) as error:
        raise not_what_it_claims(file, kind, str(error)[:120]) from error


def not_what_it_claims(file: File, kind: str, reason: str) -> LandgaugeError:
    return LandgaugeError(f"{file} is not {kind}: {reason}. Download it again, unchanged.")


def _from_json(element: Element, value: Any) -> Element:
    if isinstance(value, dict):
        for key, child in value.items():
            _from_json(SubElement(element, key), child)
    else:
        element.text = str(value)
    return element


def _from_odl(text: str) -> Element:
    groups = [Element("document")]
    for line in text.splitlines():
        key, equals, value = (part.strip(' \t"') for part in line.partition("="))
        if key == "GROUP":
            groups.append(SubElement(groups[-1], value))
        elif key == "END_GROUP":
            groups.pop()
        elif equals:
            SubElement(groups[-1], key).text = value
    if len(groups) != 1 or not len(groups[0]):
        raise ValueError("it has no complete GROUP")
    return groups[0][0]
