"""The summary of an acceptance as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from acceptance.outcomes import Outcome

_MOST_LINES = 8
_VERDICTS = {
    0: "Accepted: every part finished green.",
    1: "Not accepted: there is a finding, or a planted fault was missed.",
    2: "No verdict: not every part finished green.",
}


def format_summary(summary: dict[str, Any], outcomes: Sequence[Outcome]) -> str:
    commit = f"Commit {summary['commit'][:12]}{' with uncommitted changes' * summary['dirty']}"
    shown = ("python", "torch", "transformers", "gpu")
    host = [f"{name} {summary['environment'][name]}" for name in shown if name in summary["environment"]]
    lines = [f"{commit}, on {summary['device']} with {summary['cores']} cores, in {summary['seconds']:.0f} s."]
    lines += [*[", ".join(host)] * bool(host), ""]
    for each in outcomes:
        seconds = "" if each.seconds is None else f"{each.seconds:.0f} s"
        counts = ", ".join(f"{count:,} {name}" for name, count in each.counts.most_common())
        lines.append(f"{each.part:<16} {each.outcome:<12} {seconds:>6}  {counts}".rstrip())
        lines += [f"    {line}" for line in (*filter(None, [each.reason]), *_some(each.red), *_some(each.gaps))]
    if figures := [row for each in outcomes for row in each.figures]:
        columns = "{evidence:<18} {precision:<10} {comparisons:>11} {largest!s:>8} {limit!s:>6}"
        lines += ["", "Multiples of the noise floor in the calibration:"]
        lines += [columns.format(**row) for row in ({name: name for name in figures[0]}, *figures)]
    return "\n".join([*lines, "", _VERDICTS[summary["exit_code"]]])


def _some(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    shown = [" ".join(line.split())[:240] for line in lines[:_MOST_LINES]]
    return shown + [f"summary.json has {more:,} more."] * (more > 0)
