"""A reply's calls of tools, against the text that the model generated."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from inferdiff.checks.chat.call_text import WrittenCall, is_spelled_in, json_calls, object_in, squeezed
from inferdiff.checks.chat.traces import trace_with_tokens
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.results import NO_VALID_CALL
from inferdiff.inputs import chats
from inferdiff.judge.exact import first_difference

_SUITES_CALL = WrittenCall(chats.TOOL_NAME, chats.ARGUMENTS)
_UP_TO_THE_ANSWER = re.compile(r"(?is)^.*?[<\[]/[^<>\[\]]*(?:think|reason|thought)[^<>\[\]]*[>\]]")
_SURE = 2.0
"""By how much each token must be the reference's best, for the model to generate it under any usual penalty."""
_SHOWN = 200
"""Characters of a reply in a reason."""


def are_as_written(turn: Turn) -> bool:
    """Each call has the name and the values that the model wrote, and none is lost. Returns whether there was one."""
    if not turn.call.tools or turn.choice.finish == "length":
        return False
    raw_text = turn.output.raw_text
    if expected := _valid_calls(turn):
        turn.judge.evidence.record(Aspect.REPLIES, Against.ITSELF)
        _require_exactly(turn, expected)
    elif raw_text and _require_spelled(turn, raw_text):
        turn.judge.evidence.record(Aspect.REPLIES, Against.ITSELF)
    else:
        return False
    if turn.choice.finish != "tool_calls":
        reason = f"The reply has a call of a tool, but its finish reason is {turn.choice.finish!r}."
        raise turn.finding("stop", reason, turn.probe("finish", right=["tool_calls"], same_tokens=True))
    return True


def report_no_call(turn: Turn) -> None:
    """The model was asked for a call, and there is none to compare. The check gets no verdict, and shows the reply."""
    reply = turn.server.hide_key(turn.output.generated_text)
    shown = repr(reply[:_SHOWN]) + ("..." if len(reply) > _SHOWN else "")
    if turn.choice.finish == "length":
        what = f"the model wrote no valid call of the tool within {turn.call.settings.max_tokens} tokens"
    elif turn.output.raw_text is not None:
        what = "the model wrote no valid call of the tool"
    else:
        what = "the reply has no valid call of the tool, and does not show the tokens that the model wrote"
    turn.judge.evidence.details[NO_VALID_CALL] = reply
    turn.judge.evidence.incomplete = f"{what}. Its reply is {shown}"


def has_a_call(turn: Turn) -> bool:
    """Whether the reply has a finished call whose arguments are a JSON object."""
    if turn.choice.finish == "length":
        return False
    return any(object_in(call.arguments) is not None for call in turn.choice.tool_calls)


def _valid_calls(turn: Turn) -> list[WrittenCall]:
    """The calls that the model is known to have written in its template's format. Any parser must find them."""
    raw_text = turn.output.raw_text
    if raw_text is None:
        is_certain = turn.conversation.messages == [chats.FOR_A_TOOL] and _must_write(turn, [_SUITES_CALL])
        return [_SUITES_CALL] if is_certain else []
    # A model may draft a call in its reasoning, so only the text after that counts.
    answer = _UP_TO_THE_ANSWER.sub("", raw_text.replace(turn.choice.reasoning, "", 1))
    calls = json_calls(answer) or [_SUITES_CALL]
    offered = [tool.get("function", {}).get("name") for tool in turn.call.tools or ()]
    if not all(call.name in offered and is_spelled_in(call, answer) for call in calls):
        return []
    written = _squeezed_as_the_template_writes(turn, calls)
    if not written:
        return []
    is_bare_json = written.startswith(("{", "["))  # after prose, that may be an example
    is_valid = squeezed(answer) == written if is_bare_json else squeezed(answer).endswith(written)
    return calls if is_valid else []


def _require_exactly(turn: Turn, expected: Sequence[WrittenCall]) -> None:
    actual = turn.choice.tool_calls
    parsed = []
    for call in actual:
        arguments = object_in(call.arguments)
        if arguments is not None:
            parsed.append(WrittenCall(call.name, arguments))
    if not len(actual) == len(parsed) == len(expected) or not all(map(WrittenCall.equals, parsed, expected)):
        reason = f"The model wrote {' and '.join(map(str, expected))}, as its template does. The reply has "
        if actual:
            raise _wrong_calls(turn, f"{reason}the calls {turn.response.observed('calls')}.")
        hint = "The server has no parser for this model's calls, or one for another model."
        raise _wrong_calls(turn, f"{reason}no call.", hint)
    raw_text = turn.output.raw_text
    wrote_only_calls = raw_text is None or squeezed(raw_text) == _squeezed_as_the_template_writes(turn, expected)
    if wrote_only_calls and turn.choice.content.strip():
        reason = f"The model wrote only a call, and the reply also has the content {turn.choice.content!r}."
        raise turn.finding("parsed-reply", reason, turn.wrong_field("content", same_tokens=True))


def _require_spelled(turn: Turn, raw_text: str) -> bool:
    """For a format that we cannot read, the text must have each call's values. Returns whether any had some."""
    compared = False
    for call in turn.choice.tool_calls:
        arguments = object_in(call.arguments)
        if arguments is None and call.arguments and call.arguments in raw_text:
            continue  # the model itself wrote broken JSON
        if arguments is None or not call.name or not is_spelled_in(WrittenCall(call.name, arguments), raw_text):
            reason = f"The model generated {raw_text!r}, and the reply has a call of {call.name} with "
            raise _wrong_calls(turn, f"{reason}{call.arguments!r}.")
        compared = True
    return compared


def _wrong_calls(turn: Turn, reason: str, hint: str | None = None) -> Finding:
    return turn.finding("parsed-reply", reason, turn.wrong_field("calls", same_tokens=True), hint=hint)


def _squeezed_as_the_template_writes(turn: Turn, calls: Sequence[WrittenCall]) -> str:
    return squeezed(_UP_TO_THE_ANSWER.sub("", _as_the_template_writes(turn, calls)))


def _as_the_template_writes(turn: Turn, calls: Sequence[WrittenCall]) -> str:
    """The calls as the model's template has an assistant write them, or nothing if it cannot."""
    spec = turn.spec
    prompt_text = turn.prompt.expected_text
    if not spec or prompt_text is None:
        return ""
    [example] = chats.TOOL_CALL["tool_calls"]
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    message = chats.TOOL_CALL | {"tool_calls": [example | {"function": function} for function in functions]}
    try:
        whole = spec.render([*turn.conversation.messages, message], turn.call.tools, opened=False)
    except NotRun:
        return ""
    tokens = spec.encode(whole[first_difference(whole, prompt_text) :])
    end = next((at for at, token in enumerate(tokens) if token in spec.end_tokens), None)
    text = spec.decode(tokens[:end], control=False)
    return text if all(call.name in text for call in calls) else ""


def _must_write(turn: Turn, calls: Sequence[WrittenCall]) -> bool:
    """Whether the reference is so sure of these calls that the server's model has written them too."""
    written = _as_the_template_writes(turn, calls)
    if not written or not turn.spec or not turn.has_a_reference:
        return False
    tokens = tuple(turn.spec.encode(written))
    rescored, floor = turn.judge.rescore(trace_with_tokens(turn, tokens))
    second_best = np.partition(rescored.truth, -2)[:, -2]
    lead = rescored.truth[range(len(tokens)), tokens] - second_best
    return bool((lead > _SURE + floor.limit("choice") * floor.token).all())
