"""The reply against the tokens that the model generated. So no verdict rests on what the model is able to do."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from inferdiff.checks.chat.call_text import squeezed
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import NotRun
from inferdiff.inputs import chats
from inferdiff.models.chat_spec import BROKEN

_MARKUP = r"(?:\s|</?[^<>\s]{1,30}>|\[/?[A-Z_]+\]|analysis|assistant|final|thought)*"
"""What a parser may drop around reasoning."""
_OPENED = re.compile(r"(?i)[<\[][^/<>\[\]]*(think|reason|thought)[^<>\[\]]*[>\]]\s*$")


def trimmed(text: str) -> str:
    """Without a cut character at its end, and without the white space around it, which a parser may drop."""
    return text.rstrip(BROKEN).strip()


def fields(turn: Turn) -> bool:
    """The fields that a client needs to join a reply's pieces, to answer its calls and to send it back."""
    choice = turn.choice
    if choice.role != "assistant":
        reason = f"The reply has the role {choice.role!r}" if choice.role else "The reply has no role"
        raise turn.finding("parsed-reply", f"{reason}. It should be 'assistant'.", field="role", right=["assistant"])
    if (indexes := [other.index for other in turn.response.choices]) != [0]:
        reason = f"A request for one choice gets choices with the indexes {indexes}."
        raise turn.finding("parsed-reply", reason)
    count = len(choice.tool_calls)
    for name, expected in (("index", list(range(count))), ("type", ["function"] * count)):
        if (actual := turn.response.observed(f"call_{name}")) != expected:
            reason = f"The `{name}` of the reply's calls is {actual}. It should be {expected}."
            raise turn.finding("parsed-reply", reason, field=f"call_{name}", wrong=actual)
    ids = turn.response.observed("call_id")
    if not all(ids) or len(set(ids)) < count:
        reason = f"The reply's calls have the ids {ids}. Each needs one of its own, by which its result names it."
        probe = {} if any(ids) else {"field": "call_id", "wrong": ids}  # a server draws new ids each time
        raise turn.finding("parsed-reply", reason, **probe)
    return True


def text(turn: Turn) -> bool:
    """The content and the reasoning are the generated text, less the markers between them."""
    choice, raw = turn.choice, turn.raw
    # Servers differ in what they make of bytes that are no character.
    if raw is None or BROKEN in raw.rstrip(BROKEN):
        return False
    ways = [raw, turn.generated]  # servers differ in whether they show control tokens
    may_hold_a_call = choice.tool_calls or choice.finish == "length" or re.search(r"[<\[{]", turn.generated)
    if "tools" in turn.ask.more and may_hold_a_call:
        _require_no_invented_text(turn)
        return False
    turn.judge.evidence.record(Aspect.TEXT, Against.ORIGINAL if turn.spec and turn.is_whole else Against.ITSELF)
    if trimmed(choice.reasoning) or trimmed(choice.content) not in map(trimmed, ways):
        _require_split_at_markers(turn, raw, ways)
    for field in ("reasoning", "content"):
        if has_added_space(getattr(choice, field), turn):
            reason = f"The model generated {raw!r}. The reply adds white space: its {field} is "
            wrong = getattr(choice, field)
            raise turn.finding("reply-text", f"{reason}{wrong!r}.", field=field, wrong=wrong, **turn.same_tokens)
    return True


def has_added_space(part: str, turn: Turn) -> bool:
    """Whether a part of the generated text has white space around it that the model did not write there."""
    if turn.raw is None:
        return False
    # The last token of a reply that is cut off may be a space and half a character, and not be listed.
    part = part.rstrip(BROKEN).rstrip() if turn.choice.finish == "length" else part
    ways = (turn.raw, turn.generated)
    return any(part.strip() in way for way in ways) and not any(part in way for way in ways)


def _require_split_at_markers(turn: Turn, raw: str, ways: Sequence[str]) -> None:
    choice = turn.choice
    reasoning, content = trimmed(choice.reasoning), trimmed(choice.content)
    probe: dict[str, Any] = {"field": "content", "wrong": choice.content, **turn.same_tokens}
    cut_marker = r"(?:</?[^<>\s]*)?" if choice.finish == "length" else ""
    pattern = f"({_MARKUP}){re.escape(reasoning)}({_MARKUP}){re.escape(content)}{cut_marker}"
    parts = next(filter(None, (re.fullmatch(pattern, trimmed(way)) for way in reversed(ways))), None)
    if not parts:
        if reasoning not in raw:
            probe |= {"field": "reasoning", "wrong": choice.reasoning}
        has = f"the reasoning {reasoning!r} and the content" if reasoning else "the content"
        stage = "parsed-reply" if reasoning else "reply-text"
        raise turn.finding(stage, f"The model generated {raw!r}, and the reply has {has} {content!r}.", **probe)
    if not reasoning:
        return
    if not (parts[1].strip() or parts[2].strip() or _OPENED.search(turn.shown_text or turn.expected or "<think>")):
        reason = f"The model answered {raw!r} without any marker of reasoning, and the reply has that as reasoning."
        raise turn.finding("parsed-reply", reason, "The server's reasoning parser is one for another model.", **probe)
    turn.judge.evidence.paths["reasoning"] = None


def _require_no_invented_text(turn: Turn) -> None:
    """Parsers differ in what they keep around a call. But all that they keep is from the model, in its order."""
    for field in ("reasoning", "content"):
        part = getattr(turn.choice, field)
        generated = iter(squeezed(turn.generated))
        if not all(character in generated for character in squeezed(trimmed(part))):
            reason = f"The model generated {turn.generated!r}, and the reply has the {field} {part!r}."
            raise turn.finding("parsed-reply", reason, field=field, wrong=part, **turn.same_tokens)


def json_replies(turns: Sequence[Turn], *, by_the_schema: bool) -> None:
    """A reply that is cut off counts only if it does not even start as JSON."""
    evidence = turns[0].judge.evidence
    for turn in turns:
        content = turn.choice.content
        if turn.choice.finish == "length" and content.lstrip()[:1] in ("", "{", "["):
            continue
        evidence.record(Aspect.REPLIES, Against.REQUEST)
        if not _is_json(content, by_the_schema=by_the_schema):
            wanted = "an object that fits the schema" if by_the_schema else "JSON"
            reason = f"Its response_format asks for {wanted}, and the content is {content!r}."
            raise turn.finding("sampler", reason, field="content", wrong=content)
    if not evidence.compared:
        raise NotRun("the model did not finish its JSON")
    evidence.summary = f"In {evidence.count(Aspect.REPLIES)} of {len(turns)} replies, the content is JSON as asked."
    if evidence.count(Aspect.REPLIES) < len(turns):
        evidence.summary += " The other was cut off."


def _is_json(content: str, *, by_the_schema: bool) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(content)
        return not by_the_schema or (isinstance(value, dict) and value.items() >= chats.ARGUMENTS.items())
    return False
