"""Vector files, in any CRS."""
