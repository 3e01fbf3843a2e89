"""The command line of vLLM's server."""

from __future__ import annotations

from dataclasses import replace

from inferdiff.core.launch import Launch, Role, Use
from inferdiff.core.options import DTYPE_NAMES
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags, Program
from inferdiff.engines.server.served import Served, with_cache_format

_FLAGS = (
    Flags(
        Role.NEEDED,
        """--model, --config, --served-model-name, --tokenizer, --tokenizer-mode, --revision, --trust-remote-code,
        --download-dir, --load-format, --config-format, --hf-token, --dtype, --max-model-len, --gpu-memory-utilization,
        --kv-cache-memory-bytes, VLLM_TARGET_DEVICE, VLLM_CPU_OMP_THREADS_BIND, VLLM_CPU_KVCACHE_SPACE,
        VLLM_WORKER_MULTIPROC_METHOD, VLLM_ENABLE_V1_MULTIPROCESSING, VLLM_CACHE_ROOT, VLLM_USE_MODELSCOPE""",
    ),
    Flags(Role.PARSING, "--enable-auto-tool-choice, --tool-call-parser, --tool-parser-plugin", Use.TOOLS),
    Flags(Role.PARSING, "--reasoning-parser", Use.REASONING),
    Flags(Role.TEMPLATE_OPTION, "--default-chat-template-kwargs", Use.CHAT),
    Flags(
        Role.ACCESS,
        """--host, --port, --uds, --root-path, --api-key VLLM_API_KEY, --ssl-keyfile, --ssl-certfile, --ssl-ca-certs,
        --otlp-traces-endpoint, VLLM_HOST_IP, VLLM_LOOPBACK_IP, VLLM_PORT, VLLM_NO_USAGE_STATS""",
    ),
    Flags(Role.CHANGES_MODEL, "--hf-overrides, --rope-scaling, --rope-theta, --disable-sliding-window"),
    Flags(Role.CHANGES_MODEL, "--chat-template, --chat-template-content-format", Use.CHAT),
    Flags(Role.LOSSY, "--kv-cache-dtype", lossless="auto|b?float16"),
    # Any other value names the format of a checkpoint that is quantized already.
    Flags(Role.LOSSY, "--quantization -q", lossless="(?!(mx)?fp8|bitsandbytes|experts_int8).*"),
    Flags(
        Role.OPTIMISATION,
        """--enforce-eager, --no-enforce-eager, --compilation-config -cc, --optimization-level -O, --attention-backend,
        --enable-chunked-prefill, --no-enable-chunked-prefill, --max-num-batched-tokens, --block-size,
        --speculative-config -sc, --async-scheduling, --no-async-scheduling, VLLM_ATTENTION_BACKEND""",
    ),
    Flags(Role.OPTIMISATION, "--max-num-seqs", Use.LOAD),
    Flags(Role.OPTIMISATION, "--enable-prefix-caching, --no-enable-prefix-caching", Use.CACHE),
    Flags(
        Role.PLACEMENT,
        """--tensor-parallel-size -tp, --pipeline-parallel-size -pp, --data-parallel-size -dp,
        --enable-expert-parallel -ep, --cpu-offload-gb, --distributed-executor-backend""",
    ),
    Flags(Role.SAMPLER, "--generation-config, --override-generation-config, --seed", Use.SAMPLING),
    Flags(Role.INERT, "--enable-lora, --lora-modules, --max-lora-rank, --max-loras", Use.ADAPTER),
    Flags(Role.INERT, "--limit-mm-per-prompt, --allowed-local-media-path", Use.OTHER),
    Flags(
        Role.INERT,
        """--enable-prompt-tokens-details, --max-logprobs, --disable-log-stats, --enable-log-requests,
        --uvicorn-log-level, --disable-uvicorn-access-log, VLLM_LOGGING_LEVEL""",
    ),
)
_PLAIN = {
    "CUDA graphs and compilation": "--enforce-eager",
    "the prefix cache": "--no-enable-prefix-caching",
    "chunked prefill": "--no-enable-chunked-prefill",
    "asynchronous scheduling": "--no-async-scheduling",
    "parallel requests": "--max-num-seqs 1",
}


class VllmServe(Program):
    title = "vLLM"
    example = "vllm serve"
    entry_points = ("vllm serve", "vllm.entrypoints.cli.main serve", "vllm.entrypoints.openai.api_server")
    variable_prefixes = ("VLLM_",)
    flags = _FLAGS
    plain = _PLAIN
    reordered = "--enable-chunked-prefill --max-num-batched-tokens 96"

    def long_name(self, name: str) -> str:
        """It also takes underscores for dashes, and one field of a flag's JSON after a dot."""
        if name.startswith("-"):
            name = name.partition(".")[0].replace("_", "-")
        return super().long_name(name)

    def model_of(self, launch: Launch) -> str | None:
        names_its_model = launch.program[-2:-1] == ("serve",)
        return launch.program[-1] if names_its_model else launch.value_of("--model")

    def on_loopback(self, port: int) -> str:
        quiet = "VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1"
        workers = f"VLLM_HOST_IP={LOOPBACK} VLLM_LOOPBACK_IP={LOOPBACK} GLOO_SOCKET_IFNAME=lo"
        return f"{quiet} {workers} --host {LOOPBACK} --port {port} --enable-prompt-tokens-details"

    def shorter_context(self, served: Served, length: int) -> str | None:
        return f"--max-model-len {length}" if (served.context or 0) > length else None

    def served_name(self, launch: Launch) -> str | None:
        return launch.value_of("--served-model-name")

    def known(self, served: Served, launch: Launch) -> Served:
        quantization = launch.value_of("--quantization")
        served = replace(
            served,
            dtype=DTYPE_NAMES.get(launch.value_of("--dtype") or ""),
            quantization=None if quantization == "None" else quantization,
        )
        return with_cache_format(served, launch.value_of("--kv-cache-dtype") or "")
