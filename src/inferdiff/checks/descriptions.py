"""A trace as people read it: in a finding, and in the log of generations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from inferdiff.checks.evidence import finite
from inferdiff.core.errors import Finding
from inferdiff.core.trace import Beam, Forced, Trace
from inferdiff.core.words import plural
from inferdiff.judge.repetition import Repetition, measure_repetition, new_flags
from inferdiff.models.text import Text

_SHOWN_PROMPT = 240
"""How many of a prompt's last characters are shown."""


def generation(text: Text, trace: Trace) -> dict[str, Any]:
    """A trace's row in the log of generations."""
    return {
        "prompt": _prompt(text, trace),
        "text": text.decode(trace.tokens),
        "width": trace.settings.width if isinstance(trace.settings, Beam) else None,
        "score": finite(trace.score),
        "repetition": asdict(repetition(text, trace, trace.tokens)),
    }


def add_output(finding: Finding, text: Text, trace: Trace, expected: Sequence[int] | None) -> None:
    """Add the prompt and the output to a finding, and remark on an output that is degenerate unlike the expected."""
    finding.details |= {
        "call": f"{trace.settings} on a prompt of {plural(len(trace.prompt), 'token')}",
        "prompt": _prompt(text, trace),
        "tokens": list(trace.tokens),
    }
    if not isinstance(trace.settings, Forced):
        finding.details["output"] = text.decode(trace.tokens)
    if expected is not None:
        finding.details["expected"] = text.decode(expected)
        if flags := new_flags(repetition(text, trace, trace.tokens), repetition(text, trace, expected)):
            finding.remark("degenerate", f"The output is degenerate ({', '.join(flags)}), and the reference's is not.")


def repetition(text: Text, trace: Trace, tokens: Sequence[int]) -> Repetition:
    ended = bool(tokens) and tokens[-1] in trace.settings.end_tokens
    body = text.decode(tokens[:-1] if ended else tokens)
    return measure_repetition(body, control_tokens=text.control_tokens, cut_off=not ended)


def _prompt(text: Text, trace: Trace) -> str:
    return end_of_a_prompt(text.decode_prompt(trace.prompt) + text.decode(trace.settings.prefix))


def end_of_a_prompt(whole: str) -> str:
    """As much of a prompt as a finding shows."""
    return whole if len(whole) <= _SHOWN_PROMPT else f"\u2026{whole[-_SHOWN_PROMPT:]}"
