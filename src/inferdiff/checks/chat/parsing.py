"""The reply against the tokens that the model generated. So no verdict rests on what the model is able to do."""

from __future__ import annotations

import re

from inferdiff.checks.chat.call_text import squeezed
from inferdiff.checks.chat.turn import Turn
from inferdiff.core import tags
from inferdiff.core.compared import Against, Aspect
from inferdiff.models.chat_spec import BROKEN

_MARKUP = r"(?:\s|</?[^<>\s]{1,30}>|\[/?[A-Z_]+\]|analysis|assistant|final|thought)*"
"""What a parser may drop around reasoning."""
_OPENS_REASONING = re.compile(r"(?i)[<\[][^/<>\[\]]*(think|reason|thought)[^<>\[\]]*[>\]]\s*$")
"""The end of a prompt whose template has already written the marker at which reasoning starts."""


def trimmed(text: str) -> str:
    """The text without a cut character at its end, and without the white space around it, which a parser may drop."""
    return text.rstrip(BROKEN).strip()


def _may_start_within_a_character(turn: Turn) -> bool:
    """Whether the first token of a stream may have had no piece of its own, in a server that holds such ones back."""
    is_held_back = turn.call.settings.stream and turn.traits.skips_partial_characters
    return is_held_back and not (turn.choice.reasoning or turn.choice.content or "")[:1].isascii()


def fields_are_valid(turn: Turn) -> bool:
    """The reply has the fields that a client needs to join its pieces, to answer its calls and to send it back."""
    role = turn.choice.role
    if role != "assistant":
        reason = f"The reply has the role {role!r}" if role else "The reply has no role"
        of_the_role = turn.probe("role", right=["assistant"])
        finding = turn.finding("parsed-reply", f"{reason}. It should be 'assistant'.", of_the_role)
        if not role and _may_start_within_a_character(turn):
            finding.remark(tags.STARTS_WITHIN_A_CHARACTER, "Its stream starts with a character of several bytes.")
        raise finding
    indexes = turn.response.observed("indexes")
    if indexes != [0]:
        reason = f"A request for one choice gets choices with the indexes {indexes}."
        raise turn.finding("parsed-reply", reason, turn.probe("indexes", right=[[0]]))
    count = len(turn.choice.tool_calls)
    for name, expected in (("index", list(range(count))), ("type", ["function"] * count)):
        actual = turn.response.observed(f"call_{name}")
        if actual != expected:
            reason = f"The `{name}` of the reply's calls is {actual}. It should be {expected}."
            raise turn.finding("parsed-reply", reason, turn.wrong_field(f"call_{name}"))
    ids = turn.response.observed("call_id")
    if not all(ids) or len(set(ids)) < count:
        reason = f"The reply's calls have the ids {ids}. Each needs one of its own, by which its result names it."
        probe = None if any(ids) else turn.wrong_field("call_id")  # a server draws new ids each time
        raise turn.finding("parsed-reply", reason, probe)
    return True


def text_is_as_generated(turn: Turn) -> bool:
    """The content and the reasoning are the generated text, less the markers between them."""
    choice = turn.choice
    raw_text = turn.output.raw_text
    # Servers differ in what they make of bytes that are no character.
    if raw_text is None or BROKEN in raw_text.rstrip(BROKEN):
        return False
    may_hold_a_call = choice.tool_calls or choice.finish == "length" or re.search(r"[<\[{]", turn.output.generated_text)
    if turn.call.tools and may_hold_a_call:
        _require_no_invented_text(turn)
        return False
    against = Against.ORIGINAL if turn.spec and turn.output.is_whole else Against.ITSELF
    turn.judge.evidence.record(Aspect.TEXT, against)
    if trimmed(choice.reasoning) or trimmed(choice.content) not in map(trimmed, _spellings(turn)):
        _require_split_at_markers(turn, raw_text)
    for field in ("reasoning", "content"):
        part = turn.response.observed(field)
        if has_added_space(part, turn):
            reason = f"The model generated {raw_text!r}. The reply adds white space: its {field} is {part!r}."
            raise turn.finding("reply-text", reason, turn.wrong_field(field, same_tokens=True))
    return True


def has_added_space(part: str, turn: Turn) -> bool:
    """Whether a part of the generated text has white space around it that the model did not write there."""
    if turn.choice.finish == "length":
        # The last token of a reply that is cut off may be a space and half a character, and not be listed.
        part = part.rstrip(BROKEN).rstrip()
    spellings = _spellings(turn)
    return any(part.strip() in text for text in spellings) and not any(part in text for text in spellings)


def _spellings(turn: Turn) -> list[str]:
    """The generated text with control tokens and without, if it is known. Servers differ in whether they show them."""
    raw_text = turn.output.raw_text
    return [] if raw_text is None else [turn.output.generated_text, raw_text]


def _require_split_at_markers(turn: Turn, raw_text: str) -> None:
    reasoning = trimmed(turn.choice.reasoning)
    content = trimmed(turn.choice.content)
    markers = _markers_around(reasoning, content, turn)
    if markers is None:
        field = "content" if reasoning in raw_text else "reasoning"
        has = f"the reasoning {reasoning!r} and the content" if reasoning else "the content"
        reason = f"The model generated {raw_text!r}, and the reply has {has} {content!r}."
        stage = "parsed-reply" if reasoning else "reply-text"
        raise turn.finding(stage, reason, turn.wrong_field(field, same_tokens=True))
    if not reasoning:
        return
    # A prompt that is not known may have opened the reasoning.
    if not markers.strip() and not _OPENS_REASONING.search(turn.prompt.text or "<think>"):
        reason = (
            f"The model answered {raw_text!r} without any marker of reasoning, and the reply has that as reasoning."
        )
        hint = "The server's reasoning parser is one for another model."
        raise turn.finding("parsed-reply", reason, turn.wrong_field("content", same_tokens=True), hint=hint)
    turn.judge.evidence.paths["reasoning"] = None


def _markers_around(reasoning: str, content: str, turn: Turn) -> str | None:
    """What the model wrote before and after the reasoning, or ``None`` if the parts do not make up its text."""
    cut_marker = r"(?:</?[^<>\s]*)?" if turn.choice.finish == "length" else ""
    pattern = f"({_MARKUP}){re.escape(reasoning)}({_MARKUP}){re.escape(content)}{cut_marker}"
    for text in _spellings(turn):
        if match := re.fullmatch(pattern, trimmed(text)):
            return match[1] + match[2]
    return None


def _require_no_invented_text(turn: Turn) -> None:
    """Parsers differ in what they keep around a call. But all that they keep is from the model, in its order."""
    generated_text = turn.output.generated_text
    for field in ("reasoning", "content"):
        part = turn.response.observed(field)
        remaining = iter(squeezed(generated_text))
        if not all(character in remaining for character in squeezed(trimmed(part))):
            reason = f"The model generated {generated_text!r}, and the reply has the {field} {part!r}."
            raise turn.finding("parsed-reply", reason, turn.wrong_field(field, same_tokens=True))
