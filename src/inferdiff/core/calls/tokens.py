"""The calls that take token ids and answer with traces, which the reference can score again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.calls.base import Call
from inferdiff.core.prompt import TokenPrompt
from inferdiff.core.trace import Beam, Greedy


@dataclass(frozen=True)
class TokenCall(Call):
    """Each of its outputs is a ``Trace``, and promises the reference's scores for the same tokens."""


@dataclass(frozen=True)
class Generate(TokenCall):
    """Greedy decoding of the prompts in one batch."""

    method = "generate"
    is_plain = True
    prompts: tuple[TokenPrompt, ...]
    settings: Greedy


@dataclass(frozen=True)
class Search(TokenCall):
    """Beam search. Its outputs for a prompt are the beams, the best first."""

    method = "search"
    is_plain = True
    prompts: tuple[TokenPrompt, ...]
    settings: Beam

    @property
    def keeps_its_settings(self) -> bool:
        """An exhaustive search is only right at the width that its other settings call for."""
        return bool(self.settings.allowed)

    def rows(self, result: Any) -> list[list[Any]]:
        return list(result)


@dataclass(frozen=True)
class Score(TokenCall):
    """One pass over the tokens, which gives the scores of the last ``scored`` positions."""

    method = "prefill"
    is_plain = True
    tokens: TokenPrompt
    scored: int = field(default=0, metadata={"least": 1})
    attention: str | None = None


@dataclass(frozen=True)
class Converse(TokenCall):
    """Greedy answers to several turns, each continued from the KV cache of the turn before."""

    method = "converse"
    turns: tuple[TokenPrompt, ...]
    settings: Greedy


@dataclass(frozen=True)
class Reuse(TokenCall):
    """Greedy answers to prompts that start alike, one after the other, from the KV cache of their shared start."""

    method = "reuse"
    shared: TokenPrompt
    endings: tuple[TokenPrompt, ...]
    settings: Greedy


@dataclass(frozen=True)
class Stream(TokenCall):
    """Greedy decoding by a server, which sends each reply as a stream."""

    method = "stream"
    prompts: tuple[TokenPrompt, ...]
    settings: Greedy


@dataclass(frozen=True)
class Crowd(TokenCall):
    """Greedy decoding by a server, which gets all requests at once."""

    method = "crowd"
    prompts: tuple[TokenPrompt, ...]
    settings: Greedy


@dataclass(frozen=True)
class Stagger(Crowd):
    """Greedy decoding by a server, which gets each request while it works on the earlier ones."""

    method = "stagger"


@dataclass(frozen=True)
class GenerateInForm(TokenCall):
    """Greedy decoding of prompts that reach the model in another form. ``TakesForms.in_form`` lists the forms."""

    method = "in_form"
    form: str
    prompts: tuple[TokenPrompt, ...]
    settings: Greedy
