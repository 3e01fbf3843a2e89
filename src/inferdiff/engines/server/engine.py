"""A running server as an engine. Each method answers one call of ``core.calls``, or is a query of ``Server``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferdiff.core.calls import Chat, ChatSettings, ScheduledRequest
from inferdiff.core.errors import NotRun
from inferdiff.core.serving import ANY_VOCABULARY, Exchange, PromptScores, Reply, ScheduleReplies, ServerInfo, Shown
from inferdiff.core.trace import Greedy, Precision
from inferdiff.engines.server import assumptions, chatting, load, prefix_cache
from inferdiff.engines.server.completions import Completions
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.dialects.mixins import TakesTokenIds
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.token_completions import TokenCompletions
from inferdiff.models.chat_spec import ChatSpec


class ServerEngine:
    """Each request on token ids starts from an empty cache, unless its call is about the cache."""

    _completions_class: type[Completions] = TokenCompletions

    def __init__(
        self, served: Served, timeout: float, precision: Precision, vocabulary: int | None, caveat: str | None
    ) -> None:
        self.served = served
        self.connection = Connection.open(served, timeout)
        self.client = self.connection.client
        vocabulary = vocabulary or served.vocabulary or ANY_VOCABULARY
        self.completions = self._completions_class(self.connection, precision, vocabulary)
        self.info = ServerInfo(
            version=served.release,
            vocabulary=vocabulary,
            context=served.context,
            encoder_decoder=False,
            end_tokens=(),
            lacks=prefix_cache.lacking_capabilities(served.kind, self.connection.traits),
            caveat=caveat,
            truncates=assumptions.truncates(served, precision.weights),
            name=served.name,
            kind=served.kind,
            traits=self.connection.traits,
            precision=precision,
            stated_context=served.context,
            stated_vocabulary=served.vocabulary,
            is_dense=served.is_dense,
            takes_only_text=bool(served.without_ids),
            is_of_a_text_only_kind=not isinstance(self.connection.dialect, TakesTokenIds),
            stated_defaults=dict(served.defaults),
            loras=served.loras,
        )

    def reconnect(self, served: Served) -> None:
        """Go on with a server that was started anew at the same address. Its floor stays that of the first."""
        self.info = replace(self.info, stated_context=served.context, stated_defaults=dict(served.defaults))
        self.served = self.connection.served = self.completions.served = replace(served, name=self.served.name)
        self.client.forget_the_outage()

    def stop_at(self, deadline: float | None) -> None:
        """From ``deadline`` on, by ``time.time()``, each request raises ``NoTime``. ``None`` lifts the deadline.

        A request in flight is given up at the deadline. If the server does not survive that, its reply is awaited.
        """
        self.client.stop_at(deadline, may_hang_up=self.info.traits.survives_hanging_up)

    # One request after the other

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        return [self._complete(prompt, settings, "alone") for prompt in prompts]

    def stream(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        return [self._complete(prompt, settings, "streamed", streamed=True) for prompt in prompts]

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Reply:
        return self.completions.prefill(tokens, scored, attention)

    def prompt_scores(self, prompt: Sequence[int]) -> PromptScores:
        return PromptScores(self.completions.prompt_scores(prompt))

    def _complete(self, prompt: Sequence[int], settings: Greedy, path: str, *, streamed: bool = False) -> Reply:
        body = self.completions.body(prompt, settings, streamed=streamed)
        return self.completions.trace(prompt, settings, body, self.completions.send(body), path)

    # From the cache

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        return prefix_cache.reuse(self.completions, shared, endings, settings)

    def converse(self, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        return prefix_cache.converse(self.completions, turns, settings)

    # Under load

    def crowd(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        self._require_slots()
        return self._concurrent.crowd(prompts, settings)

    def stagger(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        self._require_slots()
        return self._concurrent.stagger(prompts, settings)

    def _require_slots(self) -> None:
        if self.served.slots == 1:
            raise NotRun("the server has one slot, so requests cannot overlap: start it with --parallel 2 or more")

    def schedule(self, requests: Sequence[ScheduledRequest]) -> ScheduleReplies:
        return self._concurrent.schedule(requests)

    def send_alone(self, request: ScheduledRequest) -> Reply:
        return self._concurrent.send_alone(request)

    def with_lora(
        self, folder: Path, prompts: Sequence[Sequence[int]], adapted: Sequence[bool], settings: Greedy
    ) -> list[Reply]:
        """All requests at once, and only the ``adapted`` ones with the server's copy of the adapter."""
        name = self.info.lora_name(folder)
        if name is None:
            names = ", ".join(map(self.client.sanitize, self.info.loras))
            loaded = f"{names}, and none has the folder's name" if self.info.loras else "none"
            raise NotRun(f"of LoRA adapters, the server has loaded {loaded}")
        return self._concurrent.with_adapters(prompts, [name if has_it else None for has_it in adapted], settings)

    @property
    def _concurrent(self) -> load.ConcurrentRequests:
        return load.ConcurrentRequests(self.connection, self.completions, self.info.context)

    # As users ask

    def chat(self, prompt: Any, settings: ChatSettings) -> Exchange:
        return chatting.chat(self.connection, self.chat_spec(), Chat.of(prompt, settings))

    def render_prompt(self, prompt: Any, settings: ChatSettings) -> Shown[str] | None:
        return self.connection.rendered(Chat.of(prompt, settings))

    def tokenize_prompt(self, text: str) -> Shown[list[int]] | None:
        return self.connection.tokenized(text)

    # Queries

    def chat_spec(self) -> ChatSpec | None:
        return self.completions.read_spec()

    def adviser(self) -> chatting.ServerAdviser:
        return chatting.ServerAdviser(self.connection, self.chat_spec())

    def requests_sent(self) -> int:
        return len(self.client.sent)

    def hide_key(self, text: str) -> str:
        return self.client.key.redact(text)
