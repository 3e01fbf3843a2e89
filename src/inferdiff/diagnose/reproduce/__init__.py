"""For each finding, a script that shows it with the engine alone, and a bug report."""

from __future__ import annotations

from inferdiff.report import repro
from inferdiff.report.results import Result


def texts(result: Result) -> tuple[str, str | None]:
    return repro.script(result), None
