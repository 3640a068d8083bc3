"""Archives: scenes cut into patches on a fixed grid of cells, with a catalog."""
