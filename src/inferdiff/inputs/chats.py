"""The conversations and tools that the chat and sampling suites send."""

from __future__ import annotations

import re

from inferdiff.core.prompt import Message

_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")


def without_dates(prompt: str) -> str:
    """A rendered conversation without the day, which some templates tell the model."""
    return _DATE.sub("", prompt)


def user(text: str) -> Message:
    return {"role": "user", "content": text}


PORT = "Troms\u00f8 \u6e2f \U0001f6a2"
"""A name whose characters have two, three and four bytes, so most vocabularies split some over several tokens."""
ARGUMENTS = {"port": PORT}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "enum": [PORT]}}, "required": ["port"]}
TOOL_NAME = "next_ferry"
TOOLS = [
    {"type": "function", "function": {"name": TOOL_NAME, "description": "When a ferry leaves.", "parameters": SCHEMA}}
]
_CALL = {"name": TOOL_NAME, "arguments": ARGUMENTS}
TOOL_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "ferry0001", "type": "function", "function": _CALL}],  # Mistral wants nine characters
}

FOR_A_TOOL = user(f"Use the tool to find the next ferry to {PORT}.")
FOR_JSON = user(f'Answer in JSON, with the key "port": where is {PORT}?')
FOR_REASONING = user("Think first: what is seven and five?")
FOR_A_SHORT_REPLY = user("Say goodbye in one word.")
OPEN_QUESTIONS = [
    user(text)
    for text in (
        "Tell a long story about a ferry.",
        "Invent twenty names for boats.",
        "Describe a harbour at night, at length.",
        "Write a long poem about fog.",
    )
]
"""Questions with many good answers, so that sampling has room, and a reply does not end at once."""

CONVERSATIONS = [
    [OPEN_QUESTIONS[0]],
    [{"role": "system", "content": "Answer as a sailor would."}, FOR_A_SHORT_REPLY],
    [
        user("Which ferry leaves first?"),
        {"role": "assistant", "content": "The one at 7:45."},
        user(f"Und nach {PORT}?\n\n  {{{{ 1 }}}}"),
    ],
    [
        user("What is two and two?"),
        {"role": "assistant", "content": "<think>\nTwo twos.\n</think>\n\nFour."},
        FOR_REASONING,
    ],
]
WITH_TOOLS = [
    [FOR_A_TOOL],
    [FOR_A_TOOL, TOOL_CALL, {"role": "tool", "tool_call_id": "ferry0001", "content": "At 7:45."}],
]
