"""Judge scores that were recorded elsewhere, such as the rollouts of a trainer."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from inferdiff.checks.comparison import Comparison
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.pooled.pool import Pool
from inferdiff.checks.pooled.samples import ENGINE, FLOOR, Sample
from inferdiff.core import suspects
from inferdiff.core.compared import MIN_POSITIONS
from inferdiff.core.deferral import each
from inferdiff.core.errors import Finding, NotRun, Postponed
from inferdiff.core.measure import Measure
from inferdiff.core.questions import FILE_COVERAGE
from inferdiff.core.recorded_scores import Contents, Record, RecordedScores
from inferdiff.core.recorder import short
from inferdiff.core.trace import Floats, Ints
from inferdiff.core.words import plural, some
from inferdiff.judge import rounding

_MASKED = -9000.0
"""Engines write a token that cannot occur as minus infinity, or as some number below this."""
_VERDICT_COST = 1.0
"""The time that a probed sequence takes again for the verdict, as a multiple of the time to rescore it."""
_THOROUGH_VERDICT_COST = 5.0
"""That multiple for a run that also probes the layers."""


def as_the_reference(judge: Judge, scores: RecordedScores, *, names: bool) -> None:
    """Judge the file's scores, together and one by one. ``names`` is whether a finding's cause is looked for."""
    evidence = judge.evidence
    options = judge.subject.options
    contents = scores.contents
    if contents.scores < MIN_POSITIONS:
        raise NotRun(f"the file has {plural(contents.scores, 'score')}, and {MIN_POSITIONS} are needed")
    pool = Pool(judge, judge.subject.plugin.title)
    # The order is drawn, so that a part stands for the whole file if time runs out.
    shuffled = random.Random(options.seed).sample(scores.records, len(scores.records))
    errors = []
    worst_listed = []
    for record, sample in _rescored(judge, pool, shuffled):
        errors.append(_errors_of_chosen_tokens(judge, record, sample))
        if record.listed is not None:
            with contextlib.suppress(Postponed):  # the other records may need their experts flipped too
                worst_listed.append((_worst_listed_token(judge, record, sample), record))
    ratios = _note_importance_ratios(evidence, errors)
    judged = f"Judged {plural(pool.positions, 'score')} of {plural(len(pool.samples), 'sequence')}."
    coverage = [judged, *_left_out(contents, pool), _about_the_temperature(options.temperature)]
    evidence.details[FILE_COVERAGE] = " ".join(coverage)
    try:
        pool.conclude(names=names)
        if worst_listed:
            _require_listed_scores(judge, worst_listed)
    except Finding as finding:
        finding.reason += f" {ratios}"
        _advise_on_the_temperature(finding, options.temperature)
        raise
    evidence.summary = f"{evidence.summary} {ratios}"
    evidence.incomplete = _why_no_pass(contents)


def _rescored(judge: Comparison, pool: Pool, records: list[Record]) -> Iterator[tuple[Record, Sample]]:
    """Add records to the pool while there is time, and yield each with its sample."""
    evidence = judge.evidence
    cost = _THOROUGH_VERDICT_COST if judge.sides.inputs.effort.probes_layers else _VERDICT_COST
    seconds_for_the_verdict = 0.0
    for number, record in enumerate(records, start=1):
        if pool.positions >= MIN_POSITIONS and (
            evidence.time_is_up() or evidence.time_limit.seconds_left < seconds_for_the_verdict
        ):
            pool.was_cut_short = True
            return
        start = time.monotonic()
        try:
            pool.add(record, record.kept, _name(record))
        except Postponed:
            each(lambda later: pool.add(later, later.kept, _name(later)), records[number:])
            raise
        except Finding as finding:
            finding.reason += f" That is in {_name(record)}."
            raise
        sample = pool.samples[-1]
        if sample.ranked and not sample.floor.is_fine:
            seconds_for_the_verdict += cost * (time.monotonic() - start)
        yield record, sample


def _name(record: Record) -> str:
    return f"sequence {record.number:,} ({record.where})"


def _true_scores(judge: Comparison, record: Record, sample: Sample, places: Ints, ids: Ints) -> Floats:
    """The truth's log-probability of one id at each of these places, which are among the kept ones."""
    logits = judge.sides.reference.rescore(record).truth  # the reference still holds this pass
    # A row's logits and log-probabilities differ by one constant, which any of the sample's tokens gives.
    normalisers = logits[sample.kept, sample.ids[FLOOR, :, 0]] - sample.truth[FLOOR, :, 0]
    return np.asarray(logits[places, ids] - normalisers[np.searchsorted(sample.kept, places)])


def _errors_of_chosen_tokens(judge: Comparison, record: Record, sample: Sample) -> tuple[Floats, Floats]:
    """The recorded and the floor's errors in the log-probability of one token at each position."""
    errors = sample.scores - sample.truth
    if record.top is None:
        return errors[ENGINE, :, 0], errors[FLOOR, :, 0]
    assert record.logprobs is not None
    true = _true_scores(judge, record, sample, sample.kept, np.array(record.tokens)[sample.kept])
    return record.logprobs[sample.kept] - true, errors[FLOOR, :, 0]


def _worst_listed_token(judge: Comparison, record: Record, sample: Sample) -> Measure:
    """The worst of all tokens that the record lists. The pool takes only a few of them at each position."""
    assert record.listed is not None
    places, ids, scores = record.listed
    true = _true_scores(judge, record, sample, places, ids)
    errors = np.nan_to_num(np.abs(np.maximum(scores, _MASKED) - np.maximum(true, _MASKED)), nan=np.inf, posinf=np.inf)
    floor = sample.floor
    if sample.routes and (errors > floor.limit("token/worst") * floor.logprob[places]).any():
        floor = sample.flips = sample.flips or judge.floor_with_flips(sample.trace)
    noise = floor.logprob[places]
    worst = int((errors / noise).argmax())
    what = (
        f"At token {places[worst] + 1} of {_name(record)}, id {ids[worst]} is listed with the log-probability "
        f"{scores[worst]:.4g}, and the model gives {true[worst]:.4g}."
    )
    return rounding.measure("token/worst", errors[worst], noise[worst], floor, what)


def _require_listed_scores(judge: Comparison, listed: list[tuple[Measure, Record]]) -> None:
    count = sum(len(record.listed[0]) for _, record in listed if record.listed is not None)
    worst, record = max(listed, key=lambda pair: pair[0].multiple)
    worst = replace(worst, limit=rounding.limit_of_the_worst(worst.limit, count))
    judge.evidence.saw(worst)
    if worst.exceeded:
        raise judge.finding("scores", worst, record)


def _left_out(contents: Contents, pool: Pool) -> Iterator[str]:
    """Sentences on all that the file holds and the verdict does not cover."""
    if pool.was_cut_short:
        whole = f"{plural(contents.scores, 'score')} of {plural(contents.sequences, 'sequence')}"
        yield f"The file has {whole}, but --minutes left time only for these, which were drawn at random."
    if contents.without_scores:
        yield f"No score is given for {contents.without_scores:,} of {plural(contents.sequences, 'sequence')}."
    if contents.nulls:
        written = plural(contents.nulls + contents.scores, "token")
        yield f"The score is null for {contents.nulls:,} of {written}. Some writers turn NaN into null."
    if contents.masked:
        yield f"Masks leave out {plural(contents.masked, 'token')}."
    if contents.unread:
        yield f"Not judged: {some([*contents.unread])}."


def _why_no_pass(contents: Contents) -> str | None:
    """Why the file cannot pass, if it lacks most of its scores. A few right ones say little then."""
    if 2 * contents.without_scores > contents.sequences:
        lacking = f"{contents.without_scores:,} of the file's {contents.sequences:,} sequences have no score"
    elif contents.nulls > contents.scores:
        lacking = f"{contents.nulls:,} of the file's {contents.nulls + contents.scores:,} tokens have null for a score"
    else:
        return None
    return f"{lacking}, and the rest cannot carry a pass. Record them again, or delete those sequences"


def _about_the_temperature(temperature: float | None) -> str:
    if temperature is None:
        return "No temperature was applied. If your trainer applies one, give it as --temperature."
    return f"A temperature of {temperature:g} was applied to the model."


def _advise_on_the_temperature(finding: Finding, temperature: float | None) -> None:
    suspect = finding.diagnosis.get("suspect", {})
    if suspect.get("name") != suspects.TEMPERATURE:
        return
    estimate = suspect["estimate"]
    is_one = abs(estimate - 1) < 0.02
    if temperature is None and not is_one:
        finding.hint = f"{finding.hint} If your trainer applies it too, give --temperature {estimate:.2g}."
    elif temperature not in (None, 1) and is_one:
        finding.hint = f"{finding.hint} Have the engine report its log-probabilities after the temperature."


def _note_importance_ratios(evidence: Evidence, errors: list[tuple[Floats, Floats]]) -> str:
    """Keep the importance ratios in the evidence, and return them in words."""
    recorded, rounded = zip(*errors, strict=True)
    ratios = {"file": _ratios(recorded), "floor": _ratios(rounded)}
    evidence.details["ratios"] = ratios
    file = _in_words(ratios["file"])
    floor = _in_words(ratios["floor"])
    return (
        f"The signed bias is {file['bias']} a token, where rounding gives {floor['bias']}. Importance ratios reach "
        f"{file['token']} for a token and {file['sequence']} for a sequence, where rounding gives {floor['token']} and "
        f"{floor['sequence']}."
    )


def _ratios(errors_by_sequence: Sequence[Floats]) -> dict[str, float | None]:
    """The mean error, and the largest importance ratio of a token and of a sequence."""
    of_tokens = np.concatenate(errors_by_sequence)
    of_sequences = np.array([errors.sum() for errors in errors_by_sequence])
    return {
        "bias": short(float(of_tokens.mean())),
        "token": _largest_ratio(of_tokens),
        "sequence": _largest_ratio(of_sequences),
    }


def _largest_ratio(log_ratios: Floats) -> float | None:
    """The ratio that is furthest from one. A ratio below one counts as its reciprocal."""
    with np.errstate(over="ignore"):
        return short(float(np.exp(np.abs(log_ratios).max())))


def _in_words(figures: dict[str, float | None]) -> dict[str, str]:
    return {name: "not finite" if figure is None else f"{figure:.3g}" for name, figure in figures.items()}
