"""The verdicts of a script that runs the reference itself. Each is true while the bug is there.

Scripts include their source, and with it the judge's floor and limits and the reference's pass in higher precision.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from inferdiff.core.trace import Beam, Floats, Rescored, Tokens, Trace
from inferdiff.engines.transformers.loading import twin
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import Floor, log_softmax, measure_floor, unexplained
from inferdiff.judge.rounding import measures
from inferdiff.judge.search import slow_search
from inferdiff.reference.precise import precise_twin, promoted, without_optional_kernels


def has_wrong_scores(reference: Any, traces: Sequence[Trace]) -> bool:
    found = [each for trace in traces for each in measures(trace, *with_floor(reference, trace))]
    assert found, "the call gave nothing to judge"
    print(*[each for each in found if each.exceeded] or found, sep="\n")
    return any(each.exceeded for each in found)


def leaves_greedy(reference: Any, trace: Trace, greedy: Sequence[int]) -> bool:
    print(f"The call gives {list(trace.tokens)}, and plain greedy decoding {list(greedy)}.")
    at = first_difference(trace.tokens, greedy)
    if at is None or at == min(len(trace.tokens), len(greedy)):
        return at is not None
    rescored, floor = with_floor(reference, trace)  # a tie between the two tokens would explain it
    gap = abs(rescored.truth[at, trace.tokens[at]] - rescored.truth[at, greedy[at]])
    return bool(gap > floor.limit("choice") * floor.token[at])


def finds_other_beams(reference: Any, beams: Sequence[Trace]) -> bool:
    best, settings = beams[0], beams[0].settings
    assert isinstance(settings, Beam)

    def step(outputs: Sequence[Tokens]) -> Floats:
        return log_softmax(true_logits(reference, best, outputs)[:, -1].cpu().numpy())

    found = slow_search(step, settings, lambda length: length**settings.length_penalty)
    theirs, ours = sorted(beam.tokens for beam in beams), sorted(tokens for tokens, _ in found.beams)
    print(f"The call finds      {theirs}\nA slow search finds {ours}")
    _, floor = with_floor(reference, best)
    noise = floor.of_sum((best.score or 0.0) * best.divisor) * settings.new_tokens / len(best.tokens)
    assert theirs == ours or found.closest > floor.limit("choice") * noise, "a tie decided the search"
    return theirs != ours


def is_ruined(reference: Any, traces: Sequence[Trace]) -> bool:
    passes = [rescore(reference, trace) for trace in traces]
    reason = next(filter(None, (unexplained(each, measure_floor(each)) for each in passes)), None)
    print(reason or "Rounding explains how far a plain pass is from one in higher precision.")
    return bool(reason)


def with_floor(reference: Any, trace: Trace) -> tuple[Rescored, Floor]:
    floor = measure_floor(rescored := rescore(reference, trace))
    assert np.isfinite(floor.logits).all(), "the plain pass is not finite"
    return rescored, floor


def rescore(reference: Any, trace: Trace) -> Rescored:
    """Two passes over the trace's tokens. How far the plain one is from the precise one is the noise floor."""
    fed, count = [trace.tokens[:-1]], len(trace.tokens)
    truth = true_logits(reference, trace, fed)[0, -count:].cpu()
    plain = plain_logits(twin(reference), trace, fed)[0, -count:].float()
    softmax_error = (plain.log_softmax(-1).amax(-1) - plain.double().log_softmax(-1).amax(-1)).abs()
    length = len(trace.prompt) + len(trace.settings.prefix) + count
    return Rescored(truth.numpy(), plain.cpu().numpy(), trace.precision, length, softmax_error.cpu().numpy())


def true_logits(reference: Any, trace: Trace, outputs: Sequence[Tokens]) -> torch.Tensor:
    wide = torch.float64 if trace.precision.weights == "float32" else torch.float32
    truth = precise_twin(reference, wide, resident=False)
    with promoted(wide):
        return plain_logits(truth, trace, outputs)


def plain_logits(model: Any, trace: Trace, outputs: Sequence[Tokens]) -> torch.Tensor:
    """One eager pass, without a cache or padding, over the trace's prompt and each of these outputs."""
    rows = [[*trace.settings.prefix, *output] for output in outputs]
    inputs = {"input_ids": [[*trace.prompt, *row] for row in rows]}
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        inputs = {"input_ids": [[*trace.prompt]] * len(rows), "decoder_input_ids": [[start, *row] for row in rows]}
    tensors = {name: torch.tensor(ids, device=model.device) for name, ids in inputs.items()}
    with contextlib.ExitStack() as stack:
        if model.device.type != "cpu":
            stack.enter_context(without_optional_kernels(model))
        logits: torch.Tensor = model(**tensors, use_cache=False).logits
    return logits
