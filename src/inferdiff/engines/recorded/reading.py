"""Read a file of recorded scores into traces, and count what it holds no score for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from inferdiff.core.errors import UsageError
from inferdiff.core.options import DTYPES
from inferdiff.core.paths import user_path
from inferdiff.core.recorded_scores import Contents, Record
from inferdiff.core.trace import Floats, Forced, Ints, Precision
from inferdiff.engines.recorded import positions
from inferdiff.engines.recorded.fields import Entry
from inferdiff.engines.recorded.fields import Fields as Fields
from inferdiff.engines.recorded.files import values_of
from inferdiff.engines.recorded.layouts import Rollout, rollout_of, rows_of
from inferdiff.engines.server.dialects.base import Dialect
from inferdiff.engines.server.served import Served

FORMAT = 1
AGAIN = "prefilled_top_logprobs"
_TOP = ("top_logprobs", "output_top_logprobs")
_RANKED_IDS = "logprob_token_ids"
DESCRIBED: dict[str, Any] = {"kind": str, "release": str, "vocabulary": int, "hidden": int, "bits": int | float}
DESCRIBED |= {"dtype": str, "float8_cache": bool, "coarse_cache": str, "quantization": str}
"""What a file keeps of its server, as far as the noise floor depends on it."""

Scores = dict[int, float]
"""The log-probabilities of some tokens at one position, by id."""


def entries(path: Path) -> Iterator[tuple[str, Fields]]:
    """One for each sequence, with its place. vLLM lists several under one prompt."""
    for where, entry in values_of(path):
        if not isinstance(entry, dict):
            raise UsageError(f"{where} is no object with named fields, such as token_ids and logprobs.")
        if type(version := entry.get("format", FORMAT)) is int and version > FORMAT:
            raise UsageError(f"{where} has format {version}; this inferdiff reads up to {FORMAT}. Upgrade it.")
        for own in _objects(entry.get("outputs")) or _objects(entry.get("choices")) or [{}]:
            yield from rows_of(where, {**_object(entry.get("meta_info")), **entry, **own})


def server_of(file: str) -> Served:
    where, first = next(entries(user_path(file)), (file, {}))
    said = _object(first.get("server"))
    known = {name: said[name] for name in DESCRIBED if said.get(name) is not None}
    wrong = [name for name, value in known.items() if not isinstance(value, DESCRIBED[name])]
    if wrong or known.get("dtype", DTYPES[0]) not in DTYPES:
        raise UsageError(f"{where} has a damaged field: server.{[*wrong, 'dtype'][0]}.")
    return replace(Served(file, "", "", Dialect.kind), **known)


def listed_again(where: str, fields: Fields) -> dict[int, Scores]:
    """The scores of some positions, as the server gave them when it read all earlier tokens as a prompt."""
    try:
        return {int(at): _by_id(positions.listed(row)) for at, row in (fields.get(AGAIN) or {}).items()}
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{where} has a damaged field: {AGAIN}.") from error


def record_of(where: str, fields: Fields, precision: Precision, contents: Contents | None = None) -> Record | None:
    """None if no token of it has a score. ``contents`` gains its counts either way."""
    entry, contents = Entry(where, fields), contents or Contents()
    rollout = rollout_of(entry)
    own, lists = _scores_of(entry, rollout)
    again = listed_again(where, {AGAIN: entry.get(AGAIN)})
    if entry.has(AGAIN) and len(own) < len(rollout.written):
        raise UsageError(f"{where} has a damaged field: {rollout.scores.name}. `inferdiff record` scores every token.")
    if not again.keys() <= own.keys():
        raise UsageError(f"{where} has a damaged field: {AGAIN}.")

    contents.sequences += 1
    contents.without_scores += not own
    contents.scores += len(own)
    contents.nulls += sum(rollout.written) - len(own)
    contents.masked += rollout.written.count(False)
    contents.unread |= dict.fromkeys(entry.unread_scores())
    if any(token is None for row in lists.values() for token, _ in row):
        contents.unread["top_logprobs that name tokens by their text"] = None
    if not own:
        return None
    if not rollout.prompt:
        raise UsageError(f"{where} has an empty prompt, so its first token has nothing to follow.")

    kept = np.array([*own])
    tokens, logprobs = rollout.tokens.values[: kept[-1] + 1], np.zeros(kept[-1] + 1)
    logprobs[kept] = [*own.values()]
    return Record(
        tuple(rollout.prompt),
        tuple(tokens),
        Forced(len(tokens)),
        precision,
        top=_likeliest({at: _by_id(row) for at, row in lists.items()}, len(tokens)),
        logprobs=logprobs,
        path="recorded scores",
        where=where,
        number=contents.sequences,
        kept=kept,
        listed=_flat([*lists.items(), *((at, [*row.items()]) for at, row in again.items())]),
    )


def _scores_of(entry: Entry, rollout: Rollout) -> tuple[dict[int, float], dict[int, positions.Listed]]:
    """By position, for the tokens that have a score: that score, and the tokens that are listed there."""
    scores = rollout.scores
    tops = [entry.as_long(name, values, scores) for name in _TOP if (values := entry.get(name))]
    ranked = entry.as_long(_RANKED_IDS, values, scores) if (values := entry.get(_RANKED_IDS)) else None
    own, lists = {}, {}
    for at, token in enumerate(rollout.tokens.values):
        if not rollout.written[at]:
            continue
        column = scores
        try:
            value = positions.by_rank(scores.values[at], ranked.values[at]) if ranked else scores.values[at]
            if (score := positions.own_score(value, token)) is not None:
                own[at], lists[at] = score, positions.rivals(value)
                for column in tops:
                    lists[at] += positions.listed(column.values[at])
        except ValueError as error:
            raise entry.error(f"{column.name} does not hold a log-probability for token {at + 1}: {error}") from error
    return own, lists


def _by_id(listed: positions.Listed) -> Scores:
    return {token: score for token, score in listed if token is not None}


def _likeliest(rows: dict[int, Scores], length: int) -> tuple[Ints, Floats] | None:
    """As many tokens as every position lists, the likeliest first."""
    finite = {at: [item for item in row.items() if item[1] > -math.inf] for at, row in rows.items()}
    if (width := min(map(len, finite.values()))) < 2:
        return None
    ids, scores = np.zeros((length, width), np.int64), np.zeros((length, width))
    for at, row in finite.items():
        ids[at], scores[at] = zip(*sorted(row, key=lambda item: -item[1])[:width], strict=True)
    return ids, scores


def _flat(rows: list[tuple[int, Any]]) -> tuple[Ints, Ints, Floats] | None:
    triples = [(at, token, score) for at, row in rows for token, score in row if token is not None]
    if not triples:
        return None
    places, ids, scores = map(np.array, zip(*triples, strict=True))
    return places, ids, scores


def _object(value: Any) -> Fields:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
