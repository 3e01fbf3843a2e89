"""Ask a server for scores, in the form of the lines of a file of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from inferdiff.core.trace import Greedy, Precision, Trace
from inferdiff.engines.recorded.reading import AGAIN, DESCRIBED, FORMAT
from inferdiff.engines.recorded.reading import Scores as Scores
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.text import text_of_server
from inferdiff.inputs.corpus import sequences_for

_LENGTH = 64
"""Tokens of each prompt, and of each output."""
_READ_AGAIN = 4
"""Positions of each output, where each costs a request."""


def entries_of(served: Served, sequences: int, timeout: float, seed: int = 0) -> Iterator[dict[str, Any]]:
    engine = ServerEngine(served, timeout, Precision.plain("float32"), None, None)  # no floor is measured here
    length, text = min(_LENGTH, (served.context or 1 << 20) // 2), text_of_server(served, timeout)
    prompts = sequences_for(text, served.vocabulary or (1 << 31 if text.reads_prose else 100), length, seed)
    for prompt in itertools.islice(prompts, sequences):
        [reply] = engine.generate([prompt], Greedy(length))
        assert reply.logprobs is not None
        yield {
            "format": FORMAT,
            "server": {name: getattr(served, name) for name in DESCRIBED},
            "prompt_token_ids": prompt,
            "token_ids": reply.tokens,
            "logprobs": reply.logprobs.tolist(),
            "top_logprobs": scores_of(reply) if reply.top else [],
            AGAIN: prefilled(engine, prompt, reply.tokens),
        }


def scores_of(trace: Trace) -> list[Scores]:
    if trace.top is None:
        assert trace.logprobs is not None
        return [{token: score} for token, score in zip(trace.tokens, trace.logprobs.tolist(), strict=True)]
    return [dict(zip(*row, strict=True)) for row in zip(*(each.tolist() for each in trace.top), strict=True)]


def prefilled(engine: ServerEngine, prompt: Sequence[int], tokens: Sequence[int]) -> dict[int, Scores]:
    """The scores at positions of an output, with all earlier tokens sent as a prompt."""
    if engine.traits.scores_prompts and len(tokens) > 1:
        return dict(enumerate(scores_of(engine.prefill([*prompt, *tokens[:-1]], len(tokens) - 1, None)), start=1))
    positions = range(len(tokens) - 1, 0, -max(1, len(tokens) // _READ_AGAIN))
    return {at: scores_of(engine.generate([[*prompt, *tokens[:at]]], Greedy(1))[0])[0] for at in positions}
