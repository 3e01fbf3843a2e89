"""Which flags of a launch command a check's requests have exercised. It goes by the replies, and never by a plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.calls import Call, Converse, Crowd, GenerateWithLora, RenderPrompt, Reuse, Schedule
from inferdiff.core.launch import Launch, Use
from inferdiff.core.serving import Exchange
from inferdiff.core.trace import Trace


@dataclass
class Exercise:
    """What some requests have exercised."""

    flags: set[str] = field(default_factory=set)
    """By their long names."""
    longest: int = 0
    """The tokens of the longest sequence that the server gave scores for."""

    def note(self, launch: Launch, call: Call, result: Any) -> None:
        """Add a call that the server has answered under this command."""
        outputs = [output for row in call.rows(result) for output in row]
        uses = _uses(call, result)
        if outputs:
            uses.add(Use.ANY)
        lengths = [len(output.prompt) + len(output.tokens) for output in outputs if isinstance(output, Trace)]
        self.add(Exercise({setting.name for setting in launch.settings if setting.use in uses}, max([0, *lengths])))

    def add(self, other: Exercise) -> None:
        self.flags |= other.flags
        self.longest = max(self.longest, other.longest)

    def to_json(self) -> dict[str, Any]:
        return {"flags": sorted(self.flags), "longest": self.longest}


def _uses(call: Call, result: Any) -> set[Use]:
    """What a call is known to have made the server do, beyond running the model."""
    if isinstance(call, Crowd):  # it has no result unless its requests were seen to overlap
        return {Use.LOAD}
    if isinstance(call, Reuse | Converse):  # it has no result unless a later request was found in the cache
        return {Use.CACHE} if len(result) > 1 else set()
    if isinstance(call, RenderPrompt):
        return {Use.CHAT} if result else set()
    happened = {}
    if isinstance(call, Schedule):
        answered = [request for request, reply in zip(call.requests, result.replies, strict=True) if reply]
        happened = {Use.LOAD: result.overlapped, Use.ADAPTER: any(request.lora for request in answered)}
    elif isinstance(call, GenerateWithLora):
        happened = {Use.ADAPTER: any(call.adapted)}
    elif isinstance(result, Exchange):
        choices = result.response.choices
        happened = {
            Use.CHAT: "messages" in result.body,
            Use.TOOLS: any(choice.tool_calls for choice in choices),
            Use.REASONING: any(choice.reasoning for choice in choices),
        }
    return {use for use, has_happened in happened.items() if has_happened}
