"""How to correct the metadata of a converted model. Converting again does not: it writes the same again."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Mapping
from pathlib import Path

from inferdiff.models import facts
from inferdiff.models.artifact import Artifact
from inferdiff.models.facts import Fact
from inferdiff.models.gguf.file import GgufFile

_PLAIN_NUMBERS = {
    **dict.fromkeys((facts.ROPE_BASE, facts.EPSILON), "float"),
    **dict.fromkeys((facts.CONTEXT, facts.WINDOW, facts.BOS, facts.EOS), "int"),
}
"""Each is one key of a GGUF file, and no tensor was laid out by it, as one is by the number of heads."""


def advice(converted: Artifact, wrong: Mapping[str, tuple[Fact | None, Fact | None]]) -> str:
    """``wrong`` has the original's fact and the converted one, by name. A command comes last, so it can be copied."""
    overrides = {name: each for name, pair in wrong.items() if (each := _override(converted, name, *pair))}
    said = []
    if rest := [name for name in wrong if name not in overrides]:
        said.append(
            f"If the converter got the {' and '.join(rest)} wrong, it will do so again: try another release of it, "
            "or another engine."
        )
    if overrides:
        source = converted.path.absolute()
        flags = [word for each in overrides.values() for word in ("--override-kv", each)]
        command = shlex.join(["llama-quantize", *flags, str(source), str(_unused_name(source)), "COPY"])
        said.append(
            f"This writes a copy with the original's {' and '.join(overrides)}, and the same weights: {command}"
        )
    return " ".join(said)


def _override(converted: Artifact, name: str, right: Fact | None, found: Fact | None) -> str | None:
    if not isinstance(converted, GgufFile) or name not in _PLAIN_NUMBERS or right is None or found is None:
        return None
    is_a_key = found.field in converted.metadata or not found.stated
    is_one_number = isinstance(right.value, int | float) and (name != facts.EOS or {*right.also} <= {right.value})
    return f"{found.field}={_PLAIN_NUMBERS[name]}:{right.value!r}" if is_a_key and is_one_number else None


def _unused_name(source: Path) -> Path:
    """llama-quantize overwrites its output without asking."""
    names = (
        source.with_name(f"{source.stem}-mended{number if number > 1 else ''}.gguf") for number in itertools.count(1)
    )
    return next(name for name in names if not name.exists())
