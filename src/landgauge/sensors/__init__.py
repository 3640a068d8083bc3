"""Products as vendors deliver them, opened as scenes of physical values."""
