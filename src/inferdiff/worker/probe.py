"""Ask a worker which release of an engine it has."""

from __future__ import annotations

import contextlib
import importlib
from importlib import metadata

from inferdiff.core.errors import NotInstalled, first_line
from inferdiff.environment import environment


class Release:
    """Its ``info`` is the version of a module, which it imports to be sure that it works."""

    def __init__(self, module: str) -> None:
        try:
            self.info = str(getattr(importlib.import_module(module), "__version__", ""))
        except Exception as error:
            raise NotInstalled(first_line(error)) from error
        with contextlib.suppress(metadata.PackageNotFoundError):
            self.info = self.info or metadata.version(module)


class Installed:
    """Its ``info`` is the version of a package that is too slow to import for this."""

    def __init__(self, package: str) -> None:
        try:
            self.info = metadata.version(package)
        except metadata.PackageNotFoundError as error:
            raise NotInstalled(f"no package {package}") from error


class Environment:
    """Its ``info`` is the releases and hardware that the worker sees."""

    def __init__(self) -> None:
        self.info = environment()
