"""Differential correctness tests for language-model inference.

The public interface is what this module exports, the ``inferdiff`` command, the pytest options and the stored formats.
Every submodule is private.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

__version__ = "0.1.0"
__all__ = ["__version__", "load_results", "replay"]


def load_results(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> pd.DataFrame:
    """One row for each result in these output folders or ``results.jsonl`` files.

    The columns are a result's fields, with ``run`` spread into ``run_id``, ``started``, ``profile``, ``seed`` and
    ``environment``; ``multiple``, the largest of ``multiples``; and ``source``, the path that the row came from.
    Raises ValueError for what cannot be read.
    """
    from inferdiff.report import frame

    return frame.load(map(Path, (path, *more)))


def replay(finding: Mapping[str, Any]) -> int:
    """Run one check again on the input that a finding stored, and print the verdict.

    ``finding`` is a parsed line of ``results.jsonl``. Returns 1 while the finding is there, 0 once the input passes,
    and 2 if it cannot run.
    """
    from inferdiff import cli

    return cli.replay(finding)
