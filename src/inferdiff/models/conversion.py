"""Convert a model for another engine, once: the result is kept in the cache."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from inferdiff import __version__, cache

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles


def derived(files: ModelFiles, kind: str, make: Callable[[Path], None], package: str = "torch") -> Path:
    """The folder that ``make`` fills. It is made again for other files, or another release of ``package``."""
    return cached(files.name, kind, package, contents(files.folder), make)


def contents(folder: Path) -> Iterable[Path]:
    """The files of a checkpoint that a conversion can depend on."""
    endings = (".json", ".safetensors", ".bin", ".txt", ".model", ".spm", ".jinja", ".py")
    return (path for path in folder.iterdir() if path.is_file() and path.suffix in endings)


def cached(name: str, kind: str, package: str, sources: Iterable[Path], make: Callable[[Path], None]) -> Path:
    """The cache's folder for one ``kind`` of conversion of these ``sources``. ``make`` fills it if it is missing."""
    recipe = f"{kind} {__version__} {metadata.version(package)} {metadata.version('transformers')}"
    label = re.sub(r"[^\w.-]+", "_", Path(name).name, flags=re.ASCII)[:60]
    return cache.entry(f"models/{label}-{kind}-{cache.fingerprint(recipe, sources)}", make)
