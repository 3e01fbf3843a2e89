"""Find one request that shows how the running command differs from the plain run. A finding's script sends it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from inferdiff.checks.launch import readings
from inferdiff.checks.launch.readings import Position
from inferdiff.core.errors import Finding, NoTime, NotRun
from inferdiff.core.listed_scores import Scores, scores_of
from inferdiff.core.serving import Server
from inferdiff.core.trace import Greedy, Tokens
from inferdiff.judge.plain_run import Noise
from inferdiff.models.text import Text

Pairs = Mapping[Tokens, tuple[Position, Position]]
"""By the tokens before each position: what the plain run and the command gave there."""

_POSITIONS_TO_TRY = 3
_TIMES_THE_WORST = 2.0
_MARGIN = 1.5
"""The error must be so many times the tolerance, so that another start of the server shows it too."""


def one_request(server: Server, text: Text, pairs: Pairs, noise: Noise) -> dict[str, Any] | None:
    """A request from an empty cache whose scores are wrong beyond doubt, with the plain run's. It is JSON data.

    There is none for a fault that is slight, or that needs several requests.
    """
    if server.info.takes_only_text:
        return None
    tolerance = float(f"{max(noise.outlier, _TIMES_THE_WORST * noise.worst):.2g}")
    worst_first = sorted(pairs, key=lambda tokens: -readings.error(*pairs[tokens]))
    for tokens in worst_first[:_POSITIONS_TO_TRY]:
        expected = pairs[tokens][0].scores
        if text.decode([_best(expected)]).endswith("\ufffd"):  # llama-server would not list a right reply's token
            continue
        for prompt, before in _ways_to(tokens, pairs):
            try:
                [reply] = server.generate([prompt], Greedy(len(before) + 1))
            except NoTime:
                return None
            except (NotRun, Finding):
                continue
            if reply.asked_apart or reply.top is None or len(reply.tokens) <= len(before):
                continue
            if reply.tokens[:-1] == before and _largest_error(expected, scores_of(reply)[-1]) > _MARGIN * tolerance:
                logprobs = [[token, round(score, 6)] for token, score in expected.items()]
                return {"body": reply.body, "before": list(before), "logprobs": logprobs, "tolerance": tolerance}
    return None


def _ways_to(tokens: Tokens, pairs: Pairs) -> Iterator[tuple[Tokens, Tokens]]:
    """Prompts that lead to a position, each with the tokens that are decoded on the way. Prefill alone may be right."""
    yield tokens, ()
    previous = pairs.get(tokens[:-1])
    if previous and _best(previous[0].scores) == tokens[-1]:
        yield tokens[:-1], tokens[-1:]


def _best(scores: Scores) -> int:
    return max(scores, key=scores.__getitem__)


def _largest_error(expected: Scores, actual: Scores) -> float:
    """As the script computes it. A token that the reply does not list has at most its lowest score."""
    lowest = min(actual.values())
    return max(abs(actual.get(token, min(lowest, score)) - score) for token, score in expected.items())
