"""The command line of vLLM's server."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.launch import Change, Launch, Role, SamplerFlags, Setting, Use
from inferdiff.core.options import DTYPE_NAMES
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags, sampler_value
from inferdiff.engines.server.programs.in_python import (
    NEUTRAL_SAMPLER,
    NO_TELEMETRY,
    WORKERS_ON_LOOPBACK,
    TakesAConfig,
    refuse_other_machines,
)
from inferdiff.engines.server.served import Served, count, with_cache_format, within

_FLAGS = (
    Flags(
        Role.NEEDED,
        """--model, --served-model-name, --tokenizer, --tokenizer-mode, --tokenizer-revision, --revision,
        --code-revision, --trust-remote-code, --download-dir, --load-format, --config-format, --hf-config-path,
        --hf-token, --model-impl, --runner, --dtype, --max-model-len, --device-ids, --kv-cache-memory-bytes,
        --gpu-memory-utilization --device-memory-utilization, VLLM_ALLOW_LONG_MAX_MODEL_LEN, VLLM_TARGET_DEVICE,
        VLLM_CPU_OMP_THREADS_BIND, VLLM_CPU_KVCACHE_SPACE, VLLM_WORKER_MULTIPROC_METHOD, VLLM_CACHE_ROOT,
        VLLM_ENABLE_V1_MULTIPROCESSING, VLLM_USE_MODELSCOPE""",
    ),
    Flags(Role.NEEDED, "--limit-mm-per-prompt, --language-model-only, --skip-mm-profiling", Use.OTHER),
    Flags(Role.PARSING, "--enable-auto-tool-choice, --tool-call-parser, --tool-parser-plugin", Use.TOOLS),
    Flags(Role.PARSING, "--reasoning-parser, --reasoning-parser-plugin, --reasoning-config", Use.REASONING),
    Flags(Role.TEMPLATE_OPTION, "--default-chat-template-kwargs", Use.CHAT),
    Flags(
        Role.ACCESS,
        """--host, --port, --uds, --config, --root-path, --api-key VLLM_API_KEY, --middleware, --ssl-keyfile,
        --ssl-certfile, --ssl-ca-certs, --ssl-cert-reqs, --enable-ssl-refresh, --allowed-origins, --grpc, --grpc-port,
        --tool-server, --otlp-traces-endpoint, --collect-detailed-traces, --kv-events-config, --kv-transfer-config,
        --ec-transfer-config, --weight-transfer-config, --headless, --nnodes -n, --node-rank -r, --master-addr,
        --master-port, --data-parallel-address -dpa, --data-parallel-rpc-port -dpp, VLLM_HOST_IP, VLLM_LOOPBACK_IP,
        VLLM_DP_MASTER_IP, VLLM_PORT, VLLM_NO_USAGE_STATS, VLLM_DO_NOT_TRACK, VLLM_USAGE_STATS_SERVER""",
    ),
    Flags(Role.ACCESS, "--logprobs-mode, --max-logprobs"),  # they would hide the model's own scores
    Flags(Role.CHANGES_MODEL, "--hf-overrides, --rope-scaling, --rope-theta, --disable-sliding-window"),
    Flags(Role.CHANGES_MODEL, "--chat-template, --chat-template-content-format", Use.CHAT),
    Flags(Role.LOSSY, "--kv-cache-dtype", lossless="auto|b?float16"),
    # Any other value names the format of a checkpoint that is quantized already.
    Flags(Role.LOSSY, "--quantization -q", lossless="(?!(mx)?fp8|bitsandbytes|experts_int8|online|.*_per_).*"),
    Flags(
        Role.OPTIMISATION,
        """--enforce-eager, --no-enforce-eager, --compilation-config -cc, --optimization-level -O, --attention-backend,
        --attention-config -ac, --moe-backend, --enable-chunked-prefill, --max-num-batched-tokens, --block-size,
        --no-enable-chunked-prefill --disable-chunked-prefill, --long-prefill-token-threshold, --performance-mode,
        --speculative-config -sc, --spec-method, --spec-model, --spec-tokens, --async-scheduling, --no-async-scheduling,
        --cudagraph-capture-sizes, --max-cudagraph-capture-size, --disable-custom-all-reduce, VLLM_ATTENTION_BACKEND""",
    ),
    Flags(Role.OPTIMISATION, "--max-num-seqs, --disable-cascade-attn", Use.LOAD),
    Flags(
        Role.OPTIMISATION,
        "--enable-prefix-caching, --no-enable-prefix-caching --disable-prefix-caching, --kv-offloading-size",
        Use.CACHE,
    ),
    Flags(
        Role.PLACEMENT,
        """--tensor-parallel-size -tp, --pipeline-parallel-size -pp, --data-parallel-size -dp,
        --decode-context-parallel-size -dcp, --enable-expert-parallel -ep, --cpu-offload-gb,
        --distributed-executor-backend, --data-parallel-backend -dpb""",
    ),
    Flags(Role.SAMPLER, "--generation-config, --override-generation-config, --seed", Use.SAMPLING),
    Flags(Role.SAMPLER, "--logits-processors, --watermark-config", Use.UNMODELLED),
    Flags(Role.OPTIMISATION, "--watermark", Use.LOAD),
    Flags(Role.INERT, "--enable-lora, --lora-modules, --max-lora-rank, --max-loras", Use.ADAPTER),
    Flags(Role.INERT, "--allowed-local-media-path, --mm-processor-kwargs, --enable-sleep-mode", Use.OTHER),
    Flags(
        Role.INERT,
        """--enable-prompt-tokens-details, --disable-log-stats, --enable-log-requests, --disable-log-requests,
        --enable-log-outputs, --uvicorn-log-level, --disable-uvicorn-access-log, VLLM_LOGGING_LEVEL""",
    ),
)
_PLAIN = {
    "CUDA graphs and compilation": "--enforce-eager",
    "the prefix cache": "--no-enable-prefix-caching",
    "chunked prefill": "--no-enable-chunked-prefill",
    "asynchronous scheduling": "--no-async-scheduling",
    "parallel requests": "--max-num-seqs 1",
}
_SWITCH = re.compile(r"--(no-|enable-|disable-|enforce-eager|trust-remote-code|async-scheduling|language-model-only)")
"""Flags that take no value."""
_TAKE_A_LIST = ("--served-model-name", "--api-key", "--lora-modules", "--cudagraph-capture-sizes")
_WITHOUT_AN_OPPOSITE = ("--disable-log-stats", "--aggregate-engine-logging", "--headless", "--grpc")
_GENERATION = "--generation-config"
_OVERRIDE = "--override-generation-config"
_UNMODELLED_FIELDS = {"max_new_tokens", "skip_special_tokens"}
"""All else that it takes of a generation config is a setting of a ``Sampler``."""


class VllmServe(TakesAConfig):
    title = "vLLM"
    example = "vllm serve"
    entry_points = ("vllm serve", "vllm.entrypoints.cli.main serve", "vllm.entrypoints.openai.api_server")
    variable_prefixes = ("VLLM_",)
    flags = _FLAGS
    plain = _PLAIN
    reordered = "--enable-chunked-prefill --max-num-batched-tokens 96"

    def long_name(self, name: str) -> str:
        """It also takes underscores for dashes, one field of a flag's JSON after a dot, and -O3."""
        if name.startswith("-"):
            name = "-O" if name.startswith("-O") else name.partition(".")[0].replace("_", "-")
        return super().long_name(name)

    def switched_off(self, flag: str) -> Sequence[str]:
        return () if self.long_name(flag) in _WITHOUT_AN_OPPOSITE else [flag.replace("--", "--no-", 1)]

    def checked(self, launch: Launch) -> Launch:
        backends = map(launch.value_of, ("--distributed-executor-backend", "--data-parallel-backend"))
        refuse_other_machines(launch, uses_ray="ray" in backends)
        launch = launch if self.model_of(launch) else _with_its_model_first(launch)
        if not self.model_of(launch):
            raise UsageError("The launch command names no model. Name it before any flag, as in: vllm serve MODEL")
        return launch

    def model_of(self, launch: Launch) -> str | None:
        names_its_model = launch.program[-2:-1] == ("serve",)
        return launch.program[-1] if names_its_model else launch.value_of("--model")

    def on_loopback(self, port: int) -> str:
        quiet = f"VLLM_NO_USAGE_STATS=1 {NO_TELEMETRY}"
        workers = f"VLLM_HOST_IP={LOOPBACK} VLLM_LOOPBACK_IP={LOOPBACK} {WORKERS_ON_LOOPBACK}"
        return f"{quiet} {workers} --host {LOOPBACK} --port {port} --enable-prompt-tokens-details"

    def shorter_context(self, served: Served, length: int) -> str | None:
        return f"--max-model-len {length}" if (served.context or 0) > length else None

    def longer_context(self, served: Served, launch: Launch, length: int) -> str | None:
        return f"--max-model-len {length}" if (served.context or length) < length else None

    def served_name(self, launch: Launch, asked: str | None) -> str | None:
        return asked or launch.value_of("--served-model-name")

    def known(self, served: Served, launch: Launch) -> Served:
        quantization = launch.value_of("--quantization")
        served = replace(
            served,
            dtype=DTYPE_NAMES.get(launch.value_of("--dtype") or ""),
            quantization=None if quantization == "None" else quantization,
            own_context=_own_context(self.model_of(launch) or "", launch.value_of("--revision")),
        )
        return with_cache_format(served, launch.value_of("--kv-cache-dtype") or "")

    def sampler_flags(self, launch: Launch) -> SamplerFlags:
        flags = {_OVERRIDE: _sampler_settings(_overrides(launch))}
        source = launch.value_of(_GENERATION) or "auto"
        if source != "auto":  # the model's own file is not read
            settings = NEUTRAL_SAMPLER | _sampler_settings(_generation_config(source))
            flags[_GENERATION] = {name: value for name, value in settings.items() if name not in flags[_OVERRIDE]}
        return {flag: settings for flag, settings in flags.items() if settings}

    def without_unmodelled_samplers(self, launch: Launch) -> list[Change]:
        """Its ``max_new_tokens`` cuts off every reply, whatever the request asks for."""
        changes = super().without_unmodelled_samplers(launch)
        overrides = _overrides(launch)
        if overrides.keys() & _UNMODELLED_FIELDS:
            modelled = _sampler_settings(overrides)
            changes.append(Change(_named(launch, _OVERRIDE), self._setting([_OVERRIDE, json.dumps(modelled)])))
        if _generation_config(launch.value_of(_GENERATION) or "auto").keys() & _UNMODELLED_FIELDS:
            changes.append(Change(_named(launch, _GENERATION)))
        return changes


def _with_its_model_first(launch: Launch) -> Launch:
    """The command with a model that follows a flag moved before them all, where it stays if that flag is dropped."""
    for setting in launch.settings:
        if setting.is_variable or setting.name in _TAKE_A_LIST or launch.program[-1] != "serve":
            continue
        is_one_word = _SWITCH.match(setting.name) or re.match(r"-O.|.*=", setting.words[0])
        if len(setting.words) == (2 if is_one_word else 3):
            *own_words, model = setting.words
            settings = [
                replace(other, words=tuple(own_words)) if other == setting else other for other in launch.settings
            ]
            return Launch((*launch.program, model), tuple(settings))
    return launch


def _own_context(model: str, revision: str | None) -> int | None:
    """The context in the config of a folder or a cached model, unless its RoPE is scaled from a shorter one."""
    with contextlib.suppress(OSError, ValueError, ImportError):
        file: object = Path(model, "config.json")
        if not Path(model).is_dir():
            from huggingface_hub import try_to_load_from_cache  # late: a light install lacks it

            file = try_to_load_from_cache(model, "config.json", revision=revision)
        text = Path(file).read_text() if isinstance(file, str | Path) else "{}"
        config = json.loads(text)
        if "original_max_position_embeddings" not in text:
            return count(within(within(config, "text_config") or config, "max_position_embeddings"))
    return None


def _named(launch: Launch, name: str) -> tuple[Setting, ...]:
    return tuple(setting for setting in launch.settings if setting.name == name)


def _overrides(launch: Launch) -> dict[str, Any]:
    """The fields of --override-generation-config. Any that are given one by one replace the whole JSON."""
    whole: Any = {}
    one_by_one = {}
    for setting in _named(launch, _OVERRIDE):
        _, _, field = setting.words[0].partition("=")[0].partition(".")
        with contextlib.suppress(ValueError, IndexError):  # the server says what is wrong with it
            if field:
                one_by_one[field] = json.loads(setting.values[0])
            else:
                whole = json.loads(setting.values[0])
    return one_by_one or (whole if isinstance(whole, dict) else {})


def _generation_config(source: str) -> dict[str, Any]:
    """The file in the folder that --generation-config names, if it names one."""
    if source not in ("auto", "vllm"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(Path(source, "generation_config.json").read_bytes()))
    return {}


def _sampler_settings(generation: Mapping[str, Any]) -> dict[str, float]:
    numbers = {name: value for name, value in generation.items() if type(value) in (int, float)}
    return {name: sampler_value(name, value) for name, value in numbers.items() if name in NEUTRAL_SAMPLER}
