"""cuBLAS 12, which CTranslate2's wheels load by name at their first product on a GPU, and do not bring along."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from pathlib import Path

LIBRARY = "libcublas.so.12"
PACKAGE = "nvidia-cublas-cu12"
_FOLDER = "nvidia/cublas/lib"


@functools.cache
def load() -> str | None:
    """Load the system's library, or else that of NVIDIA's wheel. Returns why neither loads, if so.

    The engine's own request by name then gets the library that is already there. Its symbols stay local, so a torch
    with cuBLAS 13 in the same process keeps its own.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL(LIBRARY)
        return None
    install = f"{sys.executable} -m pip install"
    files = (Path(entry, _FOLDER, LIBRARY).absolute() for entry in sys.path)
    file = next(filter(Path.is_file, files), None)
    if file is None:
        return f"it is neither on the loader's path nor installed. Run: {install} {PACKAGE}"
    try:
        ctypes.CDLL(str(file))  # it finds libcublasLt beside itself
    except OSError as error:
        return f"it does not load ({error}). Run: {install} --force-reinstall {PACKAGE}"
    return None
