"""Tonight against the nights before: what runs again, what is lost, and what is kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from inferdiff.cli.nightly.folders import NIGHTS
from inferdiff.core.results import INTERNAL_ERROR, INTERRUPTED, Key, Result
from inferdiff.core.words import plural, some
from inferdiff.report.history import History, Status, when
from inferdiff.report.summary import BLOCKED, LOST
from inferdiff.report.terminal import check_line

EVERYTHING = "all"


def last_verdicts(results: Sequence[Result]) -> dict[Key, Result]:
    """Each check's last result that has a verdict. For the earlier nights, these checks must run tonight."""
    return {result.key: result for result in results if result.verdict != "not-run"}


def to_repeat(results: Sequence[Result], before: dict[Key, Result], seed: int) -> dict[int, list[Result]]:
    """The results that may be the luck of tonight's seed, by the seed under which their checks last ran.

    A check may have met a tie. A finding may need more of its seed than its stored input holds.
    """
    doubted: dict[int, list[Result]] = {}
    for result in results:
        last = before.get(result.key)
        if last and last.run.get("seed", seed) != seed:
            no_verdict = result.verdict == "not-run" and result.kind is None
            if no_verdict or (result.verdict == "pass" and last.is_finding):
                doubted.setdefault(last.run["seed"], []).append(result)
    return doubted


def with_repeats(results: Sequence[Result], doubted: Sequence[Result], repeated: Sequence[Result]) -> list[Result]:
    """Tonight's results, merged with those of the doubted checks under their earlier seed.

    A verdict replaces none, and a finding replaces a pass. A repetition that broke off must not read as a fix.
    """
    again = last_verdicts(repeated)
    keys = {result.key for result in doubted}
    unanswered = keys - {result.key for result in repeated if result.kind != INTERRUPTED}
    merged = []
    for result in results:
        other = again.get(result.key) if result.key in keys else None
        if other and (other.is_finding or result.verdict == "not-run"):
            tonight = "it passed" if result.verdict == "pass" else result.reason
            note = f"This is from seed {other.run['seed']}, under which it last ran. Under tonight's, {tonight}."
            merged.append(replace(other, notes=[*other.notes, note]))
        elif result.key in unanswered and result.verdict == "pass":
            merged.append(
                replace(result, verdict="not-run", reason="it could not be repeated under the seed that failed")
            )
        else:
            merged.append(result)
    return merged + [result for result in repeated if result.kind == BLOCKED and unanswered]


def let_go(
    earlier: Sequence[Result], tonight: Sequence[Result], texts: Sequence[str]
) -> tuple[list[Result], list[str]]:
    """The earlier results without the lost checks that the texts name, and a sentence on each text."""
    ran = last_verdicts(tonight)
    lost = {key: check_line(result) for key, result in last_verdicts(earlier).items() if key not in ran}
    gone: set[Key] = set()
    sentences = []
    for text in texts:
        words = text.split()
        if text == EVERYTHING:
            named = list(lost)
        else:
            named = [key for key, line in lost.items() if words and all(word in line for word in words)]
        gone.update(named)
        listed = f"{plural(len(named), 'lost check')}: {some([lost[key] for key in named])}"
        sentences.append(f"You let go of {listed}." if named else f"--let-go {text!r} names no lost check.")
    return [result for result in earlier if result.key not in gone], sentences


def with_losses(tonight: Sequence[Result], before: dict[Key, Result]) -> list[Result]:
    """Each check that ran before and has no verdict tonight becomes a result of the kind ``lost``."""
    ran = last_verdicts(tonight)
    present = {result.key for result in tonight}

    def lost(last: Result, reason: str) -> Result:
        reason = f"it last {last.verdict if last.is_finding else 'passed'} on {when(last)}; tonight, {reason}"
        identity = last.suite, last.check, last.model, last.engine, last.device, last.dtype
        return Result(*identity, "not-run", reason, reference=last.reference, kind=LOST, promise=last.promise)

    marked = [
        lost(before[result.key], result.reason)
        if result.key in before and result.key not in ran and result.kind not in (INTERRUPTED, INTERNAL_ERROR)
        else result
        for result in tonight
    ]
    return marked + [lost(last, "it is not among the results") for key, last in before.items() if key not in present]


def to_keep(results: Sequence[Result]) -> list[Result]:
    """The results to store: all of the last nights, each check's last verdict, and each open finding's first."""
    recent = list(dict.fromkeys(result.run.get("id") for result in results))[-NIGHTS:]
    needed = set(map(id, last_verdicts(results).values()))
    for change in History([result for result in results if result.verdict != "not-run"]).changes.values():
        if change.status == Status.STILL:
            needed.add(id(change.witness))
    return [
        replace(result, generations=[], repro=None, bug_report=None)  # the files go with that night's report
        for result in results
        if result.run.get("id") in recent or id(result) in needed
    ]
