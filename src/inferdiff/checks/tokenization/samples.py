"""The texts that tokenizers are compared on."""

from __future__ import annotations

import json
import string
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from hypothesis import strategies as st

from inferdiff.checks.subject import Subject
from inferdiff.inputs import draws
from inferdiff.inputs.texts import list_texts, passages
from inferdiff.models.standard import Standard
from inferdiff.resources import FIXTURES

PACKAGED = ("code", "text", "special", "vocabulary", "drawn")
_AROUND = ("{}", "a{}b", "a {} b", "{0}{0}", "{}\nb", "a\n{}")


class Sample(NamedTuple):
    where: str
    text: str
    whole: str | None = None
    """The file that this is a part of."""


def samples(kind: str, subject: Subject, standard: Standard) -> Iterator[Sample]:
    if kind == "yours":
        yield from _yours(subject)
    elif kind == "special":
        for added in standard.added.values():
            yield from (Sample(f"the token {added.content!r}", form.format(added.content)) for form in _AROUND)
    elif kind == "vocabulary":
        for token, text in enumerate(standard.decode([[token] for token in range(standard.size)])):
            if text and "\ufffd" not in text and token not in standard.added:
                yield Sample(f"vocabulary entry {token}", text)
    elif kind == "drawn":
        yield from (Sample("a drawn text", text) for text in drawn(subject.effort.texts, subject.options.seed))
    else:
        yield from corpus(kind)


def corpus(kind: str) -> list[Sample]:
    entries = map(json.loads, (FIXTURES / "tokenizer_corpus.jsonl").read_text(encoding="utf-8").splitlines())
    return [Sample(f'the packaged text "{each["name"]}"', each["text"]) for each in entries if each["kind"] == kind]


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


def _yours(subject: Subject) -> Iterator[Sample]:
    for prompt in subject.prompts or ():
        content = prompt.content
        yield Sample(prompt.where, content if isinstance(content, str) else "\n".join(t["content"] for t in content))
    for path in list_texts(subject.options.texts):
        yield from (Sample(where, text, str(path)) for where, text in passages(path))
