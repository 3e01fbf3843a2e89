"""The command line of SGLang's server, as its source describes it. It needs CUDA, and has never run with inferdiff."""

from __future__ import annotations

from inferdiff.core.launch import Launch, Role
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags, Program

_FLAGS = (
    Flags(Role.NEEDED, "--model-path --model, --served-model-name, --trust-remote-code, --dtype, --context-length"),
    Flags(Role.ACCESS, "--host, --port, --api-key"),
    Flags(Role.LOSSY, "--kv-cache-dtype", lossless="auto|bf16|bfloat16"),
)
_PLAIN = {"CUDA graphs": "--disable-cuda-graph", "the prefix cache": "--disable-radix-cache"}


class SglangServer(Program):
    title = "SGLang"
    example = "python -m sglang.launch_server"
    entry_points = ("sglang.launch_server", "sglang serve")
    variable_prefixes = ("SGLANG_", "SGL_")
    flags = _FLAGS
    plain = _PLAIN

    def model_of(self, launch: Launch) -> str | None:
        return launch.value_of("--model-path")

    def on_loopback(self, port: int) -> str:
        return f"--host {LOOPBACK} --port {port} --enable-cache-report"
