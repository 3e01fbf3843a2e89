"""What quantizations cost, side by side: one row for each quantized model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inferdiff.core import tags
from inferdiff.core.results import INTERNAL_ERROR, INTERRUPTED, UNDECIDED, Result
from inferdiff.core.words import some

# The parts of a quantized model that each get a verdict:
RUNTIME = "runtime"
WEIGHTS = "weights"
METADATA = "metadata"
_SUITES_OF_THE_RUNTIME = ("decoding", "attention")
"""A finding in these is a bug of the runtime. A pass in them is too little to call it right."""


class Meaning(NamedTuple):
    """How the page explains one figure of a loss."""

    words: str
    budget: str
    """An example of a limit, which shows its form."""
    measured: tuple[str, str, str] | None = None
    """A typical value for each of ``MEASURED``, from the table in docs/reference/measurements.md."""


MEASURED = ("8 bits (q8_0)", "4 bits (gptq4, q4_0)", "int8 (CTranslate2)")
MEANINGS = {
    "kl": Meaning(
        "How far the next token's probabilities are from the original's, on average, in nats. 0 is no change.",
        "0.1",
        ("0.001", "0.119 to 0.205", "0.246"),
    ),
    "kl99": Meaning("The KL that only one token in a hundred exceeds. It shows rare damage that the mean hides.", "1"),
    "flips": Meaning(
        "The share of positions where the likeliest token is not the original's, so that greedy output would part.",
        "10%",
        ("1.1%", "13.4% to 18.3%", "15.5%"),
    ),
    "perplexity": Meaning(
        "The perplexity on the text, divided by the original's. 1 is no change, and 1.1 is 10% worse.",
        "1.1",
        ("1.001", "1.121 to 1.186", "1.273"),
    ),
    "exact": Meaning(
        "How far the share of source lines that greedy decoding completes exactly falls, in percentage points.",
        "2%",
        ("0.0%", "1.2% to 3.7%", "2.4%"),
    ),
}


@dataclass
class Quantized:
    """One quantized model in one engine."""

    results: list[Result] = field(default_factory=list)

    @property
    def label(self) -> str:
        first = self.results[0]
        name = first.model.rpartition("::")[2]
        file_name = name.rstrip("/").rpartition("/")[2]
        return f"{file_name} in {first.engine}"

    @property
    def verdicts(self) -> dict[str, str]:
        """A word for each part. One whose own check failed by another part's fault is "not judged"."""
        wrong_fields = {result.diagnosis.get("tensor") for result in self.results if result.kind == "metadata"} - {None}
        blamed = {_blamed(result, wrong_fields) for result in self.results if result.is_finding}
        verdicts = {}
        for part in (RUNTIME, WEIGHTS, METADATA):
            ran = [result for result in self.results if result.verdict != "not-run" and _part_checked(result) == part]
            if part in blamed:
                verdicts[part] = "bug"
            elif any(result.is_finding for result in ran):
                verdicts[part] = "not judged"
            else:
                verdicts[part] = "right" if ran else "not checked"
        return verdicts

    def section(self, name: str) -> dict[str, Any]:
        """The first of the results' details under this key."""
        return next((result.details[name] for result in self.results if name in result.details), {})

    @property
    def figures(self) -> dict[str, Any]:
        return {**self.section("loss").get("figures", {}), **self.section("completions").get("figures", {})}

    @property
    def bytes(self) -> int | None:
        size: int | None = self.section("loss").get("bytes")
        return size

    @property
    def budgets(self) -> list[bool]:
        """For each figure with a budget, whether its whole interval lies within that."""
        limited = [figure for figure in self.figures.values() if figure.get("budget") is not None]
        return [figure.get("high") is not None and figure["high"] <= figure["budget"] for figure in limited]

    @property
    def is_fit_to_ship(self) -> bool:
        """Whether it keeps to the budget, its runtime is right, and nothing about it is red or undecided."""
        is_open = any(result.is_red or _leaves_it_open(result) for result in self.results)
        return bool(self.budgets) and all(self.budgets) and self.verdicts[RUNTIME] == "right" and not is_open


def _measures_loss(result: Result) -> bool:
    return "loss" in result.details or "completions" in result.details


def _leaves_it_open(result: Result) -> bool:
    """Whether a check did not run in a way that leaves the model's fitness undecided."""
    if result.verdict != "not-run":
        return False
    return _measures_loss(result) or result.kind in (UNDECIDED, INTERRUPTED, INTERNAL_ERROR)


def _part_checked(result: Result) -> str | None:
    """The part of a quantized model that a result is the own check of."""
    return METADATA if result.suite == "conversion" else result.part


def which_to_ship(models: Sequence[Quantized]) -> str | None:
    """Of several quantizations of one original under a budget, the smallest that is fit to ship."""
    if len(models) < 2 or not any(model.budgets for model in models):
        return None
    fit = sorted((model for model in models if model.is_fit_to_ship), key=lambda model: model.bytes or math.inf)
    if not fit:
        return f"Ship none of {some([model.label for model in models])}: none passes its checks within your budget."
    smallest = fit[0]
    if len(fit) == 1:
        return f"Choose {smallest.label}: only this one passes its checks within your budget."
    if not smallest.bytes:
        return f"Choose among {some([model.label for model in fit])}: each passes its checks within your budget."
    return (
        f"Choose {smallest.label}: at {smallest.bytes / 1e6:,.1f} MB, it is the smallest of the {len(fit)} that pass "
        "their checks within your budget."
    )


def _blamed(finding: Result, wrong_fields: set[str | None]) -> str | None:
    """The part of the model that a finding is a bug of, if it is of one."""
    if not finding.tags & tags.OF_THE_FEATURE:
        tensor = finding.diagnosis.get("tensor")
        if finding.kind == "metadata" or tags.WRONG_METADATA in finding.tags or tensor in wrong_fields:
            return METADATA
        if tensor:
            return WEIGHTS
    return RUNTIME if finding.suite in _SUITES_OF_THE_RUNTIME else _part_checked(finding)


def quantized_models(results: Iterable[Result]) -> dict[str, list[Quantized]]:
    """The quantized models among the results, by the original that they were made from."""
    models: dict[tuple[str, str, str], Quantized] = defaultdict(Quantized)
    for result in results:
        models[result.model, result.engine, result.device].results.append(result)
    by_original = defaultdict(list)
    for model in models.values():
        was_checked = any(result.suite == "quantization" and result.verdict != "not-run" for result in model.results)
        if was_checked or model.figures:
            first = model.results[0]
            original = first.reference or first.model.rpartition("::")[0] or first.model
            by_original[original].append(model)
    return by_original
