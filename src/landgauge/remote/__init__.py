"""Clients of the USGS M2M and STAC services."""
