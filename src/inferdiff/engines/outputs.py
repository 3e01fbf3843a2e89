"""Read the tokens and scores that other people's code returns, or say exactly what is wrong with them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferdiff.adapter import Output
from inferdiff.core.errors import first_line
from inferdiff.core.trace import Decoding, Floats, Precision, Tokens, Trace

_SLACK = 0.02
"""What 16 bits may add to a sum of probabilities, or to a log-probability of zero."""


class Malformed(Exception):
    """The message completes "It returned ..."."""


def trace_of(output: object, prompt: Tokens, settings: Decoding, precision: Precision, vocabulary: int) -> Trace:
    if not isinstance(output, Output):
        raise Malformed(f"{kind_of(output)} in place of an Output")
    tokens = token_ids(output.tokens, vocabulary)
    if len(tokens) > len(prompt) > 1 and tokens[: len(prompt)] == prompt and _outnumber_scores(tokens, output):
        raise Malformed("tokens that start with the prompt, in place of the new ones alone")
    if output.logits is None and output.logprobs is None:
        raise Malformed("an Output with neither logits nor logprobs, and tokens alone show too little")
    logits = None if output.logits is None else logits_of(output.logits, len(tokens), vocabulary)
    logprobs = None if output.logprobs is None else _logprobs(output.logprobs, len(tokens))
    return Trace(prompt, tokens, settings, precision, logits=logits, logprobs=logprobs)


def token_ids(value: object, vocabulary: int) -> Tokens:
    ids = _without_batch(_array(value, "tokens"), 1)
    if ids.ndim != 1:
        raise Malformed(f"tokens of shape {ids.shape} in place of a flat list of ids")
    if not ids.size:
        raise Malformed("no tokens")
    if ids.dtype.kind not in "iu":
        raise Malformed(f"tokens of type {ids.dtype} in place of integer ids")
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if outside.size:
        raise Malformed(f"the id {outside[0]}, but the model has the ids 0 to {vocabulary - 1}")
    return tuple(ids.tolist())


def logits_of(value: object, count: int, vocabulary: int) -> Floats:
    given = _scores(value, "logits")
    rows = _without_batch(given, 2)
    if rows.ndim == 3 and rows.shape[1] == 1:  # a batch of one at each step
        rows = rows[:, 0]
    if rows.ndim == 2 and len(rows) == count and rows.shape[1] != vocabulary:
        raise Malformed(f"rows of {rows.shape[1]:,} logits, but the model's vocabulary has {vocabulary:,} tokens")
    if rows.shape != (count, vocabulary):
        raise Malformed(f"logits of shape {given.shape} in place of {(count, vocabulary)}: one row for each token")
    if (rows >= 0).all() and (np.abs(rows.sum(axis=-1) - 1) < _SLACK).all():
        raise Malformed("probabilities in place of logits: each row adds up to 1, so leave out the softmax")
    return rows


def kind_of(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _logprobs(value: object, count: int) -> Floats:
    scores = _without_batch(_scores(value, "logprobs"), 1)
    if scores.shape != (count,):
        advice = "; whole rows go into logits" if scores.ndim > 1 else ""
        raise Malformed(f"logprobs of shape {scores.shape} in place of {(count,)}: one for each token{advice}")
    if np.isfinite(scores).all() and scores.max() > _SLACK:
        likely = "probabilities" if scores.min() >= 0 and scores.max() <= 1 else "logits or losses"
        raise Malformed(f"logprobs of up to {scores.max():.2g}, but none can be above 0: these look like {likely}")
    return scores


def _outnumber_scores(tokens: Tokens, output: Output) -> bool:
    """Whether there are more tokens than scores. A model may repeat its prompt, but then has scores for it too."""
    if output.logits is not None:
        return len(tokens) not in _array(output.logits, "logits").shape[:-1]
    return len(tokens) not in _array(output.logprobs, "logprobs").shape


def _scores(value: object, name: str) -> Floats:
    scores = _array(value, name)
    if scores.dtype.kind != "f":
        raise Malformed(f"{name} of type {scores.dtype} in place of floats")
    return scores if scores.dtype == np.float64 else scores.astype(np.float32, copy=False)


def _without_batch(array: NDArray[Any], dimensions: int) -> NDArray[Any]:
    return array[0] if array.ndim == dimensions + 1 and len(array) == 1 else array


def _array(value: Any, name: str) -> NDArray[Any]:
    """The value as a new array. It is copied, since engines write their next step into the same buffer."""
    try:
        array = np.array(_off_the_device(value))
        if array.dtype.name == "bfloat16":  # as JAX has it
            array = array.astype(np.float32)
    except Exception as error:
        raise Malformed(f"{name} that make no array of numbers ({first_line(error)})") from error
    if array.dtype.kind not in "biuf":
        raise Malformed(f"{kind_of(value)} as {name}, in place of an array of numbers")
    return array


def _off_the_device(value: Any) -> Any:
    """Turn tensors of torch into arrays. numpy reads none that is on a GPU, has a gradient, or holds bfloat16."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return [_off_the_device(tensor) for tensor in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
