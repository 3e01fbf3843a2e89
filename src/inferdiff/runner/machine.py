"""What a worker's process does first, before it imports torch: take its share of the host, and describe that host.

execnet sends this file's source to the host, which may have another inferdiff or none. So it imports only Python's own.
"""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

SUITES_THERE = "<suites>"
"""Stands for the host's own folder of suites in pytest's arguments."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them. Asking torch would start CUDA, which then ignores that."""
    named = environment.get("CUDA_VISIBLE_DEVICES")
    if named is None:
        try:
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
        except (OSError, subprocess.SubprocessError):
            return []
    names = (name.strip() for name in named.split(","))
    return list(itertools.takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names))


def share(place: int, workers: int, gpus: Sequence[str], cores: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that give one of a host's workers its GPU and its threads."""
    variables = {"CUDA_VISIBLE_DEVICES": gpus[place % len(gpus)]} if gpus else {}
    if workers > 1 and "OMP_NUM_THREADS" not in environment:
        variables["OMP_NUM_THREADS"] = str(max(1, cores // workers))
    return variables


def suites_of(package: Path) -> Path:
    return (package if (package / "suites").is_dir() else package.parents[1]) / "suites"


def release_of(package: Path) -> str:
    """A hash of all that decides a verdict. It is the same for a checkout and for the wheel that is built from it."""
    suites = suites_of(package)
    fixtures = suites.with_name("fixtures")
    code = [path for path in package.rglob("*.py") if suites not in path.parents]
    digest = hashlib.sha256()
    for root, files in ((package, code), (suites, suites.glob("*.py")), (fixtures, fixtures.rglob("*.*"))):
        for path in sorted(files):
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def _set_up_worker(place: int, workers: int, takes_gpu: bool, folder: str | None, arguments: list[str] | None) -> Any:
    """Take this worker's share of the host.

    With ``arguments``, the host runs its own copy of the suites, and this returns what it lacks or what it has.
    """
    os.environ.update(share(place, workers, visible_gpus(os.environ) if takes_gpu else [], cores(), os.environ))
    if arguments is None:
        return None
    if folder and Path(folder).is_dir():
        os.chdir(folder)
    specs = {name: importlib.util.find_spec(name) for name in ("inferdiff", "xdist")}
    origins = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    if len(origins) < len(specs):
        return {"python": sys.executable, "lacks": "pytest-xdist" if "inferdiff" in origins else "inferdiff"}
    package = Path(origins["inferdiff"]).resolve().parent
    own = [argument.replace(SUITES_THERE, str(suites_of(package))) for argument in arguments]
    os.environ.update(PYTEST_ADDOPTS=shlex.join(own), PYTEST_PLUGINS="")
    return {"python": sys.executable, "package": str(package), "release": release_of(package)}


if __name__ == "__channelexec__":
    _channel = globals()["channel"]
    _channel.send(_set_up_worker(**_channel.receive()))
