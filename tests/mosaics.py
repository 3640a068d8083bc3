"""VRTs as gdalbuildvrt writes them, with no unit on their band."""

import rasterio
from rasterio.crs import CRS

from tests.rasters import UTM


def write_vrt(path, tiles, crs=UTM, ratio=1):
    """Write a mosaic of equal tiles side by side, from the first one's corner. `ratio` multiplies their numbers."""
    with rasterio.open(tiles[0]) as first:
        height, width = first.shape
        transform = ",".join(map(str, first.transform.to_gdal()))
    size = f'yOff="0" xSize="{width}" ySize="{height}"'
    sources = "".join(
        f"<ComplexSource><SourceFilename>{tile}</SourceFilename><SourceBand>1</SourceBand>"
        f'<SrcRect xOff="0" {size}/><DstRect xOff="{place * width}" {size}/>'
        f"<ScaleRatio>{ratio}</ScaleRatio></ComplexSource>"
        for place, tile in enumerate(tiles)
    )
    path.write_text(
        f'<VRTDataset rasterXSize="{width * len(tiles)}" rasterYSize="{height}">'
        f"<SRS>{CRS.from_string(crs).to_wkt()}</SRS><GeoTransform>{transform}</GeoTransform>"
        f'<VRTRasterBand dataType="Float32" band="1">{sources}</VRTRasterBand></VRTDataset>'
    )
    return path
