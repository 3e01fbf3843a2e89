"""What is known of a running server and its model."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from inferdiff.core.errors import Crash


@dataclass(frozen=True)
class Served:
    """One model on one running server. A number is ``None`` where the server does not say."""

    name: str
    """The URL as the user gave it."""
    root: str
    """The URL before /v1."""
    model: str
    """The server's name for the model."""
    kind: str
    """The name of its dialect."""
    release: str = ""
    context: int | None = None
    own_context: int | None = None
    """The model's whole context, if a limit on it is known to leave the model as it is. Under LongRoPE it does not."""
    vocabulary: int | None = None
    hidden: int | None = None
    """The model's hidden size."""
    bits: float | None = None
    """The size of a weight, on average."""
    size: int | None = None
    """The bytes of all its weights."""
    slots: int | None = None
    """How many requests it can work on at once."""
    dtype: str | None = None
    float8_cache: bool = False
    """Whether its KV cache has 8 bits, in a format that the floor of e4m3 covers."""
    coarse_cache: str | None = None
    """The format of a KV cache that is coarser than that."""
    quantization: str | None = None
    """Its own name for the format of its weights, if it says that they are quantized."""
    on_a_gpu: bool = False
    """Whether it is known to run on a GPU."""
    is_dense: bool = False
    """Whether its model is known to have no experts."""
    caches_prompts: bool = True
    """Whether it keeps prompts for later requests, unless one forbids that. Only its command can say otherwise."""
    first_failure: Crash | None = None
    """The crash of the request before any check. The first check to get a reply has it as its finding."""
    without_ids: str | None = None
    """Why it cannot be checked on token ids, if it cannot."""
    scores_text: bool = False
    """Whether a server without ids still gives log-probabilities for a prompt of text."""
    defaults: tuple[tuple[str, float], ...] = ()
    """The sampling settings that it says a request gets which names none."""
    loras: tuple[str, ...] = ()
    """The names of the LoRA adapters that it has loaded."""


def with_cache_format(served: Served, name: str) -> Served:
    """``served`` with the format of its KV cache. ``name`` is a value of --kv-cache-dtype, in vLLM or SGLang."""
    if name in ("", "auto") or re.fullmatch(r"b?f(loat|p)?(16|32)", name):
        return served
    if re.match(r"(mx)?fp8|int8", name) and "e5m2" not in name:
        return replace(served, float8_cache=True)
    return replace(served, coarse_cache=name)


def within(document: Any, *keys: str | int) -> Any:
    """The value under these nested keys of a JSON document, or ``None`` if it has another shape."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def find_object(objects: Any, key: str, value: str) -> dict[str, Any]:
    """The first object of a JSON list that has this value under this key. It is empty if there is none."""
    for candidate in objects if isinstance(objects, list) else ():
        if isinstance(candidate, dict) and candidate.get(key) == value:
            return candidate
    return {}


def count(value: object) -> int | None:
    """A JSON value as a positive integer, or ``None`` if it is anything else."""
    return value if type(value) is int and 0 < value < 1 << 63 else None


def as_token_ids(value: object) -> list[int] | None:
    """A JSON value as a list of token ids, or ``None`` if it is anything else."""
    if isinstance(value, list) and all(type(token) is int and 0 <= token < 1 << 31 for token in value):
        return value
    return None
