"""Which reference a run's output was compared with, and what that one cannot see."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from inferdiff.core.compared import Against
from inferdiff.core.results import Result
from inferdiff.report.basis import bases, references_of_output

_SHARPEST_FIRST: dict[str, str | None] = {
    Against.MODEL: None,
    Against.BASELINE: "the baseline. It cannot see a fault that both sides share.",
    Against.ITSELF: (
        "the server itself. It cannot see a fault that all paths share and that leaves the output plausible, such as "
        "a wrong RoPE base or chat template."
    ),
    Against.SENSE: "plain sense alone. It cannot see a fault that leaves the output plausible.",
}
"""The line on each reference, if it has one."""


def reference_lines(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """A line of the coverage table for the sharpest reference of each model. Models with the same one share it."""
    lines = []
    for basis in bases(results):
        used = references_of_output(basis.results)
        lines.append(next((line for reference, line in _SHARPEST_FIRST.items() if reference in used), None))
    for line in dict.fromkeys(filter(None, lines)):
        yield "Reference", line
