"""Whether tokenizer.json has drifted from the tokenizer that its model was trained with.

Saving a fine-tune writes what AutoTokenizer made of the base model's file, so the two agree and are one witness. The
vocabulary is another: its entries show how text was split when they were learned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import regex

from inferdiff.core.trace import Ints
from inferdiff.models.standard import Standard

_LARGE = 10_000
"""A vocabulary of this size that was learned on whole numbers has entries for some of them."""
_SAMPLED_ENTRIES = 4000
_MANY = 10
"""Fewer entries that are out of reach prove nothing."""


class Drift:
    def __init__(self, standard: Standard, encode: Callable[[Sequence[str]], list[Ints]]) -> None:
        """``encode`` is the engine's."""
        self._standard = standard
        self._encode = encode

    def shown_by(self, text: str) -> str | None:
        """The evidence, if the engine reads this text as the vocabulary was trained to, and tokenizer.json does not."""
        standard = self._standard
        if standard.adds_a_space or not standard.keeps_spaces:
            return None
        if standard.words("12") == 1 and self._was_learned_on_single_digits:
            parts = standard.encode(regex.findall(r"\p{N}|\P{N}+", text))
            if [token for part in parts for token in part.tolist()] == self._encode([text])[0].tolist():
                return "it does not split digits, though no entry of its vocabulary joins a digit to anything"
        if entry := self._entry_out_of_reach:
            return f"it splits entries of its own vocabulary, such as {entry!r}"
        return None

    @cached_property
    def _entries(self) -> list[str]:
        """The texts of the vocabulary's entries that are whole characters."""
        standard = self._standard
        texts = standard.decode([[token] for token in range(standard.size) if token not in standard.added])
        return [text for text in texts if "\ufffd" not in text]

    @cached_property
    def _was_learned_on_single_digits(self) -> bool:
        joined = (len(entry) > 1 and regex.search("[0-9]", entry) for entry in self._entries)
        return len(self._entries) >= _LARGE and not any(joined)

    @cached_property
    def _entry_out_of_reach(self) -> str | None:
        """One of many entries that the engine reads whole, and that the pre-tokenizer of tokenizer.json cuts apart."""
        sample = self._entries[:: 1 + len(self._entries) // _SAMPLED_ENTRIES]
        cut = [entry for entry in sample if self._standard.words(entry) > 1]
        whole = [entry for entry, ids in zip(cut, self._encode(cut), strict=True) if len(ids) == 1] if cut else []
        return whole[0] if len(whole) >= max(_MANY, 0.9 * len(cut)) else None
