"""Which files are labels."""

import re
from pathlib import Path

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.inputs import RASTER_SUFFIXES, VECTOR_SUFFIXES, find_files, is_vector
from landgauge.tasks.products import Product
from landgauge.tasks.sources import named


def find_labels(labels: parsing.SomePaths, product: Product | None) -> list[Path]:
    """List the label files. A folder stands for the rasters in it, or failing those for its vector files."""
    files = find_files(labels, (RASTER_SUFFIXES, VECTOR_SUFFIXES, (".zip",)), "label raster or vector file")
    if not files:
        raise LandgaugeError("--labels names no file. Give label rasters or polygons.")
    if product and product.other_layers:
        wanted = [path for path in files if not re.search(product.other_layers, path.name, re.I)]
        if not wanted:
            raise LandgaugeError(
                f"{named(files)} is another layer of {product.name}, not its labels. Give the layer of "
                f"{'loss years' if product.event_epoch else 'classes'}."
            )
        files = wanted
    if len({is_vector(path) for path in files}) > 1:
        raise LandgaugeError(f"{named(files)}: --labels mixes rasters and polygons. Give one or the other.")
    return files
