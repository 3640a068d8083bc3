"""The system's limit on open files."""

import errno
import os
import sys

from landgauge.errors import LandgaugeError

_AMPLE = 1 << 16


def open_file_limit() -> int:
    """Return how many files this process may have open at once."""
    if sys.platform == "win32":
        return _AMPLE
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _AMPLE if soft == resource.RLIM_INFINITY else soft


def is_out_of_files(error: BaseException | None) -> bool:
    """Tell whether the limit caused an error. GDAL and Arrow say so only in their messages."""
    if error is None:
        return False
    return os.strerror(errno.EMFILE) in str(error) or is_out_of_files(error.__cause__)


def out_of_files_error() -> LandgaugeError:
    return LandgaugeError(
        f"Too many open files: the system allows this process {open_file_limit()}. "
        "Raise the limit, as with `ulimit -n 1024`, and run again."
    )
