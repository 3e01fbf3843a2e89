"""``inferdiff worker``: pinned environments for builds of engines that cannot be installed beside inferdiff."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from inferdiff import cache
from inferdiff.errors import UsageError

_PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")


@dataclass(frozen=True)
class Recipe:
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


RECIPES = {
    "ctranslate2-flash": Recipe("ctranslate2", pip=(("ctranslate2==4.3.1", "numpy<2", "setuptools<80"),)),
    # Without its own pins, which ask for a newer torch than it needs.
    "gptqmodel": Recipe(
        "gptqmodel",
        pip=(
            ("--no-deps", "gptqmodel==7.7.0", "accelerate", "torchao", "defuser", "tokenicer"),
            ("threadpoolctl", "device-smi", "pillow", "pypcre", "logbar", "ninja", "datasets"),
        ),
        inherits=True,
    ),
    "autogptq": Recipe(
        "auto_gptq",
        pip=(
            ("transformers==4.44.2", "numpy<2", "datasets<3", "pyarrow<18", "pandas<3", "gekko", "rouge"),
            ("--no-deps", "auto-gptq==0.7.1", "peft==0.9.0", "accelerate==0.27.2"),
        ),
        inherits=True,
    ),
    "llamacpp": Recipe("llama_cpp", conda=("python=3.11", "llama-cpp-python=0.3.16", "llama.cpp=*=cpu*")),
}


def existing(name: str) -> Path | None:
    """The interpreter of an environment that has been set up."""
    if name not in RECIPES or not cache.is_ready(entry := _entry(name, RECIPES[name])):
        return None
    return cache.place(entry) / "env/bin/python"


def set_up(name: str, recipe: Recipe | None = None) -> Path:
    """Returns the interpreter. Does nothing if the environment is there."""
    chosen = recipe or RECIPES[name]
    borrowed = _with_requirements(chosen.borrows)

    def make(folder: Path) -> None:
        print(f"inferdiff: setting up {name} in {folder}", file=sys.stderr, flush=True)
        prefix, python = folder / "env", folder / "env/bin/python"
        if chosen.conda:
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if conda is None:
                raise UsageError(f"{name} comes from conda-forge, and needs micromamba, mamba or conda on the PATH.")
            _run(
                name,
                conda,
                "create",
                "-y",
                "-q",
                "-p",
                prefix,
                "--override-channels",
                "-c",
                "conda-forge",
                *chosen.conda,
            )
        else:
            _run(name, sys.executable, "-m", "venv", *["--without-pip"] * ("pip" in borrowed), prefix)
        if chosen.inherits:
            (next(prefix.glob("lib/*/site-packages")) / "inherited.pth").write_text("\n".join(_site_packages()))
        if borrowed:
            _link(borrowed.values(), folder / "borrowed", prefix)
        for arguments in chosen.pip:
            _run(name, python, *_PIP_INSTALL, *arguments)
        if chosen.check:
            _run(name, python, "-c", f"import {chosen.check}")

    return cache.entry(_entry(name, chosen), make) / "env/bin/python"


def _entry(name: str, recipe: Recipe) -> str:
    # An environment holds its own path, in its scripts and its links, so one that has moved is of no use.
    place = str(cache.place(f"workers/{name}"))
    decisive = place, recipe.pip, recipe.conda, sys.version_info[:2], recipe.inherits and _site_packages()
    borrowed = [(name, each.version, each.locate_file("")) for name, each in _with_requirements(recipe.borrows).items()]
    return f"workers/{name}-{cache.fingerprint(repr((*decisive, *sorted(borrowed))), [])[:8]}"


def _with_requirements(packages: Iterable[str]) -> dict[str, metadata.Distribution]:
    """Those of the packages that are installed beside inferdiff, and all that they require."""
    found: dict[str, metadata.Distribution] = {}
    waiting = list(packages)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found and (installed := next(iter(metadata.distributions(name=name)), None)):
            found[name] = installed
            required = map(Requirement, installed.requires or ())
            waiting += [each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def _link(packages: Iterable[metadata.Distribution], links: Path, prefix: Path) -> None:
    """``links`` must lie outside the environment, or pip would uninstall the user's own packages through them."""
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
    if run.returncode:
        raise UsageError(f"Cannot set up {name}:\n" + "\n".join(run.stdout.strip().splitlines()[-8:]))
