"""A reply under a response format, against that format."""

from __future__ import annotations

import json
from typing import Any

from inferdiff.checks.chat.turn import Turn, asking, require_template, send
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import ChatSettings
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import NotRun
from inferdiff.inputs import chats


def gives_json(judge: Judge, format_type: str) -> None:
    """One question asks for JSON, and the other for something else."""
    require_template(judge)
    response_format: dict[str, Any] = {"type": format_type}
    if format_type == "json_schema":
        response_format["json_schema"] = {"name": "port", "schema": chats.SCHEMA}
    settings = ChatSettings(40, response_format=response_format)
    questions = [chats.FOR_JSON, chats.FOR_A_SHORT_REPLY]
    replies_are_json([send(judge, asking(question, settings)) for question in questions])


def replies_are_json(turns: list[Turn]) -> None:
    """A reply that is cut off counts only if it does not even start as JSON."""
    evidence = turns[0].judge.evidence
    for turn in turns:
        content = turn.choice.content
        if turn.choice.finish == "length" and content.lstrip()[:1] in ("", "{", "["):
            continue
        evidence.record(Aspect.REPLIES, Against.REQUEST)
        has_a_schema = "json_schema" in (turn.call.settings.response_format or {})
        if not _is_json(content, by_the_schema=has_a_schema):
            wanted = "an object that fits the schema" if has_a_schema else "JSON"
            reason = f"Its response_format asks for {wanted}, and the content is {content!r}."
            raise turn.finding("sampler", reason, turn.wrong_field("content"))
    compared = evidence.count(Aspect.REPLIES)
    if not compared:
        raise NotRun("the model did not finish its JSON")
    evidence.summary = f"In {compared} of {len(turns)} replies, the content is JSON as asked."
    if compared < len(turns):
        evidence.summary += " The other was cut off."


def _is_json(content: str, *, by_the_schema: bool) -> bool:
    """The suite's schema allows only one value for each of its keys."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return not by_the_schema or (isinstance(value, dict) and value.items() >= chats.ARGUMENTS.items())
