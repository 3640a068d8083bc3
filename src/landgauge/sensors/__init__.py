"""Imagery as vendors deliver it and as people export it, opened as scenes of physical values."""
