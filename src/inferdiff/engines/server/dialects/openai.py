"""A server of which nothing is known but that it has OpenAI's API."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.errors import NotRun
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.server_traits import ServerTraits
from inferdiff.core.serving import TOP
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.failures import Workaround
from inferdiff.engines.server.served import Served, count

Body = dict[str, Any]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass(frozen=True)
class Shown:
    """What a server tells of a prompt in a request of its own, and the keys under which it does."""

    path: str
    body: Body
    keys: tuple[str, ...]


class Dialect:
    kind = "the server"
    owner = ""
    """What it puts into ``owned_by``."""
    engine = ""
    """The engine that starts such a server. Its known issues also hold for one that is named by its URL."""
    traits = ServerTraits()
    workarounds: tuple[Workaround, ...] = ()
    first_request: Mapping[str, Any] = {}
    evidence: Mapping[str, Any] = {}
    """Fields that have a reply show ids and the prompt."""
    setting_names: Mapping[str, str] = {}
    """Its own names for the settings of a ``Sampler``, where they differ."""

    def is_spoken(self, client: Client, card: Mapping[str, Any]) -> bool:
        return not self.owner or card.get("owned_by") == self.owner

    def card_of(self, cards: Mapping[str, Any], wanted: str) -> dict[str, Any] | None:
        """The card for a name that says more than the server's list does."""
        return None

    def described(self, client: Client, served: Served, card: Mapping[str, Any]) -> Served:
        return replace(served, context=count(card.get("max_model_len")))

    def truncates(self, dtype: str) -> bool:
        """Whether its kernels may round towards zero."""
        return False

    def plain(self, served: Served, prompt: list[int], new_tokens: int) -> Body:
        """Plain greedy decoding, whatever the defaults of the server and its checkpoint, with raw scores and ids."""
        body = {"model": served.model, "prompt": prompt, "max_tokens": new_tokens, "logprobs": TOP, "temperature": 0}
        return body | {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0} | self._plainly(served)

    def _plainly(self, served: Served) -> Body:
        return {"repetition_penalty": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}

    def cold(self, *, ends: bool) -> Body:
        """Nothing comes from the cache. Unless it ``ends``, the output goes on past an end token."""
        return {"cache_salt": secrets.token_hex(16), "ignore_eos": not ends}

    def sharing(self, salt: str) -> Body:
        """Requests with one salt may share a cache."""
        return {"cache_salt": salt}

    def in_a_row(self, salt: str, *, first: bool) -> Body:
        """Each request finds the cache of the one before, which is empty for the first."""
        return self.sharing(salt)

    def with_lora(self, served: Served, name: str) -> Body:
        return {"model": name}

    def lora_names(self, client: Client, cards: Mapping[str, Any], model: str) -> tuple[str, ...]:
        return tuple(name for name, card in cards.items() if card.get("parent") == model)

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        """The path and the body of a request that names only what the user's would."""
        settings = call.settings
        body: Body = {"model": served.model, "max_tokens": settings.max_tokens}
        if isinstance(call.prompt, ChatPrompt):
            path = CHAT
            body["messages"] = call.prompt.messages
            asking_for_logprobs = {"logprobs": True, "top_logprobs": settings.top_logprobs}
        else:
            path = COMPLETIONS
            body["prompt"] = call.prompt.plain()
            asking_for_logprobs = {"logprobs": settings.top_logprobs}
        if settings.top_logprobs:
            body |= asking_for_logprobs
        if settings.stream:
            body["stream_options"] = {"include_usage": True}
        return path, body | self._named(call) | {**self.evidence, **call.openai_fields()}

    def _named(self, call: Chat) -> Body:
        if unknown := sorted(call.settings.sampling.keys() - set(self.traits.sampler_settings)):
            raise NotRun(f"{self.kind} is not known to take {unknown[0]}")
        named = {
            self.setting_names.get(name, name): value for name, value in call.settings.sampling.items() if value != ()
        }
        if "logit_bias" in named:
            named["logit_bias"] = {str(token): bias for token, bias in named["logit_bias"]}
        return named

    def ignores_seeds(self, client: Client, served: Served) -> str | None:
        """Why the server, as it is set up, ignores a request's seed by design."""
        return None

    def in_openai_shape(self, part: Mapping[str, Any]) -> Mapping[str, Any]:
        return part

    def rendering(self, served: Served, body: Body) -> Shown | None:
        """How to see the text that a chat request becomes, unless its reply shows that."""
        return None

    def tokenizing(self, served: Served, text: str) -> Shown | None:
        """How to see the ids of that text, likewise."""
        return None

    def to_tokenize(self, text: str) -> Body:
        """The fields of ``/tokenize`` for a plain prompt."""
        return {"prompt": text}
