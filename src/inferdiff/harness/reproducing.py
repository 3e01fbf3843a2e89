"""Note in a finding what its script must know, while the model is still loaded."""

from __future__ import annotations

from inferdiff.harness.subject import Subject
from inferdiff.report.results import Result


def add_facts(result: Result, subject: Subject | None) -> None:
    if subject is not None and subject.options.python:
        result.details["python"] = subject.options.python
