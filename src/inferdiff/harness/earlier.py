"""The inputs of earlier findings, which run before any other."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferdiff.errors import UsageError
from inferdiff.report.results import read_results

EarlierInputs = dict[tuple[str, ...], list[dict[str, Any]]]


def key_of(result: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(result[name] for name in ("suite", "check", "model", "engine", "device", "dtype"))


def earlier_inputs(folder: Path) -> EarlierInputs:
    """The inputs of the findings in the folder's last run. Only replaying them can show that they are fixed."""
    inputs: EarlierInputs = defaultdict(list)
    with contextlib.suppress(UsageError):
        for result in read_results(folder)[0]:
            if result.is_finding and result.input:
                inputs[key_of(vars(result))].append(result.input)
    return dict(inputs)
