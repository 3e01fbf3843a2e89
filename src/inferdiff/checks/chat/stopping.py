"""Where a reply ends and the finish reason that it gives, against its tokens, its limit and the model's end tokens."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from inferdiff.checks.chat.replies import record_reply
from inferdiff.checks.chat.traces import trace_with_tokens
from inferdiff.checks.chat.turn import Turn, asking, chat_spec, require_template, send
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import ChatSettings
from inferdiff.core.compared import Against
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.probe import Probe
from inferdiff.core.responses import FINISH_REASONS
from inferdiff.core.serving import TOP
from inferdiff.inputs import chats
from inferdiff.models.chat_spec import ChatSpec

EARLY_END_HINT = "The server may have a stop string or an end token that the model does not."
_PLAUSIBLE = 5
"""A server that hides its end token is believed if the reference has one among this many."""
_FORCING_BIAS = 100.0
"""A logit bias that makes the model generate its token."""


def ends_rightly(turn: Turn) -> bool:
    """The reply ends at its first end token or at max_tokens, and its finish reason says which."""
    _require_a_valid_finish_reason(turn)
    tokens = turn.output.tokens
    end_tokens = turn.spec.end_tokens if turn.spec else ()
    for position, token in enumerate(tokens):
        if token in end_tokens:
            _require_an_end_at(turn, position)
            return True
    length = len(tokens) if turn.output.is_whole else turn.response.new_tokens
    if length is None:
        return False
    _require_length_as_asked(turn, length)
    last = _last_token(turn)
    if turn.choice.finish != "length" and last is not None and turn.spec and last not in turn.spec.control:
        _require_a_hidden_end(turn, turn.spec, length)
    return True


def _require_a_valid_finish_reason(turn: Turn) -> None:
    finish = turn.choice.finish
    if finish not in FINISH_REASONS:
        reason = f"The finish reason is {finish!r}, which OpenAI's API does not have."
        raise turn.finding("stop", reason, turn.wrong_field("finish"))
    if finish == "tool_calls" and not turn.choice.tool_calls:
        reason = "The finish reason is 'tool_calls', and the reply has no call."
        raise turn.finding("stop", reason, turn.wrong_field("finish", same_tokens=True))


def _require_an_end_at(turn: Turn, position: int) -> None:
    """``position`` is that of the reply's first end token."""
    length = position + 1
    if length < max(len(turn.choice.logprobs), len(turn.output.tokens)):
        raise _went_on(turn, turn.output.tokens[position])
    if turn.choice.finish == "length" and length < turn.call.settings.max_tokens:
        reason = "The reply ends with an end token, but its finish reason is 'length'."
        raise turn.finding("stop", reason, _probe_for_a_stop(turn))


def _require_length_as_asked(turn: Turn, length: int) -> None:
    max_tokens = turn.call.settings.max_tokens
    if length > max_tokens:
        reason = f"The reply has {length:,} tokens, though max_tokens is {max_tokens}."
        raise turn.finding("stop", reason, turn.probe("new_tokens", right=list(range(max_tokens + 1))))
    room = (turn.server.info.context or 1 << 30) - (turn.response.prompt_tokens or 0)
    if turn.choice.finish == "length" and max(length, turn.response.new_tokens or 0) < min(max_tokens, room):
        reason = f"The finish reason is 'length' after {length} tokens, though max_tokens is {max_tokens}."
        raise turn.finding("stop", reason, _probe_for_a_stop(turn))


def _last_token(turn: Turn) -> int | str | None:
    """The last token that was generated, if the reply is known to list it."""
    if turn.output.is_whole:
        return turn.output.tokens[-1]
    if turn.traits.skips_partial_characters and turn.choice.logprobs:
        return turn.choice.logprobs[-1].token
    return None


def _require_a_hidden_end(turn: Turn, spec: ChatSpec, length: int) -> None:
    """The reply says that it has stopped, and shows no end token. So the model must have one next."""
    max_tokens = turn.call.settings.max_tokens
    if length == max_tokens:
        finish = turn.choice.finish
        reason = f"The reply is cut off at max_tokens, which is {max_tokens}, but its finish reason is {finish!r}."
        raise turn.finding("stop", reason, turn.probe("finish", right=["length"], same_tokens=True))
    if not turn.output.is_whole or turn.choice.tool_calls or not turn.has_a_reference:
        return
    rescored, _ = turn.judge.rescore(trace_with_tokens(turn, (*turn.output.tokens, 0)))
    next_logits = rescored.truth[-1]
    likeliest = set(np.argsort(-next_logits)[:_PLAUSIBLE].tolist())
    if not likeliest & {*spec.end_tokens, *spec.control}:
        following = turn.token_text(int(next_logits.argmax()))
        reason = f"The reply stops after {length} tokens. The model goes on with {following}."
        raise turn.finding("stop", reason, turn.wrong_field("names"), hint=EARLY_END_HINT)


def _probe_for_a_stop(turn: Turn) -> Probe:
    return turn.probe("finish", right=["stop", "tool_calls"], same_tokens=True)


def _went_on(turn: Turn, end_token: int) -> Finding:
    reason = f"The reply goes on after {turn.token_text(end_token)}, which is one of the model's end tokens."
    hint = "The server, or the file that it loaded, has lost this end token: see the model's generation_config.json."
    tokens = turn.output.tokens
    length = tokens.index(end_token) + 1 if end_token in tokens else 1
    finding = turn.finding("stop", reason, turn.probe("new_tokens", right=list(range(length + 1))), hint=hint)
    finding.tags.add("after-end-token")
    return finding


def stops_at_each_end_token(judge: Judge) -> Iterator[Finding]:
    """Force each of the model's end tokens in a request of its own."""
    require_template(judge)
    spec = chat_spec(judge)
    if not spec or not spec.end_tokens:
        raise NotRun("only the model's own files tell its end tokens")
    for token in spec.end_tokens[:8]:
        settings = ChatSettings(3, TOP, logit_bias=((token, _FORCING_BIAS),))
        yield from stops_at_the_forced_token(send(judge, asking(chats.OPEN_QUESTIONS[0], settings)))


def forces_a_token(settings: ChatSettings) -> bool:
    return [bias for _, bias in settings.logit_bias or ()] == [_FORCING_BIAS]


def stops_at_the_forced_token(turn: Turn) -> Iterator[Finding]:
    """For a request whose logit bias forces one of the model's end tokens."""
    [(token, _)] = turn.call.settings.logit_bias or ()
    if not turn.spec or token not in turn.spec.end_tokens:
        raise NotRun("only the model's own files tell its end tokens")
    if turn.output.tokens:
        was_forced = turn.output.tokens[0] == token
    else:
        was_forced = not turn.output.parsed_text.replace(turn.spec.decode([token]), "").strip()
    if not was_forced:
        raise NotRun("the server ignores logit_bias, by which this check has it generate an end token")
    record_reply(turn.judge.evidence, "the reply ends at an end token of the model", Against.ORIGINAL)
    if turn.choice.finish == "length":
        yield _went_on(turn, token)
