"""The start of a run, before anything that is slow to import or likely to fail."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.report.folder import make_way
from inferdiff.report.terminal import printable
from inferdiff.settings.flags import from_flags


def options_at_start(parsed: argparse.Namespace) -> Options:
    """From here on, the output folder holds no verdict but this run's."""
    try:
        options = from_flags(parsed)
    except UsageError:
        _make_way(parsed.inferdiff_out or Options.out)
        raise
    _make_way(options.out)
    return options


def _make_way(out: Path) -> None:
    if moved := make_way(out):
        print(f"inferdiff: {printable(moved)}", file=sys.stderr)
