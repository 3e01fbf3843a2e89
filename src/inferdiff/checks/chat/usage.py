"""A reply's counts of tokens, against the tokens that the reply and its prompt are known to have."""

from __future__ import annotations

from inferdiff.checks.chat.turn import Turn

_NAMES_IN_THE_API = {
    "prompt_tokens": "prompt_tokens",
    "new_tokens": "completion_tokens",
    "total_tokens": "total_tokens",
}


def counts_are_right(turn: Turn) -> bool:
    response = turn.response
    for field, name in _NAMES_IN_THE_API.items():
        if response.observed(field) is None and turn.traits.has_known_reply_fields:
            reason = f"Its usage lacks {name}, which {turn.server.info.kind} reports."
            raise turn.finding("usage", reason, turn.wrong_field(field))
    right_counts = _right_counts(turn)
    for field, counts in right_counts.items():
        counted = response.observed(field)
        if counted not in counts:
            reason = f"Its usage has {counted:,} as {_NAMES_IN_THE_API[field]}, and there are {counts[0]:,}."
            raise turn.finding("usage", reason, turn.probe(field, right=counts, same_tokens=True))
    return bool(right_counts)


def _right_counts(turn: Turn) -> dict[str, list[int]]:
    """For each count that can be checked, the values that are right."""
    response = turn.response
    if response.prompt_tokens is None or response.new_tokens is None:
        return {}
    right = {}
    if turn.prompt.shown_ids:
        right["prompt_tokens"] = [len(turn.prompt.shown_ids)]
    tokens = turn.output.tokens
    lists_its_end_token = turn.spec and tokens and tokens[-1] in turn.spec.end_tokens
    if turn.choice.token_ids or lists_its_end_token:
        right["new_tokens"] = [len(tokens)]
    elif turn.choice.logprobs and len(tokens) == len(turn.choice.logprobs):
        # It may leave out an end token, or the start of a character that the last token does not finish.
        most_unlisted = 3 if turn.choice.finish == "length" else 1
        right["new_tokens"] = [len(tokens) + unlisted for unlisted in range(most_unlisted + 1)]
    if response.total_tokens is not None:
        right["total_tokens"] = [response.prompt_tokens + response.new_tokens]
    return right
