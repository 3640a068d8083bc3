"""Variables and models over a whole scene."""
