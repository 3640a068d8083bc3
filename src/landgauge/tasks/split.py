"""MERGED: rewrite this docstring.

Dividing ground between splits: by whole groups of swaths where there are enough, or else by blocks.

A split for every sample: the plain three, the user's test ground, or a product's shifts in space and time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from landgauge.errors import LandgaugeError
from landgauge.tasks.cell_geometry import CellGeometry, Neighbours
from landgauge.tasks.definition import Separation
from landgauge.tasks.products import LabelProduct
from landgauge.vector.aoi import AreaOfInterest

UNUSED, TRAIN, VAL, TEST, DISTANT = range(-1, 4)
"""Of two cells that lie too close, the one with the lower number is left unused."""
Shares = Mapping[int, float]
_MIN_SHARES = {TRAIN: 0.25, VAL: 0.02, TEST: 0.05}  # below these, whole swaths make no useful split
_MIN_KEPT, _MIN_TRAINED = 0.6, 0.4  # of the cells; a site left with less gets a margin inside its cells instead
_TOLERABLE_COST = 0.2  # above that of a split made for these labels, for one that all tasks can share
BUFFER, OTHER_REGION, TOO_LATE = "buffer between splits", "outside the benchmark's regions", "after the training years"
_SHARES = {TEST: 0.2, VAL: 0.12}
_MARGIN = 1 / 8  # of a cell's side


@dataclass(frozen=True)
class Division:
    places: np.ndarray
    """Each cell's split."""
    cut: frozenset[int] = frozenset()
    """Splits made of blocks."""
    touching: bool = False
    shared: bool = False
    """Whether it depends on the archive and the seed alone."""


@dataclass(frozen=True)
class Splitter:
    ground: CellGeometry
    swaths: np.ndarray
    """Cells and the swaths that saw them, as two rows."""
    near: Neighbours
    margin_m: float | None
    """The gap to keep in a site too small for the buffer; None if the buffer must hold."""
    seed: int
    present: np.ndarray
    """Cells that have samples."""
    classes: np.ndarray
    """(cell, class) shares. A cell with none is placed, but does not count towards a split's size."""

    def divide(self, start: np.ndarray, shares: Shares) -> Division | None:
        """Draw splits from the cells that `start` gives to TRAIN. None if one would be empty.

        The division of the whole archive is the same for every task, and is taken unless it suits these labels badly.
        """
        if (own := self._divide(start, shares)) is None:
            return None
        everywhere = np.ones(len(self.ground), bool)
        common = replace(self, present=everywhere, classes=everywhere[:, None] * 1.0)._divide(start, shares)
        if common is None or common.touching > own.touching or not common.cut <= own.cut:
            return own
        excess = self._cost(common.places, start, shares) - self._cost(own.places, start, shares)
        # Whole swaths are not balanced by class, in the paper either.
        suits = excess <= _TOLERABLE_COST if common.cut else self._is_useful(common.places, shares, 0.4)
        if suits:
            return replace(common, shared=True)
        if TEST in shares and TEST not in common.cut and self._is_useful(common.places, {TEST: shares[TEST]}, 0.4):
            # The test ground matters most, and can still be that of the other tasks.
            return self._divide(np.where(common.places == TEST, TEST, start), {VAL: shares[VAL]}) or own
        return own

    def cut_blocks(self, start: np.ndarray, shares: Shares) -> Division | None:
        pool = np.flatnonzero(self.present & (start == TRAIN))
        if not len(pool):
            return None
        plane, side = self.ground.plane(pool), len(pool) ** 0.5
        plane -= plane.min(axis=0)

        def blocks(rng: np.random.Generator) -> np.ndarray:
            shape = rng.integers(np.clip(side / 4, 1, 8), np.clip(0.7 * side, 1, 16), 2, endpoint=True)
            cols, rows = ((plane + rng.integers(shape)) // shape).T
            return np.unique(cols * (rows.max() + 1) + rows, return_inverse=True)[1]

        places = self._search(start, pool, shares, blocks, self.near)
        if self.margin_m is None or (places is not None and self._affords_buffer(places, start)):
            return None if places is None else Division(places, frozenset(shares))
        overlapping = ~self.near.same_zone & (self.near.gap_m < self.margin_m)
        places = self._search(start, pool, shares, blocks, Neighbours(*(each[overlapping] for each in self.near)))
        return None if places is None else Division(places, frozenset(shares), touching=True)

    @cached_property
    def components(self) -> np.ndarray:
        """For each cell, its group: cells are joined by a swath, or by lying within the buffer of each other."""
        count = len(self.ground)
        is_present = self.present[self.swaths[0]]
        cells, swaths = self.swaths[:, is_present]
        both = self.present[self.near.first] & self.present[self.near.second]
        ends = np.r_[cells, self.near.first[both]], np.r_[count + swaths, self.near.second[both]]
        nodes = count + swaths.max(initial=0) + 1
        return connected_components(coo_array((np.ones(len(ends[0]), bool), ends), (nodes, nodes)), False)[1][:count]

    def _divide(self, start: np.ndarray, shares: Shares) -> Division | None:
        if (places := self._whole(start, shares)) is not None:
            return Division(places)
        places = self._whole(start, {TEST: shares[TEST]}) if TEST in shares else None
        division = None if places is None else self.cut_blocks(places, {VAL: shares[VAL]})
        return division or self.cut_blocks(start, shares)

    def _whole(self, start: np.ndarray, shares: Shares) -> np.ndarray | None:
        pool = np.flatnonzero(self.present & (start == TRAIN))
        distinct, groups = np.unique(self.components[pool], return_inverse=True)
        if len(distinct) <= len(shares):
            return None
        return self._search(start, pool, shares, lambda _: groups, self.near, useful=True)

    def _search(
        self,
        start: np.ndarray,
        pool: np.ndarray,
        shares: Shares,
        grouping: Callable[[np.random.Generator], np.ndarray],
        near: Neighbours,
        *,
        useful: bool = False,
    ) -> np.ndarray | None:
        """The best of many seeded deals of groups of cells, then improved by moving one group at a time."""
        rng = np.random.default_rng(self.seed)
        both = self.present[near.first] & self.present[near.second]
        first, second = near.first[both], near.second[both]
        best, best_deal, least = None, None, np.inf
        work = max(len(start), len(first) / 20)  # a wide buffer makes each try dear
        tries = int(np.clip(2e6 / work, 20, min(40 * len(pool), 300 if useful else 2000)))
        for attempt in range(tries):
            groups = grouping(rng)
            if best_deal is None or attempt < tries / 2:
                deal = _deal(np.bincount(groups, self._counted[pool]), shares, rng)[groups]
            else:
                deal = np.where(groups == rng.choice(groups), rng.choice([TRAIN, *shares]), best_deal)
            places = np.where(self.present, start, UNUSED)
            places[pool] = deal
            one, other = places[first], places[second]
            places[first[one < other]] = places[second[other < one]] = UNUSED
            if (cost := self._cost(places, start, shares)) < least and (not useful or self._is_useful(places, shares)):
                best, best_deal, least = places, deal, cost
        return best

    @cached_property
    def _counted(self) -> np.ndarray:
        return self.present & self.classes.any(axis=1)

    def _sizes(self, places: np.ndarray, shares: Shares) -> np.ndarray:
        return np.bincount(places - UNUSED, self._counted, DISTANT + 2)[np.array([TRAIN, *shares]) - UNUSED]

    def _kept(self, places: np.ndarray, start: np.ndarray) -> float:
        return float((self._counted & (places != UNUSED)).sum() / (self._counted & (start != UNUSED)).sum())

    def _affords_buffer(self, places: np.ndarray, start: np.ndarray) -> bool:
        trained, offered = (self._counted[each == TRAIN].sum() for each in (places, start))
        return self._kept(places, start) >= _MIN_KEPT and trained >= _MIN_TRAINED * offered

    def _is_useful(self, places: np.ndarray, shares: Shares, of_target: float = 0) -> bool:
        sizes = self._sizes(places, shares)
        least = [max(_MIN_SHARES[split], of_target * shares.get(split, 0)) for split in (TRAIN, *shares)]
        return bool(sizes.all() and (sizes >= np.array(least) * sizes.sum()).all())

    def _cost(self, places: np.ndarray, start: np.ndarray, shares: Shares) -> float:
        """Sizes off their targets, cells lost to the buffer, unlike class shares, and classes that a split lacks."""
        sizes = self._sizes(places, shares)
        if not sizes.all():
            return np.inf
        targets = np.array([1 - sum(shares.values()), *shares.values()])
        amounts = (places == np.array([TRAIN, *shares])[:, None]) @ self.classes
        mixes = amounts / amounts.sum(axis=1, keepdims=True)
        overall = (start == TRAIN) @ self.classes
        lacking = mixes < 0.1 * overall / overall.sum()
        return float(
            0.3 * np.abs(np.log(sizes / sizes.sum() / targets)).sum()
            + 2 * (1 - self._kept(places, start))
            + 0.5 * np.abs(mixes[1:] - mixes[0]).sum()
            + (lacking.sum() + 3 * lacking[0].sum()) / np.count_nonzero(overall)
            + 2 * mixes[1:, lacking[0]].sum()  # scored, but never learned
        )


def _deal(sizes: np.ndarray, shares: Shares, rng: np.random.Generator) -> np.ndarray:
    """Shuffled groups go to each split in turn, at least one to each, until it has its share."""
    order = rng.permutation(len(sizes))
    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    places, taken = np.full(len(sizes), TRAIN), 0
    for split, share in shares.items():
        end = max(taken + 1, int(np.searchsorted(middles, sizes[order[:taken]].sum() + share * sizes.sum())))
        places[order[taken:end]], taken = split, end
    return places


@dataclass(frozen=True)
class SplitSamples:
    """What splitting needs to know of each."""

    cells: np.ndarray
    years: np.ndarray
    regions: np.ndarray
    classes: np.ndarray
    """(sample, class) amounts."""


@dataclass(frozen=True)
class SplitSettings:
    seed: int = 0
    buffer_m: float | None = None
    """By default one cell."""
    test_area: AreaOfInterest | None = None
    product: LabelProduct | None = None
    has_pixels: bool = True


def assign_splits(
    ground: CellGeometry,
    swaths: np.ndarray,
    samples: SplitSamples,
    options: SplitSettings,
    source: object,
    notes: list[str],
) -> tuple[np.ndarray, Separation]:
    """Each sample's split, or else why it is dropped."""
    product, side = None if options.test_area else options.product, ground.cells.side_m
    late = samples.years > ((product and product.last_training_year) or np.inf)
    shifts_in_time = bool(late.any() and not late.all())
    if product and product.last_training_year and not shifts_in_time:
        notes.append(f"The temporal test sets need imagery both up to {product.last_training_year} and later.")
        late[:] = False
    classes = np.zeros((len(ground), samples.classes.shape[1]))
    np.add.at(classes, samples.cells[~late], samples.classes[~late])
    classes /= np.maximum(classes.sum(axis=1, keepdims=True), 1e-9)
    buffer_m = side if options.buffer_m is None else options.buffer_m
    margin = max(round(_MARGIN * ground.cells.size), 1)
    margin_m = margin * ground.cells.resolution if options.buffer_m is None else None
    present = np.bincount(samples.cells, minlength=len(ground)) > 0
    splitter = Splitter(ground, swaths, ground.neighbours(buffer_m), margin_m, options.seed, present, classes)

    start = np.full(len(ground), TRAIN)
    if options.test_area:
        _hold_out(start, options.test_area, splitter, source)
    elif product and product.training_regions:
        _hold_out_regions(start, samples, product, splitter, notes)
    division = splitter.divide(start, {VAL: _SHARES[VAL]} if options.test_area else _SHARES)
    if division is None:
        raise LandgaugeError(
            f"{source} has {(present & (start == TRAIN)).sum()} labelled cell(s)"
            f"{' outside --test-area' * bool(options.test_area)}, too few or too close together for train, val and "
            f"test. Ingest with a smaller --size, such as {max(ground.cells.size // 4, 1)}"
            f"{', or lower --buffer' * bool(options.buffer_m)}."
        )
    cut = set(division.cut)
    tested, others = (splitter.components[present & cells] for cells in (start == TEST, start < TEST))
    if np.isin(tested, others).any():
        cut.add(TEST)
        notes.append("--test-area cuts through swaths, so test shares scenes with the other splits, but no ground.")
    _explain(division, margin if options.has_pixels else 0, buffer_m, notes)
    if not division.shared and not options.test_area:
        notes.append(
            "The split was fitted to these labels, so another task of this archive may split it otherwise. "
            "Give both the same --test-area to share their test ground."
        )

    names = {TRAIN: ["train", TOO_LATE], VAL: ["val", TOO_LATE], TEST: ["test", "ood_temp_test"]}
    names |= {DISTANT: ["ood_test"] * 2, UNUSED: [BUFFER] * 2}
    if shifts_in_time and (finer := _with_nearby_test(splitter, division)):
        division, cut = finer, {DISTANT if split == TEST else split for split in cut} | {TEST}
        names[DISTANT] = ["ood_space_test", "ood_all_test"]
    splits = np.array([names[place] for place in sorted(names)])[division.places[samples.cells] - UNUSED, late * 1]
    if product and (start == DISTANT).any():
        splits = np.where(
            np.isin(samples.regions, product.training_regions + product.distant_regions), splits, OTHER_REGION
        )
    if shifts_in_time and (empty := sorted({"ood_temp_test", "ood_space_test", "ood_all_test"} - set(splits))):
        notes.append(f"There is no {' or '.join(empty)}: the archive has no imagery of that ground and time.")
    return splits, Separation(
        method="blocks" if TEST in division.cut and not shifts_in_time else "mixed" if cut else "components",
        buffer_m=0 if division.touching else buffer_m,
        cut=tuple(name for split in sorted(cut) for name in names[split] if name in splits and name != TOO_LATE),
        margin=margin if division.touching and options.has_pixels else 0,
        seed=options.seed,
    )


def _hold_out(start: np.ndarray, area: AreaOfInterest, splitter: Splitter, source: object) -> None:
    """Cells with their centre in the area are the test; others that reach into it are not trained on."""
    if area.crs is None and np.ptp(splitter.ground.epsgs):
        raise LandgaugeError(f"{source} spans several UTM zones, so {area.name} is ambiguous. Give it in degrees.")
    shapes = shapely.STRtree(area.shapes)
    start[splitter.ground.reached(shapes, area.crs)[0]] = UNUSED
    start[splitter.ground.reached(shapes, area.crs, inset=0.499)[0]] = TEST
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
    finer = replace(splitter, margin_m=None).cut_blocks(start, {TEST: _SHARES[TEST]})
    return None if division.touching or finer is None else finer


def _explain(division: Division, margin: int, buffer_m: float, notes: list[str]) -> None:
    if division.cut:
        which = "val and test are" if TEST in division.cut else "val is"
        gap = f"at least {buffer_m:g} m from the rest"
        if division.touching:
            gap = "touching the rest, since a buffer of one cell would take too much of so small a site"
            gap += f". {margin} pixels of label are left out along those edges" * bool(margin)
        notes.append(f"There are too few separate swaths to split by, so {which} made of spatial blocks, {gap}.")
