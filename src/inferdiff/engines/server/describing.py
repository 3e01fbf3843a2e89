"""Find out what a server is, and whether it gives the evidence that a check needs."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import DIED, Crash, NotRun, UsageError
from inferdiff.core.prompt import ChatPrompt, TextPrompt
from inferdiff.core.serving import TOP
from inferdiff.core.tags import DEVICE_FAILED
from inferdiff.engines.server import failures
from inferdiff.engines.server.client import MODELS, Client
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.dialects import DIALECTS, dialect_of
from inferdiff.engines.server.dialects.llamacpp import LlamaServer
from inferdiff.engines.server.dialects.openai import Dialect
from inferdiff.engines.server.replies import Completion
from inferdiff.engines.server.served import Served, within
from inferdiff.engines.server.token_replies import complete
from inferdiff.models.urls import address_of


def describe(name: str, timeout: float) -> Served:
    address = address_of(name)
    client = Client(address.root, timeout)
    cards = _cards(client)
    card = _chosen(client, cards, address.model)
    dialect = next(each for each in DIALECTS.values() if each.is_spoken(client, card))
    served = Served(name, address.root, card["id"], dialect.kind)
    if client.key.is_mostly_in(served.model):
        raise UsageError(f"The name of the model at {client.root} holds the API key, and scripts would store it.")
    try:
        reply = _first_reply(client, served)
    except NotRun as reason:
        served = _on_text(client, replace(served, without_ids=str(reason).rstrip(".")))
    else:
        if isinstance(reply, Crash):
            served = replace(served, first_failure=reply)
        elif any(part.listed_tokens for part in reply.choice_parts):  # llama-server's shape, also behind a gateway
            served = replace(
                served, kind=LlamaServer.kind, release=client.shown(reply.chunks[0].system_fingerprint or "")
            )
    dialect = dialect_of(served)
    return replace(dialect.described(client, served, card), loras=dialect.lora_names(client, cards, served.model))


def with_ids(name: str, timeout: float) -> Served:
    """For what needs a server that takes token ids and gives their log-probabilities."""
    if (served := describe(name, timeout)).without_ids:
        raise UsageError(f"{served.root} cannot be recorded or compared without its model: {served.without_ids}.")
    return served


def _cards(client: Client) -> dict[str, Any]:
    answer = client.ask(MODELS)
    listed = within(answer.json(), "data")
    if answer.status != 200 or not isinstance(listed, list):
        what = "no list of models" if answer.status == 200 else f"status {answer.status}"
        raise UsageError(f"{client.root} is no OpenAI-compatible server: /v1/models gives {what}.")
    return {each["id"]: each for each in listed if isinstance(within(each, "id"), str)}


def _chosen(client: Client, cards: dict[str, Any], wanted: str | None) -> dict[str, Any]:
    """A server that loads models on demand may list none, or others than it takes. A LoRA adapter is no default."""
    for dialect in DIALECTS.values():
        if wanted and (card := dialect.card_of(cards, wanted)):
            return card
    own = [name for name, card in cards.items() if not isinstance(card.get("parent"), str)]
    for name in own if wanted is None and len(own) == 1 else (wanted, f"{wanted}:latest"):
        if name in cards:
            return dict(cards[name])
    if wanted and not any(each.owner == card.get("owned_by") for each in DIALECTS.values() for card in cards.values()):
        with contextlib.suppress(NotRun, Crash):
            Connection(Served("", client.root, wanted, Dialect.kind), 0, client).exchange(_A_QUESTION)
            return {"id": wanted}
    if not cards:
        raise UsageError(f"{client.root} serves no model.")
    names = ", ".join(map(client.shown, list(cards)[:10])) + ", ..." * (len(cards) > 10)
    trouble = "serves several models" if wanted is None else f"does not serve {wanted}"
    raise UsageError(f"{client.root} {trouble}. Choose with --served-model: {names}")


_A_QUESTION = Chat(ChatPrompt([{"role": "user", "content": "Hello"}]), ChatSettings(2))


def _first_reply(client: Client, served: Served) -> Completion | Crash:
    """Raises ``NotRun`` if the server does not take ids, or gives none."""
    dialect = dialect_of(served)
    if not dialect.traits.takes_token_ids:
        raise NotRun(f"{dialect.kind} takes no token ids")
    try:
        reply = complete(client, dialect.plain(served, [40, 41, 42], 4) | {**dialect.first_request})
    except Crash as error:
        if not _is_a_finding(error, served):
            raise NotRun(str(error)) from None
        error.remark("first-request", "That was a request of three tokens, before any check.")
        return error
    if not reply.choice.logprobs:
        raise NotRun("it gives no log-probabilities")
    _require_raw(client, [score for _, score in reply.choice.logprobs[0].top] or [reply.choice.logprobs[0].logprob])
    return reply


def _on_text(client: Client, served: Served) -> Served:
    for call in (Chat(TextPrompt("Once upon a time"), ChatSettings(4, TOP)), _A_QUESTION):
        with contextlib.suppress(NotRun, Crash):
            listed = Connection(served, 0, client).exchange(call).response.choices[0].logprobs
            if not call.is_conversation and listed and listed[0].top:
                _require_raw(client, [score for _, score in listed[0].top])
                return replace(served, scores_text=True)
            if call.is_conversation:
                return served
    raise UsageError(f"{client.root} cannot be checked: {served.without_ids}. It answers no chat request either.")


def _require_raw(client: Client, scores: list[float]) -> None:
    # Rounding takes a sum of probabilities only a little past 1.
    if sum(math.exp(min(score, 1.0)) for score in scores) > 1.5 or max(scores[1:], default=0.0) <= -9999:
        raise UsageError(
            f"{client.root} gives logits, or log-probabilities after sampling, in place of the model's own. "
            "vLLM gives those with --logprobs-mode raw_logprobs."
        )


def _is_a_finding(crash: Crash, served: Served) -> bool:
    """Until one request has been answered, only a server of a known kind is sure to take such requests."""
    is_valid = served.kind != Dialect.kind and crash.kind not in (failures.UNREADABLE, DIED)
    return is_valid or DEVICE_FAILED in crash.tags
