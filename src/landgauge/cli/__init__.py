"""The command line, which parses options, calls `api` and prints the result. Only it changes the whole process."""

import atexit
import gc
import io
import os
import signal
import sys

from landgauge.errors import LandgaugeError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_PROCESS_DEFAULTS = {
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's large tensors, which spares a page fault every 4 kB
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spin on the cores that blocks need
    "HF_HUB_VERBOSITY": "error",
    "PYDANTIC_DISABLE_PLUGINS": "__all__",  # looking for them reads the metadata of every installed package
}


def main() -> None:
    """Run the program, and turn each error that the user can fix into one line and an exit status of 1."""
    from landgauge.cli.app import app

    _set_up_process()
    try:
        app(prog_name="landgauge", windows_expand_args=False)  # it would take a[1].tif for a1.tif; see parsing
    except LandgaugeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        from landgauge.claims import is_out_of_files, out_of_files_error

        if is_out_of_files(error):
            sys.exit(f"Error: {out_of_files_error()}")
        sys.exit(f"Error: cannot use {error.filename or 'a file'}: {error.strerror or error}. Check the path.")
    except MemoryError:
        sys.exit("Error: out of memory. Close other programs, or work on a smaller area or fewer scenes at a time.")


def _set_up_process() -> None:
    """Make the choices that a library must leave to its host."""
    LandgaugeError.shows_flags = True
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a class's name may not fit the terminal's encoding
    for name, value in _PROCESS_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Loading torch makes a million objects that live to the end. Searching them for garbage costs over a second.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(_skip_last_collection)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes partial files


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would report its frozen objects as leaks
        gc.freeze()
