"""Install, into a folder of their own, those wheels of a bundle that this host lacks or has in an unfit release."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from acceptance import Refusal


def host_version(name: str) -> str | None:
    """The installed release of a package. The host's own inferdiff does not count: it is not the one under test."""
    try:
        return None if name == "inferdiff" else metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def choose(folder: Path, wanted: Sequence[str], version_of: Callable[[str], str | None] = host_version) -> list[Path]:
    """The wheels that ``wanted`` needs here.

    A package of the host that fits is taken to have its own requirements. pip's resolver would check those too, and
    refuse the many images that hold another release of some library than their torch names.
    """
    carried = {str(parse_wheel_filename(wheel.name)[0]): wheel for wheel in folder.glob("*.whl")}
    chosen: dict[str, Path] = {}
    followed: set[tuple[str, str]] = set()
    unmet: list[str] = []
    waiting = list(map(Requirement, wanted))
    while waiting:
        need = waiting.pop(0)
        name = str(canonicalize_name(need.name))
        installed = version_of(name)
        if name not in chosen and installed and need.specifier.contains(installed, prereleases=True):
            continue
        if name not in carried or not need.specifier.contains(parse_wheel_filename(carried[name].name)[1], True):
            unmet.append(f"{name}{need.specifier}" + (f" (it has {installed})" if installed else ""))
            continue
        chosen[name] = carried[name]
        for extra in {"", *need.extras}:
            if (name, extra) not in followed:
                followed.add((name, extra))
                for requirement in _requirements(carried[name]):
                    if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                        waiting.append(requirement)
    if unmet:
        raise Refusal(
            f"{sys.executable} lacks {', '.join(dict.fromkeys(unmet))}, which the bundle does not carry. "
            "If another interpreter has torch, name it in PYTHON."
        )
    _require_fitting(sorted(chosen.values()))
    return sorted(chosen.values())


def install(wheels: Sequence[Path], target: Path) -> None:
    """Install into a plain folder, whatever pip's settings. A virtual environment may not find the host's torch."""
    command = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir", "install"]
    command += ["--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={target}", *map(str, wheels)]
    run = subprocess.run(
        command,
        env=os.environ | {"PIP_CONFIG_FILE": os.devnull},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # it takes seconds, and the archive of a stopped run needs what it installs
    )
    if run.returncode:
        raise Refusal("pip cannot install the bundle's wheels:\n" + "\n".join(run.stdout.strip().splitlines()[-8:]))


def _requirements(wheel: Path) -> list[Requirement]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            folder = next(path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info"))
            return list(map(Requirement, metadata.PathDistribution(folder).requires or ()))
    except (zipfile.BadZipFile, StopIteration) as error:
        raise Refusal(f"{wheel} is damaged. Unpack the bundle again.") from error


def _require_fitting(wheels: Sequence[Path]) -> None:
    supported = set(tags.sys_tags())
    for wheel in wheels:
        if supported.isdisjoint(parse_wheel_filename(wheel.name)[3]):
            python = "{}.{}".format(*sys.version_info)
            raise Refusal(
                f"{wheel.name} is not for Python {python} on {platform.system()} {platform.machine()}. "
                f"A bundle is for x86-64 Linux and one release of Python: scripts/bundle --python {python}"
            )
