"""The inputs of earlier findings, which run before any other. An output folder keeps them in a Hypothesis database."""

from __future__ import annotations

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hypothesis.database import DirectoryBasedExampleDatabase

from inferdiff.core.documents import parse
from inferdiff.core.errors import UsageError
from inferdiff.core.results import ASKED_OF, EARLIER, FILE_NAME, Result, in_a_key, read_results

EarlierInputs = dict[tuple[str, ...], list[dict[str, Any]]]

DATABASE = "examples"
FORMAT = 1
_INPUTS = 8
"""How many inputs are kept for each check. Those that failed longest ago go first."""
_CHECKS = 1000
"""For how many checks inputs are kept."""
_INDEX = b"checks"
"""The key under which all other keys are stored, since a Hypothesis database cannot list them."""


class _Example(NamedTuple):
    failed: float
    input: dict[str, Any]
    stored: bytes


def key_of(result: Mapping[str, Any]) -> tuple[str, ...]:
    named = {**result, **result.get("details", {}).get(ASKED_OF, {})}
    return *(named[name] for name in ("suite", "check", "model", "engine", "device")), in_a_key(named["dtype"])


def earlier_inputs(folder: Path) -> EarlierInputs:
    """Each check's failing inputs, the latest first. Only replaying one shows that its finding is fixed, or back."""
    inputs: EarlierInputs = defaultdict(list)
    with contextlib.suppress(UsageError, OSError):  # a folder from before the database has only its results
        for result in read_results(_last_results(folder))[0]:
            if result.is_finding and result.input:
                inputs[key_of(vars(result))].append(result.input)
    database = DirectoryBasedExampleDatabase(folder / DATABASE)
    for key in database.fetch(_INDEX):
        with contextlib.suppress(ValueError, TypeError):
            *check, dtype = parse(key)
            known = inputs[*check, in_a_key(dtype)]
            known += [example.input for example in _examples(database, key) if example.input not in known]
    return dict(inputs)


def remember(folder: Path, result: Result) -> None:
    """Keep the input of a finding."""
    if not (result.is_finding and result.input):
        return
    database = DirectoryBasedExampleDatabase(folder / DATABASE)
    key = json.dumps(key_of(vars(result))).encode()
    failing = json.loads(json.dumps(result.input))
    examples = _examples(database, key)
    database.save(_INDEX, key)
    database.save(key, json.dumps({"format": FORMAT, "failed": time.time(), "input": failing}).encode())
    kept = [example for example in examples if example.input != failing][: _INPUTS - 1]
    for example in examples:
        if example not in kept:
            database.delete(key, example.stored)
    if not examples:
        _forget_old_checks(database)


def _last_results(folder: Path) -> Path:
    """Where the last run's results are. A run moves those of the run before it away as it starts."""
    if (folder / FILE_NAME).exists():
        return folder
    return max((folder / EARLIER).glob(f"*/{FILE_NAME}"), default=folder)


def _examples(database: DirectoryBasedExampleDatabase, key: bytes) -> list[_Example]:
    """A check's examples, the latest first. One that is damaged or of a later format is passed over."""
    examples = []
    for stored in database.fetch(key):
        with contextlib.suppress(ValueError, TypeError, KeyError):
            example = parse(stored)
            if example["format"] <= FORMAT and isinstance(example["input"], dict):
                examples.append(_Example(float(example["failed"]), example["input"], stored))
    return sorted(examples, key=lambda example: -example.failed)


def _forget_old_checks(database: DirectoryBasedExampleDatabase) -> None:
    keys = list(database.fetch(_INDEX))
    if len(keys) <= _CHECKS:
        return
    examples = {key: _examples(database, key) for key in keys}
    keys.sort(key=lambda key: max((example.failed for example in examples[key]), default=0.0), reverse=True)
    for key in keys[_CHECKS * 9 // 10 :]:  # with room to spare, since this reads every example
        for example in examples[key]:
            database.delete(key, example.stored)
        database.delete(_INDEX, key)
