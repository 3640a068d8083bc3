"""`load_model`: a trained model of any kind as a Python object, which predicts through the same mapper as `map`."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from affine import Affine
from rasterio import windows

from landgauge import objects, parsing
from landgauge.claims import guarded
from landgauge.errors import LandgaugeError
from landgauge.height.predict import predicted_variables
from landgauge.host import name_objects
from landgauge.mapping.map_scenes import LoadedNetwork, load_for_mapping, notes_on_values, open_inputs, open_mapper
from landgauge.models.spec import HeightModelSpec, read_spec
from landgauge.options.declaration import Topic, lazy_class, parameters
from landgauge.options.groups import Precision, SomeScenes
from landgauge.options.per_command import MapOptions
from landgauge.physics.variables import INDICES, VARIABLES, Unit
from landgauge.progress import log_notes
from landgauge.raster.arrays import ArrayFile, is_time, is_xarray
from landgauge.raster.file import reading
from landgauge.raster.geotiff import GeoTiffContainer, MapClass, Statistics
from landgauge.raster.grid import Grid, PixelWindow
from landgauge.sensors.plain import open_layers
from landgauge.sensors.scene import Scene, pixel_window

if TYPE_CHECKING:
    from torch import device as TorchDevice
    from torch.nn import Module
else:
    TorchDevice = lazy_class("torch", "device")
    Module = lazy_class("torch.nn", "Module")

_FEATURES = "features"
_OPTIONS_OF_PREDICT = {
    *(each.name for each in parameters(MapOptions) if each.option.topic in (Topic.SCENES, Topic.BIOMASS)),
    *("variables", "index", "target_date"),
}
# A plain array is placed in the Gulf of Guinea, where it is remote from any training area.
_NOWHERE_CRS = "EPSG:32631"
_NOWHERE = Affine.translation(500_000, 0)


def load_model(
    path: parsing.SomePath, device: str | TorchDevice | None = None, precision: Precision | None = None
) -> Model:
    """Load a model that `train` or `pretrain` wrote: a height model, the model of a task, or a pretrained encoder.

    The file holds every weight, so nothing is downloaded, and no pickle is read.

    Parameters
    ----------
    path : path
        The model's `.safetensors` file.
    device : str or torch.device, optional
        Where the model runs: `"cpu"`, `"cuda"` or `"cuda:N"`. The default is a GPU if there is one.
    precision : {"float32", "bfloat16", "float16"}, optional
        The arithmetic of `Model.predict`. The default is the fastest that the device has.

    Returns
    -------
    Model
        The model, with its description and its torch module.

    Raises
    ------
    LandgaugeError
        If the file is missing, damaged or not a model, or the device cannot be used.

    Examples
    --------
    >>> model = landgauge.load_model("model.safetensors")
    >>> height = model.predict("scene.tif")["height"]
    """
    return Model(path, device, precision)


class Model:
    """A trained model, with what it expects of imagery. `landgauge.load_model` makes one.

    Parameters
    ----------
    path : path
        The model's file.
    device : str or torch.device, optional
        Where the model runs.
    precision : {"float32", "bfloat16", "float16"}, optional
        The arithmetic of `predict`.

    Attributes
    ----------
    path : pathlib.Path
        The file that it was loaded from.
    description : pydantic.BaseModel
        Everything that the file records besides weights, such as `validation` and `training`. Its `model_dump()` is
        a dictionary.
    device : torch.device
        Where `module` was put, and where `predict` runs.
    module : torch.nn.Module
        The network, in evaluation mode and with the names of the file's tensors in its `state_dict()`. It can be
        trained, and `predict` uses its weights as they then are.

    Examples
    --------
    >>> model = landgauge.load_model("model.safetensors")
    >>> model
    <Model model.safetensors: height, 4 bands of reflectance at 10 m>
    >>> model.bands
    ('red', 'green', 'blue', 'nir')
    """

    def __init__(
        self, path: parsing.SomePath, device: str | TorchDevice | None = None, precision: Precision | None = None
    ) -> None:
        self.path = parsing.path(path).absolute()
        self.description = read_spec(self.path)
        self._options = MapOptions((), "", model=self.path, device=device, precision=precision)

        from landgauge.models.device import choose_device, within_device_memory  # only now, for a file that is a model

        notes: list[str] = []
        self.device = choose_device(self._options.device, notes)
        log_notes(notes)
        loaded = load_for_mapping(self.path)
        self._file_tags = loaded.file_tags
        with within_device_memory(self.device):
            self.module: Module = loaded.module.to(self.device)

    def __repr__(self) -> str:
        imagery = f"{len(self.bands)} bands of {self.unit} at {self.pixel_size_m:g} m"
        return f"<Model {self.path.name}: {self.kind}, {imagery}>"

    @property
    def kind(self) -> Literal["height", "task", "encoder"]:
        """What it is. Baselines and models with added variables are `"height"` too."""
        return "height" if self.description.kind == "calculator" else self.description.kind

    @property
    def bands(self) -> tuple[str, ...]:
        """The names of the bands that it reads, in the order in which `module` takes them."""
        if self.description.kind != "calculator":
            return tuple(band.name for band in self.description.sensing.bands)
        names = list(self.description.inputs.bands)
        encoding = self.description.architecture.encoding
        if encoding:
            names += [band.name for band in encoding.sensing.bands]
        return tuple(names)

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the arrays that `predict` gives for one scene. A height model's include the indices."""
        if self.description.kind == "encoder":
            return (_FEATURES,)
        if self.description.kind == "task":
            from landgauge.temporal.class_map import task_variables

            return tuple(variable.name for variable in task_variables(self.description.target))
        names = set(predicted_variables(self.description))
        names |= {index.name for index in INDICES if self.unit.is_reflectance or not index.needs_reflectance}
        built_in = [name for name in VARIABLES if name in names]
        return (*built_in, *(variable.name for variable in self.description.added))

    @property
    def classes(self) -> dict[int, str]:
        """The name of each of a task's classes, by its code. Other models have none."""
        if self.description.kind != "task":
            return {}
        return {each.code: each.name for each in self.description.target.classes}

    @property
    def unit(self) -> Unit:
        """The unit of the imagery that it was trained on, such as `"reflectance"`."""
        if self.description.kind == "calculator":
            return self.description.inputs.unit
        return self.description.sensing.unit

    @property
    def pixel_size_m(self) -> float:
        """The side of the pixels that it was trained on. Other imagery is resampled to that and back."""
        if self.description.kind == "calculator":
            return self.description.inputs.pixel_size_m
        return self.description.sensing.resolution

    def predict(
        self,
        scene: SomeScenes | np.ndarray,
        window: tuple[int, int, int, int] | windows.Window | None = None,
        **options: Any,
    ) -> dict[str, np.ndarray]:
        """Return what `landgauge.map` would write with this model, as arrays, after the same checks.

        Notes are logged as warnings. Several threads may predict with one model at once.

        Parameters
        ----------
        scene : Scene, path, xarray.DataArray, a list of them, or numpy.ndarray
            The imagery. A height model composites several scenes, a task's model chooses among their dates, and an
            encoder takes their median. A height model also takes a plain (band, row, column) array, in its own `unit`
            and `pixel_size_m`, with NaN for nodata and its order stated as `bands`. Such an array lies nowhere, so it
            gets the wide intervals of remote land.
        window : tuple of int or rasterio.windows.Window, optional
            The part to predict, as (row, column, height, width). The values are those of the whole map there.
        **options
            Any of `landgauge.map`'s `bands`, `wavelengths`, `scale`, `offset`, `date`, `dates`, `cloud_buffer`,
            `variables`, `index` and `target_date`, and its options of biomass and carbon.

        Returns
        -------
        dict of str to numpy.ndarray
            Each variable's float32 (row, column) on the scene's grid, with NaN at nodata. A task's `"class"` is a
            masked array of integer codes, which `classes` names. An encoder's `"features"` are (feature, row, column).

        Raises
        ------
        LandgaugeError
            If the imagery lacks the model's bands, or differs too much in unit, values or pixel size.

        Examples
        --------
        >>> maps = model.predict("scene.tif", window=(0, 0, 512, 512))
        >>> maps["height"].shape
        (512, 512)
        >>> maps = model.predict(array, bands="blue,green,red,nir")
        """
        for name in sorted(options.keys() - _OPTIONS_OF_PREDICT):
            raise TypeError(f"Model.predict() got an unexpected keyword argument {name!r}")
        part = None if window is None else pixel_window(window)
        scenes = self._place_array(scene, options.get("bands")) if isinstance(scene, np.ndarray) else scene
        # Objects are staged as files, as for `map`, except for the one date of an array that can be read in place.
        is_read_in_place = self.kind == "height" and _is_array_of_one_date(scenes)
        to_stage = options if is_read_in_place else {"scenes": scenes, **options}

        def run(staged: dict[str, Any]) -> dict[str, np.ndarray]:
            arguments = {"scenes": scenes, "device": str(self.device), **staged}
            return self._predict(replace(self._options, **arguments), part)

        return objects.call(run, to_stage)

    @guarded
    def _predict(self, options: MapOptions, window: PixelWindow | None) -> dict[str, np.ndarray]:
        with reading():
            inputs = open_inputs(options, self.description)
            grid = inputs.grid
            if window and not window.intersection(grid.window):
                raise LandgaugeError(
                    f"The window {tuple(window)} lies outside {inputs.imagery}, which has {grid.height} rows and "
                    f"{grid.width} columns. Give (row, column, height, width)."
                )
            # The mapper rewrites its network for speed, and `module` has to stay trainable.
            network = LoadedNetwork(copy.deepcopy(self.module), self._file_tags)
            with open_mapper(inputs, network, window=window) as mapper:
                values = mapper.read(window or grid.window)
            layers = {variable.name: layer for variable, layer in zip(mapper.outputs, values, strict=True)}
            if self.kind == "encoder":
                layers = {_FEATURES: values[0]}  # every feature has the same footprint
            statistics = {name: Statistics.of(layer) for name, layer in layers.items()}
            log_notes(map(name_objects, [*inputs.notes, *notes_on_values(inputs, statistics)]))
        if self.kind == "encoder":
            return {_FEATURES: values}
        if mapper.classes:
            return {name: _as_codes(positions, mapper.classes, grid) for name, positions in layers.items()}
        return layers

    def _place_array(self, values: np.ndarray, bands: parsing.SomeWords | None) -> Scene:
        """Return a plain array as a scene in the model's unit and pixel size."""
        import xarray

        if not isinstance(self.description, HeightModelSpec):
            raise LandgaugeError(
                f"{self.path.name} takes imagery that says where it lies. Give a path, a Scene or a DataArray."
            )
        if bands is None:
            raise LandgaugeError(
                "A plain array does not say which band is which. Pass --bands, as in --bands blue,green,red,nir."
            )
        count = len(parsing.words(bands))
        if values.ndim != 3 or len(values) != count or not values.size or values.dtype.kind not in "iuf":
            raise LandgaugeError(
                f"The array is {values.dtype} of shape {values.shape}, and --bands names {count}. "
                "Give numbers as (band, row, column), with a name for each band."
            )
        if isinstance(values, np.ma.MaskedArray):
            values = values.astype(np.float32).filled(np.nan)
        transform = _NOWHERE @ Affine.scale(self.pixel_size_m, -self.pixel_size_m)
        placed = xarray.DataArray(values, dims=("band", "y", "x"), attrs={"crs": _NOWHERE_CRS, "transform": transform})
        file = ArrayFile.of(placed, "the array")
        return replace(open_layers(file, Path(file.uri)), unit=self.unit, notes=())


def _is_array_of_one_date(data: Any) -> bool:
    if not is_xarray(data):
        return False
    return not any(size > 1 and is_time(data, str(dimension)) for dimension, size in data.sizes.items())


def _as_codes(positions: np.ndarray, classes: Sequence[MapClass], grid: Grid) -> np.ndarray:
    """Turn positions in a legend into the codes, integer type and nodata of a class map's file."""
    dtype = GeoTiffContainer(grid, [], {}, classes).dtype
    nodata = np.iinfo(dtype).max
    codes = np.array([*(each.code for each in classes), nodata], dtype)
    missing = np.isnan(positions)
    chosen = np.where(missing, -1, positions).astype(np.intp)
    return np.ma.MaskedArray(codes[chosen], missing, fill_value=nodata)
