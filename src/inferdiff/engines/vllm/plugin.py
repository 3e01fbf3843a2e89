"""vLLM as an engine: its own server, started for each model and dtype."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.options import DTYPES, Options
from inferdiff.engines.capabilities import capabilities, lora_if_asked
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import HasPinnedBuilds
from inferdiff.engines.plugin import CHECKPOINT, Load, Support
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.served import Served, with_cache_format
from inferdiff.engines.server.started import MODEL, Command, Started
from inferdiff.engines.vllm import build_for_cpu
from inferdiff.models import facts
from inferdiff.worker.environments import Recipe

_RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key", "--served-model-name", "--dtype", "--config")
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_LOCAL = {"VLLM_HOST_IP": LOOPBACK, "VLLM_LOOPBACK_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "VLLM_API_KEY": ""}
_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_LONGEST_CONTEXT = 8192
_SPECULATION = ("--speculative-config", "--spec-")


class Vllm(Started, HasPinnedBuilds):
    name = module = "vllm"
    title = "vLLM"
    install = "started for --engine vllm: pip install vllm, or run `inferdiff worker vllm`"
    formats = (CHECKPOINT, "packed", "quantized")
    offers = capabilities("weights requests serving conversation prefix_reuse one_pass prompt_ranks chat sampling")
    recipes = {
        "vllm": Recipe(
            "vllm",
            pip=(("setuptools>=78,<81", "setuptools-scm", "setuptools-rust", "wheel"),),
            borrows=("torch",),
            build=Path(build_for_cpu.__file__),
            on_a_gpu=Recipe("vllm", pip=((f"vllm=={build_for_cpu.RELEASE}",),)),
        )
    }
    packages = ("vllm",)

    def support_for(self, model: str, options: Options) -> Support:
        """A start takes minutes, so only the dtype that it is used in runs by default. A CPU emulates 16 bits."""
        named = tuple(dtype for dtype in DTYPES if dtype in options.dtypes)
        default = "float32" if options.device == "cpu" else "bfloat16"
        return Support(named or (default,), self.offers | lora_if_asked(options))

    def release(self, host: Host, options: Options) -> str | None:
        return str(host.build("inferdiff.worker.probe:Installed", self.module).info)

    def check_arguments(self, arguments: Sequence[str]) -> None:
        flags = [word.partition("=")[0].replace("_", "-") for word in arguments if word.startswith("--")]
        for flag, reserved in itertools.product(flags, _RESERVED_FLAGS):
            if reserved.startswith(flag):  # vLLM takes abbreviations
                raise UsageError(
                    f"--server-args cannot have {reserved}: inferdiff sets how the server is reached and run."
                )

    def command(self, load: Load, arguments: Sequence[str], port: int, scratch: Path) -> Command:
        context = load.artifact.facts().get(facts.CONTEXT)
        python = str(load.host.worker.python)
        words = [python, "-m", "vllm.entrypoints.cli.main", "serve"]
        words += [str(load.artifact.path.absolute()), "--served-model-name", MODEL, "--dtype", load.dtype]
        words += ["--host", LOOPBACK, "--port", str(port), "--enable-prompt-tokens-details"]
        if load.options.profile != "nightly" and context and context.value > _LONGEST_CONTEXT:
            words += ["--max-model-len", str(_LONGEST_CONTEXT)]
        if load.options.trust_remote_code:
            words.append("--trust-remote-code")
        if lora := load.lora():
            rank = max(8, 1 << (lora.rank - 1).bit_length())  # rounded up to a power of two
            words += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"lora={lora.folder.absolute()}"]
        variables = _QUIET | _LOCAL | {"PYTHONDONTWRITEBYTECODE": ""}  # or each start compiles all its modules
        variables |= _with_its_tools(python)
        if load.device == "cpu":
            words += ["--enforce-eager", "--kv-cache-memory-bytes", str(10**9)]
            return Command([*words, *arguments], variables | _ON_A_CPU)
        words += ["--gpu-memory-utilization", "0.4"]  # the reference needs room too
        return Command([*words, *arguments], variables | _only_device(load.device))

    def without_features(self, load: Load, arguments: Sequence[str]) -> Mapping[str, Sequence[str]]:
        flags = {"the prefix cache": "--no-enable-prefix-caching", "chunked prefill": "--no-enable-chunked-prefill"}
        if load.device != "cpu":
            flags["CUDA graphs and compilation"] = "--enforce-eager"
        variants = {feature: [*arguments, flag] for feature, flag in flags.items() if flag not in arguments}
        if any(map(_is_for_speculation, arguments)):
            variants["speculation"] = _without_speculation(arguments)
        return variants

    def known(self, served: Served, load: Load, arguments: Sequence[str]) -> Served:
        quantization = _value_of(arguments, "--quantization", "-q")
        served = replace(served, dtype=load.dtype, quantization=quantization or None, on_a_gpu=load.device != "cpu")
        return with_cache_format(served, _value_of(arguments, "--kv-cache-dtype"))


def _is_for_speculation(word: str) -> bool:
    return word.replace("_", "-").startswith(_SPECULATION)


def _without_speculation(arguments: Sequence[str]) -> list[str]:
    """The arguments without the flags for speculative decoding, and without the values of those flags."""
    kept = []
    for previous, word in itertools.pairwise(["", *arguments]):
        is_its_value = _is_for_speculation(previous) and "=" not in previous
        if not _is_for_speculation(word) and not is_its_value:
            kept.append(word)
    return kept


def _value_of(arguments: Sequence[str], *flags: str) -> str:
    """The last value that any of these flags is given, or an empty string. vLLM also takes a flag with underscores."""
    words: list[str] = []
    for word in arguments:
        words += word.split("=", 1) if word.startswith("-") else [word]
    values = [value for flag, value in itertools.pairwise(words) if flag.replace("_", "-") in flags]
    return values[-1] if values and values[-1] != "None" else ""


def _with_its_tools(python: str) -> dict[str, str]:
    """A PATH as in the activated environment. vLLM compiles kernels with ninja, which is installed beside Python."""
    folder = Path(shutil.which(python) or python).absolute().parent
    return {"PATH": os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])}


def _only_device(device: str) -> dict[str, str]:
    """The variables under which a child process sees only this GPU, if the device has an index."""
    if ":" not in device:
        return {}
    index = int(device.partition(":")[2] or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}
