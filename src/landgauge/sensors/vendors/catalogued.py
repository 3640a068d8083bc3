"""The assets of a STAC item that are only for display."""

PICTURES = {"thumbnail", "overview", "visual"}
