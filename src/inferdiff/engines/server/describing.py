"""What a server says of itself, and whether it gives the evidence that a check needs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from inferdiff.core.errors import DIED, Crash, NotRun, UsageError
from inferdiff.engines.server import failures
from inferdiff.engines.server.client import MODELS, Client
from inferdiff.engines.server.replies import Completion, complete
from inferdiff.models.urls import address_of

LLAMACPP, VLLM, SGLANG, OTHER = "llama-server", "vLLM", "SGLang", "the server"
TOP = 5
"""As many as OpenAI's API allows, and as the judge is calibrated for."""
LISTED = {"logit_bias": {"40": 1000}}
"""Forces a token that is no part of a character in the usual vocabularies, so that llama-server lists its step."""
_OWNERS = {"llamacpp": LLAMACPP, "vllm": VLLM, "sglang": SGLANG}
_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("float16", "bfloat16", "float32")}


@dataclass(frozen=True)
class Served:
    """A number is ``None`` where the server does not say."""

    name: str
    root: str
    model: str
    kind: str
    release: str = ""
    context: int | None = None
    vocabulary: int | None = None
    hidden: int | None = None
    bits: float | None = None
    """For each weight, on average."""
    slots: int | None = None
    dtype: str | None = None
    float8_cache: bool = False
    first_failure: Crash | None = None
    """Of the request that comes before any check. The first check to get a reply has it as its finding."""

    @property
    def scores_prompts(self) -> bool:
        """Whether one request gives the log-probabilities at each position of a prompt."""
        return self.kind == VLLM

    def truncates(self, dtype: str) -> bool:
        """vLLM's kernels for a CPU without AVX-512 BF16 cut off the low bits, and it does not say where it runs."""
        return self.kind == VLLM and dtype == "bfloat16"

    def request(self, prompt: list[int], new_tokens: int) -> dict[str, Any]:
        """Plain greedy decoding, whatever the defaults of the server and its checkpoint, with raw scores and ids."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": new_tokens, "logprobs": TOP, "temperature": 0}
        body |= {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
        if self.kind == LLAMACPP:  # its ignore_eos forbids the end tokens, which is no longer greedy
            plain = {"samplers": ["temperature"], "mirostat": 0, "dynatemp_range": 0, "ignore_eos": False}
            return body | plain | {"cache_prompt": False}
        return body | {"repetition_penalty": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}


def describe(name: str, timeout: float) -> Served:
    address = address_of(name)
    client = Client(address.root, timeout)
    card = _card(client, address.model)
    served = Served(name, address.root, card["id"], _OWNERS.get(str(card.get("owned_by")), OTHER))
    if client.key.is_mostly_in(served.model):
        raise UsageError(f"The name of the model at {client.root} holds the API key, and scripts would store it.")
    reply = _first_reply(client, served)
    if isinstance(reply, Crash):
        served = replace(served, first_failure=reply)
        if served.kind == LLAMACPP:
            return _of_llamacpp(client, served, card, None)
    elif reply.of_llamacpp:  # also behind a gateway
        return _of_llamacpp(client, served, card, reply.release)
    served = replace(served, context=_count(card.get("max_model_len")))
    said = client.optional({VLLM: "/version", SGLANG: "/server_info"}[served.kind]) if served.kind != OTHER else {}
    return replace(
        served,
        release=client.shown(said.get("version", "")),
        dtype=_DTYPES.get(str(said.get("dtype"))),
        float8_cache=str(said.get("kv_cache_dtype")).startswith("fp8_e4m3"),
    )


def _card(client: Client, wanted: str | None) -> dict[str, Any]:
    answer = client.ask(MODELS)
    listed = _within(answer.json(), "data")
    if answer.status != 200 or not isinstance(listed, list):
        what = "no list of models" if answer.status == 200 else f"status {answer.status}"
        raise UsageError(f"{client.root} is no OpenAI-compatible server: /v1/models gives {what}.")
    cards = {each["id"]: each for each in listed if isinstance(_within(each, "id"), str)}
    if not cards:
        raise UsageError(f"{client.root} serves no model.")
    if wanted in cards or (wanted is None and len(cards) == 1):
        found: dict[str, Any] = cards[wanted or next(iter(cards))]
        return found
    names = ", ".join(map(client.shown, list(cards)[:10])) + ", ..." * (len(cards) > 10)
    trouble = "serves several models" if wanted is None else f"does not serve {wanted}"
    raise UsageError(f"{client.root} {trouble}. Choose with --served-model: {names}")


def _first_reply(client: Client, served: Served) -> Completion | Crash:
    forced = LISTED if served.kind == LLAMACPP else {}
    try:
        reply = complete(client, served.request([40, 41, 42], 4) | forced)
    except (NotRun, Crash) as error:
        if isinstance(error, Crash) and _is_a_finding(error, served):
            error.remark("first-request", "That was a request of three tokens, before any check.")
            return error
        raise UsageError(f"{client.root} cannot be checked: {str(error).rstrip('.')}.") from None
    if not reply.steps:
        raise UsageError(f"{client.root} gives no log-probabilities, which every check of a server needs.")
    scores = [score for _, score in reply.steps[0].top] or [reply.steps[0].logprob]
    # Rounding takes a sum of probabilities only a little past 1.
    if sum(math.exp(min(score, 1.0)) for score in scores) > 1.5 or max(scores[1:], default=0.0) <= -9999:
        raise UsageError(
            f"{client.root} gives logits, or log-probabilities after sampling, in place of the model's own. "
            "vLLM gives those with --logprobs-mode raw_logprobs."
        )
    return reply


def _is_a_finding(crash: Crash, served: Served) -> bool:
    """Until one request has been answered, only a server of a known kind is sure to take such requests."""
    is_valid = served.kind != OTHER and crash.kind not in (failures.UNREADABLE, DIED)
    return is_valid or failures.DEVICE_FAILED in crash.signs


def _of_llamacpp(client: Client, served: Served, card: dict[str, Any], release: str | None) -> Served:
    said = client.optional(f"/props?model={quote(served.model, safe='')}")
    size, weights, vocabulary, hidden, trained = (
        _count(_within(card, "meta", name)) for name in ("size", "n_params", "n_vocab", "n_embd", "n_ctx_train")
    )
    slot = _count(_within(said, "default_generation_settings", "n_ctx"))
    bits = 8 * size / weights if size and weights else None
    return replace(
        served,
        kind=LLAMACPP,
        release=client.shown(release or said.get("build_info") or ""),
        context=slot - 2 if slot else trained,  # it stops before the slot is full
        vocabulary=vocabulary,
        hidden=hidden,
        bits=bits,
        slots=_count(said.get("total_slots")),
        dtype="float32" if bits and round(bits) == 32 else None,
    )


def _within(value: Any, *names: str) -> Any:
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 63 else None
