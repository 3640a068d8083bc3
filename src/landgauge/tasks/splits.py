"""Dividing ground between splits: by whole groups of swaths where there are enough, or else by blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from landgauge.tasks.ground import Ground, Neighbours

UNUSED, TRAIN, VAL, TEST, DISTANT = range(-1, 4)
"""Of two cells that lie too close, the one with the lower number is left unused."""

Shares = Mapping[int, float]
_LEAST_SHARES = {TRAIN: 0.25, VAL: 0.02, TEST: 0.05}  # below these, whole swaths make no useful split
_LEAST_KEPT, _LEAST_TRAINED = 0.6, 0.4  # of the cells; a site left with less gets a margin inside its cells instead
_TOLERABLE_COST = 0.2  # above that of a split made for these labels, for one that all tasks can share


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
    ground: Ground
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
        return self._kept(places, start) >= _LEAST_KEPT and trained >= _LEAST_TRAINED * offered

    def _is_useful(self, places: np.ndarray, shares: Shares, of_target: float = 0) -> bool:
        sizes = self._sizes(places, shares)
        least = [max(_LEAST_SHARES[split], of_target * shares.get(split, 0)) for split in (TRAIN, *shares)]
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
