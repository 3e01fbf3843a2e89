"""What only some kinds of server can do. A dialect inherits those that apply, and callers test with ``isinstance``.

``advice.GivesAdvice`` is one more.
"""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from inferdiff.core.probe import Probe
from inferdiff.core.serving import TOP
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Body, Card
from inferdiff.engines.server.served import Served


class TakesTokenIds:
    """Completes a prompt of token ids, and lists the ids of its output. The defaults are vLLM's and SGLang's fields."""

    first_request_fields: Mapping[str, Any] = {}
    """Further fields for the request that finds out whether the server gives log-probabilities."""

    def greedy_request(self, served: Served, prompt: list[int], new_tokens: int) -> Body:
        """Plain greedy decoding, whatever the defaults of the server and its checkpoint, with raw scores and ids."""
        body = {"model": served.model, "prompt": prompt, "max_tokens": new_tokens, "logprobs": TOP}
        neutral_sampling = {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
        return body | neutral_sampling | self.own_greedy_fields(served)

    def own_greedy_fields(self, served: Served) -> Body:
        """The fields of a greedy request that OpenAI's API does not have."""
        return {"repetition_penalty": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}

    def cold_fields(self, *, stops_at_end_token: bool) -> Body:
        """The fields with which a greedy request takes nothing from the cache, and may go on past an end token."""
        return {"cache_salt": secrets.token_hex(16), "ignore_eos": not stops_at_end_token}

    def shared_cache_fields(self, salt: str) -> Body:
        """The fields with which requests of one salt may share a cache."""
        return {"cache_salt": salt}

    def in_a_row_fields(self, salt: str, *, first: bool) -> Body:
        """The fields with which each request finds the cache of the one before, which is empty for the first."""
        return self.shared_cache_fields(salt)

    def forcing_fields(self, token: int) -> Body:
        """The fields with which a request generates this token, if its reply then has the model's own scores."""
        return {}


class TakesAdapters:
    """Serves LoRA adapters beside its model. By default each is listed as a model with a ``parent``."""

    def adapter_names(self, client: Client, cards: Mapping[str, Card], model: str) -> tuple[str, ...]:
        """The names of the adapters that the server has loaded for this model."""
        return tuple(name for name, card in cards.items() if card.get("parent") == model)

    def adapter_fields(self, served: Served, name: str) -> Body:
        """The fields with which a request uses the adapter of this name."""
        return {"model": name}


class ShowsRenderedPrompt(ABC):
    """Has a request that shows the text which its chat template makes of a conversation."""

    @abstractmethod
    def rendering(self, served: Served, body: Body) -> Probe:
        """That request, for the chat request with this body."""


class ShowsPromptIds(ABC):
    """Has a request that shows the token ids of a rendered prompt."""

    @abstractmethod
    def tokenizing(self, served: Served, text: str) -> Probe:
        """That request, for this text."""


class MayIgnoreSeeds(ABC):
    """Ignores a request's seed by design in some of its modes."""

    @abstractmethod
    def why_seeds_are_ignored(self, client: Client, served: Served) -> str | None:
        """The reason, if the server as it is set up ignores seeds."""


class ServesUnlistedModels(ABC):
    """Takes names of models that its list does not have."""

    @abstractmethod
    def card_for(self, cards: Mapping[str, Card], wanted: str) -> Card | None:
        """A card for the model that the user named, or ``None`` if these cards are of another kind of server."""
