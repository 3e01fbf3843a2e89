"""Make a bundle: the files of a checkout, and the wheels that a GPU image may lack."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from acceptance import Refusal
from acceptance.manifest import PROJECT, REQUIREMENT, WHEELS, Manifest, git, state_of

FOLDER = "inferdiff-bundle"
LARGEST = 60_000_000

_FROM_THE_HOST = {"torch", "numpy", "pandas", "matplotlib", "pillow"}
"""Too large to carry. Everything else is carried, since images differ in what they hold."""
_NEEDS_TORCH = {"accelerate"}
"""Fetched without its requirements, of which inferdiff has all the others too."""
_GLIBC = range(28, 4, -1)
"""torch itself needs 2.28. pip takes each of these tags literally."""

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
    """An earlier bundle at ``out`` stays as it is unless this one is complete."""
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        packed = Path(scratch, out.name)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(bundle, bundle.name, filter=_without_owner)
        if (size := packed.stat().st_size) >= largest:
            files = sorted((each for each in bundle.rglob("*") if each.is_file()), key=lambda f: -f.stat().st_size)
            named = ", ".join(f"{each.relative_to(bundle)} ({each.stat().st_size / 1e6:.1f} MB)" for each in files[:3])
            raise Refusal(
                f"The bundle would have {size / 1e6:.1f} MB, and must stay under {largest / 1e6:g}. "
                f"Its largest files are {named}."
            )
        packed.replace(out)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _copy_files(checkout: Path, project: Path) -> None:
    """Those that git does not ignore, as they are now."""
    for name in git(checkout, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (checkout / name).is_file():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(checkout / name, project / name)


def _fetch_wheels(project: Path, pins: dict[str, str], python: str, wheels: Path) -> None:
    declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    extras = (each for extra in Requirement(REQUIREMENT).extras for each in declared["optional-dependencies"][extra])
    needs = {canonicalize_name(Requirement(each).name): each for each in (*declared["dependencies"], *extras)}
    platforms = ["manylinux2014", "manylinux2010", "manylinux1", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
    target = ["--only-binary=:all:", "--implementation=cp", f"--python-version={python}", f"--dest={wheels}"]
    target += [f"--platform={platform}_x86_64" for platform in platforms]
    for names, how in (
        (needs.keys() - _FROM_THE_HOST - _NEEDS_TORCH, []),
        (needs.keys() & _NEEDS_TORCH, ["--no-deps"]),
    ):
        wanted = [each for name in sorted(names) for each in (needs[name], pins.get(name)) if each]
        _pip(f"fetch the wheels for Python {python}", "download", *target, *how, *wanted)
    for wheel in list(wheels.iterdir()):
        if parse_wheel_filename(wheel.name)[0] in _FROM_THE_HOST:
            wheel.unlink()
    _pip("build inferdiff's own wheel", "wheel", "--no-deps", f"--wheel-dir={wheels}", str(project))


def _pip(purpose: str, *arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if run.returncode:
        raise Refusal(f"pip cannot {purpose}:\n" + "\n".join(run.stdout.strip().splitlines()[-8:]))
