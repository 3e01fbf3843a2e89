"""What the templates of llama.cpp's scripts need to know of a call: how the adapter loads the model for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inferdiff.core.errors import Finding
from inferdiff.engines import scripts
from inferdiff.engines.llamacpp import session
from inferdiff.engines.scripts import Loaded, Steps
from inferdiff.models import facts

_CONTEXT_STEP = 1024
_CACHE_TYPES = {"float32": "F32", "float16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}


class Script(scripts.Script):
    model_argument = "a GGUF file"
    settings = (
        *("new_tokens", "end_tokens", "prefix", "attention", "cache", "scored"),
        *("chunk", "micro_chunk", "draft", "draft_tokens"),
    )

    def facts(self, loaded: Loaded, finding: Finding, steps: Steps) -> dict[str, Any]:
        arguments = steps.arguments
        if "steps" in arguments:
            options = {"n_ctx": session.CONTEXT, "n_batch": session.BATCH, "n_ubatch": session.BATCH}
            return {"options": options, "cache_type": "F32"}
        settings = arguments.get("settings", arguments)
        # Flash attention casts a float32 cache to float16, and a quantized cache of values needs it.
        flash = settings.get("attention") == "flash" or (settings.get("cache") or "").startswith("q")
        cache = settings.get("cache") or ("float16" if flash else "float32")
        options = {"n_ctx": _context_for(arguments), "flash_attn": flash}
        if chunk := settings.get("chunk"):
            options |= {"n_batch": chunk, "n_ubatch": settings["micro_chunk"] or chunk}
        if settings.get("draft") or "scored" in settings:
            options["logits_all"] = True
        return {"options": options, "cache_type": _CACHE_TYPES.get(cache)}

    def field_of(self, fact: str, stated_in: str, file: Any) -> str | None:
        return stated_in if stated_in in file.metadata or fact == facts.ROPE_BASE else None


def _context_for(arguments: Mapping[str, Any]) -> int:
    """A context that has room for all of a call's prompts and answers."""
    new_tokens: int = arguments.get("settings", {}).get("new_tokens", 0)
    answers = len(arguments["turns"]) if "turns" in arguments else 1
    length = _count_values(arguments) + answers * new_tokens
    return (length // _CONTEXT_STEP + 1) * _CONTEXT_STEP


def _count_values(data: Any) -> int:
    """How many plain values nested data hold. For a call, that is at least the number of its tokens."""
    if isinstance(data, Mapping):
        return _count_values(list(data.values()))
    return sum(map(_count_values, data)) if isinstance(data, list | tuple) else 1
