"""Convert a model for another engine, once: the result is kept in the cache."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

from inferdiff import __version__, cache
from inferdiff.core.errors import NotInstalled, NotRun, first_line
from inferdiff.models.files import ModelFiles
from inferdiff.models.gguf.export import write_gguf


def to_gguf(files: ModelFiles, dtype: str) -> Path:
    def make(folder: Path) -> None:
        write_gguf(files.folder, folder / "model.gguf", dtype)

    return cached(files.name, f"gguf-{dtype}", "gguf", _contents(files), make) / "model.gguf"


def to_ctranslate2(files: ModelFiles, quantization: str | None = None) -> Path:
    """With CTranslate2's own converter, by default in the original's dtype: the engine can quantize as it loads."""
    try:
        from ctranslate2.converters import TransformersConverter
    except ImportError as error:
        raise NotInstalled(f"converting needs it beside inferdiff: {first_line(error)}") from error

    def make(folder: Path) -> None:
        try:
            TransformersConverter(str(files.folder)).convert(str(folder / "model"), quantization=quantization)
        except (MemoryError, OSError):
            raise
        except Exception as error:
            raise NotRun(
                f"CTranslate2's converter refuses this model: {first_line(error).split(' (supported')[0]}"
            ) from error

    return cached(files.name, f"ctranslate2-{quantization or 'whole'}", "ctranslate2", _contents(files), make) / "model"


def derived(files: ModelFiles, kind: str, make: Callable[[Path], None]) -> Path:
    return cached(files.name, kind, "torch", _contents(files), make)


def _contents(files: ModelFiles) -> Iterable[Path]:
    endings = (".json", ".safetensors", ".bin", ".txt", ".model", ".spm", ".jinja")
    return (path for path in files.folder.iterdir() if path.is_file() and path.suffix in endings)


def cached(name: str, kind: str, package: str, sources: Iterable[Path], make: Callable[[Path], None]) -> Path:
    recipe = f"{kind} {__version__} {metadata.version(package)} {metadata.version('transformers')}"
    label = re.sub(r"[^\w.-]+", "_", Path(name).name, flags=re.ASCII)[:60]
    return cache.entry(f"models/{label}-{kind}-{cache.fingerprint(recipe, sources)}", make)
