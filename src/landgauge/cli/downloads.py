"""The commands for downloads."""
