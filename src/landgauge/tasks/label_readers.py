"""Putting a user's labels on cells: rasters by `RasterLabels`, and polygons by `PolygonLabels`.

Each pixel of a cell takes the class under its centre. For rasters that is what `gdalwarp -r near -et 0` finds.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.features import rasterize

from landgauge.archive.cells import CellGeometry, zone_crs
from landgauge.errors import LandgaugeError
from landgauge.options.per_command import TaskKind
from landgauge.raster.grid import Grid, PixelWindow, apply_affine, crs_name
from landgauge.raster.resample import resample
from landgauge.raster.single_band import MeasurementRaster, SingleBand, fill_note, notes_of_tiles, undeclared_fill
from landgauge.tables import normalise_heading
from landgauge.tasks.classes import ClassTable, is_left_out
from landgauge.tasks.definition import Colour
from landgauge.tasks.labels import Label, Stamp, count_codes, describe_files, probes, stamp_in_field, stamp_of
from landgauge.tasks.products import LabelProduct
from landgauge.vector.features import Features, read_polygons, reproject

_NODES = np.linspace(0, 1, 4)
_MAX_PIXELS_READ = 1 << 22
_MAX_ERROR = 1e-3  # of a cell's pixel
_NUDGE = 1e-6  # a centre exactly on an edge takes the pixel after it
_MAX_TILE_OVERLAP = 0.5
_LABEL_FIELDS = r"class(es)?|labels?|class ?(name|id|code)|land ?(cover|use)|category|crop|code( \d\d)?|value|type"
_TIME_FIELDS = ("date", "year")
_MIN_MEANT_OVERLAP = 0.2  # of the labelled pixels; less is taken for careless drawing
_INTEGER = re.compile(r"-?\d{1,15}")


class RasterLabels:
    """Label rasters, as tiles in any CRS and pixel size. Only the windows under cells are read."""

    dated_by_field = False

    def __init__(
        self, paths: Sequence[Path], geometry: CellGeometry, kind: TaskKind | None, product: LabelProduct | None
    ) -> None:
        self.name = describe_files(paths)
        self.names: Mapping[int, str] = {}
        self._geometry = geometry
        has_other_bands = bool(product and product.has_other_bands)
        self._files = [MeasurementRaster(path.as_posix(), "labels", first_of_many=has_other_bands) for path in paths]
        self._fills = product.fill if product else ()
        bands = [file.band for file in self._files]
        # Exports of forest loss declare 0 as nodata, though it means no loss.
        meant = {code for codes in product.classes.values() for code in codes} if product else set()
        self._nodata = [[] if band.nodata is None or band.nodata in meant else [band.nodata] for band in bands]
        self.nodata = next((band.nodata for band in bands if band.nodata is not None), None)
        self.stamps = [
            stamp_of(path, product, file.header.tags, [band.description], is_change=kind == "change")
            for path, file, band in zip(paths, self._files, bands, strict=True)
        ]
        self._locate()
        self.colours = self._palette()
        self._dtype = np.result_type(*(band.dtype for band in bands))
        self.kind: TaskKind = kind or ("regression" if self._holds_measurements() else "segmentation")
        self.fill = np.nan if self.kind == "regression" else self._choose_fill()
        self.unit = (self._files[0].declared_unit() or None) if self.kind == "regression" else None

    @property
    def notes(self) -> list[str]:
        """The fill among classes is reported with the classes, once all their codes are known."""
        if self.kind != "regression":
            return []
        return notes_of_tiles(file for file, cells in zip(self._files, self.reach, strict=True) if len(cells))

    def overlap(self, first: int, second: int) -> bool:
        """Tell whether two files cover much the same area."""
        one, other = self._files[first].grid, self._files[second].grid
        for grid, shared in ((one, one.overlap(other)), (other, other.overlap(one))):
            if shared and shared.area > _MAX_TILE_OVERLAP * grid.window.area:
                return True
        return False

    def read(self, cell: int, layers: Sequence[Sequence[int]]) -> Iterator[Label]:
        """Put a cell's label together from each group of files."""
        shape = (self._geometry.cells.size,) * 2
        picks: dict[int, list[PixelPicks]] = {}  # the years of a product share one grid
        for parts in layers:
            values = np.full(shape, self.fill, np.float32 if self.kind == "regression" else self._dtype)
            for part in parts:
                file = self._files[part]
                first = self._first_on_grid[part]
                if self.kind == "regression":
                    np.copyto(values, self._numbers(file, cell), where=np.isnan(values))
                    continue
                if first not in picks:
                    picks[first] = self._projections[first].picks(cell, file.grid)
                _paint(values, self.fill, file, picks[first], [*self._fills, *self._nodata[part]])
            yield count_codes(values, self.fill)

    def extent(self) -> str:
        """Say where the labels lie, for a message."""
        return self._files[0].grid.describe()

    def _locate(self) -> None:
        firsts: dict[Grid, int] = {}
        self._first_on_grid = [firsts.setdefault(file.grid, part) for part, file in enumerate(self._files)]
        self._projections = {}
        reach = {}
        for crs in {grid.crs for grid in firsts}:
            grids = [grid for grid in firsts if grid.crs == crs]
            outlines = shapely.STRtree([shapely.Polygon(grid.outline().T) for grid in grids])
            cells, hit = self._geometry.reached(outlines, crs)
            projection = CellProjection(self._geometry, crs, np.unique(cells))
            for place, grid in enumerate(grids):
                reach[firsts[grid]] = np.unique(cells[hit == place])
                self._projections[firsts[grid]] = projection
        self.reach = [reach[first] for first in self._first_on_grid]

    def _choose_fill(self) -> int:
        """The labels keep their type where it has a code to spare for fill."""
        if self._dtype.kind == "f":
            self._dtype = np.dtype(np.int32)
        limits = np.iinfo(self._dtype)
        for code in (*set(self._nodata[0]).intersection(*self._nodata), *self._fills):
            if limits.min <= code <= limits.max and code == int(code):
                return int(code)
        self._dtype = np.dtype(np.int64) if self._dtype.itemsize > 4 else np.promote_types(self._dtype, np.int16)
        return int(np.iinfo(self._dtype).min)

    def _holds_measurements(self) -> bool:
        """Tell whether the rasters hold fractions, or whole numbers with a scale."""
        if any(file.band.scale != 1 for file in self._files):
            return True
        return self._dtype.kind == "f" and any(
            (self._files[part].read_declared(picks.window) % 1 > 0).any()
            for part, cell in probes(self.reach)
            for picks in self._projections[self._first_on_grid[part]].picks(cell, self._files[part].grid)
        )

    def _numbers(self, file: MeasurementRaster, cell: int) -> np.ndarray:
        return resample(file.read_scaled, 1, file.grid, self._geometry.cells.grid(self._geometry[cell]))[0]

    def _palette(self) -> Mapping[int, Colour]:
        with self._files[0].dataset() as source, suppress(ValueError):
            return {code: colour[:3] for code, colour in source.colormap(self._files[0].band.index).items()}
        return {}


class PixelPicks(NamedTuple):
    """Which pixels of a window of the source go to a part of the cell."""

    part: PixelWindow
    window: PixelWindow
    places: np.ndarray
    inside: np.ndarray | None


class CellProjection:
    """Pixel centres of cells in a label's CRS.

    Across one cell a projection is a cubic to well under a millimetre, so only 17 points are projected.
    """

    def __init__(self, geometry: CellGeometry, crs: CRS, chosen: np.ndarray) -> None:
        self._geometry = geometry
        self._crs = crs
        self._centres = (np.arange(geometry.cells.size) + 0.5) / geometry.cells.size
        self._weights = _cubic_weights(self._centres)
        across = np.append(np.tile(_NODES, 4), 0.5)
        down = np.append(np.repeat(_NODES, 4), 0.5)
        points = geometry.points(across, down, crs, chosen)
        nodes = points[..., :16].reshape(2, -1, 4, 4)
        middle = _cubic_weights(np.array([0.5]))[0]
        pixel = np.hypot(*(nodes[..., 0, 3] - nodes[..., 0, 0])) / geometry.cells.size
        error = np.hypot(*(nodes @ middle @ middle - points[..., 16]))
        smooth = error < _MAX_ERROR * pixel
        self._nodes = dict(zip(chosen[smooth].tolist(), nodes.swapaxes(0, 1)[smooth], strict=True))

    def picks(self, cell: int, grid: Grid) -> list[PixelPicks]:
        """Find the pixels of a label raster's grid that lie under the centres of a cell's pixels."""
        size = self._geometry.cells.size
        nodes = self._nodes.get(cell)
        if nodes is not None:
            cols, rows = self._weights @ _in_pixels(nodes, grid) @ self._weights.T
        else:  # the projection tears here
            across, down = np.tile(self._centres, size), np.repeat(self._centres, size)
            exact = self._geometry.points(across, down, self._crs, np.array([cell])).reshape(2, size, size)
            cols, rows = np.nan_to_num(_in_pixels(exact, grid), nan=-1)
        if self._crs.is_geographic and not grid.transform.b and (cols.min() < 0 or cols.max() >= grid.width):
            cols %= 360 / abs(grid.transform.a)
        return _picks(np.floor(rows), np.floor(cols), grid, PixelWindow(0, 0, size, size))


def _paint(codes: np.ndarray, fill: float, file: SingleBand, picks: list[PixelPicks], fills: Collection[float]) -> None:
    """Put a file's labels wherever a cell still holds `fill`, so that one tile's fill never covers another's."""
    for part, window, places, inside in picks:
        values = file.read([file.band.index], window).ravel().take(places)
        target = part.view(codes, PixelWindow(0, 0, *codes.shape))
        usable = target == fill if inside is None else inside & (target == fill)
        for code in set(fills) - {fill}:
            usable &= values != code
        if values.dtype.kind == "f":
            usable &= np.abs(values) < 2**31
        if file.alpha:
            usable &= file.read([file.alpha.index], window).ravel().take(places) > 0
        if file.header.has_mask_band:
            with file.dataset() as source:
                usable &= source.read_masks(1, window=window.ranges).ravel().take(places) > 0
        if values.dtype.kind == "f" and (values[usable] % 1).any():
            raise LandgaugeError(
                f"{file} holds fractions, which are not class codes. Pass --kind regression, or if these are "
                "classes, resample them again by nearest neighbour."
            )
        np.copyto(target, values, where=usable, casting="unsafe")


def _cubic_weights(places: np.ndarray) -> np.ndarray:
    return np.vander(places, 4) @ np.linalg.inv(np.vander(_NODES, 4))


def _in_pixels(points: np.ndarray, grid: Grid) -> np.ndarray:
    return apply_affine(~grid.transform, points[0], points[1]) + _NUDGE


def _picks(rows: np.ndarray, cols: np.ndarray, grid: Grid, part: PixelWindow) -> list[PixelPicks]:
    inside = None
    top, bottom, left, right = rows.min(), rows.max(), cols.min(), cols.max()
    if top < 0 or left < 0 or bottom >= grid.height or right >= grid.width:
        inside = (rows >= 0) & (cols >= 0) & (rows < grid.height) & (cols < grid.width)
        if not inside.any():
            return []
        top, bottom, left, right = rows[inside].min(), rows[inside].max(), cols[inside].min(), cols[inside].max()
    window = PixelWindow(int(top), int(left), int(bottom - top) + 1, int(right - left) + 1)
    if window.area > _MAX_PIXELS_READ:
        quarters = part.split(-(-part.height // 2), -(-part.width // 2))
        return [
            found for each in quarters for found in _picks(each.view(rows, part), each.view(cols, part), grid, each)
        ]
    places = rows * window.width + cols - (top * window.width + left)
    if inside is not None:
        places = np.where(inside, places, 0)
    return [PixelPicks(part, window, places.astype(np.intp), inside)]


class PolygonLabels:
    """Labelled polygons, burnt into cells by the pixels' centres. The polygons of one time are one part."""

    def __init__(
        self,
        paths: Sequence[Path],
        geometry: CellGeometry,
        kind: TaskKind | None,
        product: LabelProduct | None,
        field: str | None,
        table: ClassTable | None,
    ) -> None:
        self.name = describe_files(paths)
        self._geometry = geometry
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
            columns = features.key | features.fields
            self._add(features, _texts(columns[_field(path, features, field)]), stamps)
        self.reach = [np.array(sorted(part), int) for part in self._parts]
        texts = {text for part in self._parts for found in part.values() for _, text in found}
        if kind is None and table is None and any(re.fullmatch(r"-?\d*\.\d+", text) for text in texts):
            kind = "regression" if all(map(_is_number, texts)) else None
        self.fill = np.nan if kind == "regression" else -1
        self.names: Mapping[int, str] = {}
        self._fill_numbers = self._find_fill(texts) if kind == "regression" else set()
        self._codes = {} if kind == "regression" else self._number_classes(texts, table)
        if product and self.names:
            raise LandgaugeError(
                f"{self.name} holds names such as {self.names[1]!r}, not the codes of {product.name}. Pass --field "
                "with the field of codes, or leave out --product."
            )
        listed = any(len(codes) > 1 for codes in self._codes.values())
        if listed and kind not in (None, "multilabel"):
            raise LandgaugeError(f"{self.name} gives a polygon several classes. Pass --kind multilabel.")
        if kind is None:
            kind = "multilabel" if listed or self._overlapping_fraction() > _MIN_MEANT_OVERLAP else "segmentation"
        self.kind: TaskKind = kind

    def read(self, cell: int, layers: Sequence[Sequence[int]]) -> Iterator[Label]:
        """Put a cell's label together from each group of parts."""
        for parts in layers:
            if self.kind == "regression":
                yield count_codes(self._numbers(cell, parts), np.nan)
                continue
            codes, masks = self._masks(cell, parts)
            if self.kind == "multilabel":
                counts = {int(code): int(mask.sum()) for code, mask in zip(codes, masks, strict=True) if code != -1}
                yield Label(None, counts, int(masks.any(axis=0).sum()))
            else:  # a pixel that two classes claim is neither's
                values = np.where(masks.sum(axis=0) == 1, codes[masks.argmax(axis=0)], self.fill)
                yield count_codes(values.astype(np.int32 if abs(values).max() < 2**31 else np.int64), self.fill)

    def overlap(self, first: int, second: int) -> bool:
        """Tell whether two parts cover much the same area."""
        for cell in self._parts[first].keys() & self._parts[second].keys():
            one, other = (
                shapely.union_all([shape for shape, _ in self._parts[part][cell]]) for part in (first, second)
            )
            if one.intersection(other).area > _MIN_MEANT_OVERLAP * min(one.area, other.area):
                return True
        return False

    def extent(self) -> str:
        """Say where the labels lie, for a message."""
        return self._extent

    def _find_fill(self, texts: set[str]) -> set[float]:
        """Return the numbers of a regression's field that stand for no measurement, and refuse any other text."""
        if wrong := sorted(text for text in texts if not _is_number(text)):
            raise LandgaugeError(f"{self.name} holds {wrong[0]!r}, which is not a number. Check --field and --kind.")
        numbers = set(map(float, texts))
        fill = numbers.intersection(undeclared_fill(numbers, None, are_classes=False))
        if fill:
            self.notes.append(fill_note(self.name, fill, "If it is a measurement, rescale the field."))
        return fill

    def _numbers(self, cell: int, parts: Sequence[int]) -> np.ndarray:
        grid = self._grid(cell)
        shapes = []
        for shape, text in self._found(cell, parts):
            shapes.append((shape, np.nan if float(text) in self._fill_numbers else float(text)))
        return rasterize(shapes, grid.shape, np.nan, transform=grid.transform, dtype="float32")

    def _add(self, features: Features, texts: list[str], stamps: list[Stamp]) -> None:
        west, south, east, north = shapely.total_bounds(features.shapes)
        self._extent = f"x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g} in {crs_name(features.crs)}"
        parts: dict[Stamp, dict[int, list[tuple[shapely.Geometry, str]]]] = {stamp: {} for stamp in stamps}
        cells, owners = self._geometry.reached(shapely.STRtree(features.shapes), features.crs)
        for epsg in np.unique(self._geometry.epsgs[cells]):
            here = self._geometry.epsgs[cells] == epsg
            distinct, places = np.unique(owners[here], return_inverse=True)
            moved = self._in_zone(features.shapes[distinct], features.crs, int(epsg), cells[here])
            for cell, owner, shape in zip(cells[here].tolist(), owners[here], moved[places], strict=True):
                if texts[owner] and not shape.is_empty:
                    parts[stamps[owner]].setdefault(cell, []).append((shape, texts[owner]))
        self.stamps += parts
        self._parts += parts.values()

    def _in_zone(self, shapes: np.ndarray, crs: CRS, epsg: int, cells: np.ndarray) -> np.ndarray:
        """Reproject shapes, cut down first since a polygon may reach further than a UTM zone can express."""
        xs, ys = self._geometry.points(np.array([-1, 2, 2, -1]), np.array([-1, -1, 2, 2]), crs, np.unique(cells))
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
        return self._geometry.cells.grid(self._geometry[cell])

    def _found(self, cell: int, parts: Sequence[int]) -> list[tuple[shapely.Geometry, str]]:
        return [each for part in parts for each in self._parts[part][cell]]

    def _masks(self, cell: int, parts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        grid = self._grid(cell)
        shapes = defaultdict(list)
        for shape, text in self._found(cell, parts):
            for code in self._codes[text] or [-1]:
                shapes[code].append(shape)
        masks = [rasterize(each, grid.shape, transform=grid.transform, dtype="uint8") for each in shapes.values()]
        return np.array(list(shapes)), np.array(masks, bool)

    def _overlapping_fraction(self) -> float:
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
    """Return a field's values as text, empty where one is missing. A list is read like a list with semicolons."""
    if values.dtype.kind in "fb":
        return ["" if np.isnan(value) else f"{value:.15g}" for value in values.astype(float)]
    texts = []
    for value in values:
        if isinstance(value, np.ndarray):
            texts.append(";".join(map(str, value)))
        else:
            texts.append("" if value is None else str(value).strip())
    return texts


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text))
