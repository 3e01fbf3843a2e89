"""Read sentences and their translations from two files, as in Flores-200's ``devtest/eng_Latn.devtest``."""

from __future__ import annotations

import re
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.text_files import read_text

_MOST_BYTES = 200_000_000


def read_parallel(source: Path, target: Path) -> list[tuple[PromptEntry, str]]:
    """Each sentence of ``source`` with its translation, which is the same line of ``target``."""
    sources = _sentences(source)
    targets = _sentences(target)
    if len(sources) != len(targets):
        raise UsageError(
            f"{source} has {len(sources):,} lines and {target} has {len(targets):,}. "
            "Line N of one must be the translation of line N of the other."
        )
    pairs = []
    for number, (sentence, translation) in enumerate(zip(sources, targets, strict=True), start=1):
        if bool(sentence.strip()) != bool(translation.strip()):
            blank, other = (target, source) if sentence.strip() else (source, target)
            raise UsageError(f"{blank}, line {number} is blank, but that line of {other} is not.")
        if sentence.strip():
            pairs.append((PromptEntry.of(sentence, f"{source}, line {number}"), translation))
    return pairs


def _sentences(path: Path) -> list[str]:
    lines = re.split(r"\r\n|\r|\n", read_text(path, "parallel text", _MOST_BYTES))
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise UsageError(f"{path} holds no sentences.")
    return lines
