"""For each finding, a script that shows it with the engine alone, and a bug report."""

from __future__ import annotations

import contextlib
import shutil
from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import first_line
from inferdiff.core.results import Result
from inferdiff.core.scratch import Scratch
from inferdiff.diagnose.reproduce import rendering
from inferdiff.diagnose.reproduce.bug_report import bug_report
from inferdiff.engines.scripts import NeedsInferdiff
from inferdiff.report import repro


def reproducer(result: Result, script: Path) -> repro.Reproducer:
    """What to write for a finding whose script is to be this file. A tiny model that it needs is saved right away.

    A finding that can have no standalone script gets one that replays it.
    """
    try:
        written = rendering.standalone(result, script.stem)
        if written.tiny_model:
            _save(written.tiny_model, script.parent)
    except NeedsInferdiff as reason:
        written = repro.replaying(result, str(reason), script.stem)
    except Exception as error:  # a fault here must cost neither the finding nor the run
        written = repro.replaying(result, f"writing a standalone one failed ({first_line(error)})", script.stem)
    with contextlib.suppress(Exception):
        return replace(written, bug_report=bug_report(result, written, script.name))
    return written


def _save(model: repro.TinyModel, folder: Path) -> None:
    """Copy the run's own files. If they are gone, or on another host, the model is built again from its seed."""
    target = folder / model.place
    if target.exists():
        return
    with Scratch() as scratch:
        files = Path(model.folder)
        if not (files / "config.json").is_file():
            from inferdiff.models.files import resolve

            files = resolve(model.name, scratch).folder
        shutil.copytree(files, target)
