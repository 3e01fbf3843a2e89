"""The log-probabilities and ranks that a server reports for the tokens of a prompt, against the reference."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import promise_of
from inferdiff.core.calls import ScorePrompt
from inferdiff.core.errors import Finding
from inferdiff.core.serving import PromptScores, Server
from inferdiff.core.trace import Forced, Tokens, Trace


def are_the_references(judge: Judge, prompt: list[int]) -> None:
    call = ScorePrompt.of(prompt)
    _scores_and_ranks_are_right(judge, call, judge.subject.recorder.run(call))


@promise_of(ScorePrompt)
def _scores_and_ranks_are_right(judge: Judge, call: ScorePrompt, scores: PromptScores) -> None:
    try:
        trace = _trace_of(tuple(call.prompt), scores, cast(Server, judge.subject.engine))
        judge.equal_up_to_rounding([trace])
        _require_right_ranks(judge, trace, scores)
    except Finding as finding:
        if origin := judge.subject.recorder.origin_of(scores):
            finding.origin = replace(origin, measure=finding.measure)
        raise


def _trace_of(prompt: Tokens, scores: PromptScores, server: Server) -> Trace:
    """The prompt's tokens after its first, each with its own log-probability. Raises a finding if one is not listed."""
    tokens = prompt[1:]
    logprobs = []
    for token, row in zip(tokens, scores.rows, strict=False):
        logprobs += [logprob for listed, logprob, _ in row if listed == token][:1]
    if not logprobs or len(logprobs) != len(tokens) or len(scores.rows) != len(tokens):
        reason = f"Of the {len(tokens)} tokens after a prompt's first, {len(logprobs)} are listed in place."
        raise Finding("logprobs", reason)
    precision = server.info.precision
    return Trace(prompt[:1], tokens, Forced(len(tokens)), precision, logprobs=np.array(logprobs), path="prompt scores")


def _require_right_ranks(judge: Judge, trace: Trace, scores: PromptScores) -> None:
    """Tokens that the reference has within rounding of each other may come in any order."""
    rescored, floor = judge.rescore(judge.comparable(trace))
    slacks = floor.limit("choice") * floor.token
    for at, (truth, slack) in enumerate(zip(rescored.truth, slacks, strict=True)):
        for token, _, rank in scores.rows[at]:
            least = 1 + int((truth > truth[token] + slack).sum())
            most = int((truth >= truth[token] - slack).sum())
            if not least <= rank <= most:
                right = f"{least:,} to {most:,}" if most > least else f"{least:,}"
                reason = f"At token {at + 2} of a prompt, id {token} has the rank {rank:,}, not {right}."
                raise Finding("logprobs", reason)
