"""Requests in a row, each of which should find the start of its prompt in the server's cache."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inferdiff.core.errors import NotRun
from inferdiff.core.server_traits import ServerTraits
from inferdiff.core.serving import MOVED_IN_THE_CACHE, Reply
from inferdiff.core.trace import Greedy, Tokens
from inferdiff.engines.server.completions import Completions
from inferdiff.engines.server.replies import Completion
from inferdiff.judge.exact import first_difference

_FROM_THE_CACHE = "prefix from the cache"
_OUTPUT_IN_COMMON = 16
"""Tokens by which a prefix may be longer than an earlier prompt shows, since that one's output is cached too."""


def lacking_capabilities(kind: str, traits: ServerTraits) -> dict[str, str]:
    """The capabilities whose prompts are too short for this kind of server's cache, each with that reason."""
    if traits.caches_short_prefixes:
        return {}
    reason = f"{kind} caches blocks that are longer than these prompts: the serving suite has longer ones"
    return dict.fromkeys(("prefix_reuse", "conversation"), reason)


def reuse(
    completions: Completions, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy
) -> list[Reply]:
    """Prompts that start alike. Raises ``NotRun`` unless the server reports that it used its cache for one."""
    salt = secrets.token_hex(16)
    prompts = [(*shared, *ending) for ending in endings]
    bodies = [_body(completions, prompt, settings, salt, first=index == 0) for index, prompt in enumerate(prompts)]
    answers = [completions.send(body) for body in bodies]
    if not any(answer.cached_tokens for answer in answers[1:]):
        raise _cache_not_used(answers[-1], completions.traits)
    replies = []
    for index, (prompt, body, answer) in enumerate(zip(prompts, bodies, answers, strict=True)):
        path = _path_of(answer, prompt, prompts[:index])
        replies.append(completions.trace(prompt, settings, body, answer, path))
    return replies


def converse(completions: Completions, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
    """Each turn follows the reply before it. Raises ``NotRun`` unless the server reports that it had that cached."""
    salt = secrets.token_hex(16)
    replies: list[Reply] = []
    for turn in turns:
        if replies:
            settings = replace(settings, prefix=(*settings.prefix, *replies[-1].tokens, *turn))
        body = _body(completions, turns[0], settings, salt, first=not replies)
        answer = completions.send(body)
        if replies and not answer.cached_tokens:
            raise _cache_not_used(answer, completions.traits)
        replies.append(completions.trace(turns[0], settings, body, answer, _FROM_THE_CACHE if replies else "alone"))
    return replies


def _body(
    completions: Completions, prompt: Sequence[int], settings: Greedy, salt: str, *, first: bool
) -> dict[str, Any]:
    if not completions.served.caches_prompts:
        raise NotRun("the server's command switches its prompt cache off")
    return completions.body(prompt, settings) | completions.in_a_row_fields(salt, first=first)


def _cache_not_used(answer: Completion, traits: ServerTraits) -> NotRun:
    reason = "the server did not report a use of its cache"
    if answer.cached_tokens is None and traits.cache_report_flag:
        reason += f": it does so with {traits.cache_report_flag}"
    return NotRun(reason)


def _path_of(answer: Completion, prompt: Tokens, earlier: Sequence[Tokens]) -> str:
    """How the server used its cache for this prompt, by the count that it reports."""
    if not earlier or not answer.cached_tokens:
        return "alone"
    differences = [first_difference(prompt, other) for other in earlier]
    has_moved = all(at is not None and answer.cached_tokens > at + _OUTPUT_IN_COMMON for at in differences)
    return MOVED_IN_THE_CACHE if has_moved else _FROM_THE_CACHE
