"""Scenes cut onto a fixed grid of cells, with a catalog."""
