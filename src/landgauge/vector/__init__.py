"""Vector files in any CRS, and the pixels that their polygons cover: zones, masks and areas of interest."""
