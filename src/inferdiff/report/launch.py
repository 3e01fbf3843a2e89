"""What a report says of a launch command: what its lossy flags cost, and how the checks changed it."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inferdiff.core import tags
from inferdiff.core.launch import Role
from inferdiff.core.results import COST, EDITS, Result
from inferdiff.core.secrets import HIDDEN
from inferdiff.core.words import LABELS, figure, plural

_LOWER_BOUND = "The KL comes from the five likeliest tokens, so it is a lower bound."
_KINDS_OF_EDITS = {"samplers": "Without sampler flags", "lossy": "Without lossy flags", "mends": "After a finding"}
_AS_TYPED = "As typed"
_ALL_MENDS = "With all mends"
ARE_COMMANDS = (_AS_TYPED, _ALL_MENDS)
"""How the labels start of the lines whose text is a command."""
_COMMANDS = {"shortest_command": "The shortest command that shows it", "right_command": "Your command, mended"}


def by_command(results: Sequence[Result]) -> list[list[Result]]:
    """The results of each launch command. Those of a run without one are left out."""
    grouped = defaultdict(list)
    for result in results:
        if command := result.run.get("command"):
            grouped[tuple(command)].append(result)
    return list(grouped.values())


def typed_flags(run: Mapping[str, Any], role: Role) -> str:
    """The command's flags of one role, as the user typed them."""
    return " ".join(flag["typed"] for flag in run.get("flags", ()) if flag["role"] == role)


def commands_of(finding: Result) -> dict[str, str]:
    """The commands that the search for a finding's flags gave, by their labels."""
    lines = {label: str(finding.diagnosis.get(key) or "") for key, label in _COMMANDS.items()}
    return {_with_a_reminder(label, line): line for label, line in lines.items() if line}


def _with_a_reminder(label: str, command: str) -> str:
    """Copied as it stands, a command with a hidden key would start a server whose key anyone can guess."""
    return f"{label} (put yours for {HIDDEN})" if HIDDEN in command else label


def is_about_the_cost(result: Result) -> bool:
    return COST in result.details or tags.LOSSY_FLAGS in result.tags


def cost_figures(result: Result) -> dict[str, Mapping[str, Any]]:
    """The figures of what the lossy flags cost, if this result has any."""
    cost = result.details.get(COST)
    figures = cost.get("figures") if isinstance(cost, dict) else None
    return {name: figures[name] for name in LABELS if name in figures} if isinstance(figures, dict) else {}


def has_a_cost_without_a_budget(results: Sequence[Result]) -> bool:
    measured = filter(None, map(cost_figures, results))
    return any(all(stored.get("budget") is None for stored in figures.values()) for figures in measured)


def lacks_a_cost(results: Sequence[Result]) -> bool:
    """Whether checks ran without a command's lossy flags, and none gave a verdict on those."""
    for its_results in by_command(results):
        were_set_aside = any(_edits(result, "lossy") for result in its_results)
        if were_set_aside and not any(is_about_the_cost(result) and result.has_a_verdict for result in its_results):
            return True
    return False


def changed_command(result: Result) -> str | None:
    """A sentence on how the command of this check differed from the user's, if it did."""
    return edits_in_words([edit for kind in _KINDS_OF_EDITS for edit in _edits(result, kind)])


def edits_in_words(edits: Sequence[str]) -> str | None:
    return f"This check ran the command {' and '.join(dict.fromkeys(edits))}." if edits else None


def launch_lines(results: Sequence[Result]) -> list[tuple[str, str]]:
    """The lines on each launch command: a label and a text."""
    return [line for its_results in by_command(results) for line in _lines(its_results)]


def _lines(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    run = results[-1].run
    yield _AS_TYPED, shlex.join(run["command"])
    if accepted := typed_flags(run, Role.ACCEPTED):
        yield "Accepted flags", f"{accepted} (the reference has them too, so what they do is not judged)"
    for result in results:
        if figures := cost_figures(result):
            yield f"Cost of {result.details[COST].get('flags')}", _cost(figures)
    decided = [result for result in results if result.has_a_verdict]
    for kind, label in _KINDS_OF_EDITS.items():
        counts = Counter(" and ".join(_edits(result, kind)) for result in decided)
        for edits, count in counts.items():
            if edits:
                yield label, f"{plural(count, 'check')} ran the command {edits}."
    mended = [result.diagnosis["right_command"] for result in results if result.diagnosis.get("right_command")]
    if len(mended) > 1:  # each has the mends of those before it
        yield _with_a_reminder(_ALL_MENDS, str(mended[-1])), str(mended[-1])


def _cost(figures: Mapping[str, Mapping[str, Any]]) -> str:
    parts = []
    for name, stored in figures.items():
        limit = stored.get("budget")
        budget = "" if limit is None else f", budget {format(limit, '.1%' if name == 'flips' else 'g')}"
        parts.append(f"{LABELS[name]} {figure(name, stored)}{budget}")
    sentences = [f"{'; '.join(parts)}.", _LOWER_BOUND]
    if all(stored.get("budget") is None for stored in figures.values()):
        sentences.append("No --budget limits this loss, so judge it yourself.")
    return " ".join(sentences)


def _edits(result: Result, kind: str) -> list[str]:
    stored = result.details.get(EDITS)
    edits = stored.get(kind) if isinstance(stored, dict) else None
    return list(map(str, edits)) if isinstance(edits, list) else []
