"""The command line of SGLang's server, as the source of 1.0.1 describes it. It has never run with inferdiff."""

from __future__ import annotations

from inferdiff.core.launch import Launch, Role, SamplerFlags, Use
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags
from inferdiff.engines.server.programs.in_python import (
    NEUTRAL_SAMPLER,
    NO_TELEMETRY,
    WORKERS_ON_LOOPBACK,
    TakesAConfig,
    refuse_other_machines,
)
from inferdiff.engines.server.served import Served

_FLAGS = (
    Flags(
        Role.NEEDED,
        """--model-path --model, --model-impl, --served-model-name, --tokenizer-path, --tokenizer-mode, --revision,
        --trust-remote-code, --download-dir, --load-format, --dtype, --device, --base-gpu-id, --context-length,
        --mem-fraction-static, --max-total-tokens, SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN, SGLANG_USE_MODELSCOPE""",
    ),
    Flags(Role.NEEDED, "--disable-cuda-graph"),  # releases that take it do not know the flags of the plain run
    Flags(Role.PARSING, "--tool-call-parser", Use.TOOLS),
    Flags(Role.PARSING, "--reasoning-parser", Use.REASONING),
    Flags(Role.TEMPLATE_OPTION, "--default-chat-template-kwargs", Use.CHAT),
    Flags(
        Role.ACCESS,
        """--host, --port, --config, --fastapi-root-path, --api-key, --admin-api-key SGLANG_ADMIN_API_KEY,
        --ssl-keyfile, --ssl-keyfile-password, --ssl-certfile, --ssl-ca-certs, --enable-ssl-refresh, --grpc-mode,
        --grpc-port SGLANG_GRPC_PORT, --sidecar, --sidecar-args, --tool-server, --enable-trace, --otlp-traces-endpoint,
        --kv-events-config, --load-publish-endpoint, --nnodes, --node-rank, --dist-init-addr --nccl-init-addr,
        --nccl-port, --use-ray, --disaggregation-mode, --hicache-storage-backend, --enable-lmcache,
        --delete-ckpt-after-loading, SGLANG_HOST_IP, SGLANG_PORT""",
    ),
    Flags(Role.CHANGES_MODEL, "--json-model-override-args"),
    Flags(Role.CHANGES_MODEL, "--chat-template, --hf-chat-template-name", Use.CHAT),
    Flags(Role.LOSSY, "--kv-cache-dtype", lossless="auto|bf16|bfloat16"),
    # Any other value names the format of a checkpoint that is quantized already.
    Flags(Role.LOSSY, "--quantization", lossless="(?!(mx|w8a8_)?fp8|bitsandbytes).*"),
    Flags(
        Role.OPTIMISATION,
        """--attention-backend, --prefill-attention-backend, --decode-attention-backend, --sampling-backend,
        --moe-runner-backend, --disable-decode-cuda-graph, --disable-prefill-cuda-graph, --cuda-graph-max-bs,
        --cuda-graph-max-bs-decode, --enable-torch-compile, --disable-overlap-schedule, --chunked-prefill-size,
        --max-prefill-tokens, --page-size, --enable-deterministic-inference, --speculative-algorithm,
        --speculative-draft-model-path --speculative-draft-model, --speculative-num-steps, --speculative-eagle-topk,
        --speculative-num-draft-tokens""",
    ),
    Flags(Role.OPTIMISATION, "--max-running-requests, --enable-mixed-chunk, --schedule-policy", Use.LOAD),
    Flags(Role.OPTIMISATION, "--disable-radix-cache, --enable-hierarchical-cache --enable-hicache", Use.CACHE),
    Flags(
        Role.PLACEMENT,
        """--tp-size --tensor-parallel-size --tp, --pp-size --pipeline-parallel-size,
        --dp-size --data-parallel-size --dp, --ep-size --expert-parallel-size --ep, --attn-dp-size,
        --enable-dp-attention, --moe-a2a-backend, --cpu-offload-gb""",
    ),
    Flags(Role.SAMPLER, "--sampling-defaults, --random-seed", Use.SAMPLING),
    Flags(Role.SAMPLER, "--preferred-sampling-params, --enable-watermark", Use.UNMODELLED),
    Flags(Role.INERT, "--enable-lora, --lora-paths, --max-lora-rank, --lora-target-modules", Use.ADAPTER),
    Flags(Role.INERT, "--enable-multimodal, --grammar-backend, --allow-auto-truncate", Use.OTHER),
    Flags(
        Role.INERT,
        "--enable-cache-report, --enable-metrics, --log-level, --log-requests, --skip-server-warmup, --sleep-on-idle",
    ),
)
_PLAIN = {
    "CUDA graphs for decoding": "--disable-decode-cuda-graph",
    "CUDA graphs for prefill": "--disable-prefill-cuda-graph",
    "the prefix cache": "--disable-radix-cache",
    "chunked prefill": "--chunked-prefill-size -1",
    "overlapped scheduling": "--disable-overlap-schedule",
    "parallel requests": "--max-running-requests 1",
}


class SglangServer(TakesAConfig):
    title = "SGLang"
    example = "sglang serve"
    entry_points = ("sglang serve", "sglang.launch_server")
    variable_prefixes = ("SGLANG_", "SGL_")
    flags = _FLAGS
    plain = _PLAIN
    reordered = "--chunked-prefill-size 256"  # it must be a multiple of the page size

    def model_of(self, launch: Launch) -> str | None:
        names_its_model = launch.program[-2:-1] == ("serve",)
        return launch.value_of("--model-path") or (launch.program[-1] if names_its_model else None)

    def on_loopback(self, port: int) -> str:
        variables = f"{NO_TELEMETRY} {WORKERS_ON_LOOPBACK} SGLANG_HOST_IP={LOOPBACK}"
        return f"{variables} --host {LOOPBACK} --port {port} --enable-cache-report"

    def shorter_context(self, served: Served, length: int) -> str | None:
        return f"--context-length {length}" if (served.context or 0) > length else None

    def checked(self, launch: Launch) -> Launch:
        refuse_other_machines(launch, uses_ray=any(setting.name == "--use-ray" for setting in launch.settings))
        return launch

    def sampler_flags(self, launch: Launch) -> SamplerFlags:
        return {"--sampling-defaults": NEUTRAL_SAMPLER} if launch.value_of("--sampling-defaults") == "openai" else {}
