"""``inferdiff doctor --json``: the releases and hardware that this interpreter sees, for a program to read."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.importing import uncollected

_VARIABLES = ("PYTEST_ADDOPTS", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def write_description(file: Path) -> None:
    """Describe the host in ``file``. Then import all that a run would, so that a broken package fails here."""
    with uncollected():
        from inferdiff.environment import environment

    description: dict[str, object] = {**environment(), "executable": sys.executable}
    description["variables"] = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
        description["nvidia-smi"] = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.strip()
    description["packages"] = _installed_packages()
    try:
        file.write_text(json.dumps(description, indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from error
    with uncollected():
        importlib.import_module("inferdiff.cli.sweep.child")


def _installed_packages() -> dict[str, str]:
    """Of two copies of a package, the earlier one on the path is the one that is imported."""
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        if package.name:
            versions.setdefault(package.name, package.version)
    return dict(sorted(versions.items()))
