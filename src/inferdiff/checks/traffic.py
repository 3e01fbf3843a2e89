"""The sizes from which each check works out the most that it sends to a server. People pay for requests and tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from inferdiff.core.errors import UsageError
from inferdiff.core.traffic import Traffic
from inferdiff.inputs import chats, encoding
from inferdiff.inputs.effort import Effort
from inferdiff.inputs.prompts import PACKAGED, PromptEntry, read_prompts
from inferdiff.models.text import Text

_UNLIMITED = 1 << 20
_WITHOUT_A_TOKENIZER = 400
"""The fewest tokens that a prompt is taken to have, where there is no tokenizer to count them."""
_LONGEST_ENDING = 12
_CHAT_MARGIN = 8


@dataclass(frozen=True)
class Sizes:
    """What is known of a run's inputs before its first check. All lengths are in tokens."""

    effort: Effort
    profile: str
    context: int | None
    """The server's context, if it is known."""
    prompts: Sequence[int]
    """The length of each of the user's prompts, or else of each packaged one."""
    has_own_prompts: bool
    chat: int
    """The longest packaged conversation."""
    chat_with_tools: int
    minutes: float | None = None
    """The value of ``--minutes``."""
    has_a_command: bool = False
    """Whether the server is started from the user's launch command."""

    @classmethod
    def of(
        cls, effort: Effort, profile: str, text: Text, own: Sequence[PromptEntry] | None, context: int | None
    ) -> Sizes:
        conversations = (*chats.CONVERSATIONS, [chats.FOR_JSON])
        return cls(
            effort,
            profile,
            context,
            prompts=[_length(text, entry) for entry in own or read_prompts(PACKAGED)],
            has_own_prompts=bool(own),
            chat=max(_length(text, PromptEntry.of(messages, "")) for messages in conversations) + _CHAT_MARGIN,
            chat_with_tools=_length(text, PromptEntry.of(chats.WITH_TOOLS[1], "", chats.TOOLS)),
        )

    @property
    def cases(self) -> int:
        """The cases of a check that has one fixed input and draws the others."""
        return 1 + self.effort.draws

    @property
    def new(self) -> int:
        """The usual length of an output."""
        return self.effort.new_tokens

    @property
    def short(self) -> int:
        """The longest drawn prompt, with an ending added to it."""
        return self.effort.prompt_length + _LONGEST_ENDING

    def within_context(self, length: int) -> int:
        return min(length, self.context or _UNLIMITED)

    def each_prompt(self, times: int, new_tokens: int) -> Traffic:
        """Each of ``prompts`` is sent ``times`` times, with so many more tokens."""
        count = len(self.prompts)
        return Traffic(times * count, times * (sum(self.prompts) + count * new_tokens))

    def each_own_prompt(self, times: int, new_tokens: int) -> Traffic:
        """The same, for a check that sends only the user's prompts."""
        return self.each_prompt(times, new_tokens) if self.has_own_prompts else Traffic()


def at_most(count: int, *, tokens: int) -> Traffic:
    """So many requests, each with at most so many tokens in its prompt and its reply together."""
    return Traffic(count, count * tokens)


def of_pooling(sizes: Sizes) -> Traffic:
    """Judging many sequences together. A closer look at an unusual error, in any check, sends as much."""
    return at_most(2 * sizes.effort.pooled[1], tokens=sizes.effort.pooled_length + 1)


def _length(text: Text, entry: PromptEntry) -> int:
    if text.can_encode:
        with contextlib.suppress(UsageError):
            return len(encoding.encode(text, entry, _UNLIMITED, None))
    return max(_WITHOUT_A_TOKENIZER, len(str(entry.prompt.plain()).encode()))
