"""A closer look at an error that is within the limits, but beyond what healthy runs reach.

The limits leave room, so that a few positions never give a false alarm. A real fault can sit in that room.
"""

from __future__ import annotations

import contextlib

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.pooled.gathering import pool_of
from inferdiff.checks.pooled.pool import Pool
from inferdiff.checks.subject import Subject
from inferdiff.core.errors import Finding, NoTime, NotRun, Undecided
from inferdiff.core.launch import Role


def judge_the_plain_path(judge: Judge) -> None:
    """Judge many positions of plain decoding together. Later checks of the same subject rely on the outcome."""
    subject = judge.subject
    if subject.deferral.is_recording:
        record_the_plain_path(judge)
        return
    try:
        pool_of(judge).conclude(names=_seeks_the_setting(subject))
    except Finding:
        if not subject.deferral.wanted:  # or else this check runs again, and must still find it
            subject.run_state.plain_decoding_agrees[subject.target] = False
        raise
    if not subject.deferral.wanted:
        subject.run_state.plain_decoding_agrees[subject.target] = True


def record_the_plain_path(judge: Judge) -> None:
    """Ask once for the most sequences that a pool may take. What goes wrong with one is on the tape."""
    subject = judge.subject
    if "requests" in subject.pairing.offers and not subject.run_state.has_recorded_a_pool:
        subject.run_state.has_recorded_a_pool = True
        with contextlib.suppress(Finding, NotRun):
            pool_of(Judge(subject, Evidence()))


def _seeks_the_setting(subject: Subject) -> bool:
    """Whether to look for the setting that explains a bias. That is slow, and a command's flag may name it sooner."""
    commands = subject.commands
    if commands and (commands.is_trying or commands.tested.having(Role.CHANGES_MODEL)):
        return False
    return subject.options.diagnose != 0


def look_closer(judge: Judge) -> None:
    """Look for a bias in a check that is about to pass with unusual errors.

    Raises a finding, or ``Undecided`` if time runs out.
    """
    subject = judge.subject
    evidence = judge.evidence
    is_right = subject.run_state.plain_decoding_agrees.get(subject.target)
    if is_right is False:
        raise NotRun("plain decoding fails already, so this check would only repeat that finding")
    aside = Judge(subject, Evidence(time_limit=evidence.time_limit))
    if is_right is None and "requests" in subject.pairing.offers:
        try:
            judge_the_plain_path(aside)
        except NoTime as error:
            raise Undecided.of_size(max(unusual.multiple for unusual in evidence.unusual)) from error
        except Undecided:
            raise
        except NotRun as reason:
            evidence.note(f"Plain decoding could not be judged over many positions: {reason}.")
    pool = Pool(aside, subject.plugin.title)
    for unusual in evidence.unusual:
        if unusual.reference is subject.reference:  # and not that of a merged adapter, or of another dtype
            with contextlib.suppress(NotRun):
                pool.add(unusual.trace)
    pool.require_no_bias()
    evidence.note("Some errors are larger than in healthy runs. A closer look found no bias in them.")
