"""A request as users send it. Scripts include this source, so it needs only Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Ask:
    prompt: str | Sequence[int] | Sequence[Mapping[str, Any]]
    """Messages go to the chat endpoint, and text or ids to that of completions."""
    new_tokens: int
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})
    """Only the settings that the request names, by their names in ``Sampler``."""
    more: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of OpenAI's API, such as ``tools``, ``stop`` and ``stream``."""
    top: int = 5

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], Mapping)
