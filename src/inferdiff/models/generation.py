"""A checkpoint's generation settings: its end tokens, and the rest, which the checks set aside."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.facts import Fact
from inferdiff.models.json_files import read_config

FILE = "generation_config.json"
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_CHANGE_NO_TOKEN = ("_", "output_", "return_", "transformers_version", "use_cache", *_IDS)
"""How the names of settings start that do not change which tokens are generated."""
_HOW_IT_COMPUTES = {"cache_implementation", "cache_config", "compile_config", "disable_compile", "low_memory"}
_LONGEST_VALUE = 30


def require_readable(name: str, folder: Path) -> None:
    """Refuse damaged generation settings. transformers would take them for missing, and lose the end tokens."""
    stored = read_config(folder / FILE, name)
    for field in _IDS:
        if any(type(token) is not int for token in ids_in(stored.get(field))):
            raise UsageError(f"The {FILE} of {name} is broken: {field} is {_short(stored[field])}, not a token id.")
    try:
        GenerationConfig.from_dict(stored)
    except Exception as error:
        raise UsageError(f"The {FILE} of {name} is broken: transformers refuses it ({first_line(error)}).") from error


def ids_in(value: Any) -> list[Any]:
    """The ids in a field of special tokens, which holds none, one or a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def settings_in(folder: Path) -> dict[str, Any]:
    """A checkpoint's generation settings. Without their own file, transformers reads them from the config."""
    return dict(read_config(folder / _file_in(folder)))


def config_in(folder: Path) -> Any:
    """The ``generation_config`` that ``from_pretrained`` gives a checkpoint's model."""
    if (folder / FILE).is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_pretrained(folder, config_file_name="config.json", _from_model_config=True)


def _file_in(folder: Path) -> str:
    return FILE if (folder / FILE).is_file() else "config.json"


def _unusual(folder: Path) -> dict[str, Any]:
    """The settings that change what ``generate`` gives, without the special tokens."""
    known = vars(GenerationConfig())
    usual = GenerationConfig._get_default_generation_params()
    return {
        name: value
        for name, value in settings_in(folder).items()
        if name in known and not name.startswith(_CHANGE_NO_TOKEN) and value not in (None, [], usual.get(name))
    }


def set_aside(folder: Path) -> str | None:
    """The unusual settings in words, if there are any."""
    settings = [f"{name}={_short(value)}" for name, value in _unusual(folder).items()]
    return f"{_file_in(folder)}: {', '.join(settings)}" if settings else None


def compared(original: Path, candidate: Path) -> dict[str, tuple[Fact, Fact]]:
    """Each setting that either checkpoint gives to ``generate``, as both have it."""
    sides = [(folder, _unusual(folder)) for folder in (original, candidate)]
    names = sorted({name for _, settings in sides for name in settings} - _HOW_IT_COMPUTES)

    def fact(name: str, folder: Path, settings: dict[str, Any]) -> Fact:
        return Fact(settings.get(name, "not set"), f"{_file_in(folder)}: {name}")

    return {f"generation setting {name}": (fact(name, *sides[0]), fact(name, *sides[1])) for name in names}


def _short(value: Any) -> str:
    return textwrap.shorten(json.dumps(value), _LONGEST_VALUE, placeholder=" ...")
