"""Datasets, objectives, the one training loop, and scores."""
