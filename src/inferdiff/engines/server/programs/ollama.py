"""The command line of Ollama's server, which takes all its settings as variables."""

from __future__ import annotations

from inferdiff.core.launch import Launch, Role, Use
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs import llamacpp
from inferdiff.engines.server.programs.base import Flags, Program
from inferdiff.engines.server.served import Served


def _as_variables(flags: Flags) -> list[str]:
    """The variables that stand for these flags of llama-server."""
    return [names[0].replace("--", "LLAMA_ARG_").replace("-", "_").upper() for names in flags.spellings]


_FLAGS = (
    Flags(
        Role.NEEDED,
        "OLLAMA_MODELS, OLLAMA_CONTEXT_LENGTH, OLLAMA_LOAD_TIMEOUT, OLLAMA_KEEP_ALIVE, GGML_VK_VISIBLE_DEVICES",
    ),
    Flags(
        Role.ACCESS,
        """OLLAMA_HOST, OLLAMA_ORIGINS, OLLAMA_AUTH, OLLAMA_API_KEY, OLLAMA_REMOTES, OLLAMA_NO_CLOUD, OLLAMA_NOPRUNE,
        OLLAMA_DEBUG_LOG_REQUESTS""",
    ),
    # It passes its variables on to the llama-server that runs its models.
    Flags(Role.ACCESS, ", ".join(_as_variables(llamacpp.ACCESS))),
    Flags(Role.CHANGES_MODEL, "OLLAMA_GO_TEMPLATE", Use.CHAT),
    Flags(Role.LOSSY, "OLLAMA_KV_CACHE_TYPE", lossless="f16|", slight="q8_0"),
    Flags(Role.OPTIMISATION, "OLLAMA_FLASH_ATTENTION, OLLAMA_NEW_ENGINE"),
    Flags(Role.OPTIMISATION, "OLLAMA_NUM_PARALLEL", Use.LOAD),
    Flags(Role.OPTIMISATION, "OLLAMA_MULTIUSER_CACHE", Use.CACHE),
    Flags(
        Role.PLACEMENT,
        """OLLAMA_SCHED_SPREAD, OLLAMA_GPU_OVERHEAD, OLLAMA_LLM_LIBRARY, OLLAMA_VULKAN, OLLAMA_IGPU_ENABLE,
        LLAMA_ARG_FIT, LLAMA_ARG_FIT_TARGET""",
    ),
    Flags(Role.INERT, "OLLAMA_DEBUG, OLLAMA_MAX_QUEUE, OLLAMA_MAX_LOADED_MODELS, OLLAMA_NOHISTORY, OLLAMA_EDITOR"),
)
_PLAIN = {
    "flash attention": "OLLAMA_FLASH_ATTENTION=0",
    "the GPU": "OLLAMA_LLM_LIBRARY=cpu",
    "parallel requests": "OLLAMA_NUM_PARALLEL=1",
}


class OllamaServe(Program):
    title = "Ollama"
    example = "ollama serve"
    entry_points = ("ollama serve", "ollama start")
    variable_prefixes = ("OLLAMA_", "GGML_", "LLAMA_")
    flags = _FLAGS
    plain = _PLAIN
    on_the_cpu = _PLAIN["the GPU"]

    def model_of(self, launch: Launch) -> str | None:
        """It serves every model of its store."""
        return None

    def on_loopback(self, port: int) -> str:
        """At its start it would also delete the files of the user's unfinished downloads."""
        return f"OLLAMA_HOST={LOOPBACK}:{port} OLLAMA_NO_CLOUD=1 OLLAMA_NOPRUNE=1"

    def shorter_context(self, served: Served, length: int) -> str | None:
        return f"OLLAMA_CONTEXT_LENGTH={length}" if (served.context or 0) > length else None
