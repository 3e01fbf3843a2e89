"""The command that corrects a GGUF file's metadata. Converting again does not: it writes the same again."""

from __future__ import annotations

import shlex
from pathlib import Path

from inferdiff.models import facts
from inferdiff.models.facts import Fact, Mismatches
from inferdiff.models.gguf.file import GgufFile

_PLAIN_NUMBERS = {
    **dict.fromkeys((facts.ROPE_BASE, facts.EPSILON), "float"),
    **dict.fromkeys((facts.CONTEXT, facts.WINDOW, facts.BOS, facts.EOS), "int"),
}
"""The facts that one key can correct, with its type. No tensor was laid out by them, as by the number of heads."""
_MORE_END_TOKENS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


def remedy(file: GgufFile, wrong: Mismatches) -> tuple[list[str], str]:
    """The facts that llama-quantize can correct, and a sentence that ends in its command, so that it can be copied."""
    corrected = []
    flags = []
    for name, (expected, actual) in wrong.items():
        if overrides := _overrides(file, name, expected, actual):
            corrected.append(name)
            for override in overrides:
                flags += ["--override-kv", override]
    if not corrected:
        return [], ""
    source = file.path.absolute()
    command = shlex.join(["llama-quantize", *flags, str(source), str(_unused_name(source)), "COPY"])
    advice = f"This writes a copy with the original's {' and '.join(corrected)}, and the same weights: {command}"
    return corrected, advice


def _overrides(file: GgufFile, name: str, expected: Fact, actual: Fact) -> list[str]:
    """The values of ``--override-kv`` that correct one fact, if any do."""
    if name == facts.END_TOKENS:
        free_keys = [key for key in _MORE_END_TOKENS if key not in file.metadata]
        missing = sorted(expected.value - actual.value)
        if len(missing) > len(free_keys):
            return []
        return [f"{key}=int:{token}" for key, token in zip(free_keys, missing, strict=False)]
    is_a_key = name in _PLAIN_NUMBERS and (actual.field in file.metadata or not actual.stated)
    has_other_values = name == facts.EOS and not {*expected.also} <= {expected.value}
    if is_a_key and isinstance(expected.value, int | float) and not has_other_values:
        return [f"{actual.field}={_PLAIN_NUMBERS[name]}:{expected.value!r}"]
    return []


def _unused_name(source: Path) -> Path:
    """A name for the copy that no file has. llama-quantize overwrites its output without asking."""
    path = source.with_name(f"{source.stem}-mended.gguf")
    number = 1
    while path.exists():
        number += 1
        path = source.with_name(f"{source.stem}-mended{number}.gguf")
    return path
