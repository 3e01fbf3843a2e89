"""The stored form of a result: one line of results.jsonl."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from inferdiff.errors import UsageError

FORMAT = 1
FILE_NAME = "results.jsonl"
VERDICTS = ("pass", "diverged", "crashed", "not-run")

NOT_APPLICABLE, INTERRUPTED, INTERNAL_ERROR = "not-applicable", "interrupted", "internal-error"
"""Kinds of ``not-run``. The first is no gap in coverage; the other two leave a run incomplete."""

_GENERATION_FIELDS = {"prompt", "text", "width", "score", "repetition"}


@dataclass
class Result:
    """docs/results.md describes each field. A new field needs a default, so that stored results still open."""

    suite: str
    check: str
    model: str
    engine: str
    device: str
    dtype: str
    verdict: str
    reason: str
    reference: str | None = None
    kind: str | None = None
    promise: str = ""
    hint: str | None = None
    input: dict[str, Any] | None = None
    details: dict[str, Any] = field(default_factory=dict)
    request: dict[str, Any] = field(default_factory=dict)
    diagnosis: dict[str, Any] = field(default_factory=dict)
    known: dict[str, Any] = field(default_factory=dict)
    accepted: bool = False
    repro: str | None = None
    bug_report: str | None = None
    cases: int = 0
    positions: int = 0
    multiples: dict[str, float | None] = field(default_factory=dict)
    sensitivity: float | None = None
    paths: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    generations: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    run: dict[str, Any] = field(default_factory=dict)

    @property
    def is_finding(self) -> bool:
        return self.verdict in ("diverged", "crashed")

    @property
    def is_red(self) -> bool:
        return self.is_finding and not self.accepted

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.check}"

    def to_line(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, allow_nan=False) + "\n"


def read_results(path: Path) -> tuple[list[Result], list[str]]:
    """Read a results folder or file. Also returns a warning if a killed run left half a line."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Name a folder that a run wrote to.") from error
    results: list[Result] = []
    warnings = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            stored = json.loads(line)
        except ValueError as error:
            if number < len(lines) or not results:
                raise UsageError(f"{file}, line {number} is not JSON.") from error
            warnings.append(f"The last line of {file} is cut off, and was left out.")
        else:
            results.append(_result(stored, f"{file}, line {number}"))
    if not results:
        raise UsageError(f"{file} holds no results.")
    return results, warnings


def _result(stored: Any, where: str) -> Result:
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UsageError(f"{where} is not an inferdiff result: it has no format version.")
    if stored["format"] > FORMAT:
        raise UsageError(f"{where} has format {stored['format']}; this inferdiff reads up to {FORMAT}. Upgrade it.")
    for name in ("suite", "check", "model", "engine", "device", "dtype", "verdict", "reason"):
        if not isinstance(stored.get(name), str):
            raise UsageError(f"{where} has no {name}.")
    if stored["verdict"] not in VERDICTS:
        raise UsageError(f"{where} has the unknown verdict {stored['verdict']!r}.")
    given = {f.name: stored[f.name] for f in fields(Result) if stored.get(f.name) is not None}
    for each in fields(Result):
        container = each.default_factory
        if isinstance(container, type) and each.name in given and not isinstance(given[each.name], container):
            raise UsageError(f"{where} has a damaged field: {each.name}.")
    for generation in given.get("generations", ()):
        if not isinstance(generation, dict) or not generation.keys() >= _GENERATION_FIELDS:
            raise UsageError(f"{where} has a damaged field: generations.")
    return Result(**given)
