"""What a run sends to servers, which people may pay for."""

from __future__ import annotations

from dataclasses import dataclass

from inferdiff.core.words import plural


@dataclass(frozen=True)
class Traffic:
    requests: int = 0
    """Only requests that run the model count."""
    tokens: int = 0
    """The tokens of their prompts, and as many as they allow for the replies."""

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.requests + other.requests, self.tokens + other.tokens)

    def __str__(self) -> str:
        return f"{plural(self.requests, 'request')} with {plural(self.tokens, 'token')}"


def announcement(most: Traffic, *, is_own_server: bool = False) -> str:
    """Nobody pays for a server that inferdiff starts, and most tokens of its prompts come from its cache."""
    if is_own_server:
        return f"The checks send the server up to about {plural(most.requests, 'request')}, and more after a finding."
    return (
        f"The checks send servers at most {most}. Beyond that come a finding's diagnosis (see --diagnose), and for "
        "llama-server a request for each token that ends within a character."
    )
