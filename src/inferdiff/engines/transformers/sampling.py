"""``generate`` with sampling, logits processors and stop strings, and the scores before and after them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from inferdiff.core.errors import NotRun
from inferdiff.core.sampler import Drawn, Sampler
from inferdiff.core.trace import Beam, Decoding, Floats
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.loading import decoder_start
from inferdiff.models.remote_code import is_trusted

_UNUSED_BEAM = -1e6


def arguments(sampler: Sampler) -> dict[str, Any]:
    """The arguments of ``generate`` for a sampler."""
    named = {name: _listed(value) for name, value in sampler.chosen().items()}
    if unknown := named.keys() & {"presence_penalty", "frequency_penalty"}:
        raise NotRun(f"transformers has no {min(unknown)}")
    if bias := named.pop("logit_bias", None):
        pairs = {(token,): value for token, value in bias}
        named["sequence_bias"] = pairs if releases.RELEASE < (4, 45) else [[[*key], pairs[key]] for key in pairs]
    if not sampler.temperature:
        return {name: value for name, value in named.items() if name != "temperature"}
    return {"do_sample": True, "top_k": 0} | named


def stopping_at(strings: Sequence[str], tokenizer: Any) -> dict[str, Any]:
    if not hasattr(transformers, "StopStringCriteria"):
        raise NotRun(f"transformers {transformers.__version__} has no stop strings")
    return {"stop_strings": list(strings), "tokenizer": tokenizer}


def tokenizer_in(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted())
    except Exception as error:
        raise NotRun("transformers cannot load the model's tokenizer, which stop strings need") from error


@contextlib.contextmanager
def seeded(model: Any, seed: int, own: Any = None) -> Iterator[None]:
    """Seed torch for the body alone. If ``own`` is given, the model has that generation config meanwhile."""
    gpus = [] if model.device.type == "cpu" else [model.device]
    with (
        torch.random.fork_rng(gpus),
        mock.patch.object(model, "generation_config", own or model.generation_config),
    ):
        torch.manual_seed(seed)
        yield


def drawn_in(
    model: Any, output: Any, start: int, prompts: Sequence[Sequence[int]], settings: Decoding, path: str
) -> list[Drawn]:
    """The sequences of each prompt, one after the other. Each keeps the padding after its end."""
    if output.logits[0].ndim == 3:
        raise NotRun(f"transformers {transformers.__version__} does not give the logits of each step of a draft")
    raw = [step.float().cpu().numpy() for step in output.logits]
    scores = [step.float().cpu().numpy() for step in output.scores]
    draws = []
    for index, sequence in enumerate(output.sequences[:, start:].tolist()):
        rows = [index] * len(sequence)
        if isinstance(settings, Beam):
            rows = [row for row in output.beam_indices[index].tolist() if row >= 0]
            if not rows or float(output.sequences_scores[index]) * len(rows) < _UNUSED_BEAM:
                continue
        logits = _along(raw, rows)
        processed = _along(scores, rows)
        if isinstance(settings, Beam):  # a search hands log-probabilities to the processors
            logits = torch.from_numpy(logits).log_softmax(-1).numpy()
        if model.config.is_encoder_decoder:
            fed: Sequence[int] = (decoder_start(model),)
        else:
            fed = prompts[index * len(prompts) // len(output.sequences)]
        drawn = Drawn(
            (*fed, *settings.prefix),
            tuple(sequence[: len(logits)]),
            logits,
            processed=processed,
            path=path,
            end_tokens=settings.end_tokens,
            longest=settings.new_tokens,
            padding=model.generation_config.pad_token_id,
        )
        draws.append(drawn)
    return draws


def _along(steps: Sequence[Floats], rows: Sequence[int]) -> Floats:
    """The scores of one sequence, which was in ``rows[i]`` of the batch at step ``i``."""
    return np.stack([step[row] for step, row in zip(steps, rows, strict=False)])


def _listed(value: Any) -> Any:
    return [*map(_listed, value)] if isinstance(value, tuple) else value
