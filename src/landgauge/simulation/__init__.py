"""A simulated landscape, for the demo and the tests."""
