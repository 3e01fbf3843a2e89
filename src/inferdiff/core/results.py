"""The stored form of a result: one line of results.jsonl."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from inferdiff.core import compared
from inferdiff.core.compared import MIN_POSITIONS, OUTPUT, Compared
from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError
from inferdiff.core.questions import Question

FORMAT = 1
FILE_NAME = "results.jsonl"
EARLIER = "earlier"
"""The folder, beside the results, of the runs before them."""
EMPTY_NAME = "empty-shard.txt"
"""What a shard without checks leaves in its folder, in place of results."""
VERDICTS = ("pass", "diverged", "crashed", "not-run")

NO_TIME, UNDECIDED = "no-time", "undecided"
"""Kinds of ``not-run`` under ``--minutes``. In the second, something looked wrong, so the run cannot be green."""
NOT_APPLICABLE, INTERRUPTED, INTERNAL_ERROR = "not-applicable", "interrupted", "internal-error"
"""Kinds of ``not-run``. The first is no gap in coverage; the other two leave a run incomplete."""

ASKED_OF = "asked_of"
"""In a result's details: the model and engine of its check, where the result speaks of the original instead."""

SERVED_BY, SENT = "served_by", "sent"
"""There too: the engine that a server is, where the run has only its URL, and what the check has sent it."""

NO_VALID_CALL = "no_valid_call"
"""There too: what the model replied when it was asked to call a tool, and wrote no valid call."""

TOKENIZER_CALL = "tokenizer_call"
"""In a result's details: what its check asks of a tokenizer, such as ``encode``. A script makes the same call."""

TENSOR_TYPE = "tensor_type"
"""There too: the type of most of a file's weights, which may not be the file's dtype."""

_GENERATION_FIELDS = {"prompt", "text", "width", "score", "repetition"}

Key = tuple[str, str, str, str | None, str, str, str]


def in_a_key(dtype: str) -> str:
    """A file of quantized blocks has one dtype. A stored result may name its commonest tensors: q5_0 for q4_k_m."""
    return "blocks" if re.fullmatch(r"[it]?q\d\w*|mxfp4\w*", dtype) else dtype


@dataclass
class Result:
    """docs/reference/files.md describes each field. A new one needs a default, so that stored results still open."""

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
    compared: list[Compared] = field(default_factory=list)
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
    def has_a_verdict(self) -> bool:
        """Whether it answers its question. An accepted crash has compared nothing, so it does not."""
        return self.is_red or self.verdict == "diverged" or (self.verdict == "pass" and bool(self.compared))

    @property
    def output_positions(self) -> int:
        """At how many positions its verdict rests on the model's output."""
        count = sum(record["count"] for record in self.compared if record["what"] in OUTPUT)
        return count if self.has_a_verdict else 0

    @property
    def judges_the_output(self) -> bool:
        return self.is_red or self.output_positions >= (1 if self.is_finding else MIN_POSITIONS)

    @property
    def tags(self) -> set[str]:
        return set(self.details.get("signs", ()))

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.check}"

    @property
    def key(self) -> Key:
        """Results of different runs with one key answer the same question."""
        return self.suite, self.check, self.model, self.reference, self.engine, self.device, in_a_key(self.dtype)

    @property
    def engine_release(self) -> str:
        return f"{self.engine} {self.run.get('environment', {}).get(self.engine, '')}".rstrip()

    @property
    def largest_multiple(self) -> float | None:
        """Of the noise floor. A stored null is an error that was not finite."""
        return max((math.inf if value is None else value for value in self.multiples.values()), default=None)

    def to_line(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, allow_nan=False) + "\n"


_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("input", "details", "request", "diagnosis", "known", "multiples", "run"), dict),
    **dict.fromkeys(("paths", "notes", "generations", "compared"), list),
    **dict.fromkeys(("reference", "kind", "promise", "hint", "repro", "bug_report"), str),
    **dict.fromkeys(("cases", "positions", "sensitivity", "seconds"), (int, float)),
    "accepted": bool,
}
_NAMES = frozenset(each.name for each in fields(Result))


def read_all(paths: Iterable[Path]) -> tuple[dict[Path, list[Result]], list[str]]:
    """The results of several folders or files, and warnings. A run that is given twice counts once.

    A shard that is given twice is refused, since another one was probably meant.
    """
    found: dict[Path, list[Result]] = {}
    warnings: list[str] = []
    seen: dict[str, dict[Key, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for path, results, warned in _read_each(paths):
        warnings += warned
        twins = [(each, seen[each.run.get("id", "")].get(each.key, [])) for each in results]
        # One run answers a question once, so another answer under its id is another run's.
        taken = {result.run.get("id", "") for result, same in twins if same and result not in same}
        found[path] = [result for result, same in twins if not same or result.run.get("id", "") in taken]
        for result in found[path]:
            if (name := result.run.get("id", "")) in taken:
                result.run = result.run | {"id": f"{name} {path}".strip()}
            seen[result.run.get("id", "")][result.key].append(result)
    if not found:
        raise UsageError("Every shard that is given is empty. Name all the shards of the job.")
    return found, warnings


def _read_each(paths: Iterable[Path]) -> Iterator[tuple[Path, list[Result], list[str]]]:
    runs: dict[Path, dict[str, Any]] = {}
    places: dict[object, Path] = {}
    for path in paths:
        if os.path.isfile(path / EMPTY_NAME) and not os.path.exists(path / FILE_NAME):  # noqa: PTH110, PTH113 (never raise)
            continue
        if (place := path.resolve()) not in runs:
            results, warned = read_results(path)
            runs[place] = results[0].run
            yield path, results, warned
        if shard := runs[place].get("shard"):
            if (name := runs[place].get("id")) in places:
                raise UsageError(f"Shard {shard['index']}/{shard['count']} is given twice: {places[name]} and {path}.")
            places[name] = path


def read_results(path: Path) -> tuple[list[Result], list[str]]:
    """Read a results folder or file. Also returns a warning if a killed run left half a line."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        if isinstance(error, FileNotFoundError) and file != path and (before := path / EARLIER).is_dir():
            said = f"The last run in {path} has no result. The runs before it are in {before}."
            raise UsageError(said) from error
        raise UsageError(f"Cannot read {file}: {error.strerror}. Name a folder that a run wrote to.") from error
    results: list[Result] = []
    warnings = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            stored = parse(line)
        except BeyondLimits as error:
            raise UsageError(f"{file}, line {number} {error}.") from error
        except ValueError as error:
            if number < len(lines) or not results:
                raise UsageError(f"{file}, line {number} is not JSON.") from error
            warnings.append(f"The last line of {file} is cut off, and was left out.")
        else:
            result = _result(stored, f"{file}, line {number}")
            if results and result.run == results[-1].run:
                result.run = results[-1].run  # every line repeats it
            results.append(result)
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
    given = {name: value for name, value in stored.items() if value is not None and name in _NAMES}
    for name, expected in _TYPES.items():
        if name in given and not isinstance(given[name], expected):
            raise UsageError(f"{where} has a damaged field: {name}.")
    run = given.get("run", {})
    for name, expected in (("id", str), ("started", str), ("planned", int), ("environment", dict), ("warnings", list)):
        if name in run and not isinstance(run[name], expected):
            raise UsageError(f"{where} has a damaged field: run.{name}.")
    if run.get("shard") is not None and not _is_a_shard(run["shard"]):
        raise UsageError(f"{where} has a damaged field: run.shard.")
    try:
        [*map(Question.from_stored, run.get("asked", ()))]
        [*map(" ".join, dict.values(run.get("no_check", {})))]
    except TypeError as error:
        raise UsageError(f"{where} has a damaged field: run.asked or run.no_check.") from error
    for generation in given.get("generations", ()):
        if not isinstance(generation, dict) or not generation.keys() >= _GENERATION_FIELDS:
            raise UsageError(f"{where} has a damaged field: generations.")
    if "compared" not in given:
        given["compared"] = compared.inferred(given)
    if not all(map(compared.is_a_record, given["compared"])):
        raise UsageError(f"{where} has a damaged field: compared.")
    return Result(**given)


def _is_a_shard(shard: Any) -> bool:
    fields = {"index": int, "count": int, "filled": int, "job": str}
    typed = isinstance(shard, dict) and all(isinstance(shard.get(name), kind) for name, kind in fields.items())
    return typed and 1 <= shard["index"] <= shard["filled"] <= shard["count"]
