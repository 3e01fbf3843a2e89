"""The reply against the tokens that the model generated. So no verdict rests on what the model is able to do."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferdiff.checks.chat.turn import Turn
from inferdiff.core.errors import NotRun
from inferdiff.inputs import chats
from inferdiff.judge.exact import first_difference
from inferdiff.models.chat_spec import BROKEN

_MARKUP = r"(?:\s|</?[^<>\s]{1,30}>|\[/?[A-Z_]+\]|analysis|assistant|final|thought)*"
"""What a parser may drop around reasoning."""
_OPENED = re.compile(r"(?i)[<\[][^/<>\[\]]*(think|reason|thought)[^<>\[\]]*[>\]]\s*$")
_SURE = 2.0
"""By how much each token must be the reference's best, for the model to generate it under any usual penalty."""


def text(turn: Turn) -> bool:
    """The content and the reasoning are the generated text, less the markers between them."""
    choice, raw = turn.choice, turn.raw
    # Servers differ in what they make of bytes that are no character.
    if raw is None or "tools" in turn.ask.more or BROKEN in raw.rstrip(BROKEN):
        return False

    def plain(said: str) -> str:
        return said.rstrip(BROKEN).strip()

    kept = [token for token in turn.tokens if turn.spec and token not in turn.spec.end_tokens]
    ways = [raw, *([turn.spec.decode(kept)] if turn.spec and turn.is_whole else [])]
    reasoning, content = plain(choice.reasoning), plain(choice.content)
    if not reasoning and content in map(plain, ways):
        return True
    probe: dict[str, Any] = {"field": "content", "wrong": choice.content, **turn.same_tokens}
    cut = r"(?:</?[^<>\s]*)?" if choice.finish == "length" else ""
    pattern = f"({_MARKUP}){re.escape(reasoning)}({_MARKUP}){re.escape(content)}{cut}"
    if not (parts := next(filter(None, (re.fullmatch(pattern, plain(way)) for way in reversed(ways))), None)):
        said = f"the reasoning {reasoning!r} and the content" if reasoning else "the content"
        stage = "parsed-reply" if reasoning else "reply-text"
        probe |= {"field": "reasoning", "wrong": choice.reasoning} if reasoning not in plain(raw) else {}
        raise turn.finding(stage, f"The model generated {raw!r}, and the reply has {said} {content!r}.", **probe)
    is_marked = parts[1].strip() or parts[2].strip() or _OPENED.search(turn.shown_text or turn.expected or "<think>")
    if reasoning and not is_marked:
        reason = f"The model answered {raw!r} without any marker of reasoning, and the reply has that as reasoning."
        raise turn.finding("parsed-reply", reason, "The server's reasoning parser is one for another model.", **probe)
    turn.judge.evidence.paths |= dict.fromkeys(["reasoning"] * bool(reasoning))
    return True


def tool_call(turn: Turn) -> None:
    """Raises ``NotRun`` unless the model is known to have written a call."""
    calls, written = turn.choice.calls, _as_the_template_writes(turn)
    if turn.choice.finish == "length":
        raise NotRun("the model did not finish its reply")
    probe = {"field": "calls", "wrong": calls, **turn.same_tokens}
    parsed = [(name, _object_in(arguments)) for name, arguments in calls]
    is_ours = bool(written) and (_squeezed(written) == _squeezed(turn.raw) if turn.raw else _must_write(turn, written))
    if is_ours and parsed != [(chats.TOOL_NAME, chats.ARGUMENTS)]:
        reason = f"The model called the tool as its template does, with {chats.ARGUMENTS}. The reply has "
        hint = None if calls else "The server has no parser for this model's calls, or one for another model."
        raise turn.finding("parsed-reply", f"{reason}{f'the calls {calls}' if calls else 'no call'}.", hint, **probe)
    if not is_ours and not (calls and turn.raw):
        raise NotRun("the model wrote no call of the tool, or the reply does not show what it wrote")
    for (name, arguments), (_, read) in zip(calls, parsed, strict=True) if turn.raw and not is_ours else ():
        values = [name, *(each for each in (read or {}).values() if isinstance(each, str))]
        if read is None or not all(_squeezed(each) in _squeezed(turn.raw or "") for each in values):
            reason = f"The model generated {turn.raw!r}, and the reply has a call of {name} with {arguments!r}."
            raise turn.finding("parsed-reply", reason, **probe)
    if is_ours and turn.choice.content.strip():
        reason = f"The model wrote only a call, and the reply also has the content {turn.choice.content!r}."
        raise turn.finding("parsed-reply", reason, field="content", wrong=turn.choice.content, **turn.same_tokens)
    if turn.choice.finish != "tool_calls":
        reason = f"The reply has a call of a tool, but its finish reason is {turn.choice.finish!r}."
        raise turn.finding("stop", reason, field="finish", right=["tool_calls"], **turn.same_tokens)


def json_replies(turns: Sequence[Turn], *, by_the_schema: bool) -> None:
    """A reply that is cut off counts only if it does not even start as JSON."""
    told = [each for each in turns if each.choice.finish != "length" or each.choice.content.lstrip()[:1] not in "{["]
    for turn in told:
        with contextlib.suppress(ValueError, RecursionError):
            read = json.loads(turn.choice.content)
            if not by_the_schema or (isinstance(read, dict) and read.items() >= chats.ARGUMENTS.items()):
                continue
        wanted = "an object that fits the schema" if by_the_schema else "JSON"
        reason = f"Its response_format asks for {wanted}, and the content is {turn.choice.content!r}."
        raise turn.finding("sampler", reason, field="content", wrong=turn.choice.content)
    if not told:
        raise NotRun("the model did not finish its JSON")


def _as_the_template_writes(turn: Turn) -> str:
    """The suite's own call of its tool, as the model's template has an assistant write it."""
    if not turn.spec or turn.expected is None:
        return ""
    whole = turn.spec.render([*turn.ask.prompt, chats.TOOL_CALL], chats.TOOLS, opened=False)
    tokens = turn.spec.encode(whole[first_difference(whole, turn.expected) :])
    end = next((at for at, token in enumerate(tokens) if token in turn.spec.end_tokens), None)
    return call if chats.TOOL_NAME in (call := turn.spec.decode(tokens[:end], control=False)) else ""


def _must_write(turn: Turn, written: str) -> bool:
    if not turn.spec or turn.judge.subject.candidate.lacks_reference:
        return False
    tokens = tuple(turn.spec.encode(written))
    rescored, floor = turn.judge.rescore(turn.trace(tokens))
    own = rescored.truth[range(len(tokens)), tokens]
    return bool((own - np.partition(rescored.truth, -2)[:, -2] > _SURE + floor.limit("choice") * floor.token).all())


def _object_in(arguments: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        return read if isinstance(read := json.loads(arguments), dict) else None
    return None


def _squeezed(said: str) -> str:
    """Without white space and JSON's escapes, which a model may write either way."""
    unescaped = re.sub(r'(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+', lambda found: json.loads(f'"{found[0]}"'), said)
    return "".join(unescaped.split())
