"""The command line of mlx_lm.server."""

from __future__ import annotations

from inferdiff.core.launch import Launch, Role
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags, Program

_FLAGS = (Flags(Role.NEEDED, "--model, --trust-remote-code"), Flags(Role.ACCESS, "--host, --port"))
_PLAIN: dict[str, str] = {}


class MlxServer(Program):
    title = example = "mlx_lm.server"
    entry_points = ("mlx_lm.server", "mlx_lm server")
    variable_prefixes = ("MLX_",)
    flags = _FLAGS
    plain = _PLAIN

    def model_of(self, launch: Launch) -> str | None:
        return launch.value_of("--model")

    def on_loopback(self, port: int) -> str:
        return f"--host {LOOPBACK} --port {port}"
