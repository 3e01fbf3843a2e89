"""Ask a server for scores, in the form of the lines of a file of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from inferdiff.core.listed_scores import prefilled, scores_of
from inferdiff.core.trace import Greedy, Precision
from inferdiff.engines.recorded.reading import AGAIN, DESCRIBED, FORMAT
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.text import text_of_server
from inferdiff.inputs.corpus import sequences_for

_LENGTH = 64
"""Tokens of each prompt, and of each output."""


def entries_of(served: Served, sequences: int, timeout: float, seed: int = 0) -> Iterator[dict[str, Any]]:
    engine = ServerEngine(served, timeout, Precision.plain("float32"), None, None)  # no floor is measured here
    length = min(_LENGTH, served.context // 2) if served.context else _LENGTH
    text = text_of_server(served, timeout)
    # Where the size of the vocabulary is unknown, any id of a real text will do, but drawn ids must be low.
    vocabulary = served.vocabulary or (1 << 31 if text.reads_prose else 100)
    prompts = sequences_for(text, vocabulary, length, seed)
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
