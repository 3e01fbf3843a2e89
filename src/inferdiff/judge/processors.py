"""What bias, penalties and bans make of the logits, written from their definitions and not from any engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from inferdiff.core.sampler import Drawn, Rules, Sampler
from inferdiff.core.trace import Floats


def processed(logits: Floats, drawn: Drawn, sampler: Sampler, rules: Rules) -> Floats:
    """The logits after the sampler's bias, penalties and bans. They have a row for each token of ``drawn``."""
    rows = np.array(logits, dtype=np.float64)
    for token, bias in sampler.logit_bias:
        rows[:, token] += bias
    for step, row in enumerate(rows):
        output = drawn.tokens[:step]
        recent = (*drawn.prompt, *output)
        if rules.window:
            recent = recent[-rules.window :]
        seen = list(set(recent if rules.repetition_counts_prompt else output))
        penalty = sampler.repetition_penalty
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        for token, count in Counter(recent if rules.counts_prompt else output).items():
            row[token] -= sampler.presence_penalty + count * sampler.frequency_penalty
        if forced := _forced(drawn, step, sampler):
            row[:] = -np.inf
            row[forced] = 0
        row[list(_banned(drawn, step, sampler))] = -np.inf
    return rows


def _forced(drawn: Drawn, step: int, sampler: Sampler) -> list[int]:
    if sampler.forced_eos_token_id and step == drawn.longest - 1:
        return list(sampler.forced_eos_token_id)
    bos = sampler.forced_bos_token_id
    return [bos] if bos is not None and len(drawn.prompt) + step == 1 else []


def _banned(drawn: Drawn, step: int, sampler: Sampler) -> Iterator[int]:
    yield from sampler.suppress_tokens
    first_free_step = 1 if _forced(drawn, 0, sampler) else 0
    if step == first_free_step:
        yield from sampler.begin_suppress_tokens
    if _forced(drawn, step, sampler):
        return
    if step < sampler.min_new_tokens:
        yield from drawn.end_tokens
    history = (*drawn.prompt, *drawn.tokens[:step])
    size = sampler.no_repeat_ngram_size
    repeats = [history[start : start + size] for start in range(len(history) - size + 1)] if size else []
    words = (word for word in sampler.bad_words_ids if len(word) > 1 or word[0] not in drawn.end_tokens)
    for *start, last in (*repeats, *words):
        if len(start) <= len(history) and tuple(start) == history[len(history) - len(start) :]:
            yield last
