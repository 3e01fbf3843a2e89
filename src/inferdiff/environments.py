"""``inferdiff worker``: pinned environments for builds of engines that cannot be installed beside inferdiff."""

from __future__ import annotations

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from inferdiff import cache
from inferdiff.errors import UsageError


@dataclass(frozen=True)
class Recipe:
    check: str
    """A module that must import once it is set up."""
    pip: tuple[tuple[str, ...], ...] = ()
    """The arguments of each ``pip install``, in a new virtual environment."""
    conda: tuple[str, ...] = ()
    """Packages from conda-forge."""
    inherits: bool = False
    """Whether the packages beside inferdiff, such as torch, stand in for those that it does not install itself."""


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
    return cache.root() / entry / "env/bin/python"


def set_up(name: str, recipe: Recipe | None = None) -> Path:
    """Returns the interpreter. Does nothing if the environment is there."""
    chosen = recipe or RECIPES[name]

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
            _run(name, sys.executable, "-m", "venv", prefix)
        if chosen.inherits:
            (next(prefix.glob("lib/*/site-packages")) / "inherited.pth").write_text("\n".join(_site_packages()))
        for arguments in chosen.pip:
            _run(name, python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments)
        _run(name, python, "-c", f"import {chosen.check}")

    return cache.entry(_entry(name, chosen), make) / "env/bin/python"


def _entry(name: str, recipe: Recipe) -> str:
    decisive = recipe.pip, recipe.conda, sys.version_info[:2], recipe.inherits and _site_packages()
    return f"workers/{name}-{cache.fingerprint(repr(decisive), [])[:8]}"


def _site_packages() -> list[str]:
    return [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]


def _run(name: str, *command: str | Path) -> None:
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if run.returncode:
        raise UsageError(f"Cannot set up {name}:\n" + "\n".join(run.stdout.strip().splitlines()[-8:]))
