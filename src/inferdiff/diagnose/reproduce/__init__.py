"""For each finding, a script that shows it with the engine alone, and a bug report."""

from __future__ import annotations

import contextlib

from inferdiff.core.errors import first_line
from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce import scripts
from inferdiff.diagnose.reproduce.bug_report import bug_report
from inferdiff.engines.expressions import NeedsInferdiff
from inferdiff.report import repro


def texts(result: Result) -> tuple[str, str | None]:
    """A finding's script and bug report. Where no standalone script can be written, it gets one that replays it.

    If the script needs another interpreter than inferdiff's, the finding's details get its path as ``python``.
    """
    try:
        script, why = scripts.standalone(result), None
    except NeedsInferdiff as reason:
        why = str(reason)
    except Exception as error:  # a fault here must cost neither the finding nor the run
        why = f"writing a standalone one failed ({first_line(error)})"
    if why:
        script = repro.script(result, why)
    elif python := result.details[scripts.KEY].get("python"):
        result.details["python"] = python
    with contextlib.suppress(Exception):
        return script, bug_report(result, script, standalone=not why)
    return script, None
