"""The stages of a greedy request, in order. Each takes what the server made of the stage before as given."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from inferdiff.checks.chat import calls, greedy, parsing, scores
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.responses import FINISH_REASONS
from inferdiff.judge.exact import first_difference

CHECKED = "stages"
"""In a result's details: for each stage, in how many conversations it was checked."""
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")
_PLAUSIBLE = 5
"""A server that hides its end token is believed if the reference has one among this many."""


def findings(turn: Turn) -> Iterator[Finding]:
    """Each stage records what it compares, and returns whether it could be checked."""
    if finding := _truncated(turn):
        yield finding
        return
    stages: dict[str, Callable[[Turn], bool]] = {
        "template": template,
        "token ids": token_ids,
        "scores": scores.are_the_references,
        "choices": scores.choices_are_the_references,
        "logprobs": scores.agree_with_each_other,
        "sampler": greedy.is_greedy,
        "stop": stop,
        "usage": usage,
        "text": parsing.text,
        "calls": calls.are_as_written,
        "fields": parsing.fields,
    }
    evidence = turn.judge.evidence
    checked = evidence.details.setdefault(CHECKED, {})
    for name, stage in stages.items():
        try:
            if stage(turn):
                evidence.paths[name] = None
                checked[name] = checked.get(name, 0) + 1
        except NotRun as reason:
            evidence.note(f"The stage '{name}' was not always checked: {str(reason).rstrip('.')}.")
        except Finding as finding:
            yield finding
    evidence.record(Aspect.REPLIES, Against.REQUEST)  # its fields, which every reply has


def _truncated(turn: Turn) -> Finding | None:
    """A prompt that the server has cut would fail the other stages, which would name the wrong cause."""
    context, size, counted = turn.server.served.context, turn.expected_size, turn.response.prompt_tokens
    if not turn.spec or context is None or size is None or counted is None or size <= max(context, counted):
        return None
    if shown := turn.shown_text:
        messages: Any = turn.ask.prompt
        has_all_messages = all(message["content"].strip() in shown for message in messages)
        if has_all_messages and len(turn.spec.encode(shown)) <= counted:
            return None  # it is short because the server has another template
    return truncation(turn, f"It has {size:,} tokens.", least=size)


def truncation(turn: Turn, size: str, least: int) -> Finding:
    reason = f"{size} The server answers without an error, from {turn.response.prompt_tokens or 0:,} of them."
    hint = "Have the server refuse such a prompt, or give it a context that your longest prompts fit into."
    finding = turn.finding("truncation", reason, hint, field="prompt_tokens", least=least)
    turn.adviser.on_truncation(finding, turn.server.client, turn.server.served)
    return finding


def template(turn: Turn) -> bool:
    if not turn.spec or turn.expected is None:
        return False
    shown = turn.shown_text or (turn.shown_ids and turn.spec.decode(turn.shown_ids))
    if not shown:
        return False
    turn.judge.evidence.record(Aspect.TEMPLATE, Against.ORIGINAL)
    # A server may leave the BOS token to its tokenizer. Decoding ids can add a space after a control token.
    theirs, ours = (text.removeprefix(turn.spec.bos) for text in (shown, turn.expected))
    if turn.spec.tells_the_date and _DATE.sub("", theirs) == _DATE.sub("", ours):
        return True  # a server in another time zone may have another day
    if theirs == ours or (not turn.shown_text and "".join(theirs.split()) == "".join(ours.split())):
        return True
    at = first_difference(theirs, ours) or 0
    reason = f"From character {at + 1} on, the server's prompt reads {_excerpt(theirs, at)}. "
    reason += f"The model's own template gives {_excerpt(ours, at)}."
    hint = "Give the server the model's own chat template. The model was trained on that, and on no other."
    where = {"field": "prompt_text"} if turn.response.prompt_text else {"shown": turn.rendering}
    probe = {**where, "right": [ours, turn.spec.bos + ours]} if turn.shown_text else {}
    finding = turn.finding("template", reason, hint, **probe)
    finding.details |= {"output": shown, "expected": turn.expected}
    turn.adviser.on_template(finding, turn.server.client, turn.server.served, turn.spec, turn.ask)
    raise finding


def token_ids(turn: Turn) -> bool:
    spec, counted = turn.spec, turn.response.prompt_tokens
    if not spec or not spec.is_exact or turn.expected is None:
        return False
    text = turn.shown_text or turn.expected
    text = spec.bos + text.removeprefix(spec.bos) if spec.bos and turn.expected.startswith(spec.bos) else text
    ours = spec.encode(text)
    if (theirs := turn.shown_ids) is None:
        if counted in (None, len(ours)):
            return False  # a right count is no comparison of ids
        reason = f"The server counts {counted:,} tokens in this prompt, and the model's own files give {len(ours):,}."
        stage = "prompt-ids" if turn.shown_text else "prompt"
        raise turn.finding(stage, reason, field="prompt_tokens", right=[len(ours)])
    turn.judge.evidence.record(Aspect.IDS, Against.ORIGINAL)
    if (at := first_difference(theirs, ours)) is None:
        return True
    pieces = ([spec.decode([token]) for token in ids[at : at + 4]] for ids in (theirs, ours))
    reason = "From token {} on, the server has {}. The model's tokenizer.json gives {}.".format(at + 1, *pieces)
    hint = "The server adds a token that the template does not have." if theirs[1:] == ours else None
    where = {"field": "prompt_ids"} if turn.response.prompt_ids else {"shown": turn.tokenizing}
    raise turn.finding("prompt-ids", reason, hint, **where, right=[ours])


def stop(turn: Turn) -> bool:
    finish, counted, most = turn.choice.finish, turn.response.new_tokens, turn.ask.new_tokens
    if finish not in FINISH_REASONS:
        reason = f"The finish reason is {finish!r}, which OpenAI's API does not have."
        raise turn.finding("stop", reason, field="finish", wrong=finish)
    if finish == "tool_calls" and not turn.choice.tool_calls:
        reason = "The finish reason is 'tool_calls', and the reply has no call."
        raise turn.finding("stop", reason, field="finish", wrong=finish, **turn.same_tokens)
    ends = turn.spec.end_tokens if turn.spec else ()
    if (at := next((at for at, token in enumerate(turn.tokens) if token in ends), None)) is not None:
        if at + 1 < max(len(turn.choice.logprobs), len(turn.tokens)):
            raise went_on(turn, turn.tokens[at])
        if finish == "length" and at + 1 < most:
            raise turn.finding(
                "stop", "The reply ends with an end token, but its finish reason is 'length'.", **_stops(turn)
            )
        return True
    length = len(turn.tokens) if turn.is_whole else counted
    if length is None:
        return False
    if length > most:
        reason = f"The reply has {length:,} tokens, though max_tokens is {most}."
        raise turn.finding("stop", reason, field="new_tokens", right=list(range(most + 1)))
    room = (turn.server.info.context or 1 << 30) - (turn.response.prompt_tokens or 0)
    if finish == "length" and max(length, counted or 0) < min(most, room):
        reason = f"The finish reason is 'length' after {length} tokens, though max_tokens is {most}."
        raise turn.finding("stop", reason, **_stops(turn))
    lists_its_end = turn.server.traits.skips_partial_characters and turn.choice.logprobs
    last = turn.tokens[-1] if turn.is_whole else turn.choice.logprobs[-1].token if lists_its_end else None
    if finish == "length" or last is None or not turn.spec or last in turn.spec.control:
        return True
    if length == most:
        reason = f"The reply is cut off at max_tokens, which is {most}, but its finish reason is {finish!r}."
        raise turn.finding("stop", reason, field="finish", right=["length"], **turn.same_tokens)
    if turn.is_whole and not turn.choice.tool_calls and not turn.judge.subject.candidate.lacks_reference:
        following = turn.judge.rescore(turn.trace((*turn.tokens, 0)))[0].truth[-1]
        if not {*ends, *turn.spec.control} & set(np.argsort(-following)[:_PLAUSIBLE].tolist()):
            reason = f"The reply stops after {length} tokens. The model goes on with "
            hint = "The server may have a stop string or an end token that the model does not."
            wrong = {"field": "names", "wrong": turn.response.observed("names")}
            raise turn.finding("stop", f"{reason}{turn.token_text(int(following.argmax()))}.", hint, **wrong)
    return True


def went_on(turn: Turn, token: int) -> Finding:
    reason = f"The reply goes on after {turn.token_text(token)}, which is one of the model's end tokens."
    hint = "The server, or the file that it loaded, has lost this end token: see the model's generation_config.json."
    at = turn.tokens.index(token) + 1 if token in turn.tokens else 1
    finding = turn.finding("stop", reason, hint, field="new_tokens", right=list(range(at + 1)))
    finding.tags.add("after-end-token")
    return finding


def usage(turn: Turn) -> bool:
    said, ids = turn.response, turn.shown_ids
    for name in ("prompt_tokens", "new_tokens", "total_tokens"):
        if getattr(said, name) is None and turn.server.traits.has_known_reply_fields:
            reason = f"Its usage lacks {name.replace('new', 'completion')}, which {turn.server.served.kind} reports."
            raise turn.finding("usage", reason, field=name, wrong=None)
    if said.prompt_tokens is None or said.new_tokens is None:
        return False
    right = {"prompt_tokens": [len(ids)]} if ids else {}
    if turn.choice.token_ids or (turn.spec and turn.tokens and turn.tokens[-1] in turn.spec.end_tokens):
        right["new_tokens"] = [len(turn.tokens)]
    elif turn.choice.logprobs and len(turn.tokens) == len(turn.choice.logprobs):
        # It may leave out an end token, or the start of a character that the last token does not finish.
        right["new_tokens"] = [len(turn.tokens) + more for more in range(4 if turn.choice.finish == "length" else 2)]
    if said.total_tokens is not None:
        right["total_tokens"] = [said.prompt_tokens + said.new_tokens]
    for name, counts in right.items():
        if (counted := getattr(said, name)) not in counts:
            reason = f"Its usage has {counted:,} as {name.replace('new', 'completion')}, and there are {counts[0]:,}."
            raise turn.finding("usage", reason, field=name, right=counts, **turn.same_tokens)
    return bool(right)


def _stops(turn: Turn) -> dict[str, object]:
    return {"field": "finish", "right": ["stop", "tool_calls"], **turn.same_tokens}


def _excerpt(text: str, at: int) -> str:
    return repr(text[at : at + 60]) if at < len(text) else "nothing more"
