"""A kind of call that inferdiff does not have. test_new_engine.py copies this to core/calls/embed.py."""

from dataclasses import dataclass

from inferdiff.core.calls.base import Call
from inferdiff.core.prompt import TokenPrompt


@dataclass(frozen=True)
class Embed(Call):
    """One vector for each prompt of a batch."""

    method = "embed"
    prompts: tuple[TokenPrompt, ...]
