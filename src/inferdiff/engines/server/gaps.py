"""Fill the gaps in a reply of llama-server, which lists no token after which its text ends within a character.

The bytes of such tokens come with the next one that is listed. Their ids and scores come from further requests, each
for one step. Some releases also give no scores for tokens that a draft model proposed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from inferdiff.core.responses import TokenLogprob

AskNextStep = Callable[[list[int]], TokenLogprob]
"""Asks the server for the scores that follow the prompt and this output."""
_LEAD_BYTE = 0xC0
"""The least byte that starts a character of several bytes, in UTF-8."""
_TIED = 5
"""A request of its own rounds otherwise, so it may rank the token that the reply chose among this many."""


@dataclass
class Output:
    """The tokens of a reply: those that it lists, and those that further requests have filled in."""

    steps: list[TokenLogprob] = field(default_factory=list)
    asked_apart: list[int] = field(default_factory=list)
    """The positions of the steps that were filled in."""
    is_whole: bool = True
    """Whether the steps go to the end of the reply."""

    @property
    def tokens(self) -> list[int]:
        return [step.token_id for step in self.steps]

    @property
    def listed_end(self) -> int:
        """The number of steps up to the last one that the reply itself lists."""
        end = len(self.steps)
        while end - 1 in self.asked_apart:
            end -= 1
        return end

    def fill_in(self, scores: TokenLogprob, token: int) -> None:
        """Add a step from a request of its own, with one of its top tokens as the chosen one."""
        self.asked_apart.append(len(self.steps))
        self.steps.append(replace(scores, token=token, logprob=dict(scores.top)[token]))


def fill_gaps(listed: Sequence[TokenLogprob], generated: int, ask_next_step: AskNextStep) -> Output:
    """The output of a reply that lists these steps, and says that it has ``generated`` tokens."""
    filler = _Filler(generated - len(listed), ask_next_step)
    for step in listed:
        if not filler.add_listed(step):
            return filler.give_up()
    return filler.finish()


class _Filler:
    def __init__(self, missing: int, ask_next_step: AskNextStep) -> None:
        self._missing = missing
        self._ask_next_step = ask_next_step
        self._output = Output()

    def add_listed(self, step: TokenLogprob) -> bool:
        """Add a listed step, after the unlisted ones before it. Returns whether all of them could be found."""
        if step.unlisted_bytes and not self._spell(step.unlisted_bytes):
            return False
        if step.top:
            self._output.steps.append(step)
            return True
        if self._missing:
            return False
        scores = self._next_scores()  # a draft model proposed this token
        if step.token_id not in scores.top_bytes:
            return False
        self._output.fill_in(scores, step.token_id)
        return True

    def give_up(self) -> Output:
        """The output so far. It is never empty, so that one such reply does not cost its whole call a verdict."""
        if not self._output.steps:
            scores = self._next_scores()
            self._output.fill_in(scores, _best_token(scores))
        self._output.is_whole = False
        return self._output

    def finish(self) -> Output:
        """The output, with the unlisted tokens at its end. The first of those must start a character."""
        for position in range(self._missing):
            scores = self._next_scores()
            token = _best_token(scores) if position else _token_that_starts_a_character(scores)
            if token is None:  # the reply has lost tokens, which the check of its usage reports
                break
            self._output.fill_in(scores, token)
        return self._output

    def _spell(self, unspelled: bytes) -> bool:
        """Fill in the likeliest tokens that have these bytes. Returns whether they spell all of them."""
        while self._missing > 0:
            scores = self._next_scores()
            # A control token has no bytes, so one may still come after the last of them, if it is the best.
            candidates = scores.top_by_id if unspelled else scores.top_by_id[:1]
            fitting = [token for token, _ in candidates if unspelled.startswith(scores.top_bytes[token])]
            if not fitting:
                break
            self._output.fill_in(scores, fitting[0])
            unspelled = unspelled.removeprefix(scores.top_bytes[fitting[0]])
            self._missing -= 1
        return not unspelled

    def _next_scores(self) -> TokenLogprob:
        return self._ask_next_step(self._output.tokens)


def _best_token(scores: TokenLogprob) -> int:
    return scores.top_by_id[0][0]


def _token_that_starts_a_character(scores: TokenLogprob) -> int | None:
    for token, _ in scores.top_by_id[:_TIED]:
        if max(scores.top_bytes[token], default=0) >= _LEAD_BYTE:
            return token
    return None
