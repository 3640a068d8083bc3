"""Grids, windows, resampling, the threaded block loop and the map writer."""
