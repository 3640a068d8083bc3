"""Reference measurements: height rasters, height points, field plots and GEDI."""
