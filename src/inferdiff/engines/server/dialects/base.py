"""What every kind of server has: a way to recognise and describe it, and a spelling of a chat or text request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.errors import NotRun
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.failures import Workaround
from inferdiff.engines.server.served import Served, count

Body = dict[str, Any]
"""The JSON of a request."""
Card = Mapping[str, Any]
"""One model's entry in the server's list at /v1/models."""
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Dialect:
    """One kind of server. The defaults are OpenAI's API, and ``mixins`` has what only some kinds can do."""

    kind = "the server"
    """How a sentence names it. Recordings store this name."""
    owner = ""
    """What it puts into a card's ``owned_by``."""
    engine = ""
    """The engine that starts such a server. Its known issues also hold for one that is named by its URL."""
    traits = ServerTraits()
    workarounds: tuple[Workaround, ...] = ()
    evidence_fields: Mapping[str, Any] = {}
    """Fields of a request with which its reply shows token ids and the rendered prompt."""
    setting_names: Mapping[str, str] = {}
    """Its own names for the settings of a ``Sampler``, where they differ."""

    def recognises(self, client: Client, card: Card) -> bool:
        """Whether the server that lists this model is of this kind."""
        return card.get("owned_by") == self.owner

    def describe(self, client: Client, served: Served, card: Card) -> Served:
        """``served`` with all that the server tells of itself and its model."""
        return replace(served, context=count(card.get("max_model_len")))

    def start_mark(self, client: Client, served: Served) -> str | None:
        """Something that the server shows, and that is new at each of its starts."""
        return None

    def truncates(self, dtype: str) -> bool:
        """Whether its kernels may round towards zero."""
        return False

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        """The path and the body of a request that names only what the user's would."""
        settings = call.settings
        body: Body = {"model": served.model, "max_tokens": settings.max_tokens}
        if isinstance(call.prompt, ChatPrompt):
            path = CHAT
            body["messages"] = call.prompt.messages
            logprob_fields = {"logprobs": True, "top_logprobs": settings.top_logprobs}
        else:
            path = COMPLETIONS
            body["prompt"] = call.prompt.plain()
            logprob_fields = {"logprobs": settings.top_logprobs}
        if settings.top_logprobs:
            body |= logprob_fields
        if settings.stream:
            body["stream_options"] = {"include_usage": True}
        return path, {**body, **self.sampling_fields(call), **self.evidence_fields, **call.openai_fields()}

    def sampling_fields(self, call: Chat) -> Body:
        """The sampling settings that a call names, as the server spells them."""
        sampling = call.settings.sampling
        if unknown := sorted(sampling.keys() - set(self.traits.sampler_settings)):
            raise NotRun(f"{self.kind} is not known to take {unknown[0]}")
        fields = {self.setting_names.get(name, name): value for name, value in sampling.items() if value != ()}
        if "logit_bias" in fields:
            fields["logit_bias"] = {str(token): bias for token, bias in fields["logit_bias"]}
        return fields

    def tokenize_fields(self, text: str) -> Body:
        """The fields of a request to /tokenize for a plain prompt."""
        return {"prompt": text}

    def in_openai_shape(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        """A reply, or one chunk of a stream, respelled as ``schema.Chunk`` describes it."""
        return document
