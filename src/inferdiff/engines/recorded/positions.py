"""The forms in which engines write the log-probabilities of one position. What is none of them is a ``ValueError``."""

from __future__ import annotations

import math
from typing import Any

from inferdiff.engines.recorded.fields import is_an_id, shown

_BY_ID = "token_id:"

Listed = list[tuple[int | None, float]]
"""Tokens with their log-probabilities. One that the engine names only by its text has no id."""


def own_score(value: Any, token: int) -> float | None:
    """The chosen token's log-probability, or ``None`` where the file has null."""
    if isinstance(value, list | tuple) and value:
        return _first_in_a_list(value, token)
    if _is_a_table(value):
        score = dict(listed(value)).get(token)
        if score is None:
            raise ValueError(f"the chosen id {token} is not among those that it lists")
        return score
    number = value["logprob"] if isinstance(value, dict) else value
    return None if number is None else _number(number)


def rivals(value: Any) -> Listed:
    """The tokens that are listed within the chosen token's own entry."""
    if not isinstance(value, dict):
        return []
    return listed(value if _is_a_table(value) else value.get("top_logprobs"))


def listed(value: Any) -> Listed:
    """Read vLLM's table by id, SGLang's triples, or OpenAI's objects."""
    if value is None:
        return []
    if _is_a_table(value):
        return [(_id(key), _number(score)) for key, score in value.items()]
    if not isinstance(value, list | tuple):
        raise ValueError(f"{shown(value)} is no list of tokens")
    return [_listed_token(item) for item in value]


def by_rank(scores: Any, ids: Any) -> Any:
    """TRL's two lists as a table. They are sorted by rank, so the chosen token need not be the first."""
    if not isinstance(scores, list) or not isinstance(ids, list):
        return scores
    if len(scores) != len(ids):
        raise ValueError(f"it lists {len(scores)} scores, and logprob_token_ids {len(ids)} ids")
    table = {_id(token): _null_as_nan(score) for token, score in zip(ids, scores, strict=True)}
    if len(table) < len(ids):
        raise ValueError("logprob_token_ids lists an id twice")
    return table


def _first_in_a_list(value: list[Any] | tuple[Any, ...], token: int) -> float | None:
    if len(value) == 1:  # TRL's, without rivals
        return _number(_null_as_nan(value[0]))
    if value[1] == token:  # SGLang adds the id and the text
        return None if value[0] is None else _number(value[0])
    if is_an_id(value[1]):
        raise ValueError(f"it is for the id {int(value[1])}, and the output has {token}")
    raise ValueError("it has several scores, and none says which is the chosen token's. Add TRL's logprob_token_ids")


def _null_as_nan(score: Any) -> Any:
    """Within its lists, TRL writes null for the engine's NaN."""
    return math.nan if score is None else score


def _is_a_table(value: Any) -> bool:
    """Whether it maps ids to scores, as vLLM's does, and is not one token's object."""
    return isinstance(value, dict) and "logprob" not in value


def _listed_token(item: Any) -> tuple[int | None, float]:
    if isinstance(item, list | tuple) and len(item) > 1:
        return _id(item[1]), _number(item[0])
    if not isinstance(item, dict):
        raise ValueError(f"{shown(item)} does not say which token it is for")
    if "id" in item:
        return _id(item["id"]), _number(item)
    text = str(item.get("token"))
    token = _id(text) if text.startswith(_BY_ID) else None
    return token, _number(item)


def _id(value: Any) -> int:
    digits = value.removeprefix(_BY_ID) if isinstance(value, str) else ""
    number = int(digits) if digits.isdecimal() else value
    if not is_an_id(number):
        raise ValueError(f"{shown(value)} is no token id")
    return int(number)


def _number(value: Any) -> float:
    number: Any = value.get("logprob") if isinstance(value, dict) else value
    if type(number) not in (int, float):
        raise ValueError(f"{shown(number)} is no number")
    return float(number)
