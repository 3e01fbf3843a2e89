"""Greedy completions from a server that takes only text, where its tokenizer is not at hand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from inferdiff.core.errors import NoOutput
from inferdiff.core.serving import Reply
from inferdiff.core.trace import Greedy
from inferdiff.engines.server.dialects.base import Body
from inferdiff.engines.server.pieces import PIECES
from inferdiff.engines.server.replies import Completion
from inferdiff.engines.server.stepping import Step
from inferdiff.engines.server.text_completions import TextCompletions
from inferdiff.models.chat_spec import BROKEN


class PieceCompletions(TextCompletions):
    """A trace holds the ids of pieces: words in its prompt, and the server's tokens in its output."""

    def trace(self, prompt: Sequence[int], settings: Greedy, body: Body, completion: Completion, path: str) -> Reply:
        reply = super().trace(prompt, settings, body, completion, path)
        if reply.counted_prompt is not None:
            PIECES.note_output(reply.prompt, reply.counted_prompt, reply.tokens)
        return reply

    def _step(self, prompt: Sequence[int], body: Body, following: int | None) -> Step:
        """A word that is not listed may be several tokens, so a listed start of it bounds its score."""
        step = super()._step(prompt, body, following)
        if following is None or not step.is_a_bound:
            return step
        word = PIECES.spell([following])
        starts = [score for token, score in step.top if word.startswith(PIECES.spell([token]))]
        return replace(step, logprob=max([step.logprob, *starts]))

    def _require_same_prompt(self, sent: Sequence[int], completion: Completion) -> None:
        expected = PIECES.generated_length(sent)
        if expected is not None and completion.response.prompt_tokens not in (None, expected):
            raise NoOutput("the server splits its own output otherwise when it gets that back as a prompt")

    def _id_of(self, text: str) -> int | None:
        return PIECES.id_of(text) if text and BROKEN not in text else None

    def _as_sent(self, prompt: Sequence[int]) -> list[int]:
        return list(prompt)

    def _encode(self, text: str) -> list[int]:
        return PIECES.encode_text(text)

    def _as_text(self, prompt: Sequence[int]) -> str:
        return PIECES.spell(prompt) or "a"
