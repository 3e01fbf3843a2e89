"""The verdicts that need no reference. Each is true while the bug is there. Scripts include their source."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inferdiff.core.interfaces import Tokenizer, forced_pass
from inferdiff.core.trace import Decoding, Precision, Trace
from inferdiff.engines.scripts import Answer, Beams
from inferdiff.judge.exact import broken_ranking, broken_rule, first_difference
from inferdiff.judge.floor import distance, log_softmax


def traces_of(outputs: Iterable[Any], prompt: Sequence[int], settings: Decoding, dtype: str) -> list[Trace]:
    """A trace for each answer to one prompt, or for each of its beams."""
    traces = []
    for tokens, scores, *reported in outputs:
        evidence: dict[str, Any] = (
            {} if scores is None else {"logits" if np.ndim(scores) == 2 else "logprobs": np.array(scores)}
        )
        if reported:
            evidence |= {"score": reported[0], "divisor": max(len(tokens), 1) ** vars(settings)["length_penalty"]}
            if "logits" in evidence:  # those of a beam are log-probabilities
                evidence["logprobs"] = evidence["logits"][range(len(tokens)), tokens]
        traces.append(Trace(tuple(prompt), tuple(tokens), settings, Precision.plain(dtype), **evidence))
    return traces


def traces_of_pass(answer: Answer, tokens: Sequence[int], has_encoder: bool, dtype: str) -> list[Trace]:
    prompt, _, settings = forced_pass(tokens, len(answer[0]), None, has_encoder)
    return traces_of([answer], prompt, settings, dtype)


def traces_of_turn(
    answers: Sequence[Answer], turns: Sequence[Sequence[int]], settings: Decoding, dtype: str
) -> list[Trace]:
    """The last answer, which follows all turns and answers before it."""
    said = [token for (tokens, _), turn in zip(answers[:-1], turns[1:], strict=True) for token in (*tokens, *turn)]
    return traces_of(answers[-1:], turns[0], replace(settings, prefix=(*settings.prefix, *said)), dtype)


def breaks_a_rule(traces: Sequence[Trace]) -> bool:
    broken = [str(reason) for trace in traces if (reason := broken_rule(trace))]
    print("\n".join(broken) or "The output keeps to the settings.")
    return bool(broken)


def misranks(beams: Sequence[Trace]) -> bool:
    broken = broken_ranking(beams)
    print(broken or "The beams all differ, and the best comes first.")
    return bool(broken)


def require_answers(answers: Sequence[Answer], earlier: list[list[int]]) -> None:
    assert [list(tokens) for tokens, _ in answers[:-1]] == earlier, "a tie has led to another conversation"


def misses(answer: Answer, step: int, before: list[int], expected: Mapping[int, float], allowed: float) -> bool:
    tokens, scores = answer
    assert list(tokens[: len(before)]) == before, "a tie has led to other tokens, for which no scores are given here"
    logprobs = scores[step]
    if not isinstance(logprobs, dict):
        logprobs = dict(enumerate(log_softmax(np.array(logprobs)))) if np.ndim(logprobs) else {tokens[step]: logprobs}
    known = sorted(logprobs.keys() & expected.keys())
    assert known, "no score is given here for any of the engine's tokens"
    for token in known:
        print(f"Token {token} has the log-probability {logprobs[token]:.6f}, and should have {expected[token]:.6f}.")
    return not all(abs(logprobs[token] - expected[token]) <= allowed for token in known)


def has_another_answer(after: Answer, alone: Answer, allowed: float) -> bool:
    """A kept cache may change the rounding, and so decide a tie. Identical scores decide none."""
    (tokens, scores), (fresh_tokens, fresh) = after, alone
    at = first_difference(tokens, fresh_tokens)
    steps = min(len(tokens), len(fresh_tokens), len(tokens) if at is None else at + 1)
    error = (distance(scores[:steps], fresh[:steps]) if fresh.ndim == 2 else abs(scores[:steps] - fresh[:steps])).max()
    print(f"After the other calls: {tokens}\nOn a fresh model:      {fresh_tokens}")
    print(f"The scores differ by {error:.2g}. Rounding explains up to {allowed}.")
    if at is None or not error <= allowed:
        return not error <= allowed
    if not error or at == steps:
        return True
    return bool(fresh.ndim == 2 and abs(fresh[at, tokens[at]] - fresh[at, fresh_tokens[at]]) > allowed)


def has_other_beams(after: Beams, alone: Beams, allowed: float) -> bool:
    ours, fresh = ([tokens for tokens, _, _ in beams] for beams in (after, alone))
    print(f"After the other calls: {ours}\nOn a fresh model:      {fresh}")
    if len(ours) != len(fresh):
        return True
    error = np.max([abs(one[2] - other[2]) * len(other[0]) for one, other in zip(after, alone, strict=True)])
    print(f"The scores differ by {error:.2g}. Rounding explains up to {allowed}.")
    return bool(not error <= allowed or (not error and ours != fresh))


def differs(given: Sequence[Any], actual: Sequence[Any], expected: Sequence[Any], spaces: str | None) -> bool:
    wrong = False
    for case, ours, theirs in zip(given, actual, expected, strict=True):
        print(f"{case!a} gives {ours!a}, and should give {theirs!a}.")
        if spaces == "dropped":  # this tokenizer keeps no spaces
            ours, theirs = ours.replace(" ", ""), theirs.replace(" ", "")
        if spaces == "added" and ours == f" {theirs}":  # this tokenizer puts a space before a text
            continue
        wrong |= ours != theirs
    return wrong


def has_another_template(tokenizer: Tokenizer, messages: list[dict[str, str]], prompt: str) -> bool:
    """The engine's own tokenizer reads both prompts, so only the templates count."""
    ids = tokenizer.chat(messages) if tokenizer.info.has_chat_template else []
    print(f"The chat template makes {tokenizer.stream([ids])[0]!a}, and should make {prompt!a}.")
    return bool(ids != tokenizer.encode([prompt])[0].tolist())


def misstates(stated: Mapping[str, Any], expected: Mapping[str, list[Any]]) -> bool:
    wrong = False
    for field, right in expected.items():
        for value in {value for name, value in stated.items() if name.endswith(field)} or {None}:
            print(f"{field} is {value}, and the original's is {right[0]}.")
            wrong |= not any(
                value == each or (value and each and math.isclose(value, each, rel_tol=2**-22)) for each in right
            )
    return wrong
