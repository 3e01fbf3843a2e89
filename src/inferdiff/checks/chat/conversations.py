"""Conversations as the cases of a check. Each goes through all stages of a request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from inferdiff.checks.case_space import Case, CaseSpace
from inferdiff.checks.chat import stages
from inferdiff.checks.chat.turn import chat_spec, require_template, send
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.compared import MIN_POSITIONS, OUTPUT
from inferdiff.core.errors import Finding, NotApplicable
from inferdiff.core.prompt import ChatPrompt, Tools
from inferdiff.core.serving import TOP
from inferdiff.core.words import plural
from inferdiff.inputs import chats
from inferdiff.inputs.conversations import is_message

NEW_TOKENS = 48
"""How long a reply may be."""
FOR_A_CALL = 160
"""How long the reply to a request with tools may be."""


class Conversations(CaseSpace):
    """A case is a ``ChatPrompt`` in its plain form. A finding is shrunk as the ``Chat`` that showed it."""

    def __init__(self, judge: Judge, cases: Sequence[Case], max_tokens_with_tools: int = FOR_A_CALL) -> None:
        require_template(judge)
        self._judge = judge
        self._cases = cases
        self._max_tokens_with_tools = max_tokens_with_tools

    def fixed(self) -> Iterable[Case]:
        return self._cases

    def takes(self, case: Case) -> bool:
        messages = case.get("messages")
        has_messages = isinstance(messages, list) and bool(messages) and all(map(is_message, messages))
        return has_messages and case.keys() <= {"messages", "tools"}

    def run(self, case: Case) -> Iterator[Finding]:
        yield from stages.findings(send(self._judge, self._call_for(case), may_overflow=True))

    def conclude(self) -> None:
        evidence = self._judge.evidence
        checked: dict[str, int] = evidence.details.get(stages.CHECKED, {})
        names = [name if count == evidence.cases else f"{name} (in {count:,})" for name, count in checked.items()]
        evidence.summary = f"{plural(evidence.cases, 'conversation')} are right in these stages: {', '.join(names)}."
        if gap := self._gap(checked):
            evidence.incomplete = f"{gap}. {' '.join(evidence.notes)}".rstrip(". ")

    def _call_for(self, case: Case) -> Chat:
        tools = case.get("tools") or None
        max_tokens = self._max_tokens_with_tools if tools else NEW_TOKENS
        return Chat(ChatPrompt(case["messages"], tools), ChatSettings(max_tokens, TOP))

    def _gap(self, checked: dict[str, int]) -> str | None:
        """Why the stages that were checked cannot carry a pass. A right template says nothing of the reply."""
        evidence = self._judge.evidence
        subject = self._judge.subject
        if lacks_reference := subject.candidate.lacks_reference:
            gap = f"the replies could not be compared with the model's: {lacks_reference}"
            return None if "text" in checked else gap
        compared = checked.get("scores", 0) + checked.get("choices", 0)
        if 2 * compared < evidence.cases:
            return f"only {compared:,} of {evidence.cases:,} replies could be compared with the model's"
        positions = evidence.count(*OUTPUT)
        if positions < (1 if subject.options.replay else MIN_POSITIONS):
            return f"the replies could be compared with the model's at only {plural(positions, 'position')}"
        return None


def own_cases(judge: Judge) -> list[Case]:
    """The user's own requests."""
    cases = []
    for prompt in judge.subject.prompts or ():
        case: Case = {"messages": [chats.user(prompt.content)] if isinstance(prompt.content, str) else prompt.content}
        if prompt.tools:
            case["tools"] = _in_usual_order(prompt.tools)
        cases.append(case)
    return cases


def plain_and_own(judge: Judge) -> Conversations:
    """The suite's conversations without tools, and all of the user's own."""
    plain = [{"messages": messages} for messages in chats.CONVERSATIONS]
    return Conversations(judge, [*plain, *own_cases(judge)])


def with_tools(judge: Judge) -> Conversations:
    """The suite's conversations with a tool. They are about the prompt, so a short reply will do."""
    require_tools(judge)
    cases = [{"messages": messages, "tools": chats.TOOLS} for messages in chats.WITH_TOOLS]
    return Conversations(judge, cases, max_tokens_with_tools=8)


def require_tools(judge: Judge) -> None:
    spec = chat_spec(judge)
    if spec and chats.TOOL_NAME not in spec.render([chats.FOR_A_TOOL], chats.TOOLS):
        raise NotApplicable("the model's chat template takes no tools")


def _in_usual_order(tools: Tools) -> Tools:
    """Servers parse a tool and write it out again, so the order of its outer keys does not reach the template."""
    ordered = []
    for tool in tools:
        if "function" in tool:
            function = _with_keys_first(tool["function"], "name", "description", "parameters")
            ordered.append(_with_keys_first(tool, "type") | {"function": function})
        else:
            ordered.append(tool)
    return ordered


def _with_keys_first(fields: Any, *keys: str) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {key: fields[key] for key in keys if key in fields} | fields
