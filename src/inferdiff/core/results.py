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

from inferdiff.core.compared import MIN_POSITIONS, OUTPUT, Compared, is_a_record
from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError
from inferdiff.core.migrations import inferred_cache, inferred_part, inferred_records
from inferdiff.core.questions import Question

FORMAT = 1
FILE_NAME = "results.jsonl"
EARLIER = "earlier"
"""The folder, beside the results, of the runs before them."""
EMPTY_NAME = "empty-shard.txt"
"""What a shard without checks leaves in its folder, in place of results."""
VERDICTS = ("pass", "diverged", "crashed", "not-run")

# The kinds of a result whose verdict is ``not-run``:
NO_TIME = "no-time"
"""``--minutes`` left no time for the check."""
UNDECIDED = "undecided"
"""Something looked wrong when ``--minutes`` ran out, so the run cannot be green."""
NOT_APPLICABLE = "not-applicable"
"""The model has no such path, which is no gap in coverage."""
INTERRUPTED = "interrupted"
INTERNAL_ERROR = "internal-error"
"""An internal error leaves a run incomplete, as an interruption does."""

ASKED_OF = "asked_of"
"""In a result's details: the model and engine of its check, where the result speaks of the original instead."""

SERVED_BY = "served_by"
"""In a result's details: the engine that a server is, where the run has only its URL."""

LAUNCHED = "launched"
"""In a finding's details: the command under which it showed, as inferdiff ran it."""

SHOWN_BY = "shown_by"
"""In a finding's details: the words of that command without inferdiff's own settings. A replay starts it."""

PLAIN_SCORES = "plain_scores"
"""In a finding's details: one request that shows it, with the scores that the plain run gives."""

COST = "cost"
"""In a result's details: the figures of what a command's lossy flags cost."""

STARTS = "starts"
"""In a result's details: how often the run had started its server by the end of the check."""

EDITS = "edits"
"""In a result's details: how its check's command differs from the user's, by ``lossy`` flags and by ``mends``."""

EXERCISED = "exercised"
"""In a result's details: the ``flags`` that its requests have exercised, and their ``longest`` sequence."""

SHARED_FLAGS = "shared_flags"
"""In a result's details: the user's optimisations that the plain run has too."""

TESTED_FLAGS = "tested_flags"
"""In a result's details: the flags whose own effect its check has judged."""

SENT = "sent"
"""In a result's details: the traffic that the check has sent to a server."""

ANSWERED = "answered"
"""In a result's details: from when the server's answers are, if any came from a file."""

NO_VALID_CALL = "no_valid_call"
"""In a result's details: what the model replied when it was asked to call a tool, and wrote no valid call."""

TOKENIZER_CALL = "tokenizer_call"
"""In a result's details: what its check asks of a tokenizer, such as ``encode``. A script makes the same call."""

CACHE = "cache"
"""In a result's details: the kind of cache that its check is about."""

PART = "part"
"""In a result's details: the part of a quantized model that its check judges, ``runtime`` or ``weights``."""

TENSOR_TYPE = "tensor_type"
"""In a result's details: the type of most of a file's weights, which may not be the file's dtype."""

_GENERATION_FIELDS = {"prompt", "text", "width", "score", "repetition"}

Key = tuple[str, str, str, str | None, str, str, str]


def in_a_key(dtype: str) -> str:
    """The dtype as a result's key holds it. All quantized block types count as one.

    A file of blocks has one dtype, but a stored result may name its commonest tensors instead: q5_0 for q4_k_m.
    """
    return "blocks" if re.fullmatch(r"[it]?q\d\w*|mxfp4\w*", dtype) else dtype


@dataclass
class Result:
    """The outcome of one check on one target. docs/reference/results.md describes each field.

    A new field needs a default, so that stored results still open.
    """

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
    def cache(self) -> str | None:
        """The kind of cache that the check is about, if it is about one."""
        return self.details.get(CACHE) or inferred_cache(self.check)

    @property
    def part(self) -> str | None:
        """The part of a quantized model that the check judges, if it judges one."""
        return self.details.get(PART) or inferred_part(self.check)

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.check}"

    @property
    def key(self) -> Key:
        """What identifies a check across runs: results with the same key answer the same question."""
        return self.suite, self.check, self.model, self.reference, self.engine, self.device, in_a_key(self.dtype)

    @property
    def engine_release(self) -> str:
        return f"{self.engine} {self.run.get('environment', {}).get(self.engine, '')}".rstrip()

    @property
    def largest_multiple(self) -> float | None:
        """The largest error, as a multiple of the noise floor. A stored null is an error that was not finite."""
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
_NAMES = frozenset(result_field.name for result_field in fields(Result))
_RUN_TYPES = {"id": str, "started": str, "planned": int, "environment": dict, "warnings": list}
_RUN_TYPES |= {"command": list, "flags": list, "against": str, "context": int}
_RUN_TYPES |= {"folder": str, "budget": dict, "windows": int, "texts": list}


def read_all(paths: Iterable[Path]) -> tuple[dict[Path, list[Result]], list[str]]:
    """The results of several folders or files, and warnings. A run that is given twice counts once.

    A shard that is given twice is refused, since another one was probably meant.
    """
    results_by_path: dict[Path, list[Result]] = {}
    warnings: list[str] = []
    seen: dict[tuple[str, Key], list[Result]] = defaultdict(list)
    for path, results, its_warnings in _read_each(paths):
        warnings += its_warnings
        results_by_path[path] = _without_repeats(results, path, seen)
        for result in results_by_path[path]:
            seen[_run_id(result), result.key].append(result)
    if not results_by_path:
        raise UsageError("Every shard that is given is empty. Name all the shards of the job.")
    return results_by_path, warnings


def _run_id(result: Result) -> str:
    run_id: str = result.run.get("id", "")
    return run_id


def _without_repeats(results: list[Result], path: Path, seen: dict[tuple[str, Key], list[Result]]) -> list[Result]:
    """The results that are not already in ``seen``, which holds those of other paths by their run's id and their key.

    One run answers a question once. So a different answer under the same id is another run's, which gets a new id.
    """
    reused_ids = set()
    for result in results:
        earlier = seen.get((_run_id(result), result.key))
        if earlier and result not in earlier:
            reused_ids.add(_run_id(result))
    kept = []
    for result in results:
        run_id = _run_id(result)
        if run_id in reused_ids:
            result.run = result.run | {"id": f"{run_id} {path}".strip()}
            kept.append(result)
        elif (run_id, result.key) not in seen:
            kept.append(result)
    return kept


def _read_each(paths: Iterable[Path]) -> Iterator[tuple[Path, list[Result], list[str]]]:
    """Each path with its results and warnings. It skips empty shards, and a path that it has already read."""
    runs: dict[Path, dict[str, Any]] = {}
    shard_paths: dict[object, Path] = {}
    for path in paths:
        if os.path.isfile(path / EMPTY_NAME) and not os.path.exists(path / FILE_NAME):  # noqa: PTH110, PTH113 (never raise)
            continue
        real_path = path.resolve()
        if real_path not in runs:
            results, warnings = read_results(path)
            runs[real_path] = results[0].run
            yield path, results, warnings
        if shard := runs[real_path].get("shard"):
            run_id = runs[real_path].get("id")
            if run_id in shard_paths:
                both = f"{shard_paths[run_id]} and {path}"
                raise UsageError(f"Shard {shard['index']}/{shard['count']} is given twice: {both}.")
            shard_paths[run_id] = path


def read_results(path: Path) -> tuple[list[Result], list[str]]:
    """Read a results folder or file. Also returns a warning if a killed run left half a line."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        earlier = path / EARLIER
        if isinstance(error, FileNotFoundError) and file != path and earlier.is_dir():
            message = f"The last run in {path} has no result. The runs before it are in {earlier}."
            raise UsageError(message) from error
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
            result = _validated_result(stored, f"{file}, line {number}")
            if results and result.run == results[-1].run:
                result.run = results[-1].run  # every line repeats it
            results.append(result)
    if not results:
        raise UsageError(f"{file} holds no results.")
    return results, warnings


def _validated_result(stored: Any, where: str) -> Result:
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
    _validate_run(given.get("run", {}), where)
    for generation in given.get("generations", ()):
        if not isinstance(generation, dict) or not generation.keys() >= _GENERATION_FIELDS:
            raise UsageError(f"{where} has a damaged field: generations.")
    if "compared" not in given:
        given["compared"] = inferred_records(given)
    if not all(map(is_a_record, given["compared"])):
        raise UsageError(f"{where} has a damaged field: compared.")
    return Result(**given)


def _validate_run(run: dict[str, Any], where: str) -> None:
    for name, expected in _RUN_TYPES.items():
        if name in run and not isinstance(run[name], expected):
            raise UsageError(f"{where} has a damaged field: run.{name}.")
    if not all(isinstance(word, str) for word in run.get("command", ())):
        raise UsageError(f"{where} has a damaged field: run.command.")
    if not all(map(_is_a_flag, run.get("flags", ()))):
        raise UsageError(f"{where} has a damaged field: run.flags.")
    if run.get("shard") is not None and not _is_a_shard(run["shard"]):
        raise UsageError(f"{where} has a damaged field: run.shard.")
    try:
        for question in run.get("asked", ()):
            Question.from_stored(question)
        for names in dict.values(run.get("no_check", {})):
            " ".join(names)  # raises TypeError unless they are strings
    except TypeError as error:
        raise UsageError(f"{where} has a damaged field: run.asked or run.no_check.") from error


def _is_a_flag(flag: Any) -> bool:
    return isinstance(flag, dict) and all(isinstance(flag.get(key), str) for key in ("name", "typed", "role", "use"))


def _is_a_shard(shard: Any) -> bool:
    fields = {"index": int, "count": int, "filled": int, "job": str}
    typed = isinstance(shard, dict) and all(isinstance(shard.get(name), kind) for name, kind in fields.items())
    return typed and 1 <= shard["index"] <= shard["filled"] <= shard["count"]
