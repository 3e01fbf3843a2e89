"""What a kind of server can add to a chat finding: the setting of its own that causes it, and how to change that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from inferdiff.core.chat import Ask
from inferdiff.core.errors import Finding
from inferdiff.core.sampler import Sampler
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.served import Served
from inferdiff.models.chat_spec import ChatSpec

FittingPenalties = Mapping[str, Sequence[float]]
"""The first penalty that would explain a server's tokens, if any does, with the usual values at which it would."""


class Adviser:
    """A dialect that can read its server's configuration is also an adviser. Each method edits the hint and tags."""

    def on_template(self, finding: Finding, client: Client, served: Served, spec: ChatSpec, ask: Ask) -> None:
        """The server's prompt for this request is not the one that the model's template gives."""

    def on_penalty(
        self, finding: Finding, client: Client, served: Served, own: Sampler, fitting: FittingPenalties | None
    ) -> None:
        """The server's penalties are not the model's ``own``. ``fitting`` is ``None`` if none could be tried."""
        finding.hint = f"{finding.hint} Set the model's own penalties in the server, or in each request."

    def on_truncation(self, finding: Finding, client: Client, served: Served) -> None:
        """The server has answered a part of a prompt."""
