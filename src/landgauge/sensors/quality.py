"""Which pixels of a scene are missing, and which are cloud or its shadow: quality bands, polygons and fill codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from landgauge.errors import LandgaugeError
from landgauge.raster.file import RasterFile
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.raster.resample import resample

CLEAR = 0
MISSING = 1
CLOUD = 2

FILL_CODES = (65535, 32767, -10000, -28672, -999, -1, 6.5535, 3.2767, -0.1, -0.2)
"""Besides 0, the numbers that mean fill where every band has them. The fractions are fill that was scaled."""
COLLAR_CODES = (255, 1023, 4095, 9999, 16383)
"""Numbers that ground may also have in every band, so that they are fill only if they also cover a corner."""

type Scaling = tuple[float, float]
_UNSCALED = (1.0, 0.0)
# The scales and offsets of Landsat and Sentinel-2, which an export often applies to its quality bands too.
_SCALINGS = (_UNSCALED, (2.75e-5, -0.2), (1e-4, 0.0), (1e-4, -0.1), (2.75e-5, 0.0), (2e-5, -0.1))
_CODE_TOLERANCE = 0.02  # five times the rounding of a scaled 16-bit code in float32
_MIN_WHOLE_FRACTION = 0.25  # a median of an even number of dates lies between two codes
_MIN_COLLECTION2_CODE = 1 << 12


class QualityLayer(Protocol):
    """Anything that says which pixels of a scene cannot be used."""

    @property
    def files(self) -> Sequence[RasterFile]: ...

    def states(self, grid: Grid) -> np.ndarray:
        """Return `CLEAR`, `MISSING` or `CLOUD` for each pixel of `grid`."""


@dataclass(frozen=True)
class Flagged:
    """A test for stored numbers that equal one of `values`, or have one of `bits` set (0 is the lowest)."""

    values: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        flagged = np.zeros(numbers.shape, bool)
        for value in self.values:
            flagged |= numbers == value
        if self.bits:
            bit_mask = sum(1 << bit for bit in self.bits)
            whole = np.nan_to_num(numbers, posinf=0, neginf=0) if numbers.dtype.kind == "f" else numbers
            with np.errstate(invalid="ignore"):  # a float's nodata may not fit
                flagged |= (whole.astype(np.int32) & bit_mask) != 0
        return flagged


@dataclass(frozen=True)
class _CloudOfEitherCollection(Flagged):
    """The clouds of Landsat's `pixel_qa`. That is Collection 1's name, but people give it to `QA_PIXEL` too."""

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        shadow_or_cloud = Flagged(bits=(3, 5))
        return np.where(numbers >= _MIN_COLLECTION2_CODE, super().__call__(numbers), shadow_or_cloud(numbers))


MASK_BANDS: dict[str, tuple[Flagged, Flagged]] = {
    "scl": (Flagged((0, 1)), Flagged((3, 8, 9, 10))),
    "qa60": (Flagged(), Flagged(bits=(10, 11))),
    # The "clear" bit can be set on shadow, so the bits for dilated cloud, cirrus, cloud and shadow decide.
    "qa_pixel": (Flagged(bits=(0,)), Flagged(bits=(1, 2, 3, 4))),
    "pixel_qa": (Flagged(bits=(0,)), _CloudOfEitherCollection(bits=(1, 2, 3, 4))),
    "fmask": (Flagged((255,)), Flagged(bits=(1, 2, 3))),
    "msk_classi_opaque": (Flagged(), Flagged((1,))),
    "msk_classi_cirrus": (Flagged(), Flagged((1,))),
    "datamask": (Flagged((0,)), Flagged()),
    "alpha": (Flagged((0,)), Flagged()),
}
"""By a quality band's name, the numbers that mean missing and those that mean cloud or shadow."""


@dataclass(frozen=True)
class QualityBand:
    """A raster of classes or bit flags, on any grid. Pixels that it does not cover are missing."""

    file: RasterFile
    index: int = 1
    missing: Flagged = Flagged()
    cloud: Flagged = Flagged()
    scaling: Scaling | None = _UNSCALED
    """The scale and offset that were applied to the codes, or None if each window must show them."""

    @property
    def files(self) -> Sequence[RasterFile]:
        return (self.file,)

    def states(self, grid: Grid) -> np.ndarray:
        """Return `CLEAR`, `MISSING` or `CLOUD` for each pixel of `grid`."""
        states = resample(self._read, 1, self.file.grid, grid, "nearest")[0]
        np.copyto(states, MISSING, where=np.isnan(states))
        return states

    def find_scaling(self, numbers: np.ndarray) -> Scaling | None:
        """Return the scaling under which most of these stored numbers are codes, or None if all are 0 or fill."""
        numbers = numbers[np.isfinite(numbers) & (numbers > -1) & (numbers != 0)].astype(float)
        if not numbers.size:
            return None
        max_code = 65535 if self.cloud.bits else 255
        fractions = [np.mean(numbers == np.rint(numbers))]
        for scale, offset in _SCALINGS[1:]:
            codes = (numbers - offset) / scale
            whole = np.rint(codes)
            fractions.append(np.mean((abs(codes - whole) < _CODE_TOLERANCE) & (whole >= 0) & (whole <= max_code)))
        if max(fractions) < _MIN_WHOLE_FRACTION:
            raise LandgaugeError(
                f"Band {self.index} of {self.file} is named as a quality band, but holds fractions such as "
                f"{numbers[numbers != np.rint(numbers)][0]:.4g}, which cannot say where the clouds are. Export it "
                "without scaling or averaging it, or mask the clouds and leave it out."
            )
        return _SCALINGS[int(np.argmax(fractions))]

    def _read(self, window: PixelWindow) -> np.ndarray:
        codes = self.file.read([self.index], window)
        scaling = self.scaling or self.find_scaling(codes) or _UNSCALED
        if scaling != _UNSCALED:
            scale, offset = scaling
            with np.errstate(over="ignore"):  # a float's nodata may be huge
                codes = np.rint((codes - offset) / scale)
        states = np.zeros(codes.shape, np.float32)
        np.copyto(states, CLOUD, where=self.cloud(codes))
        np.copyto(states, MISSING, where=self.missing(codes))
        return states


@dataclass(frozen=True, eq=False)
class PolygonQuality:
    """A mask drawn as polygons, with one state inside them and another outside."""

    polygons: tuple[tuple[np.ndarray, ...], ...]
    """Each polygon is its rings of (point, x and y), the outer one first."""
    bounds: np.ndarray
    inside: int
    outside: int
    files: Sequence[RasterFile] = ()

    def states(self, grid: Grid) -> np.ndarray:
        """Return the state of each pixel of `grid`."""
        from rasterio.features import rasterize

        west, south, east, north = grid.bounds
        starts_before = (self.bounds[:, :2] <= (east, north)).all(axis=1)
        ends_after = (self.bounds[:, 2:] >= (west, south)).all(axis=1)
        shapes = [
            ({"type": "Polygon", "coordinates": [ring.tolist() for ring in self.polygons[index]]}, self.inside)
            for index in np.flatnonzero(starts_before & ends_after)
        ]
        states = np.full(grid.shape, self.outside, np.uint8)
        if shapes:
            rasterize(shapes, out=states, transform=grid.transform)
        return states


def dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    """Widen a mask by `radius` pixels on each side. The result loses that many pixels at each edge."""
    for _ in range(2):
        reach = 1
        while reach < 2 * radius + 1:
            step = min(reach, 2 * radius + 1 - reach)
            mask = mask[:-step] | mask[step:]
            reach += step
        mask = mask.T
    return mask
