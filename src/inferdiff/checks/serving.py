"""The assertions of the serving suite. Without a reference there is no floor, so only what is exact gets a verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from inferdiff.checks.judge import Judge
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import IN_THE_SCORES, Breach, Finding
from inferdiff.core.serving import MOVED_IN_THE_CACHE, Reply
from inferdiff.core.trace import Floats
from inferdiff.core.words import plural
from inferdiff.inputs.tokens import Inputs
from inferdiff.judge import exact
from inferdiff.models.chat_spec import BROKEN

_HEAD = 16
"""Tokens before the middle. So few leave over 256 after it, which is the usual value of --cache-reuse."""


def as_the_reference(judge: Judge, replies: Sequence[Reply]) -> None:
    """The replies score as the reference does. If not, the hint names what a server may have changed."""
    try:
        judge.equal_up_to_rounding(replies)
    except Finding as finding:
        if finding.kind in IN_THE_SCORES:
            finding.hint = (
                "The server may have other weights or RoPE settings than the reference, or a quantized cache. "
                "`inferdiff compare ORIGINAL FILE` checks a converted file apart from its server."
            )
        raise


def as_alone(judge: Judge, replies: Sequence[Reply], alone: Callable[[], Sequence[Reply]], hint: str) -> None:
    """The replies score as the reference does or, without one, exactly as the same requests do alone.

    ``alone`` asks for the same prompts one by one, whole and cold. ``hint`` applies if those are right.
    """
    if not judge.subject.candidate.lacks_reference:
        with judge.suspecting(alone, hint):
            judge.equal_up_to_rounding(replies)
        return
    evidence = judge.evidence
    for reply, plain in zip(replies, alone(), strict=True):
        evidence.paths[reply.path] = None
        for side in (reply, plain):
            if broken := exact.broken_rule(side) or _contradiction(side):
                raise judge.finding("rule", broken, side)
        evidence.record(Aspect.SCORES, Against.ITSELF, len(reply.tokens) - len(reply.asked_apart))
        if difference := _difference(reply, plain):
            evidence.incomplete = evidence.incomplete or (
                f"{difference} from those of the same request when it is sent alone, without streaming or a cached "
                f"prefix. Only a reference tells whether that is rounding: {judge.subject.candidate.lacks_reference}"
            )
    evidence.summary = f"{plural(evidence.positions, 'position')} are bit for bit those of plain requests."


def around_a_middle(inputs: Inputs, prompt: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The prompt's head, other tokens to put after it, and the prompt's tail."""
    room = inputs.longest - len(prompt) - inputs.prompt_length - inputs.new_tokens
    return prompt[:_HEAD], inputs.tokens(min(len(prompt) // 2, room), 1200), prompt[_HEAD:]


def hint_on_the_cache(replies: Sequence[Reply]) -> str:
    """The hint for replies that are wrong, though the same prompts are right from an empty cache."""
    if any(reply.path.startswith(MOVED_IN_THE_CACHE) for reply in replies):
        return (
            "After the middle of a prompt was removed, the server moved the cached tokens behind it, which had "
            "attended to that middle. llama-server does so under --cache-reuse: leave it out."
        )
    return "Each prompt agrees from an empty cache, so the cached prefix is probably stale or misplaced."


def same_text(judge: Judge, streamed: Reply, whole: Reply) -> None:
    """The same tokens have the same text. Where the tokens differ, their scores say whether a tie explains it."""
    if streamed.tokens != whole.tokens or streamed.text == whole.text:
        return
    if whole.text.endswith(BROKEN) or streamed.text.endswith(BROKEN) or len(whole.tokens) - 1 in whole.asked_apart:
        shorter, longer = sorted((streamed.text.rstrip(BROKEN), whole.text.rstrip(BROKEN)), key=len)
        if longer.startswith(shorter):  # a stream may hold back the tokens of a character that never ends
            return
    reason = f"The same tokens are streamed as {streamed.text!r}, and sent whole as {whole.text!r}."
    finding = judge.finding("text", reason, streamed)
    finding.details |= {"output": streamed.text, "expected": whole.text}
    finding.origin = None  # it takes two calls
    raise finding


def _contradiction(reply: Reply) -> Breach | None:
    """How a greedy reply contradicts its own scores, if it does."""
    assert reply.logprobs is not None
    if not np.isfinite(reply.logprobs).all():
        return Breach("not-finite", "The log-probabilities are not finite.")
    for at in range(len(reply.tokens)):
        if reply.top is not None and at not in reply.asked_apart and reply.logprobs[at] < reply.top[1][at, 0]:
            best = reply.top[0][at, 0]
            sentence = (
                f"At token {at + 1}, greedy decoding chose id {reply.tokens[at]}, but its scores prefer id {best}."
            )
            return Breach("not-greedy", sentence)
    return None


def _difference(reply: Reply, plain: Reply) -> str | None:
    """How two replies differ, in words, unless they are the same bit for bit."""
    at = exact.first_difference(reply.tokens, plain.tokens)
    if at is not None:
        return f"from token {at + 1} on, the tokens differ"
    actual = _listed_logprobs(reply)
    expected = _listed_logprobs(plain)
    if np.array_equal(actual, expected):
        return None
    size = f" by up to {np.abs(actual - expected).max():.2g}" if actual.shape == expected.shape else ""
    return f"the log-probabilities differ{size}"


def _listed_logprobs(reply: Reply) -> Floats:
    logprobs = reply.logprobs if reply.top is None else reply.top[1]
    assert logprobs is not None
    return logprobs
