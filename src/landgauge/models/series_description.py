"""Descriptions of the models that learn from an archive: pretrained encoders, and models of tasks."""

import datetime as dt
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat
from safetensors import safe_open

from landgauge.errors import LandgaugeError
from landgauge.models.description import FORMAT_VERSION, KINDS, model_kind, read_record
from landgauge.models.encoders.spec import EncoderSpec
from landgauge.models.records import FrameCount, Fusion, Record, Sensing

GROUND = "ground."
"""Starts the names of the tensors that list the cells and dates a model has seen."""


class _Trained(Record):
    format_version: int = FORMAT_VERSION
    preset: str
    sensing: Sensing
    encoder: EncoderSpec
    temporal: Fusion | None = None
    training: dict[str, Any] = Field(default={})
    validation: dict[str, Any] = Field(default={})

    @property
    def paper(self) -> bool:
        return self.preset == "paper"


class EncoderDescription(_Trained):
    kind: Literal["encoder"] = "encoder"


class TargetClass(Record):
    name: str
    code: int
    colour: tuple[int, int, int]


class Target(Record):
    name: str
    kind: Literal["segmentation", "multilabel", "change", "regression"]
    horizon: Literal["static", "short", "long", "change"]
    frames: FrameCount
    dated: bool = False
    classes: tuple[TargetClass, ...] = ()
    unit: str | None = None
    mean: float = 0.0
    deviation: PositiveFloat = 1.0


class Timing(Record):
    """The first and last frames of some training samples, and the day that the model was asked about."""

    first: dt.date
    last: dt.date
    target: dt.date


class TaskModelDescription(_Trained):
    kind: Literal["task"] = "task"
    target: Target
    timings: tuple[Timing, ...] = ()
    """One for each year of labels. It is empty if the imagery had no dates, and in the earliest models."""


def read_series_description(path: Path) -> EncoderDescription | TaskModelDescription:
    if (kind := model_kind(path)) == "calculator":
        raise LandgaugeError(f"{path} is {KINDS[kind]}. Give a model from `pretrain` or `train --task`.")
    return read_record(path, EncoderDescription) if kind == "encoder" else read_record(path, TaskModelDescription)


def read_ground(path: Path) -> dict[str, np.ndarray]:
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return {name.removeprefix(GROUND): file.get_tensor(name) for name in names if name.startswith(GROUND)}
