"""Differential correctness tests for language-model inference.

The public interface is what this module exports, the ``inferdiff`` command, the pytest options and the stored formats.
Every submodule is private.
"""

from collections.abc import Mapping
from typing import Any

__version__ = "0.1.0"
__all__ = ["__version__", "replay"]


def replay(finding: Mapping[str, Any]) -> int:
    """Run one check again on the input that a finding stored, and print the verdict.

    ``finding`` is a parsed line of ``results.jsonl``. Returns 1 while the finding is there, 0 once the input passes,
    and 2 if it cannot run.
    """
    from inferdiff import cli

    return cli.replay(finding)
