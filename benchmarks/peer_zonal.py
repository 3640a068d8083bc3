"""Plain sums of every band by a peer: exactextract|rasterstats MAP ZONES PROCESSES."""

import sys
from multiprocessing import Pool

import geopandas
import numpy as np
import rasterio

peer, source, zones, processes = sys.argv[1:]


def sums(part: geopandas.GeoDataFrame) -> None:
    with rasterio.open(source) as raster:
        if peer == "exactextract":
            from exactextract import exact_extract

            exact_extract(raster, part, "sum")
        else:
            from rasterstats import zonal_stats

            for band in raster.indexes:
                zonal_stats(part, source, band=band, stats="sum")


if __name__ == "__main__":
    parcels = geopandas.read_file(zones)
    with Pool(int(processes)) as pool:
        pool.map(sums, [parcels.iloc[rows] for rows in np.array_split(np.arange(len(parcels)), int(processes))])
