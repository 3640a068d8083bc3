"""Grids, windows, resampling, the threaded block loop and the map writer."""

import os

import rasterio
from rasterio.env import PROJDataFinder, set_proj_data_search_path

# PostGIS and ArcGIS point these at a database of their own version, which a wheel's PROJ cannot read.
if os.environ.keys() & {"PROJ_DATA", "PROJ_LIB"} and (_own := PROJDataFinder().search_wheel()):
    with rasterio.Env():  # the first one reads the variables again
        set_proj_data_search_path(_own)
