"""The command line of llama.cpp's llama-server."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.launch import Change, Launch, Role, Use
from inferdiff.core.options import DTYPES
from inferdiff.engines.server.process import LOOPBACK
from inferdiff.engines.server.programs.base import Flags, Program
from inferdiff.engines.server.served import Served, count
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.kinds import Name

ACCESS = Flags(
    Role.ACCESS,
    """--host, --port, --reuse-port, --api-prefix, --api-key LLAMA_API_KEY, --api-key-file, --ssl-key-file,
    --ssl-cert-file, --connect, --connect-code, --tools, --tools-runtime, --agent -ag, --allow-unauthenticated-tools,
    --ui-mcp-proxy --webui-mcp-proxy, --mcp-servers-config, --mcp-servers-json, --cors-origins, --log-file,
    --log-disable, --log-jsonl, --log-prompts-dir, --lookup-cache-dynamic -lcd, AIP_MODE""",
)
_FLAGS = (
    ACCESS,
    Flags(
        Role.NEEDED,
        """--model -m, --shard --ple, --model-url -mu, --docker-repo -dr, --hf-repo -hf -hfr, --hf-file -hff,
        --hf-token -hft, --offline, --ctx-size -c, --threads -t, --models-dir, --models-preset, --models-max,
        --models-autoload, --no-models-autoload, GGML_BACKEND_PATH, GGML_VK_VISIBLE_DEVICES, LLAMA_CACHE""",
    ),
    Flags(Role.PARSING, "--reasoning-format LLAMA_ARG_THINK", Use.REASONING),
    Flags(Role.PARSING, "--skip-chat-parsing, --special -sp", Use.CHAT),
    Flags(
        Role.TEMPLATE_OPTION,
        """--chat-template-kwargs, --reasoning -rea, --reasoning-effort, --reasoning-budget LLAMA_ARG_THINK_BUDGET,
        --reasoning-budget-message LLAMA_ARG_THINK_BUDGET_MESSAGE, --reasoning-preserve, --no-reasoning-preserve""",
        Use.CHAT,
    ),
    Flags(
        Role.CHANGES_MODEL,
        """--rope-scaling LLAMA_ARG_ROPE_SCALING_TYPE, --rope-scale, --rope-freq-base, --rope-freq-scale,
        --yarn-orig-ctx, --yarn-ext-factor, --yarn-attn-factor, --yarn-beta-slow, --yarn-beta-fast, --override-kv,
        --control-vector, --control-vector-scaled, --control-vector-layer-range""",
    ),
    Flags(Role.CHANGES_MODEL, "--chat-template, --chat-template-file, --no-jinja", Use.CHAT),
    Flags(Role.LOSSY, "--cache-type-k -ctk, --cache-type-v -ctv", lossless="f32|f16", slight="q8_0|bf16"),
    Flags(
        Role.OPTIMISATION,
        """--flash-attn -fa, --batch-size -b LLAMA_ARG_BATCH, --ubatch-size -ub LLAMA_ARG_UBATCH, --repack,
        --no-repack -nr, --backend-sampling -bs, --kv-unified -kvu, --no-kv-unified -no-kvu, --kv-unified-per-slot,
        --swa-full, --op-offload, --no-op-offload, --device-draft --spec-draft-device -devd,
        --model-draft --spec-draft-model -md, --hf-repo-draft --spec-draft-hf -hfd -hfrd, --spec-type, --spec-default,
        --spec-draft-n-max, --spec-draft-n-min, --spec-draft-p-min --draft-p-min, --draft-max --draft --draft-n,
        --draft-min --draft-n-min, --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -ngld,
        --cache-type-k-draft --spec-draft-type-k -ctkd, --cache-type-v-draft --spec-draft-type-v -ctvd,
        LLAMA_GRAPH_REUSE_DISABLE, GGML_CUDA_DISABLE_GRAPHS""",
    ),
    Flags(
        Role.OPTIMISATION,
        "--parallel -np LLAMA_ARG_N_PARALLEL, --cont-batching -cb, --no-cont-batching -nocb",
        Use.LOAD,
    ),
    Flags(
        Role.OPTIMISATION,
        """--cache-reuse, --cache-ram -cram, --cache-prompt, --no-cache-prompt, --slot-prompt-similarity -sps,
        --ctx-checkpoints --swa-checkpoints -ctxcp, --checkpoint-min-step -cms""",
        Use.CACHE,
    ),
    Flags(Role.OPTIMISATION, "--context-shift", Use.OVERFLOW),
    Flags(Role.OPTIMISATION, "--no-context-shift, --keep, --defrag-thold -dt", Use.OTHER),
    Flags(Role.OPTIMISATION, "--jinja", Use.CHAT),
    Flags(
        Role.PLACEMENT,
        """--device -dev, --gpu-layers --n-gpu-layers -ngl, --override-tensor -ot, --cpu-moe -cmoe, --n-cpu-moe -ncmoe,
        --n-cpu-ffn -ncffn, --split-mode -sm, --tensor-split -ts, --main-gpu -mg, --fit -fit, --fit-target -fitt,
        --fit-ctx -fitc, --kv-offload -kvo, --no-kv-offload -nkvo, --rpc, --moe-cache-mib""",
    ),
    Flags(Role.PLACEMENT, "LLAMA_ARG_NO_HOST --no-host"),  # under its own name, it would be the opposite of --host
    Flags(
        Role.SAMPLER,
        """--temp --temperature, --top-k, --top-p, --min-p, --repeat-penalty, --presence-penalty, --frequency-penalty,
        --seed -s""",
        Use.SAMPLING,
    ),
    Flags(
        Role.SAMPLER,
        """--top-n-sigma --top-nsigma, --typical --typical-p, --repeat-last-n, --dry-multiplier, --dry-base,
        --dry-allowed-length, --dry-penalty-last-n, --dry-sequence-breaker, --xtc-probability, --xtc-threshold,
        --dynatemp-range, --dynatemp-exp, --mirostat, --mirostat-lr, --mirostat-ent, --samplers,
        --sampler-seq --sampling-seq, --adaptive-target, --adaptive-decay, --ignore-eos, --logit-bias -l, --grammar,
        --grammar-file, --json-schema -j, --json-schema-file -jf, --n-predict --predict -n, --reverse-prompt -r""",
        Use.UNMODELLED,
    ),
    Flags(Role.INERT, "--lora, --lora-scaled, --lora-init-without-apply", Use.ADAPTER),
    Flags(
        Role.INERT,
        """--mmproj -mm, --mmproj-url -mmu, --no-mmproj-offload, --image-min-tokens, --image-max-tokens,
        --embeddings --embedding, --rerank --reranking, --pooling, --spm-infill, --slot-save-path, --media-path,
        --sleep-idle-seconds, --no-prefill-assistant""",
        Use.OTHER,
    ),
    Flags(Role.NEEDED, "--no-mmproj-auto --no-mmproj", Use.OTHER),  # without it, --hf-repo downloads a projector
    Flags(
        Role.INERT,
        """--alias -a, --tags, --threads-batch -tb, --threads-http, --mmap, --no-mmap, --mlock, --load-mode -lm, --numa,
        --prio, --poll, --cpu-mask -C, --cpu-range -Cr, --warmup, --no-warmup, --check-tensors, --timeout -to,
        --metrics LLAMA_ARG_ENDPOINT_METRICS, --props LLAMA_ARG_ENDPOINT_PROPS, --slots LLAMA_ARG_ENDPOINT_SLOTS,
        --no-slots, --ui --webui, --no-ui --no-webui, --path LLAMA_ARG_STATIC_PATH, --perf, --no-perf,
        --verbose -v --log-verbose, --verbosity -lv --log-verbosity, --log-colors, --log-prefix, --log-timestamps""",
    ),
)
_PLAIN = {
    "flash attention": "--flash-attn off",
    "the GPU": "--device none",
    "repacked weights": "--no-repack",
    "the reuse of graphs": "LLAMA_GRAPH_REUSE_DISABLE=1",
    "CUDA graphs": "GGML_CUDA_DISABLE_GRAPHS=1",
    "the offloading of large batches": "--no-op-offload",
    "parallel requests": "--parallel 1",
    "continuous batching": "--no-cont-batching",
    "the prompt cache": "--no-cache-prompt",
    "the prompt cache in RAM": "--cache-ram 0",
    "the short cache for sliding windows": "--swa-full",
    "llama.cpp's built-in chat templates": "--jinja",
}
_DOWNLOADS = ("--hf-repo", "--model-url", "--docker-repo")
_KEY_OF_AN_INI_FILE = re.compile(r"^[ \t]*([\w-]+)[ \t]*=", re.MULTILINE)
_SAMPLER_NAMES = {
    "--temp": "temperature",
    "--top-k": "top_k",
    "--top-p": "top_p",
    "--min-p": "min_p",
    "--repeat-penalty": "repetition_penalty",
    "--presence-penalty": "presence_penalty",
    "--frequency-penalty": "frequency_penalty",
}


class LlamaServer(Program):
    title = example = "llama-server"
    entry_points = ("llama-server", "llama serve", "llama server")
    variable_prefixes = ("LLAMA_", "GGML_", "AIP_MODE")  # the last would move it to another port
    flags = _FLAGS
    plain = _PLAIN
    # On a CPU, the size of a batch may change no bit. A finer cache makes all later roundings fall otherwise.
    reordered = "--ubatch-size 256 --cache-type-k f32 --cache-type-v f32"
    on_the_cpu = _PLAIN["the GPU"]
    sampler_names = _SAMPLER_NAMES

    def long_name(self, name: str) -> str:
        """It also takes underscores for dashes, and most flags as variables."""
        as_a_flag = name.replace("LLAMA_ARG_", "--").lower().replace("_", "-")
        stands_for_a_flag = name.startswith(("--", "LLAMA_ARG_")) and as_a_flag in self._table
        return super().long_name(as_a_flag if stands_for_a_flag else name)

    def model_of(self, launch: Launch) -> str | None:
        return launch.value_of("--model") or launch.value_of(*_DOWNLOADS)

    def why_no_files(self, launch: Launch) -> str | None:
        if launch.value_of("--model"):
            return None
        return "llama-server finds the model's file itself: name that with -m to have it as the reference"

    def served_name(self, launch: Launch, asked: str | None) -> str | None:
        """Only a router has a choice. Any other lists its model by its --alias, which the plain run does not have."""
        return None if self.model_of(launch) else asked

    def checked(self, launch: Launch) -> Launch:
        """It also takes settings from files. Of those for access, a flag can undo only the address."""
        for file in _ini_files(launch):
            for key in _KEY_OF_AN_INI_FILE.findall(file.read_text(errors="replace")):
                for setting in self.settings(f"--{key} -{key}") + self.settings(f"{key.replace('-', '_')}="):
                    if setting.role == Role.ACCESS and not setting.name.startswith(("--host", "--port", "--log")):
                        raise UsageError(
                            f"{file} sets {key}, which llama-server would have in every start. "
                            "inferdiff starts it without a key, a tunnel or tools, so take that line out."
                        )
        return launch

    def changes(self, launch: Launch) -> list[Change]:
        """A release whose --flash-attn takes no value has it off by default."""
        changes = super().changes(launch)
        return [Change(change.removed) if _is_bare_flash_attention(change) else change for change in changes]

    def on_loopback(self, port: int) -> str:
        return f"--host {LOOPBACK} --port {port}"

    def shorter_context(self, served: Served, length: int) -> str | None:
        of_all_slots = length * (served.slots or 1)
        return f"--ctx-size {of_all_slots}" if (served.context or 0) > of_all_slots else None

    def longer_context(self, served: Served, launch: Launch, length: int) -> str | None:
        typed = launch.value_of("--ctx-size") or ""
        return f"--ctx-size {length}" if typed.isdecimal() and 0 < int(typed) < length else None

    def known(self, served: Served, launch: Launch) -> Served:
        """Only its file tells float16 from bfloat16, whether the model has experts, and how it scales RoPE."""
        served = replace(served, caches_prompts=all(setting.name != "--no-cache-prompt" for setting in launch.settings))
        name = Name(launch.value_of("--model") or "")
        if not name.is_a_gguf_file:
            return served
        with contextlib.suppress(UsageError, NotRun):  # the server may know types that are newer than this reader
            file = GgufFile(name.path)
            dtype = file.dtype if file.dtype in DTYPES else served.dtype
            is_scaled = file.setting("rope.scaling.original_context_length")
            own_context = None if is_scaled else count(file.setting("context_length"))
            return replace(served, dtype=dtype, is_dense=not file.setting("expert_count"), own_context=own_context)
        return served


def _is_bare_flash_attention(change: Change) -> bool:
    return change.setting.name == "--flash-attn" and not change.setting.values


def _ini_files(launch: Launch) -> list[Path]:
    """The files of settings that the server would read: the system's, the user's, and a router's presets."""
    variables = os.environ | launch.variables
    users_folder = Path(variables.get("XDG_CONFIG_HOME") or Path(variables.get("HOME", "/"), ".config"))
    files = [Path("/etc/llama.cpp/config.ini"), users_folder / "llama.cpp/config.ini"]
    files.append(Path(launch.value_of("--models-preset") or ""))
    return [file for file in files if os.access(file, os.R_OK) and file.is_file()]
