"""Band centres from a user's list or table."""

from pathlib import Path


def read_wavelengths(path: Path) -> list[float]:
    return [float(line) for line in path.read_text().split()]
