"""A checkpoint may name Python classes of its own. inferdiff does not run them, and must not check others instead."""

from __future__ import annotations

from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.models.json_files import read_config

_OF_THE_MODEL = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel", "AutoConfig")
_OF_THE_TOKENIZER = "AutoTokenizer"
_OWN_GENERATE = "custom_generate/generate.py"


def refuse_remote_code(name: str, folder: Path, *, generates: bool) -> None:
    """Unless the model ``generates``, only its tokenizer counts."""
    for file in ("config.json", "tokenizer_config.json"):
        mapped = read_config(folder / file, name).get("auto_map") or {}
        classes = mapped if isinstance(mapped, dict) else {_OF_THE_TOKENIZER: mapped}  # the older form is one pair
        for role in (*_OF_THE_MODEL * generates, _OF_THE_TOKENIZER):
            if own := classes.get(role):
                named = " or ".join(map(str, filter(None, own))) if isinstance(own, list) else own
                raise UsageError(
                    f"{name} has remote code: auto_map in its {file} names {named} as its {role}. inferdiff does not "
                    "run remote code, and a check of transformers' built-in class would say nothing about it. "
                    f"If you use the built-in class, check a copy of the model whose {file} has no auto_map."
                )
    if generates and (folder / _OWN_GENERATE).is_file():
        raise UsageError(
            f"{name} has remote code: {_OWN_GENERATE} replaces transformers' generate. inferdiff does not run remote "
            "code. If you use the built-in generate, check a copy of the model without that file."
        )
