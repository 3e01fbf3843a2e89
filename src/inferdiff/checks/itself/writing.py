"""Plain English as the token ids of a server's model."""

from __future__ import annotations

import itertools
import random

from inferdiff.checks.subject import Subject
from inferdiff.core.errors import NotApplicable, NotRun
from inferdiff.inputs import prose
from inferdiff.inputs.corpus import sequences_for
from inferdiff.judge.exact import first_difference

_FEWEST_TOKENS = 1000
"""A model with no larger vocabulary is one for tests, and knows no language."""
_CODE_AT_ONCE = 1024


class Writer:
    """Encodes the parts of a prompt one by one, so that a check can join them and knows where each starts."""

    def __init__(self, subject: Subject) -> None:
        """Raises ``NotRun`` if the model cannot be given English."""
        self._inputs = subject.inputs
        self.text = subject.text
        if not knows_language(subject):
            raise NotApplicable("a model with so few tokens knows no language")
        if not self.text.reads_prose:
            raise NotRun("the server takes token ids, but has no /tokenize that would turn text into them")
        one = self.text.encode_text("one")
        self.opening = one[: first_difference(one, self.text.encode_text("Two"))]
        """The tokens that the tokenizer puts before any text."""
        self._passages = prose.passages(self._inputs.seed)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without the opening."""
        return self.text.encode_text(text)[len(self.opening) :]

    def passage(self, number: int) -> list[int]:
        """One of the packaged passages, after an empty line."""
        return self.encode(f"\n\n{self._passages[number % len(self._passages)]}")

    def start_of_a_text(self, number: int) -> list[int]:
        """The same passage, as the start of a document."""
        return self.encode(self._passages[number % len(self._passages)])

    def word_list(self, count: int, number: int = 0) -> tuple[list[int], list[int]]:
        """A heading, and words in a random order. Only a model that has seen the list can tell which comes next."""
        words = random.Random(f"{self._inputs.seed}/{number}").sample(prose.UNRELATED_WORDS, count)
        return self.encode("\n\nThe secret words are:"), self.encode(f": {' '.join(words)}")[len(self.encode(":")) :]

    def filler(self, length: int) -> list[int]:
        """So many tokens of text without repetition: the passages, and then source code."""
        passages = map(self.passage, range(len(self._passages)))
        code = sequences_for(self.text, self._inputs.vocabulary, _CODE_AT_ONCE, self._inputs.seed)
        parts = itertools.chain(passages, (sequence[len(self.opening) :] for sequence in code))
        return list(itertools.islice(itertools.chain.from_iterable(parts), length))


def knows_language(subject: Subject) -> bool:
    return subject.inputs.info.vocabulary > _FEWEST_TOKENS


def writer_if_any(subject: Subject) -> Writer | None:
    try:
        return Writer(subject)
    except NotRun:
        return None
