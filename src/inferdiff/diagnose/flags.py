"""Name the flags of a server's command that a finding needs, by starting the server again with fewer of them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from inferdiff.checks.judge import Judge
from inferdiff.core import tags
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.errors import HANG, IN_THE_SCORES, Crash, DidNotStart, Finding, NotRun, UsageError
from inferdiff.core.launch import Change, Launch, Role
from inferdiff.core.results import LAUNCHED, SHOWN_BY
from inferdiff.diagnose.flag_search import FlagSearch, Naming
from inferdiff.engines.commands import Commands

Again = Callable[[], list[Finding] | None]
"""Runs the case of the finding once more. Gives its findings, or ``None`` if it reaches no verdict."""


def name_the_flags(judge: Judge, finding: Finding, again: Again) -> None:
    """Add the flags at fault to a finding's diagnosis. From then on, checks run the command that is right.

    One start of a server outlasts the usual budget, so only ``--diagnose`` and ``--minutes`` limit this.
    """
    commands = judge.subject.commands
    assert commands
    launch = commands.with_losses if tags.LOSSY_FLAGS in finding.tags else commands.tested
    finding.details[LAUNCHED] = str(commands.as_run(launch))
    finding.launch = launch
    if judge.subject.options.command:
        finding.details[SHOWN_BY] = launch.shown
    seconds = judge.subject.options.diagnose
    is_hopeless = finding.kind == HANG or _family(finding) in commands.searched_in_vain
    if seconds == 0 or is_hopeless or finding.diagnosis.get("flags") or judge.evidence.accepts(finding):
        return
    cutoff = judge.evidence.time_limit.cutoff
    budget = Budget(cutoff - time.time() if seconds is None else seconds)

    def shows(candidate: Launch) -> bool | None:
        budget.check()
        judge.subject.forget_the_last_start()
        findings = None
        with contextlib.suppress(DidNotStart, UsageError), commands.trying(candidate):
            findings = judge.subject.until_answered(again)
        if findings is None and time.time() > cutoff:
            raise OutOfTime
        same = [other for other in findings or () if _family(other) == _family(finding)]
        for other in same:
            other.launch = candidate
        finding.under_other_commands += same
        return fault_shows(finding, findings)

    # Most faults need no flag, unless the plain run is their reference, or a flag changes the model.
    points_at_a_flag = finding.tags & {tags.PLAIN_RUN, tags.LOSSY_FLAGS} or launch.having(Role.CHANGES_MODEL)
    try:
        if commands.plain is None:
            commands.start_plain()
    except NotRun as reason:
        judge.evidence.note(f"No flag could be named, since {reason}.")
        return
    search = FlagSearch(launch, commands.changes_of(launch), shows)
    try:
        search.run(plain_first=not points_at_a_flag)
    except OutOfTime:
        judge.evidence.note("The search for the flag at fault ran out of time: see --diagnose and --minutes.")
    judge.subject.forget_the_last_start()
    _add_to_the_diagnosis(finding, search.naming, commands)
    commands.mends += search.naming.mends
    if not search.naming.mends:
        commands.searched_in_vain.add(_family(finding))


def fault_shows(finding: Finding, findings: Sequence[Finding] | None) -> bool | None:
    """Whether another run of its case has the fault of a finding. A crash or a ruin hides it, and mends nothing."""
    if findings is None:
        return None
    if any(_family(other) == _family(finding) for other in findings):
        return True
    return None if any(isinstance(other, Crash) or other.kind == "ruin" for other in findings) else False


def _family(finding: Finding) -> str:
    """What a finding is about. The same fault may break another limit on the scores in another run."""
    return "scores" if finding.kind in IN_THE_SCORES else finding.kind


def _add_to_the_diagnosis(finding: Finding, naming: Naming, commands: Commands) -> None:
    diagnosis: dict[str, Any] = {
        "needs": " ".join(filter(None, [finding.diagnosis.get("needs"), _sentence(naming, commands)])),
        "flags": [change.setting.name for change in naming.culprits],
        "features": [change.feature or change.setting.name for change in naming.culprits],
    }
    if naming.shortest:
        diagnosis["shortest_command"] = str(naming.shortest)
    if naming.mends:
        diagnosis["right_command"] = str(_mended(commands, naming.mends))
    if any(change.role == Role.CHANGES_MODEL for change in naming.culprits):
        finding.tags.add(tags.OTHER_MODEL)
    finding.diagnosis |= diagnosis


def _mended(commands: Commands, mends: Sequence[Change]) -> Launch:
    """The user's command with the mends. It keeps its lossy flags, unless they need what a mend switches off."""
    all_mends = [*commands.mends, *mends]
    if commands.set_aside and any(mend.added or mend.role == Role.OPTIMISATION for mend in mends):
        try:
            commands.start(commands.base.changed(all_mends), "your command, mended")
        except DidNotStart:
            return commands.typed.changed([*all_mends, *commands.set_aside])
    return commands.typed.changed(all_mends)


def _sentence(naming: Naming, commands: Commands) -> str | None:
    if not naming.comes_back:
        return "It does not show on a server that has just started, so it needs earlier requests or chance."
    if naming.is_in_the_plain_run:
        assert commands.plain
        return f"No flag is at fault: it also shows with the optimisations off, in {commands.plain.launch}"
    if not naming.culprits:
        return None
    sentences = [f"It needs {', and '.join(change.what for change in naming.culprits)}."]
    if any(change.role == Role.CHANGES_MODEL for change in naming.culprits):
        sentences.append("That makes it another model than its files describe.")
    if naming.mends:
        sentences.append(f"It goes away {' and '.join(mend.how for mend in naming.mends)}.")
    return " ".join(sentences)
