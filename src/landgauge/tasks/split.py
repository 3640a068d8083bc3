"""Splitting a task's samples into train, val and test so that no two splits share an area.

`assign_splits` gives each sample its split: the plain three, the user's test area, or a product's shifts in space and
time. A `Splitter` divides the cells, by whole groups of swaths where there are enough, or else by spatial blocks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from landgauge.archive.cells import CellGeometry, Neighbours
from landgauge.errors import LandgaugeError
from landgauge.tasks.definition import Separation
from landgauge.tasks.products import LabelProduct
from landgauge.vector.aoi import AreaOfInterest

UNUSED, TRAIN, VAL, TEST, DISTANT = range(-1, 4)
"""Of two cells that lie too close, the one with the lower number is left unused."""
SplitFractions = Mapping[int, float]
_MIN_FRACTIONS = {TRAIN: 0.25, VAL: 0.02, TEST: 0.05}  # below these, whole swaths make no useful split
_MIN_KEPT = 0.6  # of the cells; a site that the buffer leaves with less gets a margin inside its cells instead
_MIN_TRAINED = 0.4  # likewise, of the cells that could be trained on
_MIN_OF_TARGET = 0.4  # of a split's intended size, in a division that all tasks can share
_TOLERABLE_COST = 0.2  # above that of a split made for these labels, for one that all tasks can share
BUFFER = "buffer between splits"
OTHER_REGION = "outside the benchmark's regions"
TOO_LATE = "after the training years"
_NAMES = {  # of a cell's samples up to a product's last training year, and after it
    UNUSED: (BUFFER, BUFFER),
    TRAIN: ("train", TOO_LATE),
    VAL: ("val", TOO_LATE),
    TEST: ("test", "ood_temp_test"),
    DISTANT: ("ood_test", "ood_test"),
}
_FRACTIONS = {TEST: 0.2, VAL: 0.12}
_MARGIN = 1 / 8  # of a cell's side


@dataclass(frozen=True)
class SplitSamples:
    """The cell, the year, the region and the classes of each sample."""

    cells: np.ndarray
    years: np.ndarray
    regions: np.ndarray
    classes: np.ndarray
    """(sample, class) amounts."""


@dataclass(frozen=True)
class SplitSettings:
    """The user's choices for a split. `has_pixels` says whether labels are rasters, which can have a margin."""

    seed: int = 0
    buffer_m: float | None = None
    """By default one cell."""
    test_area: AreaOfInterest | None = None
    product: LabelProduct | None = None
    has_pixels: bool = True


def assign_splits(
    geometry: CellGeometry,
    swaths: np.ndarray,
    samples: SplitSamples,
    options: SplitSettings,
    source: object,
    notes: list[str],
) -> tuple[np.ndarray, Separation]:
    """Return each sample's split, or else why it is dropped, and how the splits are kept apart."""
    product = None if options.test_area else options.product
    late = _late_samples(samples, product, notes)
    shifts_in_time = bool(late.any())
    buffer_m = geometry.cells.side_m if options.buffer_m is None else options.buffer_m
    margin = max(round(_MARGIN * geometry.cells.size), 1)
    margin_m = margin * geometry.cells.resolution if options.buffer_m is None else None
    present = np.bincount(samples.cells, minlength=len(geometry)) > 0
    classes = _class_fractions(samples, ~late, len(geometry))
    splitter = Splitter(geometry, swaths, geometry.neighbours(buffer_m), margin_m, options.seed, present, classes)

    start = np.full(len(geometry), TRAIN)
    if options.test_area:
        _hold_out(start, options.test_area, splitter, source)
    elif product and product.training_regions:
        _hold_out_regions(start, samples, product, splitter, notes)
    division = _divide_or_refuse(splitter, start, options, source)
    cut = set(division.cut)
    if np.isin(splitter.components[present & (start == TEST)], splitter.components[present & (start < TEST)]).any():
        cut.add(TEST)
        notes.append("--test-area cuts through swaths, so test shares scenes with the other splits, but no ground.")
    _explain(division, margin if options.has_pixels else 0, buffer_m, notes)
    if not division.shared and not options.test_area:
        notes.append(
            "The split was fitted to these labels, so another task of this archive may split it otherwise. "
            "Give both the same --test-area to share their test ground."
        )

    names = _NAMES
    finer = _with_nearby_test(splitter, division) if shifts_in_time else None
    if finer:
        division = finer
        cut = {DISTANT if split == TEST else split for split in cut} | {TEST}
        names = _NAMES | {DISTANT: ("ood_space_test", "ood_all_test")}
    table = np.array([names[place] for place in sorted(names)])
    splits = table[division.places[samples.cells] - UNUSED, late.astype(int)]
    if product and (start == DISTANT).any():
        is_in_benchmark = np.isin(samples.regions, product.training_regions + product.distant_regions)
        splits = np.where(is_in_benchmark, splits, OTHER_REGION)
    empty = sorted({"ood_temp_test", "ood_space_test", "ood_all_test"} - set(splits)) if shifts_in_time else []
    if empty:
        notes.append(f"There is no {' or '.join(empty)}: the archive has no imagery of that ground and time.")

    method = "mixed" if cut else "components"
    if TEST in division.cut and not shifts_in_time:
        method = "blocks"
    return splits, Separation(
        method=method,
        buffer_m=0 if division.touching else buffer_m,
        cut=tuple(name for split in sorted(cut) for name in names[split] if name in splits and name != TOO_LATE),
        margin=margin if division.touching and options.has_pixels else 0,
        seed=options.seed,
    )


def swath_members(catalog: pa.Table) -> np.ndarray:
    """Return catalog rows and the numbers of their swaths, as two rows. A swath is one scene name on one date."""
    scenes = catalog["scenes"].combine_chunks()
    rows = pc.list_parent_indices(scenes).to_numpy()
    names = pc.list_flatten(scenes).dictionary_encode().indices.to_numpy().astype(np.int64)
    days = catalog["date"].to_numpy().astype(np.int64)[rows]
    return np.stack([rows, np.unique(names * 1_000_000 + days, return_inverse=True)[1]])


def _late_samples(samples: SplitSamples, product: LabelProduct | None, notes: list[str]) -> np.ndarray:
    """Tell which samples are later than a product's training years. None is, unless some are and some are not."""
    if product and product.last_training_year:
        late = samples.years > product.last_training_year
        if late.any() and not late.all():
            return late
        notes.append(f"The temporal test sets need imagery both up to {product.last_training_year} and later.")
    return np.zeros(len(samples.years), bool)


def _class_fractions(samples: SplitSamples, counted: np.ndarray, cells: int) -> np.ndarray:
    """Return each class's fraction of each cell, over the samples that count."""
    amounts = np.zeros((cells, samples.classes.shape[1]))
    np.add.at(amounts, samples.cells[counted], samples.classes[counted])
    return amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1e-9)


def _divide_or_refuse(splitter: Splitter, start: np.ndarray, options: SplitSettings, source: object) -> Division:
    division = splitter.divide(start, {VAL: _FRACTIONS[VAL]} if options.test_area else _FRACTIONS)
    if division is not None:
        return division
    count = (splitter.present & (start == TRAIN)).sum()
    where = " outside --test-area" if options.test_area else ""
    other_remedy = ", or lower --buffer" if options.buffer_m else ""
    raise LandgaugeError(
        f"{source} has {count} labelled cell(s){where}, too few or too close together for train, val and test. "
        f"Ingest with a smaller --size, such as {max(splitter.geometry.cells.size // 4, 1)}{other_remedy}."
    )


def _hold_out(start: np.ndarray, area: AreaOfInterest, splitter: Splitter, source: object) -> None:
    """Cells with their centre in the area are the test; others that reach into it are not trained on."""
    if area.crs is None and np.ptp(splitter.geometry.epsgs):
        raise LandgaugeError(f"{source} spans several UTM zones, so {area.name} is ambiguous. Give it in degrees.")
    shapes = shapely.STRtree(area.shapes)
    start[splitter.geometry.reached(shapes, area.crs)[0]] = UNUSED
    start[splitter.geometry.reached(shapes, area.crs, inset=0.499)[0]] = TEST
    if not splitter.classes[start == TEST].any():
        raise LandgaugeError(
            f"--test-area ({area.name}) holds the centre of no labelled cell of {source}. Check its CRS, or widen it; "
            "a box is west,south,east,north, longitude first."
        )


def _hold_out_regions(
    start: np.ndarray, samples: SplitSamples, product: LabelProduct, splitter: Splitter, notes: list[str]
) -> None:
    home = np.unique(samples.cells[np.isin(samples.regions, product.training_regions)])
    away = np.unique(samples.cells[np.isin(samples.regions, product.distant_regions)])
    away = away[~np.isin(splitter.components[away], splitter.components[home])]
    if len(home) < 3 or not len(away):
        notes.append(
            f"There is no ood_test: it needs samples both in {', '.join(product.training_regions)} "
            f"and in {', '.join(product.distant_regions)}."
        )
        return
    start[np.setdiff1d(samples.cells, home)] = UNUSED
    start[away] = DISTANT


def _with_nearby_test(splitter: Splitter, division: Division) -> Division | None:
    """The test so far becomes the distant one, and blocks of the training swaths the in-distribution one."""
    start = np.where(division.places == TEST, DISTANT, division.places)
    # A second margin would undo the buffer that the first division promises.
    finer = replace(splitter, margin_m=None).cut_blocks(start, {TEST: _FRACTIONS[TEST]})
    return None if division.touching or finer is None else finer


def _explain(division: Division, margin: int, buffer_m: float, notes: list[str]) -> None:
    if division.cut:
        which = "val and test are" if TEST in division.cut else "val is"
        gap = f"at minimums {buffer_m:g} m from the rest"
        if division.touching:
            gap = "touching the rest, since a buffer of one cell would take too much of so small a site"
            if margin:
                gap += f". {margin} pixels of label are left out along those edges"
        notes.append(f"There are too few separate swaths to split by, so {which} made of spatial blocks, {gap}.")


@dataclass(frozen=True)
class Division:
    """One way of dividing the cells between splits."""

    places: np.ndarray
    """Each cell's split."""
    cut: frozenset[int] = frozenset()
    """Splits made of blocks."""
    touching: bool = False
    shared: bool = False
    """Whether it depends on the archive and the seed alone."""


@dataclass(frozen=True)
class Splitter:
    """Searches for a division of cells whose splits have the intended sizes and like classes."""

    geometry: CellGeometry
    swaths: np.ndarray
    """Cells and the swaths that saw them, as two rows."""
    near: Neighbours
    margin_m: float | None
    """The gap to keep in a site too small for the buffer; None if the buffer must hold."""
    seed: int
    present: np.ndarray
    """Cells that have samples."""
    classes: np.ndarray
    """(cell, class) fractions. A cell with none is placed, but does not count towards a split's size."""

    def divide(self, start: np.ndarray, fractions: SplitFractions) -> Division | None:
        """Draw splits from the cells that `start` gives to TRAIN. None if one would be empty.

        The division of the whole archive is the same for every task, and is taken unless it suits these labels badly.
        """
        own = self._divide(start, fractions)
        if own is None:
            return None
        everywhere = np.ones(len(self.geometry), bool)
        common = replace(self, present=everywhere, classes=np.ones((len(everywhere), 1)))._divide(start, fractions)
        if common is None or (common.touching and not own.touching) or not common.cut <= own.cut:
            return own
        excess = self._cost(common.places, start, fractions) - self._cost(own.places, start, fractions)
        # Whole swaths are not balanced by class, in the paper either.
        suits = excess <= _TOLERABLE_COST if common.cut else self._is_useful(common.places, fractions, _MIN_OF_TARGET)
        if suits:
            return replace(common, shared=True)
        if (
            TEST in fractions
            and TEST not in common.cut
            and self._is_useful(common.places, {TEST: fractions[TEST]}, _MIN_OF_TARGET)
        ):
            # The test ground matters most, and can still be that of the other tasks.
            return self._divide(np.where(common.places == TEST, TEST, start), {VAL: fractions[VAL]}) or own
        return own

    def cut_blocks(self, start: np.ndarray, fractions: SplitFractions) -> Division | None:
        """Make splits of spatial blocks, with the buffer between them if the site can afford it."""
        pool = np.flatnonzero(self.present & (start == TRAIN))
        if not len(pool):
            return None
        side = len(pool) ** 0.5
        plane = self.geometry.plane(pool)
        plane -= plane.min(axis=0)

        def blocks(rng: np.random.Generator) -> np.ndarray:
            shape = rng.integers(np.clip(side / 4, 1, 8), np.clip(0.7 * side, 1, 16), 2, endpoint=True)
            cols, rows = ((plane + rng.integers(shape)) // shape).T
            return np.unique(cols * (rows.max() + 1) + rows, return_inverse=True)[1]

        places = self._search(start, pool, fractions, blocks, self.near)
        if self.margin_m is None or (places is not None and self._affords_buffer(places, start)):
            return None if places is None else Division(places, frozenset(fractions))
        overlapping = ~self.near.same_zone & (self.near.gap_m < self.margin_m)
        places = self._search(start, pool, fractions, blocks, Neighbours(*(each[overlapping] for each in self.near)))
        return None if places is None else Division(places, frozenset(fractions), touching=True)

    @cached_property
    def components(self) -> np.ndarray:
        """For each cell, its group: cells are joined by a swath, or by lying within the buffer of each other."""
        count = len(self.geometry)
        is_present = self.present[self.swaths[0]]
        cells, swaths = self.swaths[:, is_present]
        both = self.present[self.near.first] & self.present[self.near.second]
        ends = np.r_[cells, self.near.first[both]], np.r_[count + swaths, self.near.second[both]]
        nodes = count + swaths.max(initial=0) + 1
        links = coo_array((np.ones(len(ends[0]), bool), ends), shape=(nodes, nodes))
        _, groups = connected_components(links, directed=False)
        return groups[:count]

    def _divide(self, start: np.ndarray, fractions: SplitFractions) -> Division | None:
        places = self._whole(start, fractions)
        if places is not None:
            return Division(places)
        places = self._whole(start, {TEST: fractions[TEST]}) if TEST in fractions else None
        division = None if places is None else self.cut_blocks(places, {VAL: fractions[VAL]})
        return division or self.cut_blocks(start, fractions)

    def _whole(self, start: np.ndarray, fractions: SplitFractions) -> np.ndarray | None:
        pool = np.flatnonzero(self.present & (start == TRAIN))
        distinct, groups = np.unique(self.components[pool], return_inverse=True)
        if len(distinct) <= len(fractions):
            return None
        return self._search(start, pool, fractions, lambda _: groups, self.near, useful=True)

    def _search(
        self,
        start: np.ndarray,
        pool: np.ndarray,
        fractions: SplitFractions,
        grouping: Callable[[np.random.Generator], np.ndarray],
        near: Neighbours,
        *,
        useful: bool = False,
    ) -> np.ndarray | None:
        """Keep the best of many seeded deals of groups of cells, and improve it by moving one group at a time."""
        rng = np.random.default_rng(self.seed)
        both = self.present[near.first] & self.present[near.second]
        first, second = near.first[both], near.second[both]
        best = None
        best_deal = None
        min_cost = np.inf
        work = max(len(start), len(first) / 20)  # a wide buffer makes each try dear
        tries = int(np.clip(2e6 / work, 20, min(40 * len(pool), 300 if useful else 2000)))
        for attempt in range(tries):
            groups = grouping(rng)
            if best_deal is None or attempt < tries / 2:
                deal = _deal(np.bincount(groups, self._counted[pool]), fractions, rng)[groups]
            else:
                deal = np.where(groups == rng.choice(groups), rng.choice([TRAIN, *fractions]), best_deal)
            places = np.where(self.present, start, UNUSED)
            places[pool] = deal
            one, other = places[first], places[second]
            places[first[one < other]] = places[second[other < one]] = UNUSED
            cost = self._cost(places, start, fractions)
            if cost < min_cost and (not useful or self._is_useful(places, fractions)):
                best = places
                best_deal = deal
                min_cost = cost
        return best

    @cached_property
    def _counted(self) -> np.ndarray:
        return self.present & self.classes.any(axis=1)

    def _sizes(self, places: np.ndarray, fractions: SplitFractions) -> np.ndarray:
        counts = np.bincount(places - UNUSED, weights=self._counted, minlength=DISTANT - UNUSED + 1)
        return counts[np.array([TRAIN, *fractions]) - UNUSED]

    def _kept(self, places: np.ndarray, start: np.ndarray) -> float:
        kept = self._counted[places != UNUSED].sum()
        offered = self._counted[start != UNUSED].sum()
        return float(kept / offered)

    def _affords_buffer(self, places: np.ndarray, start: np.ndarray) -> bool:
        trained, offered = (self._counted[each == TRAIN].sum() for each in (places, start))
        return self._kept(places, start) >= _MIN_KEPT and trained >= _MIN_TRAINED * offered

    def _is_useful(self, places: np.ndarray, fractions: SplitFractions, of_target: float = 0) -> bool:
        sizes = self._sizes(places, fractions)
        minimums = [max(_MIN_FRACTIONS[split], of_target * fractions.get(split, 0)) for split in (TRAIN, *fractions)]
        return bool(sizes.all() and (sizes >= np.array(minimums) * sizes.sum()).all())

    def _cost(self, places: np.ndarray, start: np.ndarray, fractions: SplitFractions) -> float:
        """Add up sizes off their targets, cells lost to the buffer, unlike classes, and classes that a split lacks."""
        sizes = self._sizes(places, fractions)
        if not sizes.all():
            return np.inf
        targets = np.array([1 - sum(fractions.values()), *fractions.values()])
        amounts = (places == np.array([TRAIN, *fractions])[:, None]) @ self.classes
        mixes = amounts / amounts.sum(axis=1, keepdims=True)
        overall = (start == TRAIN) @ self.classes
        lacking = mixes < 0.1 * overall / overall.sum()
        size_error = np.abs(np.log(sizes / sizes.sum() / targets)).sum()
        lost = 1 - self._kept(places, start)
        imbalance = np.abs(mixes[1:] - mixes[0]).sum()
        absent = (lacking.sum() + 3 * lacking[0].sum()) / np.count_nonzero(overall)
        never_learned = mixes[1:, lacking[0]].sum()
        return float(0.3 * size_error + 2 * lost + 0.5 * imbalance + absent + 2 * never_learned)


def _deal(sizes: np.ndarray, fractions: SplitFractions, rng: np.random.Generator) -> np.ndarray:
    """Deal shuffled groups to each split in turn, at least one to each, until it has its fraction."""
    order = rng.permutation(len(sizes))
    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    places = np.full(len(sizes), TRAIN)
    taken = 0
    for split, fraction in fractions.items():
        goal = sizes[order[:taken]].sum() + fraction * sizes.sum()
        end = max(taken + 1, int(np.searchsorted(middles, goal)))
        places[order[taken:end]] = split
        taken = end
    return places
