"""A split for every sample: the plain three, the user's test ground, or a product's shifts in space and time."""

from dataclasses import dataclass, replace

import numpy as np
import shapely

from landgauge.errors import LandgaugeError
from landgauge.tasks.description import Separation
from landgauge.tasks.ground import Ground
from landgauge.tasks.products import Product
from landgauge.tasks.splits import DISTANT, TEST, TRAIN, UNUSED, VAL, Division, Splitter
from landgauge.vector.aoi import Area

BUFFER, OTHER_REGION, TOO_LATE = "buffer between splits", "outside the benchmark's regions", "after the training years"
_SHARES = {TEST: 0.2, VAL: 0.12}
_MARGIN = 1 / 8  # of a cell's side


@dataclass(frozen=True)
class Samples:
    """What splitting needs to know of each."""

    cells: np.ndarray
    years: np.ndarray
    regions: np.ndarray
    classes: np.ndarray
    """(sample, class) amounts."""


@dataclass(frozen=True)
class SplitOptions:
    seed: int = 0
    buffer_m: float | None = None
    """By default one cell."""
    test_area: Area | None = None
    product: Product | None = None
    has_pixels: bool = True


def assign_splits(
    ground: Ground, swaths: np.ndarray, samples: Samples, options: SplitOptions, source: object, notes: list[str]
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


def _hold_out(start: np.ndarray, area: Area, splitter: Splitter, source: object) -> None:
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
    start: np.ndarray, samples: Samples, product: Product, splitter: Splitter, notes: list[str]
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
