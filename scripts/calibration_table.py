"""The figures of a calibration, from the comparisons that calibrate.py has stored."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

COLUMNS = ("model", "check", "verdict", "precision", "evidence", "multiple", "limit")


def largest_multiples(tables: Sequence[Path]) -> pd.DataFrame:
    """For each kind of evidence and precision. A line that a killed run left unfinished is not counted."""
    numbers = {"multiple": "float64", "limit": "float64"}
    rows = pd.concat(pd.read_csv(table, dtype=numbers) for table in tables).dropna(subset="limit")
    return rows.groupby(["evidence", "precision"]).agg(
        comparisons=("multiple", "size"), largest=("multiple", "max"), limit=("limit", "max")
    )
