"""Options that several commands share, declared once so that they mean the same in each."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


Output = Annotated[Path, option("The file to write.", "FILE", "--output", "-o")]
Overwrite = Annotated[bool, option("Replace an existing output.", None, "--overwrite")]
Json = Annotated[bool, option("Print one JSON object and nothing else.", None, "--json")]

Bands = Annotated[str | None, option("Each band's name in file order, as in blue,green,red,nir.", "NAMES")]
Wavelengths = Annotated[Path | None, option("A list or table of each band's centre wavelength.", "FILE")]
Scale = Annotated[str | None, option("Reflectance = number x scale + offset. One, or one for each band.", "NUMBER")]
Offset = Annotated[str | None, option("Added after --scale.", "NUMBER")]
Date = Annotated[str | None, option("When the scene was taken, if it does not say.", "YYYY-MM-DD")]
Dates = Annotated[str | None, option("Use only the scenes of this period.", "FROM/TO")]
CloudBuffer = Annotated[float | None, option("Distance kept from clouds in a composite (default 60).", "METRES")]

Images = Annotated[list[Path] | None, option("A scene or a folder of scenes. May be repeated.", "PATH", "--image")]
Heights = Annotated[
    list[Path] | None,
    option("Canopy heights: a raster, GEDI L2A, points, or a folder. May be repeated.", "PATH", "--height"),
]
OpenCanopy = Annotated[Path | None, option("That data set, in place of --image and --height.", "DIR")]
Target = Annotated[
    list[str] | None, option("A variable of your own, in place of --height. May be repeated.", "NAME=RASTER")
]
HeightUnit = Annotated[
    str | None,
    option("m, dm, cm, mm, ft or us-ft, for heights that state no unit. It also admits tall forest.", "UNIT"),
]
HeightDate = Annotated[str | None, option("When the heights were measured.", "YYYY-MM-DD")]
HeightField = Annotated[
    str | None, option("The points' column of heights; for GEDI, rh0 to rh100 (default rh98).", "NAME")
]
Radius = Annotated[float | None, option("Of each point's footprint, in place of any that the file gives.", "METRES")]
Crs = Annotated[str | None, option("Of a table's x and y (default: that of the raster).", "EPSG:CODE", "--crs")]
MaxYears = Annotated[float | None, option("Longest gap allowed between image and heights (default 2).", "YEARS")]

AgbA = Annotated[float | None, option("Your own a, in biomass (t/ha) = a x height (m) ^ b.", "NUMBER")]
AgbB = Annotated[float | None, option("Your own b.", "NUMBER")]
CarbonFraction = Annotated[float | None, option("The share of biomass that is carbon (default 0.47).", "NUMBER")]

Classes = Annotated[str | None, option("Keep only these codes of --mask, as in 6,7.", "CODES")]

Scheduler = Annotated[str | None, option("Run on the Dask cluster of this scheduler.", "ADDRESS")]

Device = Annotated[str | None, option("cpu, cuda or cuda:N (default: a GPU if there is one).", "NAME")]
Precision = Annotated[str | None, option("float32, bfloat16 or float16 (default: the fastest here).", "NAME")]
Devices = Annotated[int | None, option("Processes on each machine, one for each GPU (default 1).", "N")]
Nodes = Annotated[int | None, option("Machines that run this same command (default 1).", "N")]

Task = Annotated[Path | None, option("A task from `task`, in place of --image and --height.", "TASK", "--task")]
TaskArchive = Annotated[Path | None, option("The task's imagery, if it has been moved.", "ARCHIVE", "--archive")]
Frames = Annotated[int | None, option("Dates in each sample (default: as the task or model says).", "T")]
Preset = Annotated[str | None, option("default, or paper for the method as published.", "NAME")]
Minutes = Annotated[
    float | None, option("Wall-clock budget (default 10 for height, 3 for a task, 5 to pretrain).", "N")
]
Steps = Annotated[int | None, option("Train for this many steps; repeatable under --seed.", "N")]
Epochs = Annotated[int | None, option("Train for this many passes over the data.", "N")]
Seed = Annotated[int | None, option("Seed of the weights and the batches (default 0).", "N")]
LearningRate = Annotated[float | None, option("Peak learning rate.", "NUMBER")]
BatchSize = Annotated[int | None, option("Samples in each step, over all devices.", "N")]
