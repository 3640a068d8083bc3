"""Labelled polygons, burnt into cells by the pixels' centres."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.features import rasterize

from landgauge.archive.cells import zone_crs
from landgauge.errors import LandgaugeError
from landgauge.raster.grid import Grid, crs_name
from landgauge.raster.single_band import fill_note, undeclared_fill
from landgauge.tables import normalise_heading
from landgauge.tasks.cell_geometry import CellGeometry
from landgauge.tasks.classes import ClassTable, is_left_out
from landgauge.tasks.definition import Colour, Kind
from landgauge.tasks.labels import Label, Stamp, count_codes, describe_files, probes, stamp_in_field, stamp_of
from landgauge.tasks.products import LabelProduct
from landgauge.vector.features import Features, read_polygons, reproject

_LABEL_FIELDS = r"class(es)?|labels?|class ?(name|id|code)|land ?(cover|use)|category|crop|code( \d\d)?|value|type"
_TIME_FIELDS = ("date", "year")
_MEANT_OVERLAP = 0.2  # of the labelled pixels; less is taken for careless drawing
_INTEGER = re.compile(r"-?\d{1,15}")


class PolygonLabels:
    def __init__(
        self,
        paths: Sequence[Path],
        ground: CellGeometry,
        kind: Kind | None,
        product: LabelProduct | None,
        field: str | None,
        table: ClassTable | None,
    ) -> None:
        self.name, self._ground = describe_files(paths), ground
        self.colours: Mapping[int, Colour] = {}
        self.unit: str | None = None
        self.stamps: list[Stamp] = []
        self.dated_by_field = False
        self.nodata: float | None = None
        self.notes: list[str] = []
        self._parts: list[dict[int, list[tuple[shapely.Geometry, str]]]] = []
        for path in paths:
            features = read_polygons(str(path), with_fields=True)
            self.notes += features.notes
            stamps = _stamps_in_field(path, features)
            if stamps:
                self.dated_by_field = True
            else:
                stamps = [stamp_of(path, product, {}, is_change=kind == "change")] * len(features.shapes)
            self._add(features, _texts((features.key | features.fields)[_field(path, features, field)]), stamps)
        self.reach = [np.array(sorted(part), int) for part in self._parts]
        texts = {text for part in self._parts for found in part.values() for _, text in found}
        if kind is None and table is None and any(re.fullmatch(r"-?\d*\.\d+", text) for text in texts):
            kind = "regression" if all(map(_is_number, texts)) else None
        self.fill = np.nan if kind == "regression" else -1
        self.names: Mapping[int, str] = {}
        if kind == "regression" and (wrong := sorted(text for text in texts if not _is_number(text))):
            raise LandgaugeError(f"{self.name} holds {wrong[0]!r}, which is not a number. Check --field and --kind.")
        self._fill_numbers: set[float] = set()
        if kind == "regression":
            numbers = set(map(float, texts))
            self._fill_numbers = numbers.intersection(undeclared_fill(numbers, None, are_classes=False))
            if self._fill_numbers:
                self.notes.append(
                    fill_note(self.name, self._fill_numbers, "If it is a measurement, rescale the field.")
                )
        self._codes = {} if kind == "regression" else self._number_classes(texts, table)
        if product and self.names:
            raise LandgaugeError(
                f"{self.name} holds names such as {self.names[1]!r}, not the codes of {product.name}. Pass --field "
                "with the field of codes, or leave out --product."
            )
        listed = any(len(codes) > 1 for codes in self._codes.values())
        if listed and kind not in (None, "multilabel"):
            raise LandgaugeError(f"{self.name} gives a polygon several classes. Pass --kind multilabel.")
        self.kind: Kind = kind or ("multilabel" if listed or self._overlap() > _MEANT_OVERLAP else "segmentation")

    def read(self, cell: int, layers: Sequence[Sequence[int]]) -> Iterator[Label]:
        for parts in layers:
            if self.kind == "regression":
                grid, found = self._grid(cell), self._found(cell, parts)
                numbers = [
                    (shape, np.nan if float(text) in self._fill_numbers else float(text)) for shape, text in found
                ]
                yield count_codes(
                    rasterize(numbers, grid.shape, np.nan, transform=grid.transform, dtype="float32"), np.nan
                )
                continue
            codes, masks = self._masks(cell, parts)
            if self.kind == "multilabel":
                counts = {int(code): int(mask.sum()) for code, mask in zip(codes, masks, strict=True) if code != -1}
                yield Label(None, counts, int(masks.any(axis=0).sum()))
            else:  # a pixel that two classes claim is neither's
                values = np.where(masks.sum(axis=0) == 1, codes[masks.argmax(axis=0)], self.fill)
                yield count_codes(values.astype(np.int32 if abs(values).max() < 2**31 else np.int64), self.fill)

    def share_ground(self, first: int, second: int) -> bool:
        for cell in self._parts[first].keys() & self._parts[second].keys():
            one, other = (
                shapely.union_all([shape for shape, _ in self._parts[part][cell]]) for part in (first, second)
            )
            if one.intersection(other).area > _MEANT_OVERLAP * min(one.area, other.area):
                return True
        return False

    def extent(self) -> str:
        return self._extent

    def _add(self, features: Features, texts: list[str], stamps: list[Stamp]) -> None:
        west, south, east, north = shapely.total_bounds(features.shapes)
        self._extent = f"x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g} in {crs_name(features.crs)}"
        parts: dict[Stamp, dict[int, list[tuple[shapely.Geometry, str]]]] = {stamp: {} for stamp in stamps}
        cells, owners = self._ground.reached(shapely.STRtree(features.shapes), features.crs)
        for epsg in np.unique(self._ground.epsgs[cells]):
            here = self._ground.epsgs[cells] == epsg
            distinct, places = np.unique(owners[here], return_inverse=True)
            moved = self._in_zone(features.shapes[distinct], features.crs, int(epsg), cells[here])
            for cell, owner, shape in zip(cells[here].tolist(), owners[here], moved[places], strict=True):
                if texts[owner] and not shape.is_empty:
                    parts[stamps[owner]].setdefault(cell, []).append((shape, texts[owner]))
        self.stamps += parts
        self._parts += parts.values()

    def _in_zone(self, shapes: np.ndarray, crs: CRS, epsg: int, cells: np.ndarray) -> np.ndarray:
        """Cut down first, since a polygon may reach further than a UTM zone can express."""
        xs, ys = self._ground.points(np.array([-1, 2, 2, -1]), np.array([-1, -1, 2, 2]), crs, np.unique(cells))
        if not crs.is_geographic or np.abs(xs).max() < 180:
            shapes = shapely.intersection(shapes, shapely.box(xs.min(), ys.min(), xs.max(), ys.max()))
        return reproject(shapes, crs, zone_crs(epsg))

    def _number_classes(self, texts: set[str], table: ClassTable | None) -> dict[str, list[int]]:
        """Numbers are their own codes. Names take theirs from the table, or else count from 1."""
        lists = {text: [" ".join(word.split()) for word in text.split(";") if word.strip()] for text in texts}
        found = sorted({word for each in lists.values() for word in each})
        if all(map(_INTEGER.fullmatch, found)):
            return {text: [int(word) for word in each] for text, each in lists.items()}
        if table:
            codes = {name.casefold(): members[0] for name, members in (table.classes | table.ignored).items()}
            codes |= {word: int(word) for word in found if _INTEGER.fullmatch(word)}
            if unknown := [word for word in found if word.casefold() not in codes and not is_left_out(word)]:
                raise LandgaugeError(
                    f"{self.name} holds the class {unknown[0]!r}, which {table.source} does not list. Add a row for "
                    "it; yes in a column named ignore leaves it out."
                )
        else:
            spellings = {word.casefold(): word for word in found if not is_left_out(word)}
            codes = {name: code for code, name in enumerate(sorted(spellings), 1)}
            self.names = {code: spellings[name] for name, code in codes.items()}
        return {text: [codes.get(word.casefold(), -1) for word in each] for text, each in lists.items()}

    def _grid(self, cell: int) -> Grid:
        return self._ground.cells.grid(self._ground[cell])

    def _found(self, cell: int, parts: Sequence[int]) -> list[tuple[shapely.Geometry, str]]:
        return [each for part in parts for each in self._parts[part][cell]]

    def _masks(self, cell: int, parts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        grid, shapes = self._grid(cell), defaultdict(list)
        for shape, text in self._found(cell, parts):
            for code in self._codes[text] or [-1]:
                shapes[code].append(shape)
        masks = [rasterize(each, grid.shape, transform=grid.transform, dtype="uint8") for each in shapes.values()]
        return np.array(list(shapes)), np.array(masks, bool)

    def _overlap(self) -> float:
        claims = np.array([self._masks(cell, [part])[1].sum(axis=0) for part, cell in probes(self.reach)])
        return float((claims > 1).sum() / max((claims > 0).sum(), 1))


def _field(path: Path, features: Features, asked: str | None) -> str:
    fields = [name for name in features.fields if normalise_heading(name) not in _TIME_FIELDS]
    if asked:
        likely = [name for name in features.key | features.fields if name.casefold() == asked.casefold()]
    else:
        likely = [name for name in fields if re.fullmatch(_LABEL_FIELDS, normalise_heading(name))] or fields
    if len(likely) != 1:
        problem = f"has no field {asked!r}" if asked else "does not show which field holds the labels"
        remedy = f"Pass --field with one of {', '.join(fields)}" if fields else "Give each polygon a field named class"
        raise LandgaugeError(f"{path} {problem}. {remedy}.")
    return likely[0]


def _stamps_in_field(path: Path, features: Features) -> list[Stamp]:
    """Return each polygon's own date or year, or nothing if there is no such field."""
    for name in (name for wanted in _TIME_FIELDS for name in features.fields if normalise_heading(name) == wanted):
        texts = _texts(features.fields[name])
        stamps = {text: stamp_in_field(text) for text in set(texts)}
        if wrong := [text for text, stamp in stamps.items() if not stamp]:
            raise LandgaugeError(f"{path}: a polygon's {name} is {min(wrong)!r}. Write each as YYYY or YYYY-MM-DD.")
        return [stamps[text] for text in texts]
    return []


def _texts(values: np.ndarray) -> list[str]:
    """Empty where a value is missing. A list field is read like a list with semicolons."""
    if values.dtype.kind in "fb":
        return ["" if np.isnan(value) else f"{value:.15g}" for value in values.astype(float)]
    return [
        "" if value is None else ";".join(map(str, value)) if isinstance(value, np.ndarray) else str(value).strip()
        for value in values
    ]


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text))
