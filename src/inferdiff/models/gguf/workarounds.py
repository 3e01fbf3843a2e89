"""The command that corrects a GGUF file's metadata. Converting again does not: it writes the same again."""

from __future__ import annotations

import itertools
import shlex
from pathlib import Path

from inferdiff.models import facts
from inferdiff.models.facts import Fact, Mismatches
from inferdiff.models.gguf.file import GgufFile

_PLAIN_NUMBERS = {
    **dict.fromkeys((facts.ROPE_BASE, facts.EPSILON), "float"),
    **dict.fromkeys((facts.CONTEXT, facts.WINDOW, facts.BOS, facts.EOS), "int"),
}
"""Each is one key of the file, and no tensor was laid out by it, as one is by the number of heads."""
_MORE_END_TOKENS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


def remedy(file: GgufFile, wrong: Mismatches) -> tuple[list[str], str]:
    """The command comes last, so that it can be copied."""
    overrides = {name: each for name, pair in wrong.items() if (each := _overrides(file, name, *pair))}
    if not overrides:
        return [], ""
    source, flags = file.path.absolute(), (("--override-kv", one) for each in overrides.values() for one in each)
    command = shlex.join(["llama-quantize", *itertools.chain(*flags), str(source), str(_unused_name(source)), "COPY"])
    said = f"This writes a copy with the original's {' and '.join(overrides)}, and the same weights: {command}"
    return list(overrides), said


def _overrides(file: GgufFile, name: str, right: Fact, found: Fact) -> list[str]:
    if name == facts.END_TOKENS:
        free, missed = [key for key in _MORE_END_TOKENS if key not in file.metadata], sorted(right.value - found.value)
        return [f"{key}=int:{token}" for key, token in zip(free, missed, strict=False) if len(missed) <= len(free)]
    is_a_key = name in _PLAIN_NUMBERS and (found.field in file.metadata or not found.stated)
    is_one_number = isinstance(right.value, int | float) and (name != facts.EOS or {*right.also} <= {right.value})
    return [f"{found.field}={_PLAIN_NUMBERS[name]}:{right.value!r}"] if is_a_key and is_one_number else []


def _unused_name(source: Path) -> Path:
    """llama-quantize overwrites its output without asking."""
    names = (source.with_name(f"{source.stem}-mended{each if each > 1 else ''}.gguf") for each in itertools.count(1))
    return next(name for name in names if not name.exists())
