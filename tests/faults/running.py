"""Run the real suites on one fault of the catalogue."""

import tempfile
from pathlib import Path

from helpers import session_of


def run(fault, *checks, healthy=False, **options):
    """The results of the named checks, or of all. ``healthy`` makes the same run without the fault.

    ``options`` are those of ``Options``, and ``dtype``.
    """
    with tempfile.TemporaryDirectory() as scratch:
        staged = fault.stage(Path(scratch), healthy) if fault.stage else {}
        plant = None if healthy else fault.plant
        planted = {"model": fault.model, "plant": plant, "plant_in_reference": plant if fault.shared else None}
        given = planted | fault.options | staged | options
        session = session_of(given.pop("model"), *checks, **given)
    assert session.error is None, session.error
    return session.summary.results


def assert_caught(fault):
    """Each check that the fault names gives its finding in the last of its engines, and passes in the others."""
    results = run(fault, *fault.checks, diagnose=0)
    *plain, last = fault.engines
    found = [(result.verdict, result.kind) for result in results if result.engine == last]
    assert found == [(fault.verdict, fault.finding)] * len(fault.checks), (found, [result.reason for result in results])
    assert all(result.verdict == "pass" for result in results if result.engine in plain), results
