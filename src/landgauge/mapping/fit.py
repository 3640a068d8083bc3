"""Whether imagery is what a model was trained on, and the grid on which the model should see it."""

from landgauge.errors import LandgaugeError
from landgauge.mapping.frames import require_frames
from landgauge.models.description import Description
from landgauge.raster.grid import Grid
from landgauge.sensors.composite import Imagery, scenes_of
from landgauge.sensors.sampling import require_like_training

_SAME_SIZE = 1.1
_MAX_COARSER, _MAX_FINER = 1.6, 20.0


def require_fit(imagery: Imagery, description: Description, model: object) -> None:
    inputs = description.inputs
    imagery.require(inputs.bands, f"the model {model}")
    if not imagery.unit.matches(inputs.unit):
        if inputs.unit.is_reflectance and not imagery.unit.is_reflectance:
            remedy = "Give the --scale (and --offset) that turn its numbers into reflectance"
        else:
            remedy = "Use imagery like the training imagery, with the same --scale or none"
        raise LandgaugeError(
            f"{imagery} is {imagery.unit}, but the model {model} was trained on {inputs.unit} values. "
            f"{remedy}, or train a model on this kind of imagery."
        )
    scenes = scenes_of(imagery)
    if encoding := description.architecture.encoding:
        require_frames(imagery, encoding, model)
    require_like_training(scenes, inputs.bands, inputs.mean, inputs.deviation, inputs.unit, model)
    if encoding:
        sensing = encoding.sensing
        names = [band.name for band in sensing.bands]
        require_like_training(scenes, names, sensing.mean, sensing.deviation, sensing.unit, model)
    size = imagery.grid.pixel_side_m
    if not 1 / _MAX_FINER <= size / inputs.pixel_size_m <= _MAX_COARSER:
        raise LandgaugeError(
            f"{imagery} has {size:.3g} m pixels, but the model {model} was trained on {inputs.pixel_size_m:.3g} m and "
            f"takes {inputs.pixel_size_m / _MAX_FINER:.2g} to {inputs.pixel_size_m * _MAX_COARSER:.3g} m. "
            "Train a model at this pixel size."
        )


def grid_at(grid: Grid, size_m: float) -> Grid:
    """The grid itself if its pixels are near this size on the ground, else a rescaled one."""
    factors = [size_m / side for side in grid.pixel_size_m]
    # Whole pixels average without blur, and a projection's scale keeps the factor from being exactly whole.
    across, down = (round(factor) if abs(round(factor) / factor - 1) < 0.02 else factor for factor in factors)
    return grid if max(across, down, 1 / across, 1 / down) <= _SAME_SIZE else grid.rescaled(across, down)
