"""Where each engine and trainer keeps a sequence's prompt, its output and their log-probabilities."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.engines.recorded.fields import Column, Entry, Fields, is_an_id, plain, shown

_PROMPT = ("prompt_token_ids", "prompt_ids", "prompts", "input_ids")
_TOKENS = ("token_ids", "output_ids", "completion_ids", "response_ids", "responses")
_TRIPLES = "output_token_logprobs"
_SCORES = ("logprobs", _TRIPLES, "sampling_per_token_logps", "response_logprobs", "rollout_log_probs")
_MASKS = ("completion_mask", "response_mask", "tool_mask", "env_mask", "loss_mask")


@dataclass(frozen=True)
class Rollout:
    """One sequence, whichever layout it had."""

    prompt: list[int]
    """The prompt's ids, without padding."""
    tokens: Column
    scores: Column
    written: list[bool]
    """Whether the model wrote each token. It wrote neither padding nor a tool's output."""


def rollout_of(entry: Entry) -> Rollout:
    if not any(map(entry.has, _TOKENS)):
        for marks, read in _WHOLE_SEQUENCES.items():
            if all(map(entry.has, marks)):
                return read(entry)
    return _prompt_and_output(entry)


def rows_of(where: str, fields: Fields) -> Iterator[tuple[str, Fields]]:
    """The fields of each sequence, with its place. A batch has a list or a tensor of rows in each field."""
    columns = {name: plain(fields.get(name)) for name in (*_TOKENS, *(marks[0] for marks in _WHOLE_SEQUENCES))}
    count = next((len(rows) for rows in columns.values() if _is_a_table(rows)), 0)
    prompts = [plain(fields[name]) for name in _PROMPT if fields.get(name) is not None]
    if not count or any(isinstance(ids, list) and ids and is_an_id(ids[0]) for ids in prompts):
        yield where, fields
        return
    for row in range(count):
        yield f"{where}, row {row + 1}", {name: _cell(where, name, rows, row, count) for name, rows in fields.items()}


def _is_a_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, list) for row in value)


def _cell(where: str, name: str, rows: Any, row: int, count: int) -> Any:
    """What the field ``name`` holds for one row of a batch of ``count``."""
    if not isinstance(rows, list | tuple) and not getattr(rows, "ndim", 0):
        return rows  # it holds for the whole batch
    if len(rows) == count:
        return rows[row]
    if name in _PROMPT and len(rows) and count % len(rows) == 0:  # TRL's client gives a prompt once for its outputs
        return rows[row // (count // len(rows))]
    if name in (*_PROMPT, *_SCORES, *_MASKS) and len(rows):
        raise UsageError(f"{where}: {name} has {len(rows):,} rows, in a batch of {count:,}.")
    return rows if len(rows) else None


def _prompt_and_output(entry: Entry) -> Rollout:
    """The layout of vLLM, SGLang, TRL and verl, which keep prompt and output apart."""
    prompt = entry.ids(entry.first(_PROMPT))
    tokens = _output(entry)
    if (prompt.name, tokens.name) == ("input_ids", "responses"):  # verl's are the whole sequence
        prompt, ending = _split(entry, prompt, len(tokens.values))
        if ending.values != tokens.values:
            raise entry.error("input_ids does not end with responses")
    masks = _masks(entry, tokens)
    prompt_masks = []
    if entry.has("prompt_mask"):
        prompt_masks.append(entry.mask("prompt_mask", prompt))
    if entry.has("attention_mask"):
        length = len(prompt.values)
        attention_mask = entry.get("attention_mask")
        if isinstance(attention_mask, list) and len(attention_mask) == length:
            prompt_masks.append(entry.mask("attention_mask", prompt))
        else:
            whole = entry.mask("attention_mask", Column("the whole sequence", prompt.values + tokens.values))
            prompt_masks.append(whole[:length])
            masks.append(whole[length:])
    unpadded = itertools.compress(prompt.values, _in_all(prompt_masks, prompt))
    return Rollout([*unpadded], tokens, _scores(entry, tokens), _in_all(masks, tokens))


def _slime_sample(entry: Entry) -> Rollout:
    """slime's layout. ``tokens`` ends with the response, which the log-probabilities and the mask cover."""
    length = entry.get("response_length")
    if not is_an_id(length):
        raise entry.error(f"response_length is {shown(length)}, which is no count of tokens")
    prompt, tokens = _split(entry, entry.ids("tokens"), int(length))
    return Rollout(prompt.values, tokens, _scores(entry, tokens), _in_all(_masks(entry, tokens), tokens))


def _openrlhf_experience(entry: Entry) -> Rollout:
    """``action_mask`` and the log-probabilities cover the end of ``sequences``, usually all but its first token."""
    whole = entry.ids("sequences")
    actions = entry.get("action_mask")
    _, ending = _split(entry, whole, len(actions) if isinstance(actions, list) else 0)
    written = entry.mask("action_mask", ending)
    scores = _scores(entry, ending)
    real = entry.mask("attention_mask", whole) if entry.has("attention_mask") else [True] * len(whole.values)
    return _from_the_first_action(whole, real, scores, written)


def _openrlhf_agent_output(entry: Entry) -> Rollout:
    """``action_ranges`` says which of ``observation_tokens`` the model wrote. Each token has a log-probability."""
    whole = entry.ids("observation_tokens")
    ranges = entry.get("action_ranges")
    written = [False] * len(whole.values)
    for pair in ranges if isinstance(ranges, list) else [ranges]:
        is_a_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(map(is_an_id, pair))
        if not is_a_pair or not pair[0] <= pair[1] <= len(written):
            raise entry.error(f"action_ranges holds {shown(pair)}, which is no range within observation_tokens")
        start, end = map(int, pair)
        written[start:end] = [True] * (end - start)
    return _from_the_first_action(whole, [True] * len(written), _scores(entry, whole), written)


_WHOLE_SEQUENCES = {
    ("tokens", "response_length"): _slime_sample,
    ("sequences", "action_mask"): _openrlhf_experience,
    ("observation_tokens", "action_ranges"): _openrlhf_agent_output,
}
"""The layouts that keep prompt and output in one list, each under the fields that mark it. That list comes first."""


def _from_the_first_action(whole: Column, real: list[bool], scores: Column, written: list[bool]) -> Rollout:
    """``scores`` and ``written`` cover the end of the sequence. All before the first action is the prompt."""
    skipped = written.index(True) if any(written) else len(written)
    start = len(whole.values) - len(written) + skipped
    prompt = itertools.compress(whole.values[:start], real)
    tokens = Column(whole.name, whole.values[start:])
    return Rollout([*prompt], tokens, Column(scores.name, scores.values[skipped:]), written[skipped:])


def _split(entry: Entry, whole: Column, length: int) -> tuple[Column, Column]:
    """The prompt, and the last ``length`` tokens."""
    start = len(whole.values) - length
    if start < 0:
        raise entry.error(f"{whole.name} has {len(whole.values):,} entries, fewer than the response's {length:,}")
    return Column(whole.name, whole.values[:start]), Column("the response", whole.values[start:])


def _output(entry: Entry) -> Column:
    """The output's ids. SGLang may give them only within its triples of score, id and text."""
    if not any(map(entry.has, _TOKENS)) and isinstance(entry.get(_TRIPLES), list):
        triples = entry.get(_TRIPLES)
        ids = [triple[1] if isinstance(triple, list | tuple) and len(triple) > 1 else None for triple in triples]
        return entry.as_ids(_TRIPLES, ids)
    return entry.ids(entry.first(_TOKENS))


def _scores(entry: Entry, tokens: Column) -> Column:
    name = entry.first(_SCORES)
    values = entry.get(name)
    for other in _SCORES:
        if other != name and entry.has(other) and str(entry.get(other)) != str(values):  # as text, NaN equals itself
            raise entry.error(f"{name} and {other} differ. Keep the one that you want to have judged")
    if isinstance(values, dict):  # a choice of OpenAI's completions, or of its chats
        values = values.get("content") or _as_in_a_chat(entry, values)
    return entry.as_long(name, [None] * len(tokens.values) if values is None else values, tokens)


def _as_in_a_chat(entry: Entry, completion: dict[str, Any]) -> Any:
    """A completion's log-probabilities, which have a list for each field, as a chat's: an object for each token."""
    scores = completion.get("token_logprobs", [])
    tables = completion.get("top_logprobs")
    if not tables or not isinstance(scores, list):
        return scores
    tables = entry.as_long("top_logprobs", tables, Column("token_logprobs", scores)).values
    return [{"logprob": score, "top_logprobs": _as_objects(table)} for score, table in zip(scores, tables, strict=True)]


def _as_objects(table: Any) -> Any:
    """A completion's table of scores as a chat's list. A key is a token's text, even if it is all digits."""
    return [{"token": text, "logprob": score} for text, score in table.items()] if isinstance(table, dict) else table


def _masks(entry: Entry, tokens: Column) -> list[list[bool]]:
    return [entry.mask(name, tokens) for name in _MASKS if entry.has(name)]


def _in_all(masks: list[list[bool]], tokens: Column) -> list[bool]:
    """For each token, whether every mask keeps it."""
    return [*map(all, zip(*masks, strict=True))] if masks else [True] * len(tokens.values)
