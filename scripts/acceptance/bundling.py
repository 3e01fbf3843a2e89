"""Make a bundle: the files of a checkout, and the wheels that a GPU image may lack."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from acceptance import Refusal
from acceptance.manifest import PROJECT, REQUIREMENT, WHEELS, Manifest, git, state_of

FOLDER = "inferdiff-bundle"
LARGEST = 60_000_000

_FROM_THE_HOST = {"torch", "numpy", "pandas", "matplotlib", "pillow"}
"""Packages that are too large to carry. Everything else is carried, since images differ in what they hold."""
_NEEDS_TORCH = {"accelerate"}
"""Packages that are fetched without their requirements. But for torch, inferdiff requires those too."""
_GLIBC = range(28, 4, -1)
"""The minor releases of glibc 2 whose wheels fit. torch itself needs 2.28, and pip takes each tag literally."""

_LAUNCHER = f"""#!/bin/sh
# Run the acceptance. PYTHON names the interpreter that has torch.
exec "${{PYTHON:-python3}}" "$(dirname "$0")/{PROJECT}/scripts/accept.py" "$@"
"""


def make(checkout: Path, out: Path, python: str) -> Manifest:
    pins = read_pins(checkout)
    manifest = Manifest(*state_of(checkout), python, pins["transformers"].partition("==")[2])
    with tempfile.TemporaryDirectory(prefix="inferdiff-") as scratch:
        bundle = Path(scratch, FOLDER)
        _copy_files(checkout, bundle / PROJECT)
        _fetch_wheels(bundle / PROJECT, pins, python, bundle / WHEELS)
        manifest.write(bundle)
        (bundle / "accept").write_text(_LAUNCHER)
        (bundle / "accept").chmod(0o755)
        pack(bundle, out)
    return manifest


def read_pins(checkout: Path) -> dict[str, str]:
    lines = (line.partition("#")[0].strip() for line in (checkout / "constraints.txt").read_text().splitlines())
    return {canonicalize_name(Requirement(line).name): line for line in lines if line}


def pack(bundle: Path, out: Path, largest: int = LARGEST) -> None:
    """Write the archive. An earlier bundle at ``out`` stays as it is unless this one is complete."""
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        packed = Path(scratch, out.name)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(bundle, bundle.name, filter=_without_owner)
        size = packed.stat().st_size
        if size >= largest:
            sizes = Counter({path: path.stat().st_size for path in bundle.rglob("*") if path.is_file()})
            named = ", ".join(f"{path.relative_to(bundle)} ({own / 1e6:.1f} MB)" for path, own in sizes.most_common(3))
            raise Refusal(
                f"The bundle would have {size / 1e6:.1f} MB, and must stay under {largest / 1e6:g}. "
                f"Its largest files are {named}."
            )
        packed.replace(out)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def _copy_files(checkout: Path, project: Path) -> None:
    """Copy the files that git does not ignore, with their uncommitted changes."""
    for name in git(checkout, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (checkout / name).is_file():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(checkout / name, project / name)


def _fetch_wheels(project: Path, pins: dict[str, str], python: str, wheels: Path) -> None:
    declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    requirements = list(declared["dependencies"])
    for extra in Requirement(REQUIREMENT).extras:
        requirements += declared["optional-dependencies"][extra]
    needs = {canonicalize_name(Requirement(requirement).name): requirement for requirement in requirements}
    platforms = ["manylinux2014", "manylinux2010", "manylinux1", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
    target = ["--only-binary=:all:", "--implementation=cp", f"--python-version={python}", f"--dest={wheels}"]
    target += [f"--platform={platform}_x86_64" for platform in platforms]
    for names, flags in (
        (needs.keys() - _FROM_THE_HOST - _NEEDS_TORCH, []),
        (needs.keys() & _NEEDS_TORCH, ["--no-deps"]),
    ):
        wanted = [needs[name] for name in sorted(names)] + [pins[name] for name in sorted(names) if name in pins]
        _pip(f"fetch the wheels for Python {python}", "download", *target, *flags, *wanted)
    for wheel in list(wheels.iterdir()):
        if parse_wheel_filename(wheel.name)[0] in _FROM_THE_HOST:
            wheel.unlink()
    _pip("build inferdiff's own wheel", "wheel", "--no-deps", f"--wheel-dir={wheels}", str(project))


def _pip(purpose: str, *arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if run.returncode:
        raise Refusal(f"pip cannot {purpose}:\n" + "\n".join(run.stdout.strip().splitlines()[-8:]))
