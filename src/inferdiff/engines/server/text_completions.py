"""Greedy completions from a server that takes a prompt only as text, and names tokens by their text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import NoOutput, NotRun
from inferdiff.core.prompt import TextPrompt
from inferdiff.core.responses import TokenLogprob
from inferdiff.core.sampler import Sampler
from inferdiff.core.serving import Reply
from inferdiff.core.trace import Greedy
from inferdiff.engines.server.completions import Completions
from inferdiff.engines.server.dialects.base import Body
from inferdiff.engines.server.gaps import Output
from inferdiff.engines.server.replies import Completion, read_response
from inferdiff.engines.server.stepping import Step
from inferdiff.engines.server.transport import HttpReply
from inferdiff.models.chat_spec import BROKEN, ChatSpec


class TextCompletions(Completions):
    """Turns ids into text and back with the model's tokenizer.

    A trace holds the ids of the text that was sent, and the output up to the first token whose text names no id.
    """

    def body(self, prompt: Sequence[int], settings: Greedy, *, streamed: bool = False) -> Body:
        neutral = {name: getattr(Sampler, name) for name in self.traits.sampler_settings}
        neutral["temperature"] = 0
        text = self._as_text([*prompt, *settings.prefix])
        call = Chat(TextPrompt(text), ChatSettings(settings.new_tokens, top_logprobs=10, stream=streamed, **neutral))
        self.path, body = self.connection.request(call)
        return body

    def send(self, body: Body) -> Completion:
        if self.traits.survives_a_cached_prompt:
            return super().send(body)
        if body["prompt"] in self._finished_texts:
            raise NoOutput("the prompt is an earlier one with its whole output, which would stop this server for good")
        completion = super().send(body)
        listed = self._as_text([step.token_id for step in completion.choice.logprobs])  # only this has an end token
        for output in filter(None, (completion.choice.content, listed)):
            self._finished_texts.update(body["prompt"] + lost_space + output for lost_space in ("", " "))
        return completion

    def size(self, body: Body) -> int:
        max_tokens = body.get("max_tokens") or body["options"]["num_predict"]
        return len(self._encode(body["prompt"])) + int(max_tokens)

    def trace(self, prompt: Sequence[int], settings: Greedy, body: Body, completion: Completion, path: str) -> Reply:
        steps = completion.choice.logprobs
        if not steps:
            raise NoOutput("the reply ends at once, or has bytes that are no character, whose tokens it does not name")
        sent = self._as_sent([*prompt, *settings.prefix])
        self._require_same_prompt(sent, completion)
        # The steps end at a token without a name, or at one of the server's own stops.
        settings = replace(settings, prefix=(), new_tokens=min(settings.new_tokens, len(steps)))
        trace = super().trace(sent, settings, body | {"prompt": sent}, completion, f"{path}, as text")
        return replace(trace, body=body)

    def _step(self, prompt: Sequence[int], body: Body, following: int | None) -> Step:
        try:
            completion = self.send(body)
            self._require_same_prompt(prompt, completion)
        except NoOutput:
            return Step.of(None, following)
        steps = completion.choice.logprobs
        is_as_given = self._as_sent(prompt) == list(prompt)
        return Step.of(steps[0] if steps and is_as_given else None, following)

    def _require_same_prompt(self, sent: Sequence[int], completion: Completion) -> None:
        if completion.response.prompt_tokens not in (None, len(sent)):
            raise NoOutput("the server's tokenizer splits the prompt otherwise than the model's")

    def _read(self, reply: HttpReply, *, streamed: bool) -> Completion:
        completion = read_response(self.client, self.connection.dialect, reply, streamed=streamed)
        steps = [] if completion.response.lists_too_few else completion.choice.logprobs
        completion.choice.logprobs = _named_by_id(steps, self._id_of)
        return completion

    def _output_of(self, body: Body, completion: Completion) -> Output:
        return Output(completion.choice.logprobs)

    def _require_consistent(self, body: Body, completion: Completion, output: Output, path: str) -> None:
        """Nothing is checked: the steps are only those with a name, so they say nothing of the text or the counts."""

    @cached_property
    def _finished_texts(self) -> set[str]:
        """Each earlier prompt with its output, which the server may still have in its cache."""
        return set()

    @property
    def _spec(self) -> ChatSpec:
        spec = self.read_spec()
        if spec is None:
            raise NotRun(f"{self.served.without_ids}, and there is no tokenizer to turn ids into text")
        return spec

    def _id_of(self, text: str) -> int | None:
        """The token that this text names without doubt."""
        return self._spec.by_text.get(text)

    def _as_sent(self, prompt: Sequence[int]) -> list[int]:
        """The ids that stand for a prompt after its way through text."""
        return self._encode(self._as_text(prompt))

    def _encode(self, text: str) -> list[int]:
        """The ids that the server should make of a prompt."""
        return [*self._spec.opening, *self._spec.encode(text)]

    def _as_text(self, prompt: Sequence[int]) -> str:
        """A text that stands for these ids. It is never empty."""
        if list(prompt[:1]) == self._spec.opening:
            prompt = prompt[1:]  # the server adds that token again
        text = self._spec.decode(prompt).replace(BROKEN, "")
        if self._spec.adds_a_first_space:
            text = text.removeprefix(" ")  # or it would count twice
        return text or "a"


def _named_by_id(steps: Sequence[TokenLogprob], id_of: Callable[[str], int | None]) -> list[TokenLogprob]:
    """The steps with ids in place of texts, up to the first whose text names no token."""
    named = []
    for step in steps:
        chosen = id_of(step.token) if isinstance(step.token, str) else None
        if chosen is None:
            break
        top: dict[int | str, float] = {}
        for text, score in step.top:
            token = id_of(text) if isinstance(text, str) else None
            if token is not None:
                top.setdefault(token, score)  # of two tokens with one text, the likelier counts
        named.append(TokenLogprob(chosen, step.logprob, list(top.items())))
    return named
