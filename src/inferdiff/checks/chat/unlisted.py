"""A reply that is only text: find tokens that spell it, each of which greedy decoding may have chosen."""

from __future__ import annotations

import numpy as np

from inferdiff.checks.chat.greedy import settings_of_the_flags
from inferdiff.checks.chat.stopping import EARLY_END_HINT
from inferdiff.checks.chat.traces import trace_with_tokens
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding
from inferdiff.core.sampler import Drawn, Rules, Sampler
from inferdiff.core.trace import Tokens
from inferdiff.judge.processors import processed
from inferdiff.models.chat_spec import BROKEN, ChatSpec, stated_settings


def text_is_the_references(turn: Turn) -> bool:
    spec = turn.spec
    text = turn.choice.content.strip().rstrip(BROKEN)
    if not spec or not text or BROKEN in text or turn.choice.reasoning or turn.choice.tool_calls:
        return False
    tokens = _greedy_tokens_that_spell(text, turn, spec)
    turn.judge.evidence.record(Aspect.TOKENS, Against.MODEL, len(tokens))
    if turn.choice.finish == "stop" and _spelled(tokens, spec).strip() == text:
        _require_an_end_after(tokens, turn, spec)
    turn.judge.evidence.note("The server gives no log-probabilities, so only a fault that changes the text shows.")
    return True


def _greedy_tokens_that_spell(text: str, turn: Turn, spec: ChatSpec) -> Tokens:
    """Raises a finding if there are none.

    The model need not split its text as the tokenizer does. So each round encodes the rest of the text as a guess,
    keeps the start of it that is greedy, and goes on with a greedy token that also fits the text.
    """
    tokens: Tokens = ()
    for _ in range(turn.call.settings.max_tokens):
        guess = (*tokens, *spec.encode(text[len(_spelled(tokens, spec)) :]))
        tied = _tied_for_best(guess, turn, spec)
        not_greedy = [at for at in range(len(tokens), len(tied)) if guess[at] not in tied[at]]
        if not not_greedy:
            return guess[: len(tied)]
        at = not_greedy[0]
        continuations = [(*guess[:at], token) for token in tied[at] if token not in spec.end_tokens]
        fitting = [longer for longer in continuations if text.startswith(_spelled(longer, spec)[: len(text)])]
        if not fitting:
            raise _other_text(text, guess[:at], tied[at][0], turn, spec)
        tokens = fitting[0]
        if len(_spelled(tokens, spec)) >= len(text):
            break
    return tokens


def _other_text(text: str, agreed: Tokens, best: int, turn: Turn, spec: ChatSpec) -> Finding:
    start = _spelled(agreed, spec)
    rest = text[len(start) :]
    reason = f"After {start[-40:]!r} the reply goes on with {rest[:20]!r}, and the model with {turn.token_text(best)}."
    finding = Finding("text", reason)
    finding.hint = "The server shows no log-probabilities, so its template, weights or sampler may be the cause."
    finding.details |= {"output": text, "expected": _spelled((*agreed, best), spec)}
    return turn.with_origin(finding, turn.wrong_field("content"))


def _require_an_end_after(tokens: Tokens, turn: Turn, spec: ChatSpec) -> None:
    """The start of the right text must not pass for all of it. White space at its end may have been trimmed."""
    tied = _tied_for_best((*tokens, 0), turn, spec)
    if len(tied) <= len(tokens):
        return
    following = tied[-1]
    if not any(token in spec.end_tokens or not spec.decode([token], control=False).strip() for token in following):
        ending = turn.choice.content[-40:]
        reason = f"The reply ends after {ending!r}. The model goes on with {turn.token_text(following[0])}."
        raise turn.finding("stop", reason, turn.wrong_field("content"), hint=EARLY_END_HINT)


def _spelled(tokens: Tokens, spec: ChatSpec) -> str:
    return spec.decode(tokens, control=False).lstrip().rstrip(BROKEN)


def _tied_for_best(tokens: Tokens, turn: Turn, spec: ChatSpec) -> list[list[int]]:
    """At each position, the best token and those that rounding could put before it."""
    trace = turn.judge.comparable(trace_with_tokens(turn, tokens))
    rescored, floor = turn.judge.rescore(trace)
    drawn = Drawn(trace.prompt, trace.tokens, rescored.truth, end_tokens=spec.end_tokens)
    sampler = Sampler(**stated_settings(spec.generation) | settings_of_the_flags(turn.judge))
    slacks = floor.limit("choice") * floor.token * sampler.repetition_penalty
    tied = []
    for row, slack in zip(processed(rescored.truth, drawn, sampler, Rules()), slacks, strict=True):
        near = np.flatnonzero(row >= row.max() - slack)
        tied.append(near[np.argsort(-row[near])].tolist())
    return tied
