"""Where servers differ. Each has a subclass of ``Dialect`` in a module of its own, and a place in this list."""

from __future__ import annotations

from inferdiff.engines.server.dialects.llamacpp import LlamaServer
from inferdiff.engines.server.dialects.ollama import Ollama
from inferdiff.engines.server.dialects.openai import Dialect
from inferdiff.engines.server.dialects.sglang import Sglang
from inferdiff.engines.server.dialects.vllm import Vllm
from inferdiff.engines.server.served import Served

DIALECTS = {each.kind: each for each in (LlamaServer(), Vllm(), Sglang(), Ollama(), Dialect())}
"""The last takes any server."""


def dialect_of(served: Served) -> Dialect:
    return DIALECTS.get(served.kind, DIALECTS[Dialect.kind])
