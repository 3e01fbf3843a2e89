"""What a finding's script does and expects, worked out while the model and its reference are still loaded.

A script holds no part of the judge. It gets the judge's answer instead: expected values and a tolerance.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from inferdiff.checks.expectations import constraints, metadata, scores, sessions, tokenizers
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Call, InSession, TokenCall
from inferdiff.core.calls.constrained import OutlinesCall
from inferdiff.core.errors import Crash, Finding
from inferdiff.core.results import TOKENIZER_CALL
from inferdiff.core.settings import Settings
from inferdiff.engines.scripts import Assertion, Loaded, NeedsInferdiff, Script, Steps


def steps_of(finding: Finding, details: Mapping[str, Any], judge: Judge, script: Script, loaded: Loaded) -> Steps:
    """``details`` are those of the finding's result. Raises ``NeedsInferdiff`` if no short script shows the finding."""
    if own_steps := script.own_steps(loaded, finding):
        return own_steps
    if finding.kind == "metadata":
        return metadata.steps(details.get("metadata"), judge.subject, script)
    if TOKENIZER_CALL in details:
        return tokenizers.steps(details[TOKENIZER_CALL], finding, judge.subject)
    if finding.origin is None:
        raise NeedsInferdiff("no single call of the engine shows it")
    call: Call = finding.origin.call
    row = finding.origin.row or 0
    _require_a_template(script, call)
    if isinstance(call, InSession):
        return sessions.steps(call, finding, judge)
    if isinstance(finding, Crash):
        return _steps(call, row, None)
    if expected := finding.expected_output:
        values = {"output": expected.output, "tolerance": expected.tolerance}
        return _steps(call, row, Assertion("expected_output", values))
    if isinstance(call, OutlinesCall):
        return _steps(call, row, constraints.assertion(call, finding))
    if isinstance(call, TokenCall):
        return _steps(*scores.call_and_assertion(finding, judge, script.has_a_plain_pass(loaded, call)))
    raise NeedsInferdiff("its check gives no expected output")


def _require_a_template(script: Script, call: Call) -> None:
    if not script.has_template(call.method):
        raise NeedsInferdiff(f"its engine has no template for the call {call.method}")
    if script.settings is not None and isinstance(call, TokenCall):
        unknown = call.chosen.keys() - set(script.settings)
        if unknown:
            raise NeedsInferdiff(f"its engine's templates do not know the setting {min(unknown)}")


def _steps(call: Call, row: int, assertion: Assertion | None) -> Steps:
    """Templates get every setting, where a stored call has only those that are not neutral."""
    steps = Steps(call.method, call.to_json()["arguments"], assertion, row)
    settings = getattr(call, "settings", None)
    if isinstance(settings, Settings):
        as_json = json.loads(json.dumps(asdict(settings)))
        return replace(steps, arguments=steps.arguments | {"settings": as_json})
    return steps
