"""llama.cpp's part of a standalone script."""

from __future__ import annotations

from typing import Any

from inferdiff.core.calls import Call
from inferdiff.engines.expressions import Named
from inferdiff.engines.llamacpp import session
from inferdiff.engines.scripts import Part
from inferdiff.models import facts

_CONTEXT_STEP = 1024


class Script(Part):
    functions = f"{__name__}.standalone"
    takes = "a GGUF file"
    settings = (
        "new_tokens",
        "end_tokens",
        "prefix",
        "attention",
        "cache",
        "chunk",
        "micro_chunk",
        "draft",
        "draft_tokens",
    )

    @classmethod
    def field(cls, name: str, stated: str, file: Any) -> str | None:
        return stated if stated in file.metadata or name == facts.ROPE_BASE else None

    def load(self, request: Call | None) -> Any:
        settings = request.chosen if request else {}
        # Flash attention casts a float32 cache to float16, and a quantized cache of values needs it.
        flash = settings.get("attention") == "flash" or settings.get("cache", "").startswith("q")
        options: dict[str, Any] = {"n_ctx": session.CONTEXT, "n_batch": session.BATCH, "n_ubatch": session.BATCH}
        if request:
            length = _count(request.to_json()) + settings.get("new_tokens", 0) * len(
                request.arguments.get("turns", [0])
            )
            options = {"n_ctx": (length // _CONTEXT_STEP + 1) * _CONTEXT_STEP, "flash_attn": flash}
        if chunk := settings.get("chunk"):
            options |= {"n_batch": chunk, "n_ubatch": settings.get("micro_chunk", chunk)}
        if "draft" in settings or "scored" in settings:
            options["logits_all"] = True
        kind, _, index = self.result.device.partition(":")
        on_a_gpu = {"n_gpu_layers": -1, "split_mode": 0, "main_gpu": int(index or 0)}
        options |= {"offload_kqv": False, "op_offload": False} if kind == "cpu" else on_a_gpu
        cache = settings.get("cache", "float16" if flash else "float32")
        drafts = settings.get("draft_tokens", 0) if "draft" in settings else 0
        loading = self.function("load", self.path, cache, drafts, Named("OPTIONS", options))
        return loading.assuming(f"{self.functions}:load", drafts=drafts)


def _count(value: Any) -> int:
    """At least the number of tokens in a request."""
    value = list(value.values()) if isinstance(value, dict) else value
    return sum(map(_count, value)) if isinstance(value, list) else 1
