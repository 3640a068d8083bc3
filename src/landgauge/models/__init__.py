"""The networks, their descriptions and their files. Nothing here reads a raster."""
