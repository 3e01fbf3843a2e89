"""Conversations as cases: each goes through all stages, and a failing one is shrunk to fewer and shorter messages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from inferdiff.checks.case_space import Attempt, Case, CaseSpace, shortened
from inferdiff.checks.chat import stages
from inferdiff.checks.chat.turn import Turn, require_template, server_of
from inferdiff.checks.subject import Judge
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.chat import Ask
from inferdiff.core.compared import MIN_POSITIONS, OUTPUT
from inferdiff.core.errors import Finding, NotApplicable
from inferdiff.core.prompt import Tools
from inferdiff.core.words import plural
from inferdiff.inputs import chats
from inferdiff.inputs.conversations import is_message

NEW_TOKENS, FOR_A_CALL = 48, 160
"""How long a reply may be, without tools and with them."""


class Conversations(CaseSpace):
    def __init__(self, judge: Judge, cases: Sequence[Case], with_tools: int = FOR_A_CALL) -> None:
        """``with_tools`` is how long the reply to a request with tools may be."""
        require_template(judge)
        self._judge, self._cases, self._with_tools = judge, cases, with_tools

    def fixed(self) -> Iterable[Case]:
        return self._cases

    def takes(self, case: Case) -> bool:
        messages = case.get("messages")
        known = case.keys() <= {"messages", "tools"}
        return known and isinstance(messages, list) and bool(messages) and all(map(is_message, messages))

    def _ask(self, case: Case) -> Ask:
        if case.get("tools"):
            return Ask(case["messages"], self._with_tools, more={"tools": case["tools"]})
        return Ask(case["messages"], NEW_TOKENS)

    def run(self, case: Case) -> Iterator[Finding]:
        yield from stages.findings(Turn(self._judge, self._ask(case), may_overflow=True))

    def conclude(self) -> None:
        evidence = self._judge.evidence
        checked: dict[str, int] = evidence.details.get(stages.CHECKED, {})
        names = [name if count == evidence.cases else f"{name} (in {count:,})" for name, count in checked.items()]
        evidence.summary = f"{plural(evidence.cases, 'conversation')} are right in these stages: {', '.join(names)}."
        if gap := self._gap(checked):
            evidence.incomplete = f"{gap}. {' '.join(evidence.notes)}".rstrip(". ")

    def _gap(self, checked: dict[str, int]) -> str | None:
        """Why the stages that were checked cannot carry a pass. A right template says nothing of the reply."""
        evidence, subject = self._judge.evidence, self._judge.subject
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

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        rest = {name: value for name, value in (finding.input or {}).items() if name != "messages"}
        finding = shortened(finding, lambda case: attempt(case | rest), "messages")
        with contextlib.suppress(OutOfTime):
            for at in range(len((finding.input or {})["messages"])):
                messages = [*(finding.input or {})["messages"]]
                messages[at] = messages[at] | {"content": messages[at]["content"][:2]}
                finding = attempt({"messages": messages} | rest) or finding
        return finding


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
    return Conversations(judge, [*({"messages": messages} for messages in chats.CONVERSATIONS), *own_cases(judge)])


def with_tools(judge: Judge) -> Conversations:
    require_tools(judge)
    return Conversations(judge, [{"messages": each, "tools": chats.TOOLS} for each in chats.WITH_TOOLS], 8)


def require_tools(judge: Judge) -> None:
    if (spec := server_of(judge).completions.read_spec()) and chats.TOOL_NAME not in spec.render(
        [chats.FOR_A_TOOL], chats.TOOLS
    ):
        raise NotApplicable("the model's chat template takes no tools")


def _in_usual_order(tools: Tools) -> Tools:
    """Servers parse a tool and write it out again, so the order of its outer keys does not reach the template."""

    def ordered(fields: Any, *first: str) -> Any:
        return {name: fields[name] for name in first if name in fields} | fields if isinstance(fields, dict) else fields

    return [
        ordered(tool, "type") | {"function": ordered(tool["function"], "name", "description", "parameters")}
        if "function" in tool
        else tool
        for tool in tools
    ]
