"""`landgauge audit`."""

from typing import Any

from landgauge import parsing
from landgauge.errors import LandgaugeError
from landgauge.tasks.audit import find_leaks
from landgauge.tasks.shares import class_shares, missing_classes
from landgauge.tasks.task import Task


def audit(task: parsing.SomePath) -> dict[str, Any]:
    """Check that a task's splits share no ground and that no forecast sees its future. `passed` gives the verdict."""
    opened = Task(task)
    if opened.description.origin == "spectralearth":
        raise LandgaugeError(f"{task} is not on the cell grid, so it has no footprints to audit. Use it as it is.")
    result = find_leaks(opened.description, opened.stored_table, task)
    missing = missing_classes(opened, class_shares(opened, result["notes"]))
    return {"path": str(task), **result, "missing_classes": missing}
