"""Note in a finding what its script must know, while the model is still loaded."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from typing import Any

from inferdiff.checks import expectations
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.subject import Subject
from inferdiff.core.errors import Finding, first_line
from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce.rendering import KEY, VERSION, script_for
from inferdiff.engines.scripts import Loaded, NeedsInferdiff
from inferdiff.models.artifact import Artifact


def add_facts(result: Result, finding: Finding | None, subject: Subject | None) -> None:
    """Store what ``rendering`` needs in the result. It never raises: without facts, the script replays the finding."""
    if finding is None or subject is None:
        return
    if (subject.target.device, subject.target.dtype) != (result.device, result.dtype):
        return
    try:
        facts = json.loads(json.dumps(_facts(result, finding, subject), allow_nan=False))
    except NeedsInferdiff as reason:
        facts = {"unknown": str(reason)}
    except Exception as error:
        facts = {"unknown": f"describing its model failed ({first_line(error)})"}
    result.details[KEY] = facts


def _facts(result: Result, finding: Finding, subject: Subject) -> dict[str, Any]:
    if subject.options.trust_remote_code:
        raise NeedsInferdiff("the run trusted the model's own code")
    script = script_for(result.engine)
    judge = Judge(subject, Evidence())
    is_about_its_engine = result.engine == subject.target.engine  # or else about transformers and the original
    loaded = _loaded(judge, subject.candidate if is_about_its_engine else subject.sources.require_original())
    steps = expectations.steps_of(finding, result.details, judge, script, loaded)
    if not script.has_template(steps.method):
        raise NeedsInferdiff(f"its engine has no template for the call {steps.method}")
    model = script.model_of(loaded)
    facts = {
        "version": VERSION,
        "steps": asdict(steps),
        "engine": script.facts(loaded, finding, steps),
        "model": None if model is None else _place_of(model),
    }
    python = str(subject.host.worker.python)
    if script.imports_the_engine and is_about_its_engine and steps.method != "metadata" and python != sys.executable:
        facts["python"] = python
    return facts


def _loaded(judge: Judge, file: Artifact) -> Loaded:
    subject = judge.subject
    return Loaded(
        name=subject.target.model,
        plugin=subject.plugin,
        file=file,
        original=subject.sources.original,
        is_made=file is not subject.sources.given and subject.options.python is None,
        release=subject.release,
        text=lambda: subject.text,
        engine=lambda: subject.engine,
        apply_to_engine=subject.apply_to_engine,
        rescore=lambda trace: judge.rescore(judge.comparable(trace)),
    )


def _place_of(model: Artifact) -> dict[str, str]:
    """Where a script finds the model. A tiny one is gone with the run, so it is saved beside the script."""
    path = str(model.path.absolute())
    checkpoint = model.as_checkpoint()
    if checkpoint and checkpoint.name.startswith("tiny:"):
        return {"name": path, "tiny": checkpoint.name}
    if checkpoint and checkpoint.on_hub and "@" not in checkpoint.name:  # only its folder can stand for a revision
        return {"name": checkpoint.name}
    return {"name": path}
