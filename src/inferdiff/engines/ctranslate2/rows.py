"""Rows of scores over the vocabulary, from whatever a release gives for a model of its kind."""

from __future__ import annotations

import numpy as np

from inferdiff.core.trace import Floats, Tokens
from inferdiff.engines.ctranslate2.runtime import GIVES_LOGITS, Runtime, array

LIKELIEST = 32
"""Of how many tokens a ``Translator`` before 4.4 is asked the scores. The judge measures its floor over as many."""


def last_rows(runtime: Runtime, prompt: Tokens, output: Tokens, count: int, likeliest: int = LIKELIEST) -> Floats:
    """The scores for the token after ``output``, and for the ``count - 1`` before that one."""
    if _gives_whole_rows(runtime):
        return _whole_rows(runtime, prompt, output, count)
    return _filled(runtime.alternatives(prompt, _prefixes(output, count), likeliest), len(runtime.folder.target))


def paired_rows(truth: Runtime, plain: Runtime, prompt: Tokens, output: Tokens, count: int) -> tuple[Floats, Floats]:
    """Both passes' scores at the last ``count`` tokens of ``output``.

    Without logits, they are exact for the truth's likeliest tokens and for the output's own. All others have one
    value in both rows, so they add nothing to the floor.
    """
    if _gives_whole_rows(truth):
        return _whole_rows(truth, prompt, output[:-1], count), _whole_rows(plain, prompt, output[:-1], count)
    prefixes = _prefixes(output[:-1], count)
    true_scores, plain_scores = (runtime.alternatives(prompt, prefixes, LIKELIEST) for runtime in (truth, plain))
    wanted = [[*dict.fromkeys([*scores, token])] for scores, token in zip(true_scores, output[-count:], strict=True)]
    true_rows = _filled(_of_tokens(truth, prompt, prefixes, wanted, true_scores), len(truth.folder.target))
    plain_rows = true_rows.copy()
    for row, scores in zip(plain_rows, _of_tokens(plain, prompt, prefixes, wanted, plain_scores), strict=True):
        row[list(scores)] = list(scores.values())
    return true_rows, plain_rows


def _gives_whole_rows(runtime: Runtime) -> bool:
    return GIVES_LOGITS or not runtime.folder.encoder_decoder


def _whole_rows(runtime: Runtime, prompt: Tokens, output: Tokens, count: int) -> Floats:
    """The last ``count`` rows of logits. A Translator gives them only from its decoding loop."""
    if not runtime.folder.encoder_decoder:
        return runtime.logits((*prompt, *output), count)
    [result] = runtime.decode("Decoding", [prompt], output, 1, beam_size=1, end_token=[], return_logits_vocab=True)
    return np.stack([array(view).reshape(-1)[: len(runtime.folder.target)] for view in result.logits[0][-count:]])


def _prefixes(output: Tokens, count: int) -> list[Tokens]:
    return [output[:length] for length in range(len(output) - count + 1, len(output) + 1)]


def _of_tokens(
    runtime: Runtime, prompt: Tokens, prefixes: list[Tokens], wanted: list[list[int]], known: list[dict[int, float]]
) -> list[dict[int, float]]:
    """The scores of the wanted tokens after each prefix. Each that is not known yet takes a pass of its own."""
    by_prefix = []
    for prefix, tokens, scores in zip(prefixes, wanted, known, strict=True):
        if missing := [token for token in tokens if token not in scores]:
            passes = runtime.logprobs(prompt, [(*prefix, token) for token in missing])
            scores = scores | {token: float(logprobs[-1]) for token, logprobs in zip(missing, passes, strict=True)}
        by_prefix.append({token: scores[token] for token in tokens})
    return by_prefix


def _filled(known: list[dict[int, float]], vocabulary: int) -> Floats:
    """Log-probabilities in which the tokens without a score share what is left, so that each row sums to one."""
    rows = np.empty((len(known), vocabulary))
    for row, scores in zip(rows, known, strict=True):
        values = np.array(list(scores.values()))
        left = max(1 - np.exp(values).sum(), 2.0**-24) / max(vocabulary - len(values), 1)
        row[:] = min(np.log(left), np.sort(values)[-LIKELIEST:][0])  # rounding must not lift them among the likeliest
        row[list(scores)] = values
    return rows
