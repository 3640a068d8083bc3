"""Simulated land for the demos and the tests, and the demos themselves."""
