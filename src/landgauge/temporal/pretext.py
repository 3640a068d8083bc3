"""How well an encoder does what it was pretrained to do, beside a guess that needs no model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from landgauge.archive.archive import evenly_spaced, true_colour
from landgauge.errors import LandgaugeError
from landgauge.models.temporal_networks import Forecaster, MaskedModel
from landgauge.outputs import atomic
from landgauge.raster.grid import Window
from landgauge.temporal.datasets import CONTEXT_FRAMES, BatchSampler, PatchCache, SequenceBatches
from landgauge.training import distributed

_DRAWN = 4


class _Case(NamedTuple):
    """Normalised (band, row, column)."""

    shown: Tensor
    guess: Tensor
    predicted: Tensor
    truth: Tensor
    scored: Tensor


@dataclass
class Pretext:
    patches: PatchCache
    device: torch.device
    most: int | None = None
    """Cases, spread evenly; None for all."""
    _sequences: SequenceBatches | None = None

    def scores(self, network: nn.Module) -> dict[str, Any]:
        """Squared errors in normalised units. The guess is the visible mean spectrum, or the last frame."""
        sums = np.zeros(3)
        for case in self._cases(network, self.most, shared=True):
            errors = [((each - case.truth).square() * case.scored).sum() for each in (case.predicted, case.guess)]
            sums += torch.stack([*errors, case.scored.expand_as(case.truth).sum()]).tolist()
        model, guess, count = distributed.all_reduce_array(sums).tolist()
        if not count:
            raise LandgaugeError(f"No patch of {self.patches.archive} can be scored. Give ground with more dates.")
        return {"mse": model / count, "baseline_mse": guess / count, "ratio": model / guess if guess else None}

    def draw(self, network: nn.Module, path: Path) -> None:
        from matplotlib.figure import Figure

        assert isinstance(network, MaskedModel | Forecaster)
        archive, cases = self.patches.archive, list(self._cases(network, _DRAWN, shared=False))
        titles = ("Masked", "Rebuilt", "True") if isinstance(network, MaskedModel) else ("Last", "Predicted", "True")
        places = [band.wavelength_nm or number for number, band in enumerate(archive.description.bands, 1)]
        figure = Figure(figsize=(13, 2.7 * len(cases) + 0.3), layout="constrained")
        for axes, case in zip(
            figure.subplots(len(cases), 4, squeeze=False, width_ratios=(1, 1, 1, 2)), cases, strict=True
        ):
            parts = case.shown, case.predicted, case.truth
            shown, predicted, truth = (network.normaliser.undone(part).cpu().numpy() for part in parts)
            for panel, image, title in zip(axes, (shown, predicted, truth), titles, strict=False):
                panel.imshow(
                    true_colour(image, archive.colour_bands, np.hstack([shown, predicted, truth])),
                    interpolation="nearest",
                )
                panel.set(title=title, xticks=[], yticks=[])
            counts = case.scored.sum(0).cpu().numpy()
            candidates = np.argwhere(counts == counts.max())
            row, col = candidates[np.abs(candidates - len(counts) // 2).sum(1).argmin()]
            axes[2].plot(col, row, "r+")
            for image, title in ((truth, titles[2]), (predicted, titles[1])):
                axes[3].plot(places, image[:, row, col], ".", markersize=4, label=title)
            unit = "wavelength (nm)" if archive.description.bands[0].wavelength_nm else "band"
            axes[3].set(title="Spectrum at the cross", xlabel=unit, ylabel=archive.description.unit)
            axes[3].legend()
        with atomic(path) as scratch:
            figure.savefig(scratch, format="png", dpi=90)

    @torch.no_grad()
    def _cases(self, network: nn.Module, most: int | None, *, shared: bool) -> Iterator[_Case]:
        archive = self.patches.archive
        cases: Sequence[Any] = range(len(archive))
        if isinstance(network, Forecaster):
            cases = [rows[: end + 1] for rows in archive.sequences.values() for end in range(2, len(rows))]
        cases = [cases[at] for at in evenly_spaced(len(cases), most or len(cases))]
        for case in cases[distributed.shard()] if shared else cases:
            yield self._forecast(network, case) if isinstance(network, Forecaster) else self._masked(network, case)

    def _masked(self, network: Any, row: int) -> _Case:
        image = torch.from_numpy(self.patches.read(row))[None].to(self.device)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(row)  # every model meets the same masks
            rebuilt, hidden = (part[0] for part in network.reconstruct(image))
        truth, valid = network.normaliser(image[0])
        # Where bands are hidden too, the guess is still given all of them at the visible places.
        covered = hidden.all(0, keepdim=True)
        guess = (truth * (valid & ~covered)).sum((1, 2), keepdim=True) / (valid & ~covered).sum().clamp(min=1)
        return _Case(truth.masked_fill(covered | ~valid, torch.nan), guess, rebuilt.float(), truth, valid & hidden)

    def _forecast(self, network: Forecaster, rows: range) -> _Case:
        size = self.patches.archive.cells.size
        if self._sequences is None:
            self._sequences = SequenceBatches(self.patches, BatchSampler(0, 1, size, size), network.encode, self.device)
        batch = self._sequences.batch([(rows[:-1][-CONTEXT_FRAMES:], rows[-1], Window(0, 0, size, size))])
        truth, valid = network.normaliser(batch.truth)
        last, was_valid = network.normaliser(torch.from_numpy(self.patches.read(rows[-2]))[None].to(self.device))
        predicted = network(batch.tokens, batch.dates).float()
        if network.paper:  # it predicts each patch's pattern, and the last frame has to supply the brightness
            mean, deviation = patch_moments(last, was_valid, network.encoder.patch)
            predicted = predicted * deviation + mean
        return _Case(last[0], last[0], predicted[0], truth[0], (valid & was_valid)[0])


def patch_moments(image: Tensor, valid: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """At each pixel, the mean and deviation over the valid pixels and all bands of its patch."""
    layers = torch.cat([image.mean(1, keepdim=True), image.square().mean(1, keepdim=True), valid], 1)
    sums = functional.interpolate(functional.avg_pool2d(layers, patch), scale_factor=patch)
    mean, squares = (sums[:, :2] / sums[:, 2:].clamp(min=1e-6)).split(1, 1)
    return mean, ((squares - mean**2).clamp(min=0) + 1e-6).sqrt()
