"""Where servers differ. Each has a subclass of ``Dialect`` in a module of its own, and a place in this list."""

from __future__ import annotations

from inferdiff.engines.server.dialects.base import Dialect
from inferdiff.engines.server.dialects.llamacpp import LlamaServer
from inferdiff.engines.server.dialects.lmstudio import LmStudio, LmStudioOnMlx
from inferdiff.engines.server.dialects.mlx import MlxServer
from inferdiff.engines.server.dialects.ollama.dialect import Ollama, OllamaOnMlx
from inferdiff.engines.server.dialects.openai import AnyServer
from inferdiff.engines.server.dialects.openrouter import OpenRouter
from inferdiff.engines.server.dialects.sglang import Sglang
from inferdiff.engines.server.dialects.tgi import Tgi
from inferdiff.engines.server.dialects.vllm import Vllm, VllmInRust
from inferdiff.engines.server.served import Served

_ALL = (
    LlamaServer(),
    Vllm(),
    Sglang(),
    Ollama(),
    OllamaOnMlx(),
    VllmInRust(),
    Tgi(),
    MlxServer(),
    LmStudio(),
    LmStudioOnMlx(),
    OpenRouter(),
    AnyServer(),
)
"""The first that recognises a server counts. The last recognises any."""
DIALECTS = {dialect.kind: dialect for dialect in _ALL}


def dialect_of(served: Served) -> Dialect:
    return DIALECTS.get(served.kind, DIALECTS[AnyServer.kind])
