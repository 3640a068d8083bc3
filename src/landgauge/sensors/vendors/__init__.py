"""One module for each vendor, and the table that registers them."""

from typing import TYPE_CHECKING

from landgauge.sensors.scene import Scene
from landgauge.sensors.vendors import catalogued, dimap, enmap, hls, hyperion, landsat, naip, planetscope, sentinel2

if TYPE_CHECKING:
    from landgauge.sensors.stac import Item

READERS = (
    sentinel2.READER,
    landsat.READER,
    hls.READER,
    planetscope.READER,
    naip.READER,
    dimap.READER,
    hyperion.READER,
    enmap.READER,
)


def open_item(item: "Item") -> Scene:
    """A STAC item whose files no reader knows by name."""
    return sentinel2.open_item(item) if sentinel2.describes(item) else catalogued.open_item(item)
