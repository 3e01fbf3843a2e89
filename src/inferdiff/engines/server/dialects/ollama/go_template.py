"""Write a model's Jinja template in Go's syntax, which a Modelfile takes, for conversations without tools."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from inferdiff.core.errors import NotRun
from inferdiff.models.chat_spec import ChatSpec

Messages = Sequence[Mapping[str, Any]]
_CONTENT = "inferdiffcontent"
"""Stands for the content of a message, so that the text around it can be found."""


@dataclass(frozen=True)
class Layout:
    """The text that a template puts around the contents of messages."""

    without_system: str
    before_system: str
    after_system: str
    after_user: str
    after_assistant: str
    after_last: str

    def render(self, messages: Messages) -> str:
        """The prompt that the Go template gives for these messages."""
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        text = self.before_system + system + self.after_system if system else self.without_system
        *earlier, last = (message for message in messages if message["role"] != "system")
        for message in earlier:
            text += message["content"] + (self.after_user if message["role"] == "user" else self.after_assistant)
        return f"{text}{last['content']}{self.after_last}"

    def in_go(self) -> str:
        """The source of the Go template."""
        go = Layout(*(_as_constant(text) for text in astuple(self)))
        return (
            f"{{{{ if .System }}}}{go.before_system}{{{{ .System }}}}{go.after_system}"
            f"{{{{ else }}}}{go.without_system}{{{{ end }}}}"
            '{{ range $i, $m := .Messages }}{{ if ne .Role "system" }}{{ .Content }}'
            f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{go.after_last}"
            f'{{{{ else if eq .Role "user" }}}}{go.after_user}'
            f"{{{{ else }}}}{go.after_assistant}{{{{ end }}}}"
            "{{ end }}{{ end }}"
        )


def modelfile_line(spec: ChatSpec, conversations: Sequence[Messages]) -> str | None:
    """The TEMPLATE line, if one gives the model's own prompt for each of the conversations."""
    if spec.tells_the_date:
        return None
    try:
        layout = _layout_of(spec)
        is_exact = all(layout.render(messages) == _prompt(spec, messages) for messages in conversations)
    except (NotRun, TypeError, ValueError):  # the template, or a conversation, has another shape
        return None
    return f'TEMPLATE """{layout.in_go()}"""' if is_exact else None


def _layout_of(spec: ChatSpec) -> Layout:
    def around(*roles: str) -> list[str]:
        return _prompt(spec, [{"role": role, "content": _CONTENT} for role in roles]).split(_CONTENT)

    without_system, after_user, after_assistant, after_last = around("user", "assistant", "user")
    before_system, after_system, _ = around("system", "user")
    return Layout(without_system, before_system, after_system, after_user, after_assistant, after_last)


def _prompt(spec: ChatSpec, messages: Messages) -> str:
    """The model's own prompt, without a BOS token that its tokenizer adds: Ollama's tokenizer adds that too."""
    text = spec.render(messages)
    return text.removeprefix(spec.bos) if spec.opening else text


def _as_constant(text: str) -> str:
    """A text as a Go constant: one printable line without a quote inside, to survive a terminal and a Modelfile."""
    quoted = re.sub(r'\\(["\\])', lambda match: f"\\u{ord(match[1]):04x}", json.dumps(text, ensure_ascii=False))
    quoted = "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
    quoted = re.sub("(?<= ) ", r"\\u0020", quoted)  # a page shows a run of spaces as one
    return f"{{{{ {quoted} }}}}" if text else ""
