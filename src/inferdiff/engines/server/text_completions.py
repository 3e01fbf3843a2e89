"""Greedy completions from a server that takes a prompt only as text, and names tokens by their text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from inferdiff.core.chat import Ask
from inferdiff.core.errors import Breach, NoOutput, NotRun
from inferdiff.core.sampler import Sampler
from inferdiff.core.trace import Greedy
from inferdiff.engines.server.client import Answer
from inferdiff.engines.server.completions import Completions, Reply
from inferdiff.engines.server.replies import Completion, Step
from inferdiff.models.chat_spec import BROKEN, ChatSpec


class TextCompletions(Completions):
    """A trace holds the ids of the text that was sent, and its output up to the first token without a name."""

    @property
    def _spec(self) -> ChatSpec:
        if (spec := self.read_spec()) is None:
            raise NotRun(f"{self.served.without_ids}, and there is no tokenizer to turn ids into text")
        return spec

    def _as_sent(self, prompt: Sequence[int]) -> list[int]:
        return [*self._spec.opening, *self._spec.encode(self._text(prompt))]

    def _text(self, prompt: Sequence[int]) -> str:
        opened = list(prompt[:1]) == self._spec.opening
        text = self._spec.decode(prompt[int(opened) :]).replace(BROKEN, "")
        # Some tokenizers put a space before a text, so that one at its start would count twice.
        return (text.removeprefix(" ") if self._spec.decode(self._spec.encode("a")) != "a" else text) or "a"

    def body(self, prompt: Sequence[int], settings: Greedy, *, streamed: bool = False) -> dict[str, Any]:
        neutral = {name: getattr(Sampler, name) for name in self.traits.sampler_settings} | {"temperature": 0}
        text = self._text([*prompt, *settings.prefix])
        ask = Ask(text, settings.new_tokens, neutral, {"stream": True} if streamed else {}, top=10)
        self.path, body = self.dialect.request(self.served, ask)
        return body

    def size(self, body: dict[str, Any]) -> int:
        return len(self._spec.opening) + len(self._spec.encode(body["prompt"])) + self._new_tokens_of(body)

    def _new_tokens_of(self, body: dict[str, Any]) -> int:
        return int(body.get("max_tokens") or body["options"]["num_predict"])

    def _breaches(
        self, body: dict[str, Any], found: Completion, steps: Sequence[Step], *, is_whole: bool
    ) -> Iterator[Breach]:
        """Its steps are only those with a name, so they say nothing of the text or the counts."""
        return iter(())

    def _read(self, answer: Answer, *, streamed: bool) -> Completion:
        found = self.connection.read(answer, streamed=streamed)
        [choice, *_], ids = found.choices, self._spec.by_text
        named = itertools.takewhile(lambda each: each.token in ids, () if found.lists_too_few else choice.logprobs)
        steps = [
            Step(
                ids[str(each.token)], each.logprob, [(ids[str(name)], score) for name, score in each.top if name in ids]
            )
            for each in named
        ]
        times = [time for time, _ in answer.pieces]
        said = Completion(answer.sent, times[-1], steps, text=choice.content, finish=choice.finish)
        return replace(said, prompt_tokens=found.prompt_tokens, arrivals=times * streamed)

    def trace(
        self, prompt: Sequence[int], settings: Greedy, body: dict[str, Any], found: Completion, path: str
    ) -> Reply:
        if not found.steps:
            raise NoOutput("the reply ends at once, or has bytes that are no character, whose tokens it does not name")
        sent = self._as_sent([*prompt, *settings.prefix])
        if found.prompt_tokens not in (None, len(sent)):
            raise NoOutput("the server's tokenizer splits the prompt otherwise than the model's")
        # What it lists ends at a token without a name, or at one of the server's own stops.
        settings = replace(settings, prefix=(), new_tokens=min(settings.new_tokens, len(found.steps)))
        return replace(super().trace(sent, settings, body | {"prompt": sent}, found, f"{path}, as text"), body=body)
