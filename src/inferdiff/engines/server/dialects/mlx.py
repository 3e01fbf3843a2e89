"""mlx_lm.server. It takes only text, and gives no log-probabilities in the form of OpenAI's completions."""

from __future__ import annotations

from inferdiff.core.calls import Chat
from inferdiff.core.sampler import Rules
from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Body, Card, Dialect
from inferdiff.engines.server.served import Served


class MlxServer(Dialect):
    kind = "mlx_lm.server"
    traits = ServerTraits(
        takes_several_choices=False,
        # It also has penalties, but they look back at 20 tokens only.
        sampler_settings=("temperature", "top_p", "top_k", "min_p", "logit_bias"),
        sampler_rules=(Rules(("top_p", "min_p", "top_k", "temperature")),),
        has_raw_logprobs=False,
    )

    def recognises(self, client: Client, card: Card) -> bool:
        return card.keys() == {"id", "object", "created"} and "status" in client.optional_object("/health")

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        """A request without top_logprobs, with which it would list a likely token in place of the chosen one."""
        path, body = super().request(served, call.changed(top_logprobs=0))
        if call.settings.top_logprobs:
            body["logprobs"] = True
        return path, body
