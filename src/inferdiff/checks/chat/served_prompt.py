"""What a server made of a request's prompt, beside what the model's own files make of it."""

from __future__ import annotations

from functools import cached_property

from inferdiff.core.calls import Chat
from inferdiff.core.prompt import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from inferdiff.core.responses import ChatResponse
from inferdiff.core.serving import Server, Shown
from inferdiff.core.trace import Tokens
from inferdiff.models.chat_spec import ChatSpec


def expected_prompt(spec: ChatSpec | None, prompt: Prompt) -> tuple[str | None, int | None]:
    """The text of a prompt by the model's own template, and the number of its tokens, as far as each is known."""
    text = None
    if isinstance(prompt, TextPrompt):
        text = prompt.plain()
    elif isinstance(prompt, ChatPrompt) and spec:
        text = spec.render(prompt.messages, prompt.tools)
    size = len(spec.encode(text)) if spec and text is not None else None
    return text, size


class ServedPrompt:
    """The prompt of one request. What its response does not show is asked of the server when it is first needed."""

    def __init__(self, server: Server, spec: ChatSpec | None, call: Chat, response: ChatResponse) -> None:
        self._server = server
        self._spec = spec
        self._call = call
        self._response = response
        self.expected_text, self.expected_size = expected_prompt(spec, call.prompt)

    @cached_property
    def rendering(self) -> Shown[str] | None:
        """The server's text for the conversation, from a request of its own."""
        if not isinstance(self._call.prompt, ChatPrompt):
            return None
        return self._server.render_prompt(self._call.prompt, self._call.settings)

    @cached_property
    def tokenizing(self) -> Shown[list[int]] | None:
        """The server's ids for the text that it shows, from a request of its own."""
        return self._server.tokenize_prompt(self.shown_text) if self.shown_text else None

    @property
    def shown_text(self) -> str | None:
        if self._response.prompt_text:
            return self._response.prompt_text
        return self.rendering.value if self.rendering else None

    @property
    def shown_ids(self) -> list[int] | None:
        if self._response.prompt_ids:
            return self._response.prompt_ids
        return self.tokenizing.value if self.tokenizing else None

    @property
    def text(self) -> str | None:
        """The server's text if it shows one, and else the model's own."""
        return self.shown_text or self.expected_text

    @cached_property
    def ids(self) -> Tokens | None:
        """The ids that the server computed on, as far as it shows them or their count bears them out."""
        if isinstance(self._call.prompt, TokenPrompt):
            return tuple(self._call.prompt)
        candidates = []
        if self.shown_ids:
            candidates = [self.shown_ids]
        elif self._spec and self.text:
            encoded = self._spec.encode(self.text)
            candidates = [encoded, [*self._spec.opening, *encoded]]
        for ids in candidates:
            if self._response.prompt_tokens in (None, len(ids)):
                return tuple(ids)
        return None
