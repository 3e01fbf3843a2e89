"""A reply's calls of tools, against the text that the model generated."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from inferdiff.checks.chat.call_text import Call, is_spelled_in, json_calls, object_in, squeezed
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.results import NO_VALID_CALL
from inferdiff.inputs import chats
from inferdiff.judge.exact import first_difference

_SUITES_CALL = Call(chats.TOOL_NAME, chats.ARGUMENTS)
_UP_TO_THE_ANSWER = re.compile(r"(?is)^.*?[<\[]/[^<>\[\]]*(?:think|reason|thought)[^<>\[\]]*[>\]]")
_SURE = 2.0
"""By how much each token must be the reference's best, for the model to generate it under any usual penalty."""
_SHOWN = 200
"""Characters of a reply in a reason."""


def are_as_written(turn: Turn) -> bool:
    """Each call has the name and the values that the model wrote, and none is lost. Returns whether there was one."""
    if "tools" not in turn.ask.more or turn.choice.finish == "length":
        return False
    if expected := _valid_calls(turn):
        turn.judge.evidence.record(Aspect.REPLIES, Against.ITSELF)
        _require_exactly(turn, expected)
    elif turn.raw and turn.choice.tool_calls:
        if not _require_spelled(turn, turn.raw):
            return False
        turn.judge.evidence.record(Aspect.REPLIES, Against.ITSELF)
    else:
        return False
    if turn.choice.finish != "tool_calls":
        reason = f"The reply has a call of a tool, but its finish reason is {turn.choice.finish!r}."
        raise turn.finding("stop", reason, field="finish", right=["tool_calls"], **turn.same_tokens)
    return True


def report_no_call(turn: Turn) -> None:
    """The model was asked for a call, and there is none to compare. The check gets no verdict, and shows the reply."""
    reply = turn.server.client.key.hidden_in(turn.generated)
    shown = repr(reply[:_SHOWN]) + ("..." if len(reply) > _SHOWN else "")
    if turn.choice.finish == "length":
        what = f"the model wrote no valid call of the tool within {turn.ask.new_tokens} tokens"
    elif turn.raw is not None:
        what = "the model wrote no valid call of the tool"
    else:
        what = "the reply has no valid call of the tool, and does not show the tokens that the model wrote"
    turn.judge.evidence.details[NO_VALID_CALL] = reply
    turn.judge.evidence.incomplete = f"{what}. Its reply is {shown}"


def has_a_call(turn: Turn) -> bool:
    """Whether the reply has a finished call whose arguments are a JSON object."""
    return turn.choice.finish != "length" and any(
        object_in(call.arguments) is not None for call in turn.choice.tool_calls
    )


def _valid_calls(turn: Turn) -> list[Call]:
    """The calls that the model is known to have written in its template's format. Any parser must find them."""
    if turn.raw is None:
        is_certain = list(turn.ask.prompt) == [chats.FOR_A_TOOL] and _must_write(turn, [_SUITES_CALL])
        return [_SUITES_CALL] if is_certain else []
    answer = _answer(turn)
    calls = json_calls(answer) or [_SUITES_CALL]
    offered = [tool.get("function", {}).get("name") for tool in turn.ask.more["tools"]]
    if not all(call.name in offered and is_spelled_in(call, answer) for call in calls):
        return []
    written = _layout(turn, calls)
    has_a_marker = not written.startswith(("{", "["))  # bare JSON after prose may be an example
    is_valid = written and (squeezed(answer).endswith(written) if has_a_marker else squeezed(answer) == written)
    return calls if is_valid else []


def _answer(turn: Turn) -> str:
    """The generated text after any reasoning, in which a model may draft a call."""
    return _UP_TO_THE_ANSWER.sub("", (turn.raw or "").replace(turn.choice.reasoning, "", 1))


def _layout(turn: Turn, calls: Sequence[Call]) -> str:
    return squeezed(_UP_TO_THE_ANSWER.sub("", _as_the_template_writes(turn, calls)))


def _require_exactly(turn: Turn, expected: Sequence[Call]) -> None:
    actual = turn.choice.tool_calls
    parsed = [Call(call.name, values) for call in actual if (values := object_in(call.arguments)) is not None]
    if not len(actual) == len(parsed) == len(expected) or not all(map(Call.equals, parsed, expected)):
        reason = f"The model wrote {' and '.join(map(str, expected))}, as its template does. The reply has "
        if actual:
            raise _wrong_calls(turn, f"{reason}the calls {turn.response.observed('calls')}.")
        hint = "The server has no parser for this model's calls, or one for another model."
        raise _wrong_calls(turn, f"{reason}no call.", hint)
    wrote_only_calls = turn.raw is None or squeezed(turn.raw) == _layout(turn, expected)
    if wrote_only_calls and turn.choice.content.strip():
        reason = f"The model wrote only a call, and the reply also has the content {turn.choice.content!r}."
        raise turn.finding("parsed-reply", reason, field="content", wrong=turn.choice.content, **turn.same_tokens)


def _require_spelled(turn: Turn, raw: str) -> bool:
    """For a format that we cannot read. Returns whether any call had values to compare."""
    compared = False
    for call in turn.choice.tool_calls:
        values = object_in(call.arguments)
        if values is None and call.arguments and call.arguments in raw:
            continue  # the model itself wrote broken JSON
        if values is None or not call.name or not is_spelled_in(Call(call.name, values), raw):
            reason = f"The model generated {raw!r}, and the reply has a call of {call.name} with {call.arguments!r}."
            raise _wrong_calls(turn, reason)
        compared = True
    return compared


def _wrong_calls(turn: Turn, reason: str, hint: str | None = None) -> Finding:
    wrong = turn.response.observed("calls")
    return turn.finding("parsed-reply", reason, hint, field="calls", wrong=wrong, **turn.same_tokens)


def _as_the_template_writes(turn: Turn, calls: Sequence[Call]) -> str:
    """The calls as the model's template has an assistant write them, or nothing if it cannot."""
    if not turn.spec or turn.expected is None:
        return ""
    [example] = chats.TOOL_CALL["tool_calls"]
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    message = chats.TOOL_CALL | {"tool_calls": [example | {"function": function} for function in functions]}
    try:
        whole = turn.spec.render([*turn.ask.prompt, message], turn.ask.more["tools"], opened=False)
    except NotRun:
        return ""
    tokens = turn.spec.encode(whole[first_difference(whole, turn.expected) :])
    end = next((at for at, token in enumerate(tokens) if token in turn.spec.end_tokens), None)
    text = turn.spec.decode(tokens[:end], control=False)
    return text if all(call.name in text for call in calls) else ""


def _must_write(turn: Turn, calls: Sequence[Call]) -> bool:
    """Whether the reference is so sure of these calls that the server's model has written them too."""
    written = _as_the_template_writes(turn, calls)
    if not written or not turn.spec or turn.judge.subject.candidate.lacks_reference:
        return False
    tokens = tuple(turn.spec.encode(written))
    rescored, floor = turn.judge.rescore(turn.trace(tokens))
    lead = rescored.truth[range(len(tokens)), tokens] - np.partition(rescored.truth, -2)[:, -2]
    return bool((lead > _SURE + floor.limit("choice") * floor.token).all())
