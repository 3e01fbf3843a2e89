"""Promises that hold exactly, whatever the rounding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from inferdiff.core.errors import Breach
from inferdiff.core.trace import Beam, Greedy, Trace
from inferdiff.judge import calibration


def first_difference(left: Sequence[object], right: Sequence[object]) -> int | None:
    """The first index at which two sequences differ, or at which one ends. ``None`` if they are equal."""
    for position, (one, other) in enumerate(zip(left, right, strict=False)):
        if one != other:
            return position
    return None if len(left) == len(right) else min(len(left), len(right))


def broken_rule(trace: Trace) -> Breach | None:
    """How the tokens contradict the settings, or the engine's own scores."""
    settings = trace.settings
    tokens = trace.tokens
    ends = [position for position, token in enumerate(tokens) if token in settings.end_tokens]
    if ends and ends[0] != len(tokens) - 1:
        end = ends[0]
        return Breach("after-end-token", f"Generation went on after the end token {tokens[end]} at token {end + 1}.")
    if len(tokens) > settings.new_tokens or (len(tokens) < settings.new_tokens and not ends):
        return Breach(
            "wrong-length",
            f"Asked for {settings.new_tokens} tokens, the engine gave {len(tokens)}, and no end token explains it.",
        )
    if isinstance(settings, Beam) and settings.allowed:
        outside = set(tokens) - set(settings.allowed)
        if outside:
            message = f"A beam holds id {min(outside)}, which the search was not allowed to use."
            return Breach("forbidden-token", message)
    if isinstance(settings, Greedy) and trace.logits is not None:
        chosen_logits = trace.logits[np.arange(len(tokens)), tokens]
        passed_over = np.flatnonzero(chosen_logits < trace.logits.max(axis=-1))
        if passed_over.size:
            step = int(passed_over[0])
            best = int(trace.logits[step].argmax())
            return Breach(
                "not-greedy",
                f"At token {step + 1}, greedy decoding chose id {tokens[step]}, but its own logits prefer id {best}.",
            )
    return two_scores(trace)


def two_scores(trace: Trace) -> Breach | None:
    """The first chosen token whose log-probability is not that of its own entry among the likeliest tokens."""
    if trace.top is None or trace.logprobs is None:
        return None
    top_ids, top_logprobs = trace.top
    for step, (token, logprob) in enumerate(zip(trace.tokens, trace.logprobs, strict=True)):
        listed = top_logprobs[step][top_ids[step] == token]
        # One of the two may have been stored in bfloat16, or printed with few digits.
        same = np.isclose(
            listed, logprob, rtol=calibration.HARMLESS_CHANGE, atol=calibration.OWN_SCORES, equal_nan=True
        )
        if listed.size and not same.any():
            start = f"At token {step + 1}, the chosen id {token} has the log-probability {logprob:.4g}"
            return Breach("two-scores", f"{start}, but {listed[0]:.4g} in the list of the likeliest tokens.")
    return None


def broken_ranking(beams: Sequence[Trace]) -> Breach | None:
    """How a search's list of beams is wrong in itself: empty, with a repeat, or out of order."""
    if not beams:
        return Breach("no-beam", "The search returned no beam.")
    if len({beam.tokens for beam in beams}) < len(beams):
        return Breach("repeated-beam", "The search returned the same beam twice.")
    scores = [beam.score for beam in beams if beam.score is not None]
    if scores != sorted(scores, reverse=True) and np.isfinite(scores).all():
        shown = ", ".join(f"{score:.4f}" for score in scores)
        return Breach("unordered-beams", f"The beams are not in order of their scores: {shown}.")
    return None


def same_routes(one: Trace, other: Trace, inputs: int) -> bool:
    """Whether both traces sent their first ``inputs`` tokens to the same experts."""
    if one.routes is None or other.routes is None:
        return True
    pairs = zip(one.routes, other.routes, strict=True)
    return all(np.array_equal(np.sort(left[:inputs]), np.sort(right[:inputs])) for left, right in pairs)
