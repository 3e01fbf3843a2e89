"""A turn in the forms that the judge takes: a ``Trace`` for its scores, and a ``Drawn`` for its sampler."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from inferdiff.checks.chat.turn import Turn
from inferdiff.core.errors import NotRun
from inferdiff.core.sampler import Drawn
from inferdiff.core.serving import TOP
from inferdiff.core.trace import Forced, Tokens, Trace


def trace_with_tokens(turn: Turn, tokens: Tokens) -> Trace:
    """The turn's prompt followed by these tokens, for the reference to rescore. It has no scores of its own."""
    prompt = turn.prompt.ids
    if prompt is None:
        raise NotRun("the server does not show its prompt, and counts other tokens than the model's template gives")
    if not tokens:
        raise NotRun("the reply names no token")
    info = turn.server.info
    info.require_known([*prompt, *tokens])
    return Trace(prompt, tokens, Forced(len(tokens)), info.precision, path=turn.exchange.path)


def trace_of(turn: Turn) -> Trace:
    """The generated tokens, with the scores that the reply lists for them."""
    trace = trace_with_tokens(turn, turn.output.tokens)
    steps = turn.choice.logprobs[: len(trace.tokens)]
    if len(steps) < len(trace.tokens):
        return trace
    trace = replace(trace, logprobs=np.array([step.logprob for step in steps]))
    rows = [list(turn.output.by_id(step.top).items())[:TOP] for step in steps]
    count = min(map(len, rows))
    if not count:
        return trace
    top = np.array([row[:count] for row in rows])
    ids = top[..., 0].astype(np.int64)
    turn.server.info.require_known(ids.ravel().tolist())
    return replace(trace, top=(ids, top[..., 1]))


def drawn_of(turn: Turn) -> Drawn:
    """The generated tokens with full rows of logits: the server's own where it lists them, else the reference's."""
    trace = trace_of(turn)
    rescored, floor = turn.judge.rescore(turn.judge.comparable(trace))
    logits = rescored.truth.astype(np.float64)
    peaks = logits.max(axis=-1, keepdims=True)
    log_totals = peaks + np.log(np.exp(logits - peaks).sum(axis=-1, keepdims=True))
    limit = floor.limit("token/worst") * floor.logprob
    slack = np.repeat(limit[:, None].astype(np.float32), logits.shape[-1], axis=1)
    unlisted_probability = np.ones(len(logits))
    for position in range(len(logits)):
        listed = turn.output.scores_at(position) if turn.traits.has_raw_logprobs else {}
        if not listed:
            continue
        ids = list(listed)
        turn.server.info.require_known(ids)
        listed_logits = np.array(list(listed.values())) + log_totals[position]
        if not np.abs(listed_logits - logits[position, ids]).max() <= 2 * limit[position]:
            raise NotRun("the server's scores differ from the reference's before its sampler gets them")
        logits[position, ids] = listed_logits
        slack[position, ids] = 0.0
        unlisted_probability[position] = max(0.0, 1 - float(np.exp(listed_logits - log_totals[position]).sum()))
    noise = 2 * float(np.median(floor.logprob)) * float(unlisted_probability.mean())
    hidden = _tokens_without_a_name(turn, vocabulary=logits.shape[-1])
    tokens = trace.tokens[: len(logits)]
    logits = logits.astype(np.float32)  # a check keeps hundreds of these rows
    return Drawn(trace.prompt, tokens, logits, slack, float(limit.max()), noise, hidden, path=trace.path)


def _tokens_without_a_name(turn: Turn, vocabulary: int) -> Tokens:
    """The tokens at which the known output would have ended, since the reply could not have named them."""
    if turn.choice.token_ids or not turn.spec:
        return ()
    return tuple(token for token in (*turn.spec.unnamed, *turn.spec.end_tokens) if token < vocabulary)
