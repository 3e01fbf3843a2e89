"""What a script must know beside the finding. It is noted while the model is loaded, and travels in the result."""

from __future__ import annotations

from typing import Any

from inferdiff.core.results import Result

KEY = "reproducer"
Context = dict[str, Any]
"""The variables of a template."""


class NeedsInferdiff(Exception):
    """The engine alone cannot show this finding. The message says why."""


def facts_of(result: Result) -> Context:
    facts: Context = result.details.get(KEY) or {"unknown": "its model was not at hand"}
    if reason := facts.get("unknown"):
        raise NeedsInferdiff(reason)
    return facts
