"""Moved to the package itself."""

from landgauge.models.encoders import ENTRY_POINT_GROUP, build_encoder, encoder_names  # noqa: F401
