"""What is known of a finding's cause as soon as it shows. It is kept as tags, for grouping and for known issues."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from inferdiff.checks.sources import Sources
from inferdiff.core import tags
from inferdiff.core.errors import IN_THE_SCORES, Finding, NotRun
from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import Beam, Floats, Trace
from inferdiff.judge import exact
from inferdiff.judge.floor import log_softmax, measure_floor
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact

_LOST = {facts.ROPE_BASE: "lost-rope-base", facts.WINDOW: "lost-window"}
_OF_THE_METADATA = {tags.WRONG_METADATA, *_LOST.values()}


class Stored(Protocol):
    """A model that is checked from its files, unlike the callables that ``assert_agree`` takes."""

    sources: Sources

    @property
    def candidate(self) -> Artifact: ...
    @property
    def reference(self) -> Reference: ...
    @property
    def differences(self) -> list[str]: ...


def of_metadata(finding: Finding, model: Stored, wrong: facts.Mismatches) -> None:
    """Add advice to a finding in the metadata, and name its field as a finding in the scores would."""
    _name_the_field(finding, model, list(wrong))
    mended, remedy = model.candidate.remedy(wrong)
    finding.hint = "The fault is in the converted files, not in the original."
    if rest := " and ".join(name for name in wrong if name not in mended):
        finding.hint += f" If the converter got the {rest} wrong, it will do so again: try another release of it."
    finding.hint += f" {remedy}".rstrip()


def of_scores(finding: Finding, model: Stored, trace: Trace) -> None:
    """Add what the model's files and the wrong sequence tell."""
    if len(trace.settings.end_tokens) > 1:
        finding.tags.add("several-end-tokens")
    original = model.sources.original
    if finding.kind not in IN_THE_SCORES or original is None:
        return
    from inferdiff.reference.ranges import is_clipped  # late: it imports torch

    _name_the_field(finding, model, [name for name in model.differences if name in facts.IN_THE_LOGITS])
    finding.tags |= _tags_of_the_length(trace, json.loads((original.folder / "config.json").read_bytes()))
    with contextlib.suppress(NotRun):
        if is_clipped(model.reference, trace):
            finding.remark(
                tags.CLIPPED, "On this input, the model's activations exceed what the compute type can hold."
            )


def on_the_feature(finding: Finding, hint: str) -> None:
    """Note that the same input is right without the feature under test."""
    finding.cause = "feature"
    finding.hint = hint
    _apart_from_the_files(finding, tags.NEEDS_FEATURE)


def on_the_plain_path(finding: Finding, reference: Reference, traces: Sequence[Trace], plain: Sequence[Trace]) -> None:
    """Note that the same input is wrong in ``plain`` too. If that is the only fault, the two paths are wrong alike."""
    pairs = ((one, other) for one in traces for other in plain if _context(one) == _context(other))
    differ = False
    with contextlib.suppress(NotRun):  # of the reference, which must not cost the finding
        differ = any(_differ(one, other, reference) for one, other in pairs)
    if differ:
        finding.cause = "both"
        finding.hint = (
            "The same input is wrong in another way without the feature under test, so there are probably two faults."
        )
        _apart_from_the_files(finding, tags.SECOND_FAULT)
    else:
        finding.cause = "deeper"
        finding.hint = "The same input is also wrong without the feature under test, so that feature is not the cause."
        finding.tags.add(tags.WITHOUT_FEATURE)


def _tags_of_the_length(trace: Trace, config: Mapping[str, Any]) -> set[str]:
    """The tags that say where a sequence's length lies among the lengths that the model's config names."""
    sizes = {name: value for name, value in config.items() if isinstance(value, int)}
    fed = len(_context(trace))
    window = sizes.get("sliding_window") or math.inf
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    is_extended = sizes.get("max_position_embeddings", 0) > sizes.get("original_max_position_embeddings", math.inf)
    conditions = {
        "short-prompt": fed <= 2,
        "prompt-past-window": fed > window,
        "past-window": fed + len(trace.tokens) > window,
        "unscaled-extension": is_extended and not is_scaled,
    }
    return {tag for tag, holds in conditions.items() if holds}


def _name_the_field(finding: Finding, model: Stored, wrong: Sequence[str]) -> None:
    """If one of the ``wrong`` facts changes the logits, lay the finding to its field in the candidate's files."""
    causes = [name for name in model.differences if name in wrong and name in facts.IN_THE_LOGITS]
    if not causes:
        return
    fact = model.sources.facts(model.candidate)[causes[0]]
    finding.tags.add(tags.WRONG_METADATA)
    finding.diagnosis["tensor"] = fact.field
    # With a second wrong field it gets no such tag, so that accepting the loss of one does not accept both.
    if len(wrong) == 1 and wrong[0] in _LOST and (not fact.stated or fact.value is None):
        finding.tags.add(_LOST[wrong[0]])


def _apart_from_the_files(finding: Finding, tag: str) -> None:
    """Give the finding this tag, in place of those that blame the files."""
    finding.tags = finding.tags - _OF_THE_METADATA | {tag}
    finding.diagnosis.pop("tensor", None)


def _context(trace: Trace) -> tuple[int, ...]:
    return (*trace.prompt, *trace.settings.prefix)


def _differ(one: Trace, other: Trace, reference: Reference) -> bool:
    """Whether two traces differ by more than the rounding of both explains, up to where their tokens part.

    In a mixture of experts, a router's tie could explain more, so those never count as different.
    """
    ones_best = _best(one)
    others_best = _best(other)
    if ones_best is None or others_best is None or isinstance(one.settings, Beam) or one.routes:
        return False
    count = min(len(ones_best), len(others_best))
    parting = exact.first_difference(one.tokens, other.tokens)
    if parting is not None:
        count = min(count, parting + 1)
    with np.errstate(invalid="ignore", over="ignore"):
        floor = measure_floor(reference.rescore(one))
        allowed = 2 * floor.limit("token/worst") * floor.logprob[:count]
        return bool((np.abs(ones_best[:count] - others_best[:count]) > allowed).any())


def _best(trace: Trace) -> Floats | None:
    """The log-probability of the likeliest token at each step."""
    if trace.logits is not None:
        return np.asarray(log_softmax(trace.logits).max(axis=-1))
    return None if trace.top is None else np.asarray(trace.top[1].max(axis=-1))
