"""What a run was asked and did not answer, and what it did not look at. A pass says nothing about either."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from inferdiff.core.compared import Against
from inferdiff.core.options import SUITES
from inferdiff.core.questions import FILE_COVERAGE, LEFT_OUT, REFUSED, SET_ASIDE, SKIPPED, Question
from inferdiff.core.results import ANSWERED, ASKED_OF, NO_TIME, NOT_APPLICABLE, SENT, Result
from inferdiff.core.traffic import Traffic
from inferdiff.core.words import plural, some
from inferdiff.report.references import reference_lines
from inferdiff.report.untested_flags import untested_flag_lines

Facts = Mapping[str, Any]
"""What results store about their run."""

_NEEDS = {
    "conversion": "a converted model",
    "quantization": "a quantized model",
    "launch": "a launch command, with --against engine or a lossy flag",
    "serving": "a server",
    "chat": "a server",
    "sense": "a server without a reference model",
    "soak": "a server and --suite soak",
    "lora": "--lora, or --suite lora",
    "translation": "--parallel",
}
_NEEDS_BESIDE_A_BASELINE = dict.fromkeys(("serving", "chat"), "a run without a baseline")
_NEVER = "images, sound, and the quality of the answers"


def unanswered(results: Sequence[Result], runs: Iterable[Facts]) -> list[str]:
    """A sentence for each question without an answer. Of several that the same checks left open, only the first."""
    checks = [(vars(result) | result.details.get(ASKED_OF, {}), result) for result in results]
    distinct = {repr(stored): stored for run in runs for stored in run.get("asked", ())}
    sentences: dict[object, str] = {}
    for question in map(Question.from_stored, distinct.values()):
        concerned = [result for check, result in checks if question.concerns(check)]
        if why := _why_open(question, concerned):
            same_checks = tuple(map(id, concerned)) or question.what
            sentences.setdefault(same_checks, f"{question.what} got no verdict: {why}.")
    left_out = {result.model: str(result.details[LEFT_OUT]) for result in results if LEFT_OUT in result.details}
    return [*dict.fromkeys(left_out.values()), *sentences.values()]


def _why_open(question: Question, results: Sequence[Result]) -> str | None:
    """Why the results that concern a question do not answer it, or ``None`` if they do."""
    if not results:
        if question.output:
            return "no selected check runs its weights. To check a tokenizer alone, add --suite tokenization"
        if question.names and question.names[0] not in question.what:
            return f"it needs the check {question.names[0].strip('/')}, which this run does not have"
        return "no selected check applies to it, for these models and engines"
    decided = [result for result in results if (result.judges_the_output if question.output else result.has_a_verdict)]
    if decided:
        refusals = [result.details.get(REFUSED, {}) for result in decided]
        if not question.whole or not all(refusals):
            return None
        fewest = min(refusals, key=lambda refusal: refusal["count"])
        return f"{plural(fewest['count'], 'prompt')} did not run, since {fewest['reason']}"
    undecided = [result for result in results if not result.has_a_verdict]
    if not undecided:
        return "the checks that passed hold whatever the model computes, and none compared its scores"
    gaps = [result for result in undecided if result.kind != NOT_APPLICABLE]
    if question.if_applicable and not gaps:
        return None
    if question.if_started and not any(result.cases for result in undecided):
        return None
    [(commonest, _)] = Counter(map(_why_undecided, gaps or undecided)).most_common(1)
    return commonest


def _why_undecided(result: Result) -> str:
    if result.verdict == "crashed":
        return f"the accepted crash {result.known.get('id')} left nothing to compare"
    return result.reason.rstrip(".") if result.verdict == "not-run" else "nothing was compared"


def coverage(results: Sequence[Result], runs: Sequence[Facts]) -> list[tuple[str, str]]:
    """The lines of the coverage table: each is a label, and a list of areas or settings."""
    lines = [
        *reference_lines(results),
        *untested_flag_lines(results),
        *_area_lines(results, runs),
        *_set_aside_lines(results),
    ]
    skipped = {result.model: str(result.details[SKIPPED]) for result in results if SKIPPED in result.details}
    for model, parts in skipped.items():
        lines.append(("Skipped", f"the {parts} of {model}, since only text ran"))
    for note in dict.fromkeys(str(run["prompts_note"]) for run in runs if run.get("prompts_note")):
        lines.append(("Your prompts", note))
    for result in results:
        if FILE_COVERAGE in result.details:
            lines.append((result.model, str(result.details[FILE_COVERAGE])))
    for origin in dict.fromkeys(str(result.details[ANSWERED]) for result in results if ANSWERED in result.details):
        lines.append(("The server's answers", origin))
    if traffic := _sent_to_servers(results):
        # A server that inferdiff starts has most tokens of these prompts in its cache, and nobody pays for them.
        are_own = all(result.run.get("command") for result in results if SENT in result.details)
        lines.append(("Sent to servers", plural(traffic.requests, "request") if are_own else str(traffic)))
    if left_out := _without_time(results):
        lines.append(("More time would add", left_out))
    lines.append(("Beyond any check of inferdiff", _NEVER))
    return lines


def _area_lines(results: Sequence[Result], runs: Sequence[Facts]) -> Iterator[tuple[str, str]]:
    by_engine = defaultdict(list)
    for result in results:
        engine = result.details.get(ASKED_OF, {}).get("engine", result.engine)
        by_engine[engine].append(result)
    for engine, its_results in by_engine.items():
        without_check = {suite for run in runs for suite in run.get("no_check", {}).get(engine, ())}
        where = f" in {engine}" if len(by_engine) > 1 else ""
        for label, areas in _areas(its_results, without_check):
            if areas:
                yield label + where, ", ".join(areas)


def _set_aside_lines(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    models_by_settings = defaultdict(list)
    for result in results:
        if settings := result.details.get(SET_ASIDE):
            models_by_settings[str(settings)].append(result.model)
    for settings, models in models_by_settings.items():
        names = some([*dict.fromkeys(models)], 2)
        yield f"Generation settings that only the sampling suite applies, for {names}", settings


def _sent_to_servers(results: Sequence[Result]) -> Traffic | None:
    """The sum of the traffic that the results record, if any does. A damaged count is left out."""
    records = [result.details[SENT] for result in results if isinstance(result.details.get(SENT), dict)]

    def total(name: str) -> int:
        return sum(record[name] for record in records if type(record.get(name)) is int)

    return Traffic(total("requests"), total("tokens")) if records else None


def _without_time(results: Sequence[Result]) -> str:
    """The checks that ``--minutes`` left out in every dtype, and then the dtypes in which it left out others."""
    ran = {result.check.partition("[")[0] for result in results if result.kind != NO_TIME}
    left_out = [(result.check.partition("[")[0], result.dtype) for result in results if result.kind == NO_TIME]
    never_ran = [*dict.fromkeys(name for name, _ in left_out if name not in ran)]
    dtypes = [*dict.fromkeys(dtype for name, dtype in left_out if name in ran)]
    parts = []
    if never_ran:
        parts.append(f"{plural(len(never_ran), 'check')} ({some(never_ran)})")
    if dtypes:
        parts.append(f"more runs of the other checks in {some(dtypes)}")
    return "; ".join(parts)


def _areas(results: Sequence[Result], without_check: set[str]) -> Iterator[tuple[str, list[str]]]:
    """The suites under four labels, by how far one engine's results cover them."""
    total = Counter(result.suite for result in results if result.kind != NOT_APPLICABLE)
    decided = Counter(result.suite for result in results if result.has_a_verdict)
    inapplicable = (without_check | {result.suite for result in results}) - total.keys()
    yield "Checked", [f"{suite} ({decided[suite]:,} of {total[suite]:,})" for suite in SUITES if decided[suite]]
    yield "Selected, but no check ran", [suite for suite in SUITES if total[suite] and not decided[suite]]
    yield "Not selected", [suite for suite in SUITES if suite not in total and suite not in inapplicable]
    has_a_baseline = any(record["against"] == Against.BASELINE for result in results for record in result.compared)
    needs = _NEEDS | _NEEDS_BESIDE_A_BASELINE if has_a_baseline else _NEEDS
    without = [suite for suite in SUITES if suite in inapplicable]
    without = [f"{suite} (needs {needs[suite]})" if suite in needs else suite for suite in without]
    yield "No check for this model and engine", without
