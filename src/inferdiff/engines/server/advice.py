"""What a kind of server can add to a chat finding: the setting of its own that causes it, and how to change that."""

from __future__ import annotations

from inferdiff.core.errors import Finding
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.sampler import Sampler
from inferdiff.core.serving import FittingPenalties
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.served import Served
from inferdiff.models.chat_spec import ChatSpec

OWN_PENALTIES = "Set the model's own penalties in the server, or in each request."


class GivesAdvice:
    """A mixin for a dialect that can read its server's configuration. Each method edits the hint and the tags."""

    def on_template(self, finding: Finding, client: Client, served: Served, spec: ChatSpec, prompt: ChatPrompt) -> None:
        """The server's prompt for this request is not the one that the model's template gives."""

    def on_penalty(
        self, finding: Finding, client: Client, served: Served, own: Sampler, fitting: FittingPenalties | None
    ) -> None:
        """The server's penalties are not the model's ``own``. ``fitting`` is ``None`` if none could be tried."""
        finding.hint = f"{finding.hint} {OWN_PENALTIES}"

    def on_truncation(self, finding: Finding, client: Client, served: Served) -> None:
        """The server has answered a part of a prompt."""
