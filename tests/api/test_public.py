"""What `landgauge` exports, as `help`, a type checker and pickle see it."""

import ast
import enum
import inspect
import pickle
import re
import typing
from pathlib import Path

import numpy as np
import pytest

import landgauge
from landgauge import LandgaugeError
from landgauge.api.functions import COMMANDS
from tests.rasters import flat, write, write_scene
from tests.stored.samples import STORED, add_plots_and_parcels

RELEASED = (Path(__file__).parent / "released_signatures.txt").read_text().splitlines()


def is_result_type(value):
    return typing.is_typeddict(value) or typing.get_origin(value) is typing.Union


def public_callables():
    """Yield each exported function and class, and each public method that a class defines itself."""
    for name in landgauge.__all__:
        value = getattr(landgauge, name)
        if is_result_type(value):
            continue
        yield pytest.param(value, True, id=name)
        for attribute in vars(value) if inspect.isclass(value) else ():
            method = getattr(value, attribute, None)
            if not attribute.startswith("_") and (inspect.isfunction(method) or inspect.ismethod(method)):
                yield pytest.param(method, False, id=f"{name}.{attribute}")


def documented_names(docstring):
    """Return the names that head an entry, as in `red, nir : array`."""
    entries = re.findall(r"(?m)^(\*{0,2}\w+(?:, \w+)*)(?: :.*)?\n +\S", docstring)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize(("value", "is_exported"), list(public_callables()))
def test_it_documents_its_parameters_and_its_result(value, is_exported):
    docstring = inspect.cleandoc(value.__doc__ or "")
    assert docstring
    assert ">>> " in docstring or not is_exported
    if inspect.isclass(value) and issubclass(value, Exception | enum.Enum | dict):
        return
    names = {name for name in inspect.signature(value).parameters if name != "self" and not name.startswith("_")}
    assert names <= documented_names(docstring)
    hints = typing.get_type_hints(value.__init__ if inspect.isclass(value) else value)
    if not inspect.isclass(value) and hints["return"] is not type(None):
        assert re.search(r"(?m)^(Returns|Yields)\n-+$", docstring)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_behaves_as_a_plain_function(name):
    function = getattr(landgauge, name)
    assert pickle.loads(pickle.dumps(function)) is function
    assert "--" not in function.__doc__.replace("---", "").replace("\n--\n", "")
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'colour'"):
        function(colour="red")
    for example in re.findall(rf"(?m)^>>> \w+ = (landgauge\.{name}\(.*)", function.__doc__):
        call = ast.parse(example, mode="eval").body
        inspect.signature(function).bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


def test_a_type_error_says_what_is_wrong():
    with pytest.raises(TypeError, match="Did you mean 'height_unit'"):
        landgauge.map("a.tif", "b.tif", heightunit="m")
    with pytest.raises(TypeError, match=r"^map\(\) missing a required argument: 'output'"):
        landgauge.map("a.tif")


def test_choices_are_literal():
    hints = typing.get_type_hints(landgauge.train)
    assert hints["preset"] == typing.Literal["default", "paper"]
    assert 'preset : {"default", "paper"}' in landgauge.train.__doc__


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_signature_still_binds(line):
    namespace = {}
    exec(f"def {line}: pass", namespace)
    name = line.partition("(")[0]
    current = inspect.signature(getattr(landgauge, name)).parameters
    released = inspect.signature(namespace[name]).parameters
    for position, old in enumerate(released.values()):
        new = current[old.name]
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert (list(current).index(old.name), new.kind) == (position, old.kind)
        if old.default is not old.empty:
            assert new.default == old.default
    assert all(current[added].default is not inspect.Parameter.empty for added in current.keys() - released.keys())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": "10"}, "--steps is '10'. Give a whole number above 0"),
        ({"steps": True}, "--steps is True"),
        ({"minutes": float("nan")}, "--minutes is nan"),
        ({"seed": -1}, "--seed is -1. Give a whole number from 0 to 4294967295"),
        ({"carbon_fraction": 47}, "--carbon-fraction is 47. Give a number above 0, up to 1"),
        ({"bands": [1, 2, 3]}, r"--bands is \[1, 2, 3\]. Give a value of type str"),
        ({"overwrite": "no"}, "--overwrite is 'no'. Give a value of type bool"),
        ({"date": 2020}, "--date is 2020"),
        ({"preset": "best"}, "Choose from default, paper"),
        ({"output": None}, "--output is None"),
        ({"image": 3}, "--image is 3"),
    ],
)
def test_a_wrong_value_names_its_parameter(options, message):
    with pytest.raises(LandgaugeError, match=message):
        landgauge.train(**{"image": "a.tif", "height": "b.tif", "output": "c.safetensors", **options})


def test_numpy_values_and_none_are_taken(tmp_path):
    scene = write(tmp_path / "scene.tif", flat(1000, 1000, 1000, 4000))
    result = landgauge.map(
        tmp_path.glob(scene.name),
        tmp_path / "map.tif",
        bands=np.array(["blue", "green", "red", "nir"]),
        scale=np.float32(1e-4),
        cloud_buffer=None,
        overwrite=np.True_,
    )
    assert result["statistics"]["ndvi"]["mean"] == pytest.approx(0.6)


def assert_keys_match(value, kind):
    """Check the keys of a result, and of the typed dictionaries inside it."""
    arguments = typing.get_args(kind)
    if typing.is_typeddict(kind):
        assert kind.__required_keys__ <= value.keys() <= kind.__required_keys__ | kind.__optional_keys__, kind
        for key, inner in typing.get_type_hints(kind).items():
            if key in value:
                assert_keys_match(value[key], inner)
    elif typing.get_origin(kind) in (list, dict):
        for item in value.values() if isinstance(value, dict) else value:
            assert_keys_match(item, arguments[-1])


def test_results_have_the_keys_of_their_types(tmp_path):
    add_plots_and_parcels(tmp_path)
    carbon, fitted, task = tmp_path / "map.tif", tmp_path / "fit.json", tmp_path / "task"
    picture = {"picture": tmp_path / "overview.png", "overwrite": True}
    results = {
        "MapResult": landgauge.map(STORED / "scene.tif", carbon, height=STORED / "heights.tif"),
        "CalibrateResult": landgauge.calibrate(carbon, plots=tmp_path / "plots.csv", output=fitted),
        "PairsResult": landgauge.pairs(
            image=STORED / "scene.tif", height=STORED / "heights.tif", output=tmp_path / "p"
        ),
        "IngestResult": landgauge.ingest(
            write_scene(tmp_path / "2020-06-01.tif"), tmp_path / "a", size=8, resolution=5
        ),
        "TaskResult": landgauge.task(STORED / "archive", STORED / "cover_2004.tif", task, buffer=0),
        "AuditResult": landgauge.audit(task),
        "SceneInfo": landgauge.info(STORED / "scene.tif"),
        "ScenesInfo": landgauge.info(STORED / "scenes"),
        "MapInfo": landgauge.info(carbon),
        "AllometryInfo": landgauge.info(fitted),
        "HeightModelInfo": landgauge.info(STORED / "height.safetensors"),
        "TemporalModelInfo": landgauge.info(STORED / "cover.safetensors"),
        "ArchiveInfo": landgauge.info(STORED / "archive", **picture),
    }
    for name, result in results.items():
        assert_keys_match(result, getattr(landgauge, name))
    assert results["AllometryInfo"]["b"] == pytest.approx(1.3, abs=0.05)  # the plots were made with 5 x height ^ 1.3
