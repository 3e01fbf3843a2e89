"""Find out what a server is, and whether it gives the evidence that a check needs."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import DIED, Crash, NotRun, UsageError
from inferdiff.core.prompt import ChatPrompt, TextPrompt
from inferdiff.core.responses import ChatResponse, TokenLogprob
from inferdiff.core.serving import TOP
from inferdiff.core.tags import DEVICE_FAILED
from inferdiff.engines.server import failures
from inferdiff.engines.server.client import MODELS, Client
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.dialects import DIALECTS, dialect_of
from inferdiff.engines.server.dialects.base import Card
from inferdiff.engines.server.dialects.llamacpp import LlamaServer
from inferdiff.engines.server.dialects.mixins import ServesUnlistedModels, TakesAdapters, TakesTokenIds
from inferdiff.engines.server.dialects.openai import AnyServer
from inferdiff.engines.server.served import Served, within
from inferdiff.engines.server.token_replies import complete
from inferdiff.models.urls import address_of

_FIRST_PROMPT = [40, 41, 42]
_A_TEXT = Chat(TextPrompt("Once upon a time"), ChatSettings(4, TOP))
_A_QUESTION = Chat(ChatPrompt([{"role": "user", "content": "Hello"}]), ChatSettings(2))
_MOST_NAMES_SHOWN = 10


def describe(name: str, timeout: float) -> Served:
    """Ask the server at this URL for its kind, its model and what it takes. That costs it a few short requests."""
    address = address_of(name)
    client = Client(address.root, timeout)
    cards = _list_models(client)
    card = _choose_model(client, cards, address.model)
    kind = next(dialect.kind for dialect in DIALECTS.values() if dialect.recognises(client, card))
    served = Served(name, address.root, card["id"], kind)
    if client.key.is_mostly_in(served.model):
        raise UsageError(f"The name of the model at {client.root} holds the API key, and scripts would store it.")
    try:
        served = _try_token_ids(client, served)
    except NotRun as reason:
        served = _try_text(client, replace(served, without_ids=str(reason).rstrip(".")))
    dialect = dialect_of(served)
    served = dialect.describe(client, served, card)
    if isinstance(dialect, TakesAdapters):
        served = replace(served, loras=dialect.adapter_names(client, cards, served.model))
    if any(map(client.key.is_mostly_in, served.loras)):
        raise UsageError(f"The name of an adapter at {client.root} holds the API key, and results would store it.")
    return served


def with_ids(name: str, timeout: float) -> Served:
    """Describe a server that must take token ids and give their log-probabilities, and refuse any other."""
    served = describe(name, timeout)
    if served.without_ids:
        raise UsageError(f"{served.root} cannot be recorded or compared without its model: {served.without_ids}.")
    return served


def _list_models(client: Client) -> dict[str, Card]:
    """The cards at /v1/models, by the names of their models."""
    reply = client.send(MODELS)
    listing = reply.json()
    cards = [] if listing == {"object": "list", "data": None} else within(listing, "data")  # Ollama's empty store
    if reply.status != 200 or not isinstance(cards, list):
        what = "no list of models" if reply.status == 200 else f"status {reply.status}"
        raise UsageError(f"{client.root} is no OpenAI-compatible server: /v1/models gives {what}.")
    return {card["id"]: card for card in cards if isinstance(within(card, "id"), str)}


def _choose_model(client: Client, cards: dict[str, Card], wanted: str | None) -> Card:
    """The card of the model that the user named, or else of the server's only one. A LoRA adapter is no default."""
    if wanted is None:
        base_models = [card for card in cards.values() if not isinstance(card.get("parent"), str)]
        if len(base_models) == 1:
            return base_models[0]
    elif card := _find_model(client, cards, wanted):
        return card
    if not cards:
        raise UsageError(f"{client.root} serves no model.")
    names = [client.sanitize(name) for name in list(cards)[:_MOST_NAMES_SHOWN]]
    if len(cards) > len(names):
        names.append("...")
    trouble = "serves several models" if wanted is None else f"does not serve {wanted}"
    raise UsageError(f"{client.root} {trouble}. Choose with --served-model: {', '.join(names)}")


def _find_model(client: Client, cards: dict[str, Card], wanted: str) -> Card | None:
    for dialect in DIALECTS.values():
        if isinstance(dialect, ServesUnlistedModels) and (card := dialect.card_for(cards, wanted)):
            return card
    for name in (wanted, f"{wanted}:latest"):
        if name in cards:
            return cards[name]
    # A server that loads models on demand may list none, or others than it takes. Those of a known owner list all.
    known_owners = [dialect.owner for dialect in DIALECTS.values()]
    if any(card.get("owned_by") in known_owners for card in cards.values()):
        return None
    is_answered = _response_to(_A_QUESTION, client, Served("", client.root, wanted, AnyServer.kind))
    return {"id": wanted} if is_answered else None


def _try_token_ids(client: Client, served: Served) -> Served:
    """``served`` with what a first request on token ids shows. Raises ``NotRun`` if it takes no ids, or gives none."""
    dialect = dialect_of(served)
    if not isinstance(dialect, TakesTokenIds):
        raise NotRun(f"{dialect.kind} takes no token ids")
    try:
        completion = complete(
            client, {**dialect.greedy_request(served, _FIRST_PROMPT, 4), **dialect.first_request_fields}
        )
    except Crash as crash:
        if not _is_a_finding(crash, served):
            raise NotRun(str(crash)) from None
        crash.remark("first-request", "That was a request of three tokens, before any check.")
        return replace(served, first_failure=crash)
    if not completion.choice.logprobs:
        raise NotRun("it gives no log-probabilities")
    _require_raw_logprobs(client, completion.choice.logprobs[0])
    if any(part.listed_tokens for part in completion.choice_parts):  # llama-server's shape, also behind a gateway
        release = client.sanitize(completion.chunks[0].system_fingerprint or "")
        return replace(served, kind=LlamaServer.kind, release=release)
    return served


def _try_text(client: Client, served: Served) -> Served:
    """``served`` with whether it scores a prompt of text. If it does not, it must at least answer a conversation."""
    response = _response_to(_A_TEXT, client, served)
    steps = response.choices[0].logprobs if response else []
    if steps and steps[0].top:
        _require_raw_logprobs(client, steps[0])
        return replace(served, scores_text=True)
    if _response_to(_A_QUESTION, client, served):
        return served
    raise UsageError(f"{client.root} cannot be checked: {served.without_ids}. It answers no chat request either.")


def _response_to(call: Chat, client: Client, served: Served) -> ChatResponse | None:
    """The server's response, or ``None`` if it refuses the call or fails on it."""
    with contextlib.suppress(NotRun, Crash):
        return Connection(served, client).exchange(call).response
    return None


def _require_raw_logprobs(client: Client, step: TokenLogprob) -> None:
    scores = [score for _, score in step.top] or [step.logprob]
    # Rounding takes a sum of probabilities only a little past 1.
    are_logits = sum(math.exp(min(score, 1.0)) for score in scores) > 1.5
    are_after_sampling = max(scores[1:], default=0.0) <= -9999
    if are_logits or are_after_sampling:
        raise UsageError(
            f"{client.root} gives logits, or log-probabilities after sampling, in place of the model's own. "
            "vLLM gives those with --logprobs-mode raw_logprobs."
        )


def _is_a_finding(crash: Crash, served: Served) -> bool:
    """Whether a failed first request is the server's fault. Only one of a known kind is sure to take such a request."""
    is_valid = served.kind != AnyServer.kind and crash.kind not in (failures.UNREADABLE, DIED)
    return is_valid or DEVICE_FAILED in crash.tags
