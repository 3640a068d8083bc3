"""Networks and their files. Nothing here reads a raster."""
