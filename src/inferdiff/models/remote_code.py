"""A checkpoint may name Python classes of its own. They run only where the user has said so."""

from __future__ import annotations

import os
from pathlib import Path

from inferdiff.models.json_files import read_config

_OF_THE_MODEL = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel", "AutoConfig")
_OF_THE_TOKENIZER = "AutoTokenizer"
_OWN_GENERATE = "custom_generate/generate.py"
_VARIABLE = "_INFERDIFF_TRUSTS"


def trust(trusted: bool) -> None:
    """Set whether remote code may run, in this process and in the workers that it starts."""
    os.environ[_VARIABLE] = "1" if trusted else ""


def is_trusted() -> bool:
    return bool(os.environ.get(_VARIABLE))


def ignored_code(name: str, folder: Path, *, generates: bool) -> str | None:
    """Sentences on the code that does not run. Unless the model ``generates``, only its tokenizer counts."""
    start = f"{name} has remote code, which inferdiff does not run:"
    mapping = None if is_trusted() else _first_mapping(name, folder, generates=generates)
    if mapping:
        return (
            f"{start} {mapping}. Add --trust-remote-code to run it with your rights. "
            "If you use transformers' built-in class, check a copy of the model without auto_map."
        )
    if generates and (folder / _OWN_GENERATE).is_file():
        return (
            f"{start} {_OWN_GENERATE}. If you use the built-in generate, check a copy of the model without that file."
        )
    return None


def _first_mapping(name: str, folder: Path, *, generates: bool) -> str | None:
    """The first entry of an ``auto_map`` that names a class of the checkpoint's own, in words."""
    roles = (*_OF_THE_MODEL, _OF_THE_TOKENIZER) if generates else (_OF_THE_TOKENIZER,)
    for file in ("config.json", "tokenizer_config.json"):
        mapped = read_config(folder / file, name).get("auto_map") or {}
        classes = mapped if isinstance(mapped, dict) else {_OF_THE_TOKENIZER: mapped}  # the older form is one pair
        for role in roles:
            if own := classes.get(role):
                named = " or ".join(map(str, filter(None, own))) if isinstance(own, list) else own
                return f"auto_map in its {file} names {named} as its {role}"
    return None
