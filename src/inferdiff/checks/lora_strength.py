"""Find the factor by which an engine has scaled a LoRA adapter. It is named only if the scores then agree."""

from __future__ import annotations

import contextlib
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inferdiff.checks.subject import Subject
from inferdiff.core import tags
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import Floats, Trace
from inferdiff.judge.floor import log_softmax
from inferdiff.models.json_files import read_config
from inferdiff.models.lora import CONFIG, WEIGHTS, Lora

_TRIES = 5
"""Each loads a reference."""
_NEAR = 1.25
"""A usual factor is tried first if it is within this multiple of the estimate."""
_IN_WORDS = {0.125: "an eighth of", 0.25: "a quarter of", 0.5: "half of", 2.0: "twice"}


@dataclass(frozen=True)
class _Search:
    strength: float | None
    reference: Reference | None


def explain(finding: Finding, subject: Subject, trace: Trace, agrees: Callable[[Reference], bool]) -> None:
    """``agrees`` tells whether the trace passes against a reference. One search serves all findings of a subject."""
    assert subject.lora
    mistakes = _usual_mistakes(subject.lora)
    usual = [*mistakes, *_IN_WORDS]
    with contextlib.suppress(NotRun):
        search = subject.part("strength of the adapter", lambda: _search(subject, trace, agrees, usual))
        if search.strength is None or search.reference is None or not agrees(search.reference):
            return
        share = _IN_WORDS.get(search.strength, f"{search.strength:.3g} times")
        cause = mistakes.get(search.strength, "Look at the alpha and the scale with which the engine has loaded it.")
        finding.hint = f"The adapter has {share} its strength: at that scale, the reference gives these scores. {cause}"
        finding.tags.add(tags.ADAPTER_STRENGTH)
        finding.diagnosis["adapter_strength"] = search.strength


def _usual_mistakes(adapter: Lora) -> dict[float, str]:
    """By the factor that each gives."""
    config = read_config(adapter.folder / CONFIG)
    rank, alpha = config.get("r") or adapter.rank, config.get("lora_alpha", 8)
    is_stabilized = config.get("use_rslora")
    scale = alpha / (math.sqrt(rank) if is_stabilized else rank)
    mistakes = {1 / scale: "The engine ignores lora_alpha."} if scale else {}
    if is_stabilized:
        mistakes[1 / math.sqrt(rank)] = (
            "The adapter has use_rslora, so its scale is alpha over the root of the rank, and the engine divides by "
            f"the rank. Convert or load it with a lora_alpha of {alpha * math.sqrt(rank):g}, and without use_rslora."
        )
    return {factor: cause for factor, cause in mistakes.items() if factor != 1}


def _search(subject: Subject, trace: Trace, agrees: Callable[[Reference], bool], usual: list[float]) -> _Search:
    """Each estimate comes from the line through the two strengths that have come closest to the engine's scores."""
    errors = {0.0: _errors(subject.reference, trace), 1.0: _errors(subject.merged_reference, trace)}
    for _ in range(_TRIES):
        best, second = sorted(errors, key=lambda strength: float(np.linalg.norm(errors[strength])))[:2]
        slope = (errors[second] - errors[best]) / (second - best)
        with np.errstate(invalid="ignore", divide="ignore"):
            estimate = best - float(slope @ errors[best] / (slope @ slope))
        if not math.isfinite(estimate):
            break
        untried = [factor for factor in usual if factor not in errors]
        near = [factor for factor in untried if factor / _NEAR <= estimate <= factor * _NEAR]
        near.sort(key=lambda factor: abs(factor - estimate))
        strengths = [*near[:1], *(float(f"{estimate:.{digits}g}") for digits in (2, 3, 4)), *untried]
        if (strength := next((each for each in strengths if each not in errors), None)) is None:
            break
        reference = _reference_at(subject, strength)
        if agrees(reference):
            return _Search(strength, reference)
        errors[strength] = _errors(reference, trace)
        del reference  # before the next one is loaded
    return _Search(None, None)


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


def _reference_at(subject: Subject, strength: float) -> Reference:
    assert subject.lora
    config = read_config(subject.lora.folder / CONFIG)
    alphas = {pattern: alpha * strength for pattern, alpha in (config.get("alpha_pattern") or {}).items()}
    scaled = {**config, "lora_alpha": config.get("lora_alpha", 8) * strength, "alpha_pattern": alphas}
    with tempfile.TemporaryDirectory(prefix="inferdiff-") as folder:
        Path(folder, CONFIG).write_text(json.dumps(scaled))
        Path(folder, WEIGHTS).symlink_to((subject.lora.folder / WEIGHTS).absolute())
        return subject.load_reference(Lora(Path(folder)))
