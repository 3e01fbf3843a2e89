"""Complete a reply of llama-server, which lists no token after which its text ends within a character.

The bytes of such tokens come with the next one that is listed. Their ids and scores come from further requests, each
for one step. Some releases also give no scores for tokens that a draft model proposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from inferdiff.engines.server.replies import Completion, Step

_LEAD_BYTE = 0xC0
_TIED = 5
"""A request of its own rounds otherwise, so it may rank the token that the reply chose among this many."""


def filled(reply: Completion, next_step: Callable[[list[int]], Step]) -> tuple[list[Step], bool]:
    """The steps, and whether they go to the reply's end. ``next_step`` gives the scores that follow some output."""
    steps: list[Step] = []
    missing = (reply.new_tokens or 0) - len(reply.steps)

    def following() -> Step:
        return next_step([step.token for step in steps])

    for listed in reply.steps:
        rest = listed.before
        while listed.before and missing > 0:
            asked = following()
            # A control token has no bytes, so one may still come after the last of them.
            fitting = (token for token, _ in asked.top[: None if rest else 1] if rest.startswith(asked.pieces[token]))
            if not (step := _first(asked, fitting)):
                break
            steps.append(step)
            rest, missing = rest.removeprefix(asked.pieces[step.token]), missing - 1
        if not rest and listed.top:
            steps.append(listed)
        elif not rest and not missing and (step := _first(following(), [listed.token])):
            steps.append(step)
        else:  # no trace is empty, so that one such reply does not cost the others of its call their verdict
            return steps or [_best(following())], False
    for count in range(missing):
        asked = following()
        opening = (each for each, _ in asked.top[:_TIED] if max(asked.pieces[each], default=0) >= _LEAD_BYTE)
        if not (step := _best(asked) if count else _first(asked, opening)):
            break  # no character was begun here, so the reply has lost tokens
        steps.append(step)
    return steps, True


def _first(asked: Step, tokens: Iterable[int]) -> Step | None:
    token = next((each for each in tokens if each in asked.pieces), None)
    return None if token is None else _taking(asked, token)


def _best(asked: Step) -> Step:
    return _taking(asked, asked.top[0][0])


def _taking(asked: Step, token: int) -> Step:
    return replace(asked, token=token, logprob=dict(asked.top)[token], asked_apart=True)
