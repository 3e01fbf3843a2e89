"""What a completion must say besides its scores. Its text, counts and finish reason all follow from its tokens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from inferdiff.core.errors import Breach
from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.dialects.openai import TOP
from inferdiff.engines.server.printing import MARKER, may_be_silent, reads_as
from inferdiff.engines.server.replies import FINISHED, Completion, Step
from inferdiff.models.chat_spec import BROKEN, ChatSpec

UNDERFLOW = -80.0
"""Below this a float32 probability loses its digits, and llama-server takes the logarithm of one."""
_LONGEST_CHARACTER = 8
"""In tokens, with room for control tokens between its bytes."""
_NEARLY_ALL = 0.9
"""Of the probability. Rounding moves a sum by less than the rest."""


@dataclass(frozen=True)
class Exchange:
    """A request on token ids, and its reply."""

    prompt: Sequence[int]
    max_tokens: int
    reply: Completion
    steps: Sequence[Step]
    """Those that the reply lists, and those that further requests have filled in."""
    is_whole: bool
    """Whether ``steps`` go to the end of the reply."""
    traits: ServerTraits
    spec: ChatSpec | None
    """The model's own tokenizer, if it is at hand."""


def breaches(exchange: Exchange) -> Iterator[Breach]:
    """Each way in which the reply contradicts its request, itself or the model's tokenizer."""
    rules: list[tuple[str, Callable[[Exchange], Iterator[str]]]] = [
        ("wrong-choices", _choices),
        ("wrong-logprobs", _logprobs),
        ("wrong-usage", _usage),
        ("wrong-finish", _finish_reason),
        ("wrong-text", _text_as_its_bytes),
        ("wrong-text", _text_as_its_tokens),
    ]
    for tag, rule in rules:
        if sentence := next(rule(exchange), None):
            yield Breach(tag, sentence)


def _choices(exchange: Exchange) -> Iterator[str]:
    choices = exchange.reply.choices
    if_missing = None if exchange.traits.lists_usage_and_end_token else 0
    if any(not isinstance(choice, dict) or choice.get("index", if_missing) != 0 for choice in choices):
        yield "One choice was asked for, and the reply has one whose index is not 0."
        return
    finished = next(at for at, choice in enumerate(choices) if choice.get("finish_reason"))
    if any(choice.get("text") for choice in choices[finished + 1 :]):
        yield "The reply goes on after its finish reason."
    if any(choice.get("prompt_token_ids") not in (None, list(exchange.prompt)) for choice in choices):
        yield "The reply's prompt_token_ids are not the ids that were sent."


def _logprobs(exchange: Exchange) -> Iterator[str]:
    reply = exchange.reply
    ids = [token for choice in reply.choices for token in _list_in(choice, "token_ids")]
    if ids and ids != [step.token for step in reply.steps]:
        yield "The reply's token_ids are not the tokens of its log-probabilities."
    for number, step in enumerate(reply.steps, start=1):
        if not step.top and (reply.drafted or not exchange.traits.lists_top_ids):
            continue
        listed = dict(step.top)
        if len(listed) < TOP and exchange.traits.lists_top_ids:
            yield f"At token {number}, the reply lists {len(listed)} different tokens as the likeliest {TOP}."
        if listed.get(step.token, step.logprob) != step.logprob:
            yield (
                f"At token {number}, id {step.token} has the log-probability {step.logprob:.6g} as the chosen token, "
                f"and {listed[step.token]:.6g} among the likeliest."
            )
        scores = [score for _, score in step.top]
        if scores != sorted(scores, reverse=True) and not any(map(math.isnan, scores)):
            yield f"At token {number}, the likeliest tokens are not in order."
        # A score that underflows is not compared with the reference's. But then the better ones leave nothing over.
        total = sum(math.exp(min(score, 1.0)) for score in scores)
        if min(scores, default=0.0) < UNDERFLOW and total < _NEARLY_ALL:
            yield f"At token {number}, some listed tokens are impossible, and the others add up to {total:.2g}."


def _usage(exchange: Exchange) -> Iterator[str]:
    reply, given = exchange.reply, len(exchange.prompt)
    if exchange.traits.lists_usage_and_end_token and reply.total_tokens is None:
        yield "The reply has no usage, or one without total_tokens."
    if reply.prompt_tokens is None or reply.new_tokens is None:
        return
    if reply.prompt_tokens != given:
        yield f"The reply's usage has {reply.prompt_tokens:,} as prompt_tokens, and {given:,} were sent."
    generated = len(exchange.steps)
    unlisted_end = reply.finish == "stop" and not exchange.traits.lists_usage_and_end_token
    if exchange.is_whole and reply.new_tokens not in (generated, generated + unlisted_end):
        yield f"The reply's usage has {reply.new_tokens:,} as completion_tokens, and it has {generated:,} tokens."
    if reply.total_tokens not in (None, reply.prompt_tokens + reply.new_tokens):
        yield f"The reply's usage has {reply.total_tokens:,} as total_tokens, which is not the sum of its parts."
    if not 0 <= (reply.billed_as_cached or 0) <= given:
        yield f"The reply's usage has {reply.billed_as_cached:,} as cached_tokens, of a prompt of {given:,}."


def _finish_reason(exchange: Exchange) -> Iterator[str]:
    reply, spec, last = exchange.reply, exchange.spec, exchange.steps[-1]
    if reply.finish not in FINISHED:
        yield f"The finish reason is {reply.finish!r}, which is neither 'stop' nor 'length'."
    if not exchange.is_whole:
        return
    if reply.finish == "length" and len(exchange.steps) < exchange.max_tokens:
        yield f"The finish reason is 'length' after {len(exchange.steps)} tokens, of {exchange.max_tokens} asked for."
    if reply.finish == "stop" and exchange.traits.lists_usage_and_end_token:
        if spec:
            text = spec.decode([last.token])
            is_an_end = may_be_silent(last.token, spec)
        else:
            text = last.pieces.get(last.token, b"").decode(errors="replace")
            # llama-server prints no control token by default, and other servers do not give a token's bytes.
            is_an_end = not text or bool(MARKER.fullmatch(text)) or _has_a_stand_in_vocabulary(reply)
        if not is_an_end:
            yield f"The finish reason is 'stop', but the last token, {text!r} (id {last.token}), is no end token."


def _text_as_its_bytes(exchange: Exchange) -> Iterator[str]:
    """llama-server gives each token's bytes, so this needs no tokenizer."""
    reply = exchange.reply
    entries = [entry for choice in reply.choices for entry in _list_in(choice.get("logprobs") or {}, "content")]
    if not entries:
        return
    for entry in entries:
        for token in (entry, *entry["top_logprobs"]):
            piece = bytes(token["bytes"])
            if _is_text(piece) and token.get("token") != piece.decode():
                yield f"The reply names id {token['id']} {token.get('token')!r}, and its bytes are {piece!r}."
    all_listed = len(reply.steps) == reply.new_tokens
    for number, step in enumerate(reply.steps, start=1):
        piece = bytes(entries[number - 1]["bytes"])
        own = step.pieces.get(step.token, piece)
        if not piece.endswith(own) or (step.before and all_listed):
            yield f"At token {number}, id {step.token} is {piece!r} as chosen, and {own!r} among the likeliest."
    listed = b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace").replace(BROKEN, "")
    text = reply.text.replace(BROKEN, "")
    if not text.startswith(listed) or not _may_be_unlisted(_after(reply.text, len(listed)), exchange):
        yield f"The reply's text is {reply.text!r}, and the bytes of its tokens are {listed!r}."


def _after(text: str, count: int) -> str:
    """The text after so many characters that are not broken."""
    ends = [at + 1 for at, char in enumerate(text) if char != BROKEN]
    return text[ends[count - 1] :] if count else text


def _may_be_unlisted(rest: str, exchange: Exchange) -> bool:
    """Whether this text may follow the last listed token. The first token after that must leave a character open."""
    if not rest.strip(BROKEN) or not exchange.is_whole:
        return True
    unlisted = exchange.steps[len(_without_unlisted_end(exchange.steps)) :]
    if not unlisted:
        return False
    ascii_start = "".join(itertools.takewhile(str.isascii, rest)).encode()
    return any(piece.startswith(ascii_start) and not _is_text(piece) for piece in unlisted[0].pieces.values())


def _without_unlisted_end(steps: Sequence[Step]) -> Sequence[Step]:
    while steps and steps[-1].asked_apart:
        steps = steps[:-1]
    return steps


def _text_as_its_tokens(exchange: Exchange) -> Iterator[str]:
    """Only the model's own tokenizer.json is sure to decode as the model is meant to."""
    reply, spec = exchange.reply, exchange.spec
    if not spec or not spec.is_exact or _has_a_stand_in_vocabulary(reply):
        return
    tokens = [step.token for step in _without_unlisted_end(exchange.steps)]  # a stream holds that end back
    # After a prompt that ends within a character, vLLM's decoder starts its text in the prompt.
    follows_a_character = not spec.decode(exchange.prompt[-_LONGEST_CHARACTER:], control=False).endswith(BROKEN)
    if follows_a_character and not reads_as(reply.text, tokens, spec, may_go_on=not _ends_as_listed(exchange)):
        yield f"The reply's text is {reply.text!r}, and the model's tokenizer gives {spec.decode(tokens)!r}."
    pieces = {token: piece for step in reply.steps for token, piece in step.pieces.items() if _is_text(piece)}
    for token, piece in pieces.items():
        if not may_be_silent(token, spec) and piece.decode() != (expected := spec.texts[token]):
            yield f"The reply has {piece.decode()!r} for id {token}, which is {expected!r} in the model's tokenizer."


def _has_a_stand_in_vocabulary(reply: Completion) -> bool:
    """A GGUF file that inferdiff writes without the model's tokenizer prints each token as its id, as in ``[98]``."""
    printed = (piece == b"[%d]" % token for step in reply.steps for token, piece in step.pieces.items())
    return any(printed) or any(f"[{step.token}]" in reply.text for step in reply.steps)


def _ends_as_listed(exchange: Exchange) -> bool:
    return exchange.is_whole and not exchange.steps[-1].asked_apart


def _is_text(piece: bytes) -> bool:
    return BROKEN not in piece.decode(errors="replace")


def _list_in(holder: dict[str, Any], name: str) -> list[Any]:
    found = holder.get(name)
    return found if isinstance(found, list) else []
