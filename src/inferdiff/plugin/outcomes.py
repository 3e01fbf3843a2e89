"""How pytest shows a check's result: a finding fails, an accepted one is an expected failure, and not-run skips."""

from __future__ import annotations

import pytest

from inferdiff.core.results import INTERNAL_ERROR, Result
from inferdiff.report.terminal import format_finding


def show_result(report: pytest.TestReport, item: pytest.Item, result: Result) -> None:
    """Set the outcome and the text of pytest's report, which comes in as a pass."""
    if result.accepted:
        report.outcome = "skipped"
        report.longrepr = format_finding(result)
        report.wasxfail = f"accepted: {result.known['id']}"
    elif result.is_finding:
        report.outcome = "failed"
        report.longrepr = format_finding(result)
    elif result.kind == INTERNAL_ERROR:
        report.outcome = "failed"
        report.longrepr = _encodable(f"{result.reason}\n{result.details['traceback']}")
    elif result.verdict == "not-run":
        report.outcome = "skipped"
        report.longrepr = str(item.path), item.location[1] or 0, _encodable(result.reason)


def _encodable(text: str) -> str:
    """The text with escapes for what is not UTF-8, such as some file names. xdist could not send it otherwise."""
    return text.encode(errors="backslashreplace").decode()
