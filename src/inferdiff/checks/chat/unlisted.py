"""A reply that is only text: find tokens that spell it, each of which greedy decoding may have chosen."""

from __future__ import annotations

import numpy as np

from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding
from inferdiff.core.sampler import Drawn, Rules, Sampler
from inferdiff.core.trace import Tokens
from inferdiff.judge.processors import processed
from inferdiff.models.chat_spec import BROKEN, stated_settings


def text_is_the_references(turn: Turn) -> bool:
    spec, text = turn.spec, turn.choice.content.strip().rstrip(BROKEN)
    if not spec or not text or BROKEN in text or turn.choice.reasoning or turn.choice.tool_calls:
        return False

    def spelled(tokens: Tokens) -> str:
        return spec.decode(tokens, control=False).lstrip().rstrip(BROKEN)

    tokens: Tokens = ()
    for _ in range(turn.ask.new_tokens):
        guess = (*tokens, *spec.encode(text[len(spelled(tokens)) :]))
        tied = _tied(turn, guess)
        if (at := next((at for at in range(len(tokens), len(tied)) if guess[at] not in tied[at]), None)) is None:
            tokens = guess[: len(tied)]
            break
        ways = ((*guess[:at], token) for token in tied[at] if token not in spec.end_tokens)
        if not (tokens := next((way for way in ways if text.startswith(spelled(way)[: len(text)])), ())):
            said, own = spelled(guess[:at]), turn.token_text(tied[at][0])
            reason = (
                f"After {said[-40:]!r} the reply goes on with {text[len(said) :][:20]!r}, and the model with {own}."
            )
            finding = Finding("text", reason)
            finding.hint = (
                "The server shows no log-probabilities, so its template, weights or sampler may be the cause."
            )
            finding.details |= {"output": text, "expected": spelled((*guess[:at], tied[at][0]))}
            raise finding
        if len(spelled(tokens)) >= len(text):
            break
    turn.judge.evidence.record(Aspect.TOKENS, Against.MODEL, len(tokens))
    if turn.choice.finish == "stop" and spelled(tokens).strip() == text:
        _require_an_end_after(turn, tokens)
    turn.judge.evidence.note("The server gives no log-probabilities, so only a fault that changes the text shows.")
    return True


def _require_an_end_after(turn: Turn, tokens: Tokens) -> None:
    """The start of the right text must not pass for all of it. White space at its end may have been trimmed."""
    spec = turn.spec
    assert spec
    tied = _tied(turn, (*tokens, 0))
    if len(tied) <= len(tokens):
        return
    following = tied[-1]
    if not any(token in spec.end_tokens or not spec.decode([token], control=False).strip() for token in following):
        reason = f"The reply ends after {turn.choice.content[-40:]!r}. The model goes on with "
        hint = "The server may have a stop string or an end token that the model does not."
        wrong = {"field": "content", "wrong": turn.choice.content}
        raise turn.finding("stop", f"{reason}{turn.token_text(following[0])}.", hint, **wrong)


def _tied(turn: Turn, tokens: Tokens) -> list[list[int]]:
    """At each position, the best token and those that rounding could put before it."""
    assert turn.spec
    trace = turn.judge.comparable(turn.trace(tokens))
    rescored, floor = turn.judge.rescore(trace)
    drawn = Drawn(trace.prompt, trace.tokens, rescored.truth, end_tokens=turn.spec.end_tokens)
    sampler = Sampler(**stated_settings(turn.spec.generation))
    slacks = floor.limit("choice") * floor.token * sampler.repetition_penalty
    rows = processed(rescored.truth, drawn, sampler, Rules())
    near = (np.flatnonzero(row >= row.max() - slack) for row, slack in zip(rows, slacks, strict=True))
    return [ids[np.argsort(-row[ids])].tolist() for ids, row in zip(near, rows, strict=True)]
