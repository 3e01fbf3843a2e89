"""Read a file of recorded scores into traces, and count what it holds no score for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from inferdiff.core.errors import UsageError
from inferdiff.core.listed_scores import Scores
from inferdiff.core.options import DTYPES
from inferdiff.core.paths import user_path
from inferdiff.core.recorded_scores import Contents, Record
from inferdiff.core.trace import Floats, Forced, Ints, Precision
from inferdiff.engines.recorded import positions, recordings
from inferdiff.engines.recorded.fields import Entry
from inferdiff.engines.recorded.fields import Fields as Fields
from inferdiff.engines.recorded.files import values_of
from inferdiff.engines.recorded.layouts import Rollout, rollout_of, rows_of
from inferdiff.engines.server.dialects.base import Dialect
from inferdiff.engines.server.served import Served

FORMAT = 1
AGAIN = "prefilled_top_logprobs"
"""The field in which ``inferdiff record`` keeps the scores that the server gave when it read the output again."""
_TOP = ("top_logprobs", "output_top_logprobs")
_RANKED_IDS = "logprob_token_ids"
DESCRIBED: dict[str, Any] = {
    "kind": str,
    "release": str,
    "vocabulary": int,
    "hidden": int,
    "bits": int | float,
    "dtype": str,
    "float8_cache": bool,
    "coarse_cache": str,
    "quantization": str,
}
"""The facts that a file keeps of its server, with their types. The noise floor depends on them."""


def entries(path: Path) -> Iterator[tuple[str, Fields]]:
    """The fields of each sequence in a file, with its place. vLLM lists several sequences under one prompt."""
    for where, entry in values_of(path):
        if not isinstance(entry, dict):
            raise UsageError(f"{where} is no object with named fields, such as token_ids and logprobs.")
        if entry.get("inferdiff") == recordings.KIND:
            raise UsageError(
                f"{path} is a recording of the checks, for `inferdiff compare MODEL {path}`. It is no baseline."
            )
        version = entry.get("format", FORMAT)
        if type(version) is int and version > FORMAT:
            raise UsageError(f"{where} has format {version}; this inferdiff reads up to {FORMAT}. Upgrade it.")
        for output in _objects(entry.get("outputs")) or _objects(entry.get("choices")) or [{}]:
            yield from rows_of(where, {**_object(entry.get("meta_info")), **entry, **output})


def server_of(file: str) -> Served:
    """The server that a file of scores describes in its first sequence, with defaults for what it leaves out."""
    where, first = next(entries(user_path(file)), (file, {}))
    server = _object(first.get("server"))
    known = {name: server[name] for name in DESCRIBED if server.get(name) is not None}
    for name, value in known.items():
        if not isinstance(value, DESCRIBED[name]):
            raise UsageError(f"{where} has a damaged field: server.{name}.")
    if known.get("dtype", DTYPES[0]) not in DTYPES:
        raise UsageError(f"{where} has a damaged field: server.dtype.")
    return replace(Served(file, "", "", Dialect.kind), **known)


def listed_again(where: str, fields: Fields) -> dict[int, Scores]:
    """The scores of some positions, as the server gave them when it read all earlier tokens as a prompt."""
    try:
        rows = fields.get(AGAIN) or {}
        return {int(position): _by_id(positions.listed(row)) for position, row in rows.items()}
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{where} has a damaged field: {AGAIN}.") from error


def record_of(where: str, fields: Fields, precision: Precision, contents: Contents | None = None) -> Record | None:
    """One sequence as a trace, or ``None`` if no token of it has a score. ``contents`` gains its counts either way."""
    entry = Entry(where, fields)
    rollout = rollout_of(entry)
    chosen, listed = _scores_of(entry, rollout)
    again = listed_again(where, {AGAIN: entry.get(AGAIN)})
    if entry.has(AGAIN) and len(chosen) < len(rollout.written):
        raise UsageError(f"{where} has a damaged field: {rollout.scores.name}. `inferdiff record` scores every token.")
    if not again.keys() <= chosen.keys():
        raise UsageError(f"{where} has a damaged field: {AGAIN}.")

    contents = contents or Contents()
    contents.sequences += 1
    contents.scores += len(chosen)
    contents.nulls += sum(rollout.written) - len(chosen)
    contents.masked += rollout.written.count(False)
    contents.unread |= dict.fromkeys(entry.unread_scores())
    if any(token is None for row in listed.values() for token, _ in row):
        contents.unread["top_logprobs that name tokens by their text"] = None
    if not chosen:
        contents.without_scores += 1
        return None
    if not rollout.prompt:
        raise UsageError(f"{where} has an empty prompt, so its first token has nothing to follow.")

    kept = np.array(list(chosen))
    tokens = rollout.tokens.values[: kept[-1] + 1]
    logprobs = np.zeros(len(tokens))
    logprobs[kept] = list(chosen.values())
    listed_when_read_again = [(position, list(row.items())) for position, row in again.items()]
    return Record(
        tuple(rollout.prompt),
        tuple(tokens),
        Forced(len(tokens)),
        precision,
        top=_likeliest({position: _by_id(row) for position, row in listed.items()}, len(tokens)),
        logprobs=logprobs,
        path="recorded scores",
        where=where,
        number=contents.sequences,
        kept=kept,
        listed=_flat([*listed.items(), *listed_when_read_again]),
    )


def _scores_of(entry: Entry, rollout: Rollout) -> tuple[dict[int, float], dict[int, positions.Listed]]:
    """By position, for the tokens that have a score: that score, and the tokens that are listed there."""
    scores = rollout.scores
    tops = [entry.as_long(name, entry.get(name), scores) for name in _TOP if entry.get(name)]
    ranked_ids = entry.as_long(_RANKED_IDS, entry.get(_RANKED_IDS), scores) if entry.get(_RANKED_IDS) else None
    chosen = {}
    listed = {}
    for position, token in enumerate(rollout.tokens.values):
        if not rollout.written[position]:
            continue
        column = scores  # the one that is being read, for the message
        try:
            cell = scores.values[position]
            if ranked_ids:
                cell = positions.by_rank(cell, ranked_ids.values[position])
            score = positions.own_score(cell, token)
            if score is not None:
                chosen[position] = score
                listed[position] = positions.rivals(cell)
                for column in tops:
                    listed[position] += positions.listed(column.values[position])
        except ValueError as error:
            what = f"{column.name} does not hold a log-probability for token {position + 1}: {error}"
            raise entry.error(what) from error
    return chosen, listed


def _by_id(listed: positions.Listed) -> Scores:
    return {token: score for token, score in listed if token is not None}


def _likeliest(rows: dict[int, Scores], length: int) -> tuple[Ints, Floats] | None:
    """The ids and scores of as many tokens as every position lists, the likeliest first."""
    finite = {position: [token for token in row if row[token] > -math.inf] for position, row in rows.items()}
    width = min(map(len, finite.values()))
    if width < 2:
        return None
    ids = np.zeros((length, width), np.int64)
    scores = np.zeros((length, width))
    for position, row in rows.items():
        best = sorted(finite[position], key=row.__getitem__, reverse=True)[:width]
        ids[position] = best
        scores[position] = [row[token] for token in best]
    return ids, scores


def _flat(rows: list[tuple[int, Any]]) -> tuple[Ints, Ints, Floats] | None:
    """The position, id and score of each listed token that has an id, as three arrays."""
    triples = [(position, token, score) for position, row in rows for token, score in row if token is not None]
    if not triples:
        return None
    places, ids, scores = map(np.array, zip(*triples, strict=True))
    return places, ids, scores


def _object(value: Any) -> Fields:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
