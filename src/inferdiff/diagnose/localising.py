"""Where a finding starts: at which token, in which module, or in which tensor of a converted file."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from inferdiff.checks.judge import Judge
from inferdiff.core.budget import Budget
from inferdiff.core.calls import Converse, Generate, Reuse, Score, Search
from inferdiff.core.errors import IN_THE_SCORES, Finding, NotRun
from inferdiff.core.interfaces import Reference, is_streamed
from inferdiff.core.recorder import Origin
from inferdiff.core.trace import Rescored, Trace
from inferdiff.core.words import plural
from inferdiff.diagnose import layers, positions
from inferdiff.engines.mixins import HasTorchModules
from inferdiff.judge import rounding
from inferdiff.judge.floor import Floor, measure_floor
from inferdiff.models.facts import IN_THE_LOGITS
from inferdiff.worker.client import apply_to

_IN_THE_MODEL = (*IN_THE_SCORES, "routing", "floor")
_PARAMETERS_A_SECOND = 20_000_000
"""A low guess at the speed of comparing tensors, to tell whether that fits a budget."""


def in_tokens(judge: Judge, finding: Finding) -> dict[str, Any]:
    """The first wrong position, and the output of both sides with their likeliest tokens."""
    origin: Origin | None = finding.origin
    if origin is None or origin.trace is None or not origin.trace.tokens:
        return {}
    subject = judge.subject
    trace = judge.comparable(origin.trace)
    rescored, floor = _rescored(subject.reference, trace)
    diagnosis = positions.by_position(origin, trace, rescored, floor)
    position = diagnosis.get("position", 0)
    expected = origin.expected or trace.tokens
    if expected != trace.tokens:
        rescored = subject.reference.rescore(Trace(trace.prompt, expected, trace.settings, trace.precision))
    return diagnosis | {
        "output": positions.spelled(subject.text, origin.trace.tokens, positions.engine_tops(origin.trace), position),
        "expected": positions.spelled(subject.text, expected, positions.reference_tops(expected, rescored), position),
    }


def in_modules(judge: Judge, finding: Finding) -> dict[str, Any]:
    """The module at fault, in an engine that runs a torch model. It repeats the call with hooks on every module."""
    subject = judge.subject
    origin = finding.origin
    if origin is None or not isinstance(origin.call, Generate | Search | Score | Converse | Reuse):
        return {}
    if not isinstance(subject.plugin, HasTorchModules):
        return {}
    if origin.call.chosen.get("compiled"):  # hooks would be compiled too
        return {}
    call = (origin.call.method, origin.call.arguments)
    if "traceback" in finding.details:
        module = subject.apply_to_engine("transformers.experiments:crashing_module", *call, finding.kind)
        return {"module": module} if module else {}
    if finding.kind not in _IN_THE_MODEL:
        return {}
    if is_streamed(subject.reference) and subject.options.diagnose is None:
        raise NotRun("it reads the model's weights four more times, which --diagnose allows")
    trace = judge.comparable(origin.trace)
    rescored, floor = _rescored(subject.reference, trace)
    trace = Trace(trace.prompt, trace.tokens, trace.settings, trace.precision, routes=trace.routes)
    layouts = subject.memo.get("layouts", lambda: apply_to(subject.reference, "transformers.sketches:layouts"))
    row = origin.row if "prompts" in origin.call.arguments else 0
    seen = subject.apply_to_engine("transformers.sketches:of_engine", *call, row, trace, layouts)
    if finding.kind == "routing":
        trace = _rerouted(trace, rescored, floor)
    truth, plain = apply_to(subject.reference, "transformers.sketches:of_reference", trace, layouts)
    return layers.Layers(layouts, layers.multiples(seen, truth, plain, trace.precision.weights), floor).diagnosis()


def in_files(judge: Judge, finding: Finding, budget: Budget) -> dict[str, Any]:
    """The field or tensor in which a converted file differs from its original, if one stands out."""
    subject = judge.subject
    original = subject.sources.original
    if finding.kind not in _IN_THE_MODEL or original is None or (candidate := subject.candidate) is original:
        return {}
    if causes := [name for name in subject.differences if name in IN_THE_LOGITS]:
        return {"tensor": subject.sources.facts(candidate)[causes[0]].field}
    equal_tensors = subject.run_state.equal_tensors
    key = (subject.target.model, candidate.path)
    if key not in equal_tensors:
        if (seconds := subject.sources.parameters / _PARAMETERS_A_SECOND) > budget.seconds:
            judge.evidence.note(f"--diagnose {seconds + 1:.0f} would compare the file's tensors with the original's.")
            return {}
        equal_tensors[key] = {}  # a comparison that fails is not made again
        equal_tensors[key] = dict(candidate.compare_tensors(original))
    compared = equal_tensors[key]
    wrong = [name for name, same in compared.items() if not same]
    if len(wrong) > 1:
        listed = ", ".join([*wrong[:4], "..."] if len(wrong) > 4 else wrong)
        judge.evidence.note(f"{len(wrong)} of {plural(len(compared), 'tensor')} are not the original's: {listed}")
    return {"tensor": wrong[0]} if 0 < len(wrong) <= len(compared) / 3 else {}  # more is another model


def _rescored(reference: Reference, trace: Trace) -> tuple[Rescored, Floor]:
    """The reference's scores and their floor. Unlike the judge, it raises no finding about the floor itself."""
    rescored = reference.rescore(trace)
    return rescored, measure_floor(rescored)


def _rerouted(trace: Trace, rescored: Rescored, floor: Floor) -> Trace:
    """The trace with the reference's own choices at the first wrong router.

    The reference follows a trace's routing. If it followed the wrong choices too, no module would differ.
    """
    routes = list(trace.routes or ())
    for index, router in enumerate(rescored.routers):
        *_, routing = rounding.measures(trace, replace(rescored, routers=(router,)), floor)
        if routing.exceeded:
            routes[index] = np.argsort(-router.truth, axis=-1)[:, : router.chosen.shape[-1]].copy()
            break
    return replace(trace, routes=tuple(routes))
