"""Measurements of speed and accuracy. docs/results.md says what each gives."""
