"""List the releases of a package, and give each an environment of its own."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from inferdiff.core.errors import UsageError
from inferdiff.engines.registry import BUILT_IN
from inferdiff.worker import environments

_LISTING_SECONDS = 120


def package_name(text: str) -> str:
    try:
        return canonicalize_name(text.strip(), validate=True)
    except InvalidName as error:
        raise UsageError(f"{text!r} is not the name of a package.") from error


def version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        raise UsageError(f"{text!r} is not a version, such as 4.57.6.") from error


def requirement(text: str) -> Requirement:
    """Parse a package's name with bounds. pip would take anything else for an option, a file or an address."""
    try:
        parsed = Requirement(text)
        takes_any_text = any(bound.operator == "===" for bound in parsed.specifier)
        if parsed.specifier and not parsed.marker and not takes_any_text:
            return parsed
    except InvalidRequirement:
        pass
    raise UsageError(f"{text!r} is not a package with a version, such as 'numpy<2' or tokenizers==0.22.2.")


def packages_of(engine: str, suite: str) -> tuple[str, ...]:
    """What a suite needs in an engine's worker. The first is the likeliest home of a fault."""
    if engine not in BUILT_IN or not BUILT_IN[engine].packages:
        raise UsageError(
            f"inferdiff cannot install releases of the engine {engine!r}. Install one yourself, and try it with "
            "`inferdiff bisect --test --python EXE`."
        )
    packages = BUILT_IN[engine].packages
    return ("outlines", *packages) if suite == "constrained" else packages


def published(package: str) -> list[Version]:
    """The releases that pip would install here, from the indexes that it is configured with."""
    command = [sys.executable, "-P", "-m", "pip", "index", "versions", "--disable-pip-version-check", package]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_LISTING_SECONDS)
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_LISTING_SECONDS} s"
    else:
        if listed := re.search(r"^Available versions: (.+)$", run.stdout, re.MULTILINE):
            return sorted(Version(text) for text in listed[1].split(", ") if _is_version(text))
        cause = run.stderr.strip().rpartition("\n")[2]
    raise UsageError(f"pip lists no release of {package} ({cause}). --release names them yourself.")


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def install(package: str, release: Version, needed: Sequence[str], beside: Sequence[Requirement] = ()) -> Path:
    """The interpreter of a cached environment with this release. The rest of ``needed`` is inferdiff's own."""
    pinned = {package, *(canonicalize_name(pin.name) for pin in beside)}
    others = [name for name in needed if name not in pinned]
    # Compiling every module would take longer than the rest of the installation, and a worker imports few.
    arguments = ("--no-compile", f"{package}=={release}", *map(str, beside), *(f"{name}>=0" for name in others))
    recipe = environments.Recipe(None, pip=(arguments,), borrows=("pip", "numpy", *others))
    return environments.set_up(f"{package}-{release}", recipe)
