"""Hold the figures of a loss against the user's budget."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from inferdiff.checks.evidence import Evidence
from inferdiff.core.errors import Finding
from inferdiff.core.words import LABELS, figure, plural
from inferdiff.judge.intervals import MIN_DOCUMENTS, Estimate


def are_within(
    budget: Mapping[str, float], figures: Mapping[str, Estimate], evidence: Evidence, section: str
) -> int | None:
    """Judge the figures, and add them to that section of the details.

    If a budget stays undecided, it returns how many windows would decide it.
    """
    details = evidence.details[section]
    windows = details["windows"]
    stored = {name: _stored(name, estimate, budget.get(name), windows) for name, estimate in figures.items()}
    details["figures"] = stored
    in_words = {name: f"{LABELS[name]} {figure(name, stored[name])}" for name in figures}
    limited = [name for name in figures if name in budget]

    if exceeded := [name for name in limited if figures[name].exceeds(budget[name])]:
        listed = "; ".join(f"{in_words[name]} against {budget[name]:g}" for name in exceeded)
        finding = Finding("loss", f"The loss is over your budget: {listed}.")
        finding.hint = "That is a bug only if the checks of the runtime or of the weights find one."
        raise finding

    of_too_few_documents = [name for name, estimate in figures.items() if estimate.documents < MIN_DOCUMENTS]
    undecided = of_too_few_documents or [name for name in limited if "windows_needed" in stored[name]]
    if undecided:
        needed = stored[undecided[0]]["windows_needed"]
        size = f"about {needed:,} windows" if needed else "more windows"
        what = f"{LABELS[undecided[0]]} in {plural(windows, 'window')}"
        evidence.incomplete = f"not enough evidence on {what}: it takes {size}"
        return max((int(stored[name].get("windows_needed") or 0) for name in limited), default=None)

    judged = "That is within your budget." if limited else "No budget was set."
    evidence.summary = f"On {windows:,} windows: {'; '.join(in_words.values())}. {judged}"
    return None


def _stored(name: str, estimate: Estimate, budget: float | None, windows: int) -> dict[str, Any]:
    """A figure as a result keeps it. If its interval holds the budget, it says how many windows would decide."""
    stored = asdict(estimate) | {"budget": budget}
    no_loss = 1.0 if name == "perplexity" else 0.0
    bound = no_loss if budget is None else budget  # without a budget, the question is whether there is any loss
    if estimate.exceeds(bound) is None:
        documents = estimate.documents_needed(bound)
        stored["windows_needed"] = documents and math.ceil(documents * windows / estimate.documents)
    return stored
