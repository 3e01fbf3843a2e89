"""vLLM as an engine: its own server, started for each model and dtype."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.launch import Role
from inferdiff.core.options import DTYPES, Options
from inferdiff.engines.capabilities import capabilities, lora_if_asked
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import HasPinnedBuilds
from inferdiff.engines.plugin import CHECKPOINT, Load, Support
from inferdiff.engines.server.programs.vllm import VllmServe
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.started import MODEL, EnginesServer
from inferdiff.engines.vllm import build_for_cpu
from inferdiff.models import facts
from inferdiff.worker.environments import Recipe

_RESERVED_FLAGS = ("--served-model-name", "--dtype")
_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_LONGEST_CONTEXT = 8192


class Vllm(EnginesServer, HasPinnedBuilds):
    name = module = "vllm"
    title = "vLLM"
    program = VllmServe()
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
        for setting in self.program.settings(shlex.join(word for word in arguments if word.startswith("-"))):
            if setting.role == Role.ACCESS or setting.name in _RESERVED_FLAGS:
                raise UsageError(
                    f"--server-args cannot have {setting.name}: inferdiff sets how the server is reached and run."
                )

    def command(self, load: Load, arguments: Sequence[str]) -> Sequence[str]:
        context = load.artifact.facts().get(facts.CONTEXT)
        python = str(load.host.worker.python)
        words = [python, "-m", "vllm.entrypoints.cli.main", "serve"]
        words += [str(load.artifact.path.absolute()), "--served-model-name", MODEL, "--dtype", load.dtype]
        if load.options.profile != "nightly" and context and context.value > _LONGEST_CONTEXT:
            words += ["--max-model-len", str(_LONGEST_CONTEXT)]
        if load.options.trust_remote_code:
            words.append("--trust-remote-code")
        if lora := load.lora():
            rank = max(8, 1 << (lora.rank - 1).bit_length())  # rounded up to a power of two
            words += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"lora={lora.folder.absolute()}"]
        if load.device == "cpu":
            words += ["--enforce-eager", "--kv-cache-memory-bytes", str(10**9)]
            variables = _ON_A_CPU
        else:
            words += ["--gpu-memory-utilization", "0.4"]  # the reference needs room too
            variables = _only_device(load.device)
        return [*(f"{name}={value}" for name, value in variables.items()), *words, *arguments]

    def variables(self, load: Load, scratch: Path) -> Mapping[str, str]:
        """Without cached bytecode, each start would compile all its modules."""
        return {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""} | _with_its_tools(str(load.host.worker.python))

    def known(self, served: Served, load: Load) -> Served:
        return replace(served, on_a_gpu=load.device != "cpu")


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
