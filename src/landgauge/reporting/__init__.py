"""Calibration, totals by zone, their uncertainty, and the report."""
