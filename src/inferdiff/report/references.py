"""Which reference a run's output was compared with, why, and what that one cannot see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inferdiff.core.compared import Against
from inferdiff.core.options import AGAINST_ENGINE, AGAINST_ITSELF, AGAINST_MODEL
from inferdiff.core.results import Result
from inferdiff.report.basis import bases, references_of_output

_SHARPEST_FIRST: dict[str, tuple[str, str]] = {
    Against.MODEL: ("the model in transformers", "a fault in the model's files, which both sides read"),
    Against.PLAIN_RUN: (
        "the same program with its optimisations off",
        "a fault that this plain run shares, such as one in the model's files or in the engine's code for the model",
    ),
    Against.BASELINE: ("the baseline", "a fault that both sides share"),
    Against.ITSELF: (
        "the server itself",
        "a fault that all paths share and that leaves the output plausible, such as a wrong RoPE base or chat template",
    ),
    Against.SENSE: ("plain sense alone", "a fault that leaves the output plausible"),
}
"""Each reference in words, and what it cannot see."""
_CHOSEN = {AGAINST_MODEL: Against.MODEL, AGAINST_ENGINE: Against.PLAIN_RUN, AGAINST_ITSELF: Against.ITSELF}


def chosen_reference(run: Mapping[str, Any]) -> str | None:
    """The line on the reference that was chosen for a launch command. A run without a command has none."""
    chosen = _CHOSEN.get(run.get("against", ""))
    if chosen is None:
        return None
    because = run.get("against_because")
    return _line(chosen, f", since {because}" if because else ", as --against asks")


def reference_lines(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """A line of the coverage table for the sharpest reference of each model. Models with the same one share it."""
    lines = (_line_of(basis.results) for basis in bases(results))
    for line in dict.fromkeys(filter(None, lines)):
        yield "Reference", line
    for caveat in dict.fromkeys(str(result.details.get("plain_caveat", "")) for result in results):
        if caveat:
            yield "Limit of the reference", caveat


def _line_of(results: Sequence[Result]) -> str | None:
    """It names the reference that gave verdicts, which may be a weaker one than was chosen."""
    run = results[-1].run
    used = references_of_output(results)
    sharpest = next((reference for reference in _SHARPEST_FIRST if reference in used), None)
    chosen = _CHOSEN.get(run.get("against", ""))
    if sharpest is None:
        return None
    if chosen is None:
        return None if sharpest == Against.MODEL else _line(sharpest, "")
    if sharpest == chosen:
        return chosen_reference(run)
    return _line(sharpest, f", since no output was compared with {_SHARPEST_FIRST[chosen][0]}")


def _line(reference: str, why: str) -> str:
    name, blind_spot = _SHARPEST_FIRST[reference]
    return f"{name}{why}. It cannot see {blind_spot}."
