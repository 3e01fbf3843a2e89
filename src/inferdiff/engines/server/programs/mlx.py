"""The command line of mlx_lm.server."""

from __future__ import annotations

from dataclasses import replace

from inferdiff.core.errors import UsageError
from inferdiff.core.launch import Launch, Role, Use
from inferdiff.engines.server.dialects.mlx import DEFAULT_MODEL
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags
from inferdiff.engines.server.programs.in_python import NO_TELEMETRY, ParsedByArgparse

_FLAGS = (
    Flags(Role.NEEDED, "--model, --trust-remote-code"),
    Flags(Role.TEMPLATE_OPTION, "--chat-template-args", Use.CHAT),
    # With the variables of mlx.launch, it would wait for other machines.
    Flags(Role.ACCESS, "--host, --port, --allowed-origins, MLX_HOSTFILE, MLX_RANK, MLX_JACCL_COORDINATOR"),
    Flags(Role.CHANGES_MODEL, "--adapter-path"),
    Flags(Role.CHANGES_MODEL, "--chat-template, --use-default-chat-template", Use.CHAT),
    Flags(Role.LOSSY, "--kv-bits, --kv-group-size, --quantized-kv-start"),
    Flags(Role.OPTIMISATION, "--draft-model, --num-draft-tokens, --prefill-step-size, MLX_DISABLE_COMPILE"),
    Flags(Role.OPTIMISATION, "--decode-concurrency, --prompt-concurrency", Use.LOAD),
    Flags(Role.OPTIMISATION, "--prompt-cache-size, --prompt-cache-bytes", Use.CACHE),
    Flags(Role.SAMPLER, "--temp, --top-k, --top-p, --min-p, --max-tokens", Use.SAMPLING),
    Flags(Role.INERT, "--log-level"),
)
_PLAIN = {
    "compilation": "MLX_DISABLE_COMPILE=1",
    "batched decoding": "--decode-concurrency 1",
    "batched prefill": "--prompt-concurrency 1",
}
_SAMPLER_NAMES = {"--temp": "temperature", "--top-k": "top_k", "--top-p": "top_p", "--min-p": "min_p"}


class MlxServer(ParsedByArgparse):
    title = example = "mlx_lm.server"
    entry_points = ("mlx_lm.server", "mlx_lm server")
    variable_prefixes = ("MLX_",)
    flags = _FLAGS
    plain = _PLAIN
    reordered = "--prefill-step-size 7"
    sampler_names = _SAMPLER_NAMES

    def model_of(self, launch: Launch) -> str | None:
        return launch.value_of("--model")

    def on_loopback(self, port: int) -> str:
        return f"{NO_TELEMETRY} --host {LOOPBACK} --port {port}"

    def served_name(self, launch: Launch, asked: str | None) -> str | None:
        """Under any other name, it would load the model anew, and without its adapter."""
        return DEFAULT_MODEL

    def checked(self, launch: Launch) -> Launch:
        """By default it quantizes its cache only from the 5,000th token on, and a cost is measured on short texts."""
        if not self.model_of(launch):
            raise UsageError("Give mlx_lm.server its model with --model.")
        if launch.value_of("--quantized-kv-start") == "0":
            return launch
        return launch.with_settings(replace(setting, use=Use.OTHER) for setting in launch.having(Role.LOSSY))
