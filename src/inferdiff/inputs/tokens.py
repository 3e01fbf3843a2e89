"""Prompts and limits that suit one model."""

from __future__ import annotations

import itertools
import random

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.interfaces import EngineInfo
from inferdiff.core.serving import ANY_VOCABULARY, IN_ANY_VOCABULARY
from inferdiff.inputs import encoding
from inferdiff.inputs.effort import Effort
from inferdiff.inputs.prompts import PACKAGED, PromptEntry, read_prompts
from inferdiff.models.text import Text

CORPUS_LENGTH = 4096


class Inputs:
    """The token ids that checks build their cases from, and the lengths that one model can take."""

    def __init__(self, info: EngineInfo, text: Text, effort: Effort, seed: int, own: list[PromptEntry] | None) -> None:
        self.info = info
        self.effort = effort
        self.seed = seed
        self.has_own_prompts = own is not None
        self.context = info.context or 1 << 20
        self.longest = min(self.context, info.rope_switch.length) if info.rope_switch else self.context
        """The longest sequence that drawn cases may reach: RoPE must not change within a comparison."""
        self.new_tokens = min(effort.new_tokens, self.longest // 4)
        self.steps_in_batches = min(effort.steps_in_batches or self.new_tokens, self.new_tokens)
        self.vocabulary = min(info.vocabulary, info.source_vocabulary or info.vocabulary)
        """Ids below this are valid in a prompt and in an output."""
        known = IN_ANY_VOCABULARY if self.vocabulary == ANY_VOCABULARY else self.vocabulary
        ordinary = [token for token in range(known) if token not in text.control_ids] or [0]
        padding = {text.token_of(piece) for piece in text.control_tokens if "pad" in piece.lower()}
        self.separators = sorted(text.control_ids & {*info.end_tokens, *padding} & set(range(self.vocabulary)))
        """End and pad tokens. A chat holds them between its turns, where they count as any other token."""
        shuffled = random.Random(seed).choices(ordinary, k=CORPUS_LENGTH)
        room = self.context - effort.new_tokens
        if text.reads_prose:
            packaged = [self.encode(text, entry)[: max(room, 1)] for entry in read_prompts(PACKAGED)]
        else:
            packaged = [random.Random(index).choices(ordinary, k=self.prompt_length) for index in range(3)]
        self.natural = [self.encode(text, entry, room) for entry in own] if own else packaged
        """The user's prompts or else the packaged ones, as token ids."""
        if not text.reads_prose:
            self._opening: list[int] = []
            self._corpus = shuffled
            return
        # Some models are unstable without their opening token, and all are calmer on text than on noise.
        self._opening = list(itertools.takewhile(text.control_ids.__contains__, text.encode("a")[:-1]))
        pooled = itertools.chain(*(self.natural if own else ()), *packaged)
        words = [token for token in pooled if token not in text.control_ids and token < self.vocabulary]
        self._corpus = words if words and info.vocabulary > 1000 else shuffled

    @property
    def prompt_length(self) -> int:
        return max(2, min(self.effort.prompt_length, self.longest // 4))

    def tokens(self, length: int, offset: int) -> list[int]:
        """A stretch of the corpus: natural text for a real vocabulary, seeded noise for a tiny one."""
        start = offset + 97 * self.seed
        return [self._corpus[(start + index) % len(self._corpus)] for index in range(length)]

    def prompt(self, length: int, offset: int = 0) -> list[int]:
        """A stretch of the corpus that starts with the model's opening tokens."""
        return (self._opening + self.tokens(length, offset))[:length]

    def postpone(self, path: str, why: str, how: str) -> None:
        """Raises ``NotRun`` if the profile leaves this slow path out."""
        if path in self.effort.postponed:
            raise NotRun(f"{why}: {how}")

    def encode(self, text: Text, entry: PromptEntry, room: int | None = None) -> list[int]:
        """The token ids of a prompt. Refuses one that is longer than ``room``, or has an id that the model lacks."""
        tokens = encoding.encode(text, entry, self.context, room)
        size = self.info.source_vocabulary or self.info.vocabulary
        if max(tokens) >= size:
            raise UsageError(
                f"{entry.where}: the tokenizer gives id {max(tokens)}, but the model has only "
                f"{size} tokens. Do they belong together?"
            )
        return tokens
