"""Read a file of recorded scores, under the field names of vLLM, SGLang, TRL and verl."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError
from inferdiff.core.options import DTYPES
from inferdiff.core.paths import user_path
from inferdiff.core.trace import Forced, Ints, Precision, Trace
from inferdiff.engines.server.dialects.openai import Dialect
from inferdiff.engines.server.served import Served
from inferdiff.text_files import read_text

FORMAT = 1
AGAIN = "prefilled_top_logprobs"
_MOST_BYTES = 200_000_000
_PROMPT = ("prompt_token_ids", "prompt_ids", "prompts", "input_ids")
_TOKENS = ("token_ids", "output_ids", "completion_ids", "response_ids", "responses")
_SCORES = ("logprobs", "output_token_logprobs", "sampling_per_token_logps", "response_logprobs", "rollout_log_probs")
_TOP = ("top_logprobs", "output_top_logprobs")
_MASKS = ("completion_mask", "response_mask", "tool_mask", "loss_mask")
DESCRIBED: dict[str, Any] = {"kind": str, "release": str, "vocabulary": int, "hidden": int, "bits": int | float}
DESCRIBED |= {"dtype": str, "float8_cache": bool}
"""What a file keeps of its server, as far as the noise floor depends on it."""

Fields = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Record(Trace):
    where: str = ""
    kept: Ints | None = None
    """The positions that have a score of the model's. A tool's output and padding have none."""


def entries(path: Path) -> Iterator[tuple[str, Fields]]:
    """One for each sequence, with its place. vLLM lists several under one prompt."""
    for number, line in enumerate(read_text(path, "file of scores", _MOST_BYTES).split("\n"), start=1):
        where = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            entry = parse(line)
        except ValueError as error:
            said = error if isinstance(error, BeyondLimits) else "is not JSON. Each line holds one sequence"
            raise UsageError(f"{where} {said}.") from error
        if not isinstance(entry, dict):
            raise UsageError(f"{where} is no JSON object. Each line holds one sequence.")
        if type(version := entry.get("format", FORMAT)) is int and version > FORMAT:
            raise UsageError(f"{where} has format {version}; this inferdiff reads up to {FORMAT}. Upgrade it.")
        for own in _objects(entry.get("outputs") or entry.get("choices")) or [{}]:
            yield where, {**next(iter(_objects([entry.get("meta_info")])), {}), **entry, **own}


def server_of(file: str) -> Served:
    where, first = next(entries(user_path(file)), (file, {}))
    said = next(iter(_objects([first.get("server")])), {})
    known = {name: said[name] for name in DESCRIBED if said.get(name) is not None}
    wrong = [name for name, value in known.items() if not isinstance(value, DESCRIBED[name])]
    if wrong or known.get("dtype", DTYPES[0]) not in DTYPES:
        raise UsageError(f"{where} has a damaged field: server.{[*wrong, 'dtype'][0]}.")
    return replace(Served(file, "", "", Dialect.kind), **known)


def listed_again(where: str, fields: Fields) -> dict[int, dict[int, float]]:
    """The scores of some positions, as the server gave them when it read all earlier tokens as a prompt."""
    try:
        return {int(at): _listed(row) for at, row in fields.get(AGAIN, {}).items()}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{where} has a damaged field: {AGAIN}.") from error


def record_of(where: str, fields: Fields, precision: Precision) -> Record | None:
    """None if no token of it has a score."""
    (prompt_name, prompt), (name, tokens) = (_ids(where, fields, names) for names in (_PROMPT, _TOKENS))
    scores_name, scores = _first(where, fields, _SCORES)
    if isinstance(scores, dict):  # a choice of OpenAI's completions, or of its chats
        scores = scores.get("token_logprobs") or scores.get("content")
    scores = _as_long(where, scores_name, scores, name, tokens)
    shown = fields.get("attention_mask")
    if prompt_name == "input_ids" and name == "responses":  # verl's are the whole sequence
        prompt = prompt[: len(prompt) - len(tokens)]
    if isinstance(shown, list) and len(shown) == len(prompt) + len(tokens):
        fields = {"prompt_mask": shown[: len(prompt)], "response_mask": shown[len(prompt) :], **fields}
    if "prompt_mask" in fields:
        real = _as_long(where, "prompt_mask", fields["prompt_mask"], prompt_name, prompt)
        prompt = [token for token, is_real in zip(prompt, real, strict=True) if is_real]
    if not prompt:
        raise UsageError(f"{where} has an empty prompt, so its first token has nothing to follow.")
    masks = [_as_long(where, each, fields[each], name, tokens) for each in _MASKS if fields.get(each) is not None]
    kept = [at for at, score in enumerate(scores) if score is not None and all(mask[at] for mask in masks)]
    if not kept:
        return None
    tokens, logprobs = tokens[: kept[-1] + 1], np.zeros(kept[-1] + 1)
    lists = next(
        (_as_long(where, each, fields[each], scores_name, scores) for each in _TOP if fields.get(each)), scores
    )
    try:
        logprobs[kept] = [_own_score(scores[at], tokens[at]) for at in kept]
        rivals = {at: sorted(_listed(lists[at]).items(), key=lambda each: -each[1]) for at in kept}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{where}: {scores_name} does not hold a log-probability for each of its tokens.") from error
    top = None
    if (width := min(sum(each[1] > -math.inf for each in row) for row in rivals.values())) > 1:
        top = np.zeros((len(tokens), width), np.int64), np.zeros((len(tokens), width))
        for at, row in rivals.items():
            top[0][at], top[1][at] = zip(*row[:width], strict=True)
    evidence: dict[str, Any] = {"top": top, "logprobs": logprobs, "path": "recorded scores", "kept": np.array(kept)}
    return Record(tuple(prompt), tuple(tokens), Forced(len(tokens)), precision, where=where, **evidence)


def _objects(value: Any) -> list[Fields]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _first(where: str, fields: Fields, names: tuple[str, ...]) -> tuple[str, Any]:
    if name := next((each for each in names if fields.get(each) is not None), None):
        return name, fields[name]
    if names is _TOKENS and isinstance(listed := fields.get("output_token_logprobs"), list):
        return "output_token_logprobs", [each[1] if isinstance(each, list) and each[1:] else None for each in listed]
    raise UsageError(f"{where} has none of {', '.join(names)}. Its fields are {', '.join([*fields][:20]) or 'none'}.")


def _ids(where: str, fields: Fields, names: tuple[str, ...]) -> tuple[str, list[int]]:
    name, ids = _first(where, fields, names)
    if not isinstance(ids, list) or not all(type(each) is int and 0 <= each < 1 << 31 for each in ids):
        raise UsageError(f"{where}: {name} is no flat list of token ids. Write each sequence on a line of its own.")
    return name, ids


def _as_long(where: str, name: str, values: Any, other_name: str, other: list[Any]) -> list[Any]:
    if not isinstance(values, list) or len(values) != len(other):
        has = f"has {len(values):,} entries" if isinstance(values, list) else "is no list"
        raise UsageError(f"{where}: {name} {has}, and {other_name} has {len(other):,}.")
    return values


def _own_score(entry: Any, token: int) -> float:
    if isinstance(entry, list):  # SGLang adds the id and the text, and TRL may list rivals after it
        return _number(entry[0])
    return _listed(entry)[token] if isinstance(entry, dict) and "logprob" not in entry else _number(entry)


def _listed(entry: Any) -> dict[int, float]:
    """The log-probabilities of one position by id, if it has such a list."""
    if isinstance(entry, dict) and "logprob" not in entry:
        return {_id(key.removeprefix("token_id:")): _number(value) for key, value in entry.items()}
    is_a_table = isinstance(entry, list) and all(isinstance(each, list) for each in entry)
    return {_id(each[1]): _number(each[0]) for each in entry} if is_a_table else {}


def _id(value: Any) -> int:
    if not 0 <= int(value) < 1 << 31:
        raise ValueError("no token id")
    return int(value)


def _number(value: Any) -> float:
    if type(number := value["logprob"] if isinstance(value, dict) else value) not in (int, float):
        raise TypeError("not a number")
    return float(number)
