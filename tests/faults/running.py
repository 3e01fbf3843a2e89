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
