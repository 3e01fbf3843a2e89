"""The texts that tokenizers are compared on."""

from __future__ import annotations

import json
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st

from inferdiff.inputs import draws
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.inputs.texts import list_texts, passages
from inferdiff.models.standard import Standard
from inferdiff.resources import FIXTURES

PACKAGED = ("code", "text", "special", "vocabulary", "drawn")
_AROUND = ("{}", "a{}b", "a {} b", "{0}{0}", "{}\nb", "a\n{}")
"""The settings in which each added token is tried."""
ONLY_RARE_CONTROLS = "only-nul-or-next-line"
"""The tag of a finding whose texts all agree without the two characters that ``without_rare_controls`` removes."""


class Sample(NamedTuple):
    where: str
    text: str
    whole: str | None = None
    """The file that this is a part of."""


def packaged(kind: str, standard: Standard, draws_wanted: int, seed: int) -> list[Sample]:
    """The texts of one of the ``PACKAGED`` kinds."""
    if kind == "special":
        return list(_added_tokens(standard))
    if kind == "vocabulary":
        return list(_vocabulary(standard))
    if kind == "drawn":
        return [Sample("a drawn text", text) for text in drawn(draws_wanted, seed)]
    return corpus(kind)


def of_the_user(prompts: Iterable[PromptEntry], texts: Sequence[Path]) -> Iterator[Sample]:
    """The user's prompts, and the passages of the user's files and folders of text."""
    for prompt in prompts:
        if isinstance(prompt.content, str):
            yield Sample(prompt.where, prompt.content)
        else:
            yield Sample(prompt.where, "\n".join(message["content"] for message in prompt.content))
    for path in list_texts(texts):
        yield from (Sample(where, text, str(path)) for where, text in passages(path))


def without_rare_controls(text: str) -> str:
    return re.sub("[\x00\x85]", "", text)


def corpus(kind: str) -> list[Sample]:
    rows = map(json.loads, (FIXTURES / "tokenizer_corpus.jsonl").read_text(encoding="utf-8").splitlines())
    return [Sample(f'the packaged text "{row["name"]}"', row["text"]) for row in rows if row["kind"] == kind]


def drawn(count: int, seed: int) -> list[str]:
    # Tokenizers carry the tables of different Unicode releases, so a newer character would only show their age.
    old = unicodedata.ucd_3_2_0
    settled = st.characters(max_codepoint=0xFFFD, exclude_categories=("Cs", "Cn", "Co")).filter(
        lambda char: old.category(char) == unicodedata.category(char)
    )
    parts = st.one_of(
        st.text(string.ascii_letters, min_size=1, max_size=8),
        st.text(string.digits, min_size=1, max_size=6),
        st.text(" \t\r\n", min_size=1, max_size=6),
        st.text(string.punctuation, min_size=1, max_size=4),
        st.sampled_from([" ", "'s", "'T", "'ll", " the", "\n    "]),
        st.text(settled, min_size=1, max_size=3),
    )
    return ["".join(text) for text in draws.drawn(st.lists(parts, min_size=1, max_size=10), count, seed)]


def _added_tokens(standard: Standard) -> Iterator[Sample]:
    for token in standard.added.values():
        for form in _AROUND:
            yield Sample(f"the token {token.content!r}", form.format(token.content))


def _vocabulary(standard: Standard) -> Iterator[Sample]:
    """Each entry that is whole characters, apart from the added tokens."""
    for token, text in enumerate(standard.decode([[token] for token in range(standard.size)])):
        if text and "\ufffd" not in text and token not in standard.added:
            yield Sample(f"vocabulary entry {token}", text)
