"""Maps: the `map` command (`map_scenes`), the `Model` that Python users load (`model`), and their one `mapper`."""
