"""The commands for archives."""
