"""Import the large libraries: quickly where they are installed, and with advice where they are not."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from inferdiff.core.errors import UsageError


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause Python's collector, which would walk the modules again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def explaining_what_is_missing() -> Iterator[None]:
    """Turn a failed import of a dependency into a ``UsageError`` that says how to get it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0].replace("_", "-")
        if package not in _dependencies():
            raise
        raise not_installed(package) from error


def not_installed(package: str) -> UsageError:
    return UsageError(
        f"This needs {package}, which is not installed. To get it, run `scripts/setup check` or `pip install .` "
        "in inferdiff's folder."
    )


def _dependencies() -> set[str]:
    """The packages that a whole installation has. `scripts/setup server` leaves some out."""
    from importlib import metadata  # late: they are slow to import

    from packaging.requirements import Requirement

    try:
        requirements = map(Requirement, metadata.requires("inferdiff") or ())
    except metadata.PackageNotFoundError:
        return set()
    return {requirement.name for requirement in requirements if requirement.marker is None}
