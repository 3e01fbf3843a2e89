"""The command line of Ollama's server, which takes all its settings as variables."""

from __future__ import annotations

from inferdiff.core.launch import Launch, Role, Use
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags, Program

_FLAGS = (
    Flags(Role.NEEDED, "OLLAMA_MODELS, OLLAMA_CONTEXT_LENGTH, OLLAMA_LOAD_TIMEOUT, OLLAMA_KEEP_ALIVE"),
    Flags(Role.ACCESS, "OLLAMA_HOST, OLLAMA_ORIGINS, OLLAMA_NO_CLOUD, OLLAMA_NOPRUNE, OLLAMA_API_KEY"),
    Flags(Role.LOSSY, "OLLAMA_KV_CACHE_TYPE", lossless="f16|"),
    Flags(Role.OPTIMISATION, "OLLAMA_FLASH_ATTENTION, OLLAMA_NEW_ENGINE"),
    Flags(Role.OPTIMISATION, "OLLAMA_NUM_PARALLEL", Use.LOAD),
    Flags(Role.PLACEMENT, "OLLAMA_SCHED_SPREAD, OLLAMA_GPU_OVERHEAD, OLLAMA_LLM_LIBRARY, OLLAMA_VULKAN"),
    Flags(Role.INERT, "OLLAMA_DEBUG, OLLAMA_MAX_QUEUE, OLLAMA_MAX_LOADED_MODELS"),
)
_PLAIN = {"flash attention": "OLLAMA_FLASH_ATTENTION=0", "parallel requests": "OLLAMA_NUM_PARALLEL=1"}


class OllamaServe(Program):
    title = "Ollama"
    example = "ollama serve"
    entry_points = ("ollama serve", "ollama start")
    variable_prefixes = ("OLLAMA_", "GGML_")
    flags = _FLAGS
    plain = _PLAIN

    def model_of(self, launch: Launch) -> str | None:
        """It serves every model of its store."""
        return None

    def on_loopback(self, port: int) -> str:
        """At its start it would also delete the files of the user's unfinished downloads."""
        return f"OLLAMA_HOST={LOOPBACK}:{port} OLLAMA_NO_CLOUD=1 OLLAMA_NOPRUNE=1"
