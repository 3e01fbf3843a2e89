"""Scores along given tokens, from a server that scores no prompt: one request for each position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inferdiff.core.errors import NoOutput
from inferdiff.core.responses import TokenLogprob
from inferdiff.core.serving import TOP, UNLISTED, Reply
from inferdiff.core.trace import Forced, Precision, Tokens
from inferdiff.engines.server.consistency import UNDERFLOW
from inferdiff.engines.server.dialects.base import Body


@dataclass(frozen=True)
class Step:
    """What one request tells of one position."""

    token: int | None
    """The token that is scored. It is ``None`` if none was given and the reply lists none."""
    logprob: float
    is_a_bound: bool
    """Whether ``logprob`` is only an upper bound of the token's score."""
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens, the best first. It is empty if the position could not be read."""

    @classmethod
    def of(cls, listed: TokenLogprob | None, token: int | None) -> Step:
        """The step for this token, or else for the likeliest, from the first token that a reply lists."""
        if listed is None:
            return cls(token, 0.0, is_a_bound=True)
        top = listed.top_by_id or [(listed.token_id, listed.logprob)]
        if token is None:
            token = top[0][0]
        logprob = listed.logprob if token == listed.token else dict(top).get(token)
        usable = [(rival, score) for rival, score in top if not score < UNDERFLOW]
        if logprob is None:
            return cls(token, max(top[-1][1], UNDERFLOW), True, usable)
        return cls(token, max(logprob, UNDERFLOW), logprob < UNDERFLOW, usable)


def as_reply(
    prompt: Tokens, following: Tokens, settings: Forced, precision: Precision, steps: Sequence[Step], body: Body
) -> Reply:
    """The steps as one trace. ``body`` is the request of the last step."""
    if not any(step.top for step in steps):
        raise NoOutput("the server lists no token at any of these positions")
    ids = np.full((len(steps), TOP), UNLISTED)
    scores = np.full((len(steps), TOP), -math.inf)
    for position, step in enumerate(steps):
        for rank, (token, score) in enumerate(step.top[:TOP]):
            ids[position, rank] = token
            scores[position, rank] = score
    last = steps[-1].token
    return Reply(
        prompt,
        following if last is None else (*following[:-1], last),
        settings,
        precision,
        top=(ids, scores),
        logprobs=np.array([step.logprob for step in steps]),
        path="one request for each position",
        body=body,
        bounded=tuple(position for position, step in enumerate(steps) if step.is_a_bound),
        unread=tuple(position for position, step in enumerate(steps) if not step.top),
    )
