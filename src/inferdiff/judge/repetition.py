"""Signs of degenerate output, in any script. Healthy models loop too, so they count only against a reference."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"(?=[{_UNSPACED}])\X|[^\s{_UNSPACED}]+")
_CONTROL = r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<(?:pad|unk|eos|bos|blank)>|<extra_id_\d+>|\[(?:PAD|UNK|CLS|SEP)\]"
_INDENTATION = regex.compile(r"\n[ \t]{1,40}(?=\S)")
_LONGEST_UNIT = 200
_LETTER_RUN = 6
_SYMBOL_RUN = 10
_RULER_RUN = 80
_SPACE_RUN = 16
_RULER = regex.compile(r"[-=_*#~.\d\p{Block=Box_Drawing}]")
"""Characters that people do type in long runs."""
_WORSE = 2
"""A sign that the reference shows too counts only if it is this many times as strong."""


@dataclass(frozen=True)
class Repetition:
    """The signs of degenerate output in one text."""

    repeated_ngrams: float
    """The share of word trigrams that occurred before. In scripts without spaces a character is a word."""
    loop_unit: str
    """The text that the longest loop repeats, ``loop_repeats`` times in a row."""
    loop_repeats: int
    character_run: int
    whitespace_run: int
    control_tokens: int
    empty: bool
    cut_off: bool
    """The output ran into its length limit."""
    compression_ratio: float
    flags: tuple[str, ...]
    """The signs that are strong enough to call the output degenerate."""

    def strength(self, flag: str) -> float:
        return {
            "loop": len(self.loop_unit) * self.loop_repeats,
            "character run": self.character_run,
            "whitespace run": self.whitespace_run,
            "control tokens": self.control_tokens,
            "repeated phrases": self.repeated_ngrams,
            "empty": self.empty,
        }[flag]


def measure_repetition(text: str, *, control_tokens: Iterable[str] = (), cut_off: bool = False) -> Repetition:
    """Measure the signs in ``text``, which is the generated part alone, without the end token."""
    characters = regex.findall(r"\X", text)
    words = _WORD.findall(text)
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    repeated = 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0
    unit, repeats = _longest_loop(characters)
    runs = [(match[1], len(match[0]) // len(match[1])) for match in regex.finditer(r"((?!\s)\X)\1*", text)]
    spaces = [len(run) for run in regex.findall(r"\s+", _INDENTATION.sub("\n", text))]
    control_patterns = [regex.escape(token) for token in control_tokens if token]
    controls = regex.findall("|".join([*control_patterns, _CONTROL]), text)
    three_suffice = len(unit) >= 12 or 2 * 3 * len(unit) >= len(text)  # a long unit, or half of the text
    signs = {
        "loop": repeats >= 4 or (repeats == 3 and three_suffice),
        "character run": any(size >= _run_limit(run) for run, size in runs),
        "whitespace run": max(spaces, default=0) >= _SPACE_RUN,
        "control tokens": bool(controls),
        "repeated phrases": len(trigrams) >= 12 and repeated >= 0.5,
        "empty": not text.strip(),
    }
    data = text.encode(errors="replace")
    return Repetition(
        repeated_ngrams=round(repeated, 3),
        loop_unit=unit,
        loop_repeats=repeats,
        character_run=max((size for _, size in runs), default=0),
        whitespace_run=max(spaces, default=0),
        control_tokens=len(controls),
        empty=signs["empty"],
        cut_off=cut_off,
        compression_ratio=round(len(data) / len(zlib.compress(data)), 2),
        flags=tuple(sign for sign, shown in signs.items() if shown),
    )


def new_flags(candidate: Repetition, reference: Repetition) -> list[str]:
    """The candidate's signs that the reference does not share."""
    return [flag for flag in candidate.flags if candidate.strength(flag) >= _WORSE * reference.strength(flag)]


def _run_limit(character: str) -> int:
    if character[0].isalpha():
        return _LETTER_RUN
    return _RULER_RUN if _RULER.match(character) else _SYMBOL_RUN


def _longest_loop(characters: list[str]) -> tuple[str, int]:
    """The unit of two or more different characters whose three or more repeats in a row cover the most text."""
    codes = np.unique(characters, return_inverse=True)[1] if characters else np.zeros(0)
    best = ("", 0)
    best_cover = 0
    for period in range(2, min(_LONGEST_UNIT, len(codes) // 3) + 1):
        repeats_earlier = codes[period:] == codes[:-period]
        edges = np.flatnonzero(np.diff(np.concatenate([[False], repeats_earlier, [False]])))
        starts = edges[::2]
        sizes = edges[1::2] - starts + period
        is_loop = sizes >= 3 * period
        for start, size in zip(starts[is_loop], sizes[is_loop], strict=True):
            unit = characters[start : start + period]
            if size > best_cover and len(set(unit)) > 1:
                best = ("".join(unit), int(size // period))
                best_cover = size
    return best
