"""Find the factor by which an engine has scaled a LoRA adapter. It is named only if the scores then agree."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from inferdiff.core import tags
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import Floats, Trace
from inferdiff.judge.floor import log_softmax

if TYPE_CHECKING:
    from inferdiff.models.lora import Lora

_TRIES = 5
"""How many strengths are tried. Each try loads a reference."""
_NEAR = 1.25
"""A usual factor is tried first if it is within this multiple of the estimate."""
_IN_WORDS = {0.125: "an eighth of", 0.25: "a quarter of", 0.5: "half of", 2.0: "twice"}


@dataclass(frozen=True)
class Scaled:
    """A reference that has the adapter merged in at ``strength`` times its own scale."""

    strength: float
    reference: Reference


def search(
    adapter: Lora,
    trace: Trace,
    known: Mapping[float, Reference],
    load_reference: Callable[[Lora], Reference],
    agrees: Callable[[Reference], bool],
) -> Scaled | None:
    """The strength at which the trace passes, if one is found. ``agrees`` tells whether it passes against a reference.

    The search starts from the two ``known`` references, which go by their strengths.
    """
    usual = [*_usual_mistakes(adapter), *_IN_WORDS]
    errors = {strength: _errors(reference, trace) for strength, reference in known.items()}
    for _ in range(_TRIES):
        strength = _next_strength(errors, usual)
        if strength is None:
            break
        with adapter.scaled(strength) as scaled_adapter:
            reference = load_reference(scaled_adapter)
        if agrees(reference):
            return Scaled(strength, reference)
        errors[strength] = _errors(reference, trace)
        del reference  # before the next one is loaded
    return None


def explain(finding: Finding, adapter: Lora, strength: float) -> None:
    """Add the strength that the engine has applied to the finding, with its likely cause."""
    share = _IN_WORDS.get(strength, f"{strength:.3g} times")
    unknown_cause = "Look at the alpha and the scale with which the engine has loaded it."
    cause = _usual_mistakes(adapter).get(strength, unknown_cause)
    finding.hint = f"The adapter has {share} its strength: at that scale, the reference gives these scores. {cause}"
    finding.tags.add(tags.ADAPTER_STRENGTH)
    finding.diagnosis["adapter_strength"] = strength


def _usual_mistakes(adapter: Lora) -> dict[float, str]:
    """What engines are known to get wrong about this adapter's scale, by the strength that each mistake gives."""
    config = adapter.config
    rank = config.get("r") or adapter.rank
    alpha = config.get("lora_alpha", 8)
    is_stabilized = config.get("use_rslora")
    scale = alpha / (math.sqrt(rank) if is_stabilized else rank)
    mistakes = {1 / scale: "The engine ignores lora_alpha."} if scale else {}
    if is_stabilized:
        mistakes[1 / math.sqrt(rank)] = (
            "The adapter has use_rslora, so its scale is alpha over the root of the rank, and the engine divides by "
            f"the rank. Convert or load it with a lora_alpha of {alpha * math.sqrt(rank):g}, and without use_rslora."
        )
    return {factor: cause for factor, cause in mistakes.items() if factor != 1}


def _next_strength(errors: Mapping[float, Floats], usual: list[float]) -> float | None:
    """The strength to try next. It is estimated from the line through the two that came closest to the engine."""
    best, second = sorted(errors, key=lambda strength: float(np.linalg.norm(errors[strength])))[:2]
    slope = (errors[second] - errors[best]) / (second - best)
    with np.errstate(invalid="ignore", divide="ignore"):
        estimate = best - float(slope @ errors[best] / (slope @ slope))
    if not math.isfinite(estimate):
        return None
    untried = [factor for factor in usual if factor not in errors]
    near = [factor for factor in untried if factor / _NEAR <= estimate <= factor * _NEAR]
    if near:
        return min(near, key=lambda factor: abs(factor - estimate))
    rounded = [float(f"{estimate:.{digits}g}") for digits in (2, 3, 4)]
    return next((strength for strength in (*rounded, *untried) if strength not in errors), None)


def _errors(reference: Reference, trace: Trace) -> Floats:
    """The reference's log-probabilities less the engine's, for the tokens that the engine chose or listed."""
    expected = log_softmax(reference.rescore(trace).truth)
    if trace.top is not None:
        ids, actual = trace.top
    else:
        ids = np.array(trace.tokens)[:, None]
        if trace.logits is not None:
            actual = np.take_along_axis(log_softmax(trace.logits), ids, axis=-1)
        elif trace.logprobs is not None:
            actual = trace.logprobs[:, None]
        else:
            raise NotRun("the engine gives no scores")
    return np.asarray(np.take_along_axis(expected, ids, axis=-1) - actual).ravel()
