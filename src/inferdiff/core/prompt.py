"""What a call gives the model: token ids, text, or a conversation with tools. A prompt can shrink itself."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from inferdiff.core import minimise

Message = dict[str, Any]
"""A message in the shape of OpenAI's API. It has a role, and a content that is a string."""
Tools = list[dict[str, Any]]

_SHORT_CONTENT = 2
"""The characters that stay of a message whose words do not matter. A template may refuse an empty one."""


class Prompt:
    """The base of ``TokenPrompt``, ``TextPrompt`` and ``ChatPrompt``."""

    @classmethod
    def of(cls, data: Any) -> Self:
        """The prompt whose ``plain()`` form is ``data``. Raises ``TypeError`` if that is no prompt of this class."""
        prompt: Prompt
        if isinstance(data, Prompt):
            prompt = data
        elif isinstance(data, str):
            prompt = TextPrompt(data)
        elif isinstance(data, Mapping):
            prompt = ChatPrompt(**data)
        else:
            prompt = TokenPrompt(map(operator.index, data))
        if not isinstance(prompt, cls):
            raise TypeError(f"a {type(prompt).__name__} is no {cls.__name__}")
        return prompt

    def plain(self) -> Any:
        """The prompt as JSON data, which is how engines get it and how results store it."""
        raise NotImplementedError

    def shrink(self, fails: Callable[[Self], bool]) -> Self:
        """The smallest prompt that was found to fail. ``fails`` runs one, and says whether the fault still shows."""
        raise NotImplementedError


class TokenPrompt(Prompt, tuple[int, ...]):
    """Token ids."""

    def plain(self) -> list[int]:
        return list(self)

    def shrink(self, fails: Callable[[TokenPrompt], bool]) -> TokenPrompt:
        return self.trimmed(fails).thinned(fails)

    def trimmed(self, fails: Callable[[TokenPrompt], bool], least: int = 1, *, again: bool = False) -> TokenPrompt:
        """The first step of shrinking, which finds the length that the fault needs. It takes few tries."""
        kept = minimise.trimmed(self.plain(), lambda ids: fails(TokenPrompt(ids)), least, searched_before=again)
        return TokenPrompt(kept)

    def thinned(self, fails: Callable[[TokenPrompt], bool], least: int = 1) -> TokenPrompt:
        """The second step, which drops tokens between the first and the last. It takes a try for each token."""
        kept = minimise.thinned(self.plain(), lambda ids: fails(TokenPrompt(ids)), least, keep_ends=True)
        return TokenPrompt(kept)


class TextPrompt(Prompt, str):
    """Text that the engine tokenizes itself."""

    def plain(self) -> str:
        return str(self)

    def shrink(self, fails: Callable[[TextPrompt], bool]) -> TextPrompt:
        return TextPrompt(minimise.thinned(self.plain(), lambda text: fails(TextPrompt(text))))


@dataclass(frozen=True)
class ChatPrompt(Prompt):
    """A conversation, which the engine renders with its chat template."""

    messages: list[Message]
    tools: Tools | None = None

    def plain(self) -> dict[str, Any]:
        if self.tools:
            return {"messages": self.messages, "tools": self.tools}
        return {"messages": self.messages}

    def shrink(self, fails: Callable[[ChatPrompt], bool]) -> ChatPrompt:
        """Drops the messages that the fault does not need, and then cuts the content of each one that stays."""
        messages = minimise.thinned(self.messages, lambda fewer: fails(replace(self, messages=fewer)))
        smallest = replace(self, messages=messages)
        for index in range(len(messages)):
            shorter = smallest._with_short_content(index)
            if shorter != smallest and fails(shorter):
                smallest = shorter
        return smallest

    def _with_short_content(self, index: int) -> ChatPrompt:
        messages = list(self.messages)
        if content := messages[index].get("content"):
            messages[index] = messages[index] | {"content": content[:_SHORT_CONTENT]}
        return replace(self, messages=messages)
