"""Results as a pandas table."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

import pandas as pd

from inferdiff.core.errors import UsageError
from inferdiff.core.results import Result, read_all

_STORED = [field.name for field in fields(Result) if field.name != "run"]


def load(paths: Iterable[Path]) -> pd.DataFrame:
    try:
        results_by_path, messages = read_all(paths)
    except UsageError as error:
        raise ValueError(str(error)) from error
    for warning in messages:
        warnings.warn(warning, stacklevel=3)
    rows = [_row(result) | {"source": str(path)} for path, results in results_by_path.items() for result in results]
    table = pd.DataFrame(rows)
    table["started"] = pd.to_datetime(table["started"], utc=True, format="ISO8601", errors="coerce")
    return table.astype({"multiple": float, "sensitivity": float})


def _row(result: Result) -> dict[str, object]:
    run = result.run
    return {name: getattr(result, name) for name in _STORED} | {
        "multiple": result.largest_multiple,
        "run_id": run.get("id"),
        **{name: run.get(name) for name in ("started", "profile", "seed")},
        "environment": run.get("environment", {}),
    }
