"""``inferdiff worker``: pinned environments for builds of engines that cannot be installed beside inferdiff."""

from __future__ import annotations

import itertools
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from inferdiff import cache
from inferdiff.core.errors import UsageError

_PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")


@dataclass(frozen=True)
class Recipe:
    """How to set up one pinned environment."""

    check: str | None
    """A module that must import once it is set up."""
    pip: tuple[tuple[str, ...], ...] = ()
    """The arguments of each ``pip install``, in a new virtual environment."""
    conda: tuple[str, ...] = ()
    """Packages from conda-forge."""
    inherits: bool = False
    """Whether the packages beside inferdiff, such as torch, stand in for those that it does not install itself."""
    borrows: tuple[str, ...] = ()
    """Inherit only these packages and what they require. An old release can break on a new optional package."""
    with_gpu: tuple[str, ...] = ()
    """Further packages for pip, on a machine that has an NVIDIA GPU."""
    last_python: tuple[int, int] | None = None
    """The newest Python for which its first package has a wheel."""
    needs_gpu: bool = False
    build: Path | None = None
    """A script that the new interpreter runs last."""
    build_arguments: tuple[str, ...] = ()
    program: str = "python"
    on_a_gpu: Recipe | None = None
    """What takes its place on a machine that has an NVIDIA GPU."""


def existing(name: str, recipe: Recipe) -> Path | None:
    """The interpreter of an environment that has been set up."""
    entry = _entry(name, _for_this_machine(recipe))
    return cache.place(entry) / "env/bin" / recipe.program if cache.is_ready(entry) else None


def obstacle(chosen: Recipe) -> str | None:
    """Why an environment cannot be set up on this machine, as far as that is known without trying."""
    if chosen.last_python and sys.version_info[:2] > chosen.last_python:
        running = "{}.{}".format(*sys.version_info)
        last = "{}.{}".format(*chosen.last_python)
        packages = shlex.join(itertools.chain(*_for_this_machine(chosen).pip))
        return (
            f"{chosen.pip[0][0]} has no wheel for Python {running}. Run inferdiff under Python {last}, or name "
            f"with --python an interpreter of {last} in which you have run: pip install {packages}"
        )
    if chosen.needs_gpu and not _has_gpu():
        return "it is a build for CUDA, and `nvidia-smi -L` lists no GPU here."
    return None


def refused_by_the_loader(error: str) -> str | None:
    """Why a package that is installed does not import, if this error tells."""
    if "cannot enable executable stack" not in error:
        return None
    return (
        "its library asks for an executable stack, which glibc refuses from 2.41 on "
        f"(this system has {' '.join(platform.libc_ver())}). Use a system or a container with glibc 2.40 or older."
    )


def set_up(name: str, recipe: Recipe) -> Path:
    """Set up an environment unless it is there, and return its interpreter."""
    chosen = _for_this_machine(recipe)
    borrowed = _with_requirements(chosen.borrows)

    def make(folder: Path) -> None:
        if reason := obstacle(chosen):
            raise UsageError(f"Cannot set up {name}: {reason}")
        print(f"inferdiff: setting up {name} in {folder}", file=sys.stderr, flush=True)
        prefix = folder / "env"
        python = prefix / "bin/python"
        if chosen.conda:
            conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
            if conda is None:
                raise UsageError(f"{name} comes from conda-forge, and needs micromamba, mamba or conda on the PATH.")
            channels = ("--override-channels", "-c", "conda-forge")
            _run(name, conda, "create", "-y", "-q", "-p", prefix, *channels, *chosen.conda)
        elif "pip" in borrowed:
            _run(name, sys.executable, "-m", "venv", "--without-pip", prefix)
        else:
            _run(name, sys.executable, "-m", "venv", prefix)
        if chosen.inherits:
            (next(prefix.glob("lib/*/site-packages")) / "inherited.pth").write_text("\n".join(_site_packages()))
        if borrowed:
            _link(borrowed.values(), folder / "borrowed", prefix)
        for arguments in chosen.pip:
            _run(name, python, *_PIP_INSTALL, *arguments)
        if chosen.build:
            _run(name, python, "-I", chosen.build, *chosen.build_arguments)
        if chosen.inherits and any(prefix.glob("lib/*/site-packages/torch-*.dist-info")):
            raise UsageError(f"Cannot set up {name}: its packages bring a torch that would hide yours.")
        if chosen.check:
            _run(name, python, "-c", f"import {chosen.check}")

    return cache.entry(_entry(name, chosen), make) / "env/bin" / chosen.program


def _for_this_machine(recipe: Recipe) -> Recipe:
    if not (recipe.with_gpu or recipe.on_a_gpu) or not _has_gpu():
        return recipe
    return recipe.on_a_gpu or replace(recipe, pip=(*recipe.pip, recipe.with_gpu), with_gpu=())


def _has_gpu() -> bool:
    """Whether the driver lists a GPU. torch's answer would depend on its build, and on the run's share of GPUs."""
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).returncode == 0


def _entry(name: str, recipe: Recipe) -> str:
    """The environment's name in the cache, which changes with all that decides its content."""
    # An environment holds its own path, in its scripts and its links, so one that has moved is of no use.
    place = str(cache.place(f"workers/{name}"))
    decisive = place, recipe.pip, recipe.conda, sys.version_info[:2], recipe.inherits and _site_packages()
    packages = _with_requirements(recipe.borrows)
    borrowed = [(name, package.version, package.locate_file("")) for name, package in packages.items()]
    described = repr((*decisive, *recipe.build_arguments, *sorted(borrowed)))
    digest = cache.fingerprint(described, filter(None, [recipe.build]))
    return f"workers/{name}-{digest[:8]}"


def _with_requirements(packages: Iterable[str]) -> dict[str, metadata.Distribution]:
    """Those of the packages that are installed beside inferdiff, and all that they require."""
    installed: dict[str, metadata.Distribution] = {}
    waiting = list(packages)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in installed:
            continue
        package = next(iter(metadata.distributions(name=name)), None)
        if package is None:
            continue
        installed[name] = package
        for requirement in map(Requirement, package.requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                waiting.append(requirement.name)
    return installed


def _link(packages: Iterable[metadata.Distribution], links: Path, prefix: Path) -> None:
    """Make installed packages importable in the environment at ``prefix``, through links in the folder ``links``.

    That folder must lie outside the environment, or pip would uninstall the user's own packages through the links.
    """
    links.mkdir()
    for package in packages:
        for top in {file.parts[0] for file in package.files or ()} - {"..", "/", "__pycache__"}:
            if not (links / top).is_symlink():
                (links / top).symlink_to(str(package.locate_file(top)))
    (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(f"{links}\n")


def _site_packages() -> list[str]:
    return [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]


def _run(name: str, *command: str | Path) -> None:
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if run.returncode and (reason := refused_by_the_loader(run.stdout)):
        raise UsageError(f"Cannot set up {name}: {reason}")
    if run.returncode:
        raise UsageError(f"Cannot set up {name}:\n" + "\n".join(run.stdout.strip().splitlines()[-8:]))
