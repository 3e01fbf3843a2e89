"""The assertions of the serving suite. Without a reference, a server is compared with itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from inferdiff.checks.itself import paths
from inferdiff.checks.judge import Judge
from inferdiff.core.errors import IN_THE_SCORES, Finding
from inferdiff.core.serving import MOVED_IN_THE_CACHE, Reply, Server
from inferdiff.inputs.tokens import Inputs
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


def as_alone(
    judge: Judge, replies: Sequence[Reply], alone: Callable[[], Sequence[Reply]], condition: str, hint: str
) -> None:
    """The replies score as the reference does or, without one, as the same requests do alone.

    ``alone`` asks for the same prompts one by one, whole and cold. ``condition`` says how the replies were asked for
    instead. ``hint`` applies if the reference shows that those alone are right.
    """
    if judge.subject.candidate.lacks_reference:
        paths.as_plain_requests(judge, cast(Server, judge.subject.engine), replies, alone(), condition)
        return
    with judge.suspecting(alone, hint):
        judge.equal_up_to_rounding(replies)


def around_a_middle(inputs: Inputs, prompt: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The prompt's head, other tokens to put after it, and the prompt's tail."""
    room = inputs.longest - len(prompt) - inputs.prompt_length - inputs.new_tokens
    return prompt[:_HEAD], inputs.tokens(min(len(prompt) // 2, room), 1200), prompt[_HEAD:]


def use_of_the_cache(replies: Sequence[Reply]) -> str:
    """The condition of these replies, in words."""
    return "with cached tokens beyond the shared prefix" if _has_moved(replies) else "with a cached prefix"


def _has_moved(replies: Sequence[Reply]) -> bool:
    return any(reply.path.startswith(MOVED_IN_THE_CACHE) for reply in replies)


def hint_on_the_cache(replies: Sequence[Reply]) -> str:
    """The hint for replies that are wrong, though the same prompts are right from an empty cache."""
    if _has_moved(replies):
        return (
            "After the middle of a prompt was removed, the server took the tokens behind it from its cache. "
            "llama-server moves them there under --cache-reuse, though they attended to that middle: leave it out. "
            "Without that flag, it has restored an earlier prompt from RAM: try --cache-ram 0."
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
