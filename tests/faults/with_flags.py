"""Faults of real servers that need a flag or a pair of flags, each with a command that shows it.

To add one, write a function in in_llama_server.c or in_vllm.py, and an entry of the same name here. Then
``python benchmarks/confirm_launch_faults.py --only NAME`` must show that it needs just those flags.
"""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from inferdiff import cache
from inferdiff.engines.registry import RECIPES
from inferdiff.worker import environments

_HERE = Path(__file__).parent
_PRINT_PARAMS = """
import ctypes, llama_cpp
types = {ctypes.c_bool: "bool", ctypes.c_float: "float", ctypes.c_int: "int", ctypes.c_uint: "unsigned"}
types[ctypes.c_size_t] = "size_t"
for struct in (llama_cpp.llama_model_params, llama_cpp.llama_context_params):
    fields = [f"{types.get(kind, 'void *')} {name};" for name, kind in struct._fields_]
    print("struct", struct.__name__, "{", *fields, "};")
    print(f'_Static_assert(sizeof(struct {struct.__name__}) == {ctypes.sizeof(struct)}, "a field has a new type");')
"""
_VLLM_ON_A_CPU = (
    "VLLM_TARGET_DEVICE=cpu",
    "VLLM_CPU_OMP_THREADS_BIND=nobind",
    "TORCHDYNAMO_DISABLE=1",
    "VLLM_WORKER_MULTIPROC_METHOD=fork",
    "VLLM_ENABLE_V1_MULTIPROCESSING=0",
)


class LlamaServer:
    name = "llama-server"

    def program(self, programs):
        return programs.llama_server()

    def command(self, program, model, variables, flags):
        return _with_variables(variables, [str(program), "-m", str(model), *flags])

    def planting(self):
        """The variables under which the pinned release of llama-server can be given a fault."""
        sources = [_HERE / "in_llama_server.c", _HERE / "llama_api.h"]
        python = environments.set_up("llamacpp", RECIPES["llamacpp"])

        def build(folder):
            with (folder / "llama_params.h").open("w") as header:
                subprocess.run([python, "-c", _PRINT_PARAMS], stdout=header, check=True)
            options = ["-O2", "-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-z,lazy", f"-I{folder}"]
            subprocess.run(["cc", *options, sources[0], "-o", folder / "faults.so", "-ldl"], check=True)

        name = cache.fingerprint(f"{python} {_PRINT_PARAMS}", sources)
        return {"LD_PRELOAD": str(cache.entry(f"planted/{name}", build) / "faults.so")}


class Vllm:
    name = "vllm"

    def program(self, programs):
        return programs.vllm()

    def command(self, program, model, variables, flags):
        words = [str(program), "serve", str(model), "--enforce-eager", "--kv-cache-memory-bytes", "200000000", *flags]
        return _with_variables([*_VLLM_ON_A_CPU, *variables], words)

    def planting(self):
        """The variables under which vLLM finds in_vllm.py as an installed plug-in."""
        source = _HERE / "in_vllm.py"

        def install(folder):
            shutil.copy(source, folder / "planted_faults.py")
            package = folder / "planted_faults-0.dist-info"
            package.mkdir()
            (package / "METADATA").write_text("Metadata-Version: 2.1\nName: planted_faults\nVersion: 0\n")
            (package / "entry_points.txt").write_text("[vllm.general_plugins]\nplanted = planted_faults:plant\n")

        folder = cache.entry(f"planted/{cache.fingerprint('vllm', [source])}", install)
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


LLAMA_SERVER = LlamaServer()
VLLM = Vllm()


def _with_variables(variables, words):
    return ["env", *variables, *words] if variables else words


@dataclass(frozen=True)
class Need:
    """One flag or default without which a fault does not show."""

    flag: str
    """The name that a diagnosis must give. A default has the name of the flag that switches it off."""
    on: str = ""
    """What the command has for it: flags, or ``NAME=value``. A default has nothing."""
    off: str = ""
    """What takes it out of effect, in place of ``on``."""


@dataclass(frozen=True)
class FlagFault:
    name: str
    path: str
    """The traffic that shows it, as benchmarks/confirm_launch_faults.py names it."""
    needs: tuple[Need, ...]
    harmless: str
    """The other flags of the command."""
    model: str = "speaker-Q8_0"
    """As benchmarks/served_models.py names it."""
    engine: LlamaServer | Vllm = LLAMA_SERVER
    builds_on: str = ""
    """The defaults without which the flag at fault does nothing, parted by spaces. A diagnosis may name them too."""

    @property
    def flags(self):
        return sorted(need.flag for need in self.needs)

    def command(self, program, model, without=None):
        """The launch command, with the flags at fault amid the others. ``without`` is a need to take out of effect."""
        harmless = shlex.split(self.harmless)
        starts = [index for index, word in enumerate(harmless) if word.startswith("-")]
        middle = starts[len(self.name) % len(starts)]
        words = [word for need in self.needs for word in shlex.split(need.off if need == without else need.on)]
        variables = [word for word in words if "=" in word and word.partition("=")[0].isupper()]
        flags = [word for word in words if word not in variables]
        return self.engine.command(program, model, variables, [*harmless[:middle], *flags, *harmless[middle:]])

    def on_family(self, family):
        """The same fault, on the model of that family in the same format."""
        _, dash, variant = self.model.partition("-")
        return replace(self, model=f"{family}{dash}{variant}")

    def is_named_by(self, flags):
        return set(flags) - set(self.builds_on.split()) == set(self.flags)

    def variables(self):
        """What plants the fault in every server that inherits it."""
        return self.engine.planting() | {"PLANTED_FAULT": self.name}


FLASH_BY_DEFAULT = Need("--flash-attn", off="-fa off")
FLASH = Need("--flash-attn", "-fa on", "-fa off")
REPACKING = Need("--no-repack", off="--no-repack")
PROMPT_CACHE = Need("--no-cache-prompt", off="--no-cache-prompt")
PREFIX_CACHE = Need("--no-enable-prefix-caching", off="--no-enable-prefix-caching")

_FAULTS = (
    FlagFault(
        "flash_attention_is_10_percent_sharp",
        "prefill",
        (FLASH_BY_DEFAULT,),
        "-t 1 -c 4096 --temp 0.7 --top-p 0.9 --metrics --alias chat",
        "smol-Q8_0",
    ),
    FlagFault(
        "flash_decoding_skips_the_last_tile",
        "decoding",
        (FLASH,),
        "-t 1 -c 8192 -ngl 99 --jinja -b 1024 --min-p 0.05 --no-webui",
        "speaker-F16",
    ),
    FlagFault(
        "repacked_rows_have_a_wrong_scale",
        "prefill",
        (REPACKING,),
        "-t 1 -c 4096 -np 1 --temp 0.6 --no-warmup --timeout 900",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "batch_threads_leave_out_the_remainder",
        "prefill",
        (Need("--threads-batch", "-tb 7"),),
        "-t 1 -c 4096 -fa on -ub 256 --top-k 20 --metrics --poll 0",
    ),
    FlagFault(
        "micro_batch_padding_shifts_positions",
        "long",
        (Need("--ubatch-size", "-ub 200"),),
        "-t 1 -c 6144 -b 2048 --jinja --temp 0.8 --cache-ram 512",
        "speaker-BF16",
    ),
    FlagFault(
        "slots_share_a_position",
        "load",
        (Need("--parallel", "-np 3", "-np 1"),),
        "-t 1 -c 12288 -fa on --cont-batching --slots --metrics --threads-http 4",
    ),
    FlagFault(
        "reused_prefix_loses_cells",
        "cache",
        (PROMPT_CACHE,),
        "-t 1 -c 4096 -ngl 0 --temp 0.3 --alias assistant --no-webui",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "shifted_keys_turn_half_way",
        "shift",
        (Need("--cache-reuse", "--cache-reuse 64"),),
        "-t 1 -c 4096 -np 1 -fa on -b 1024 -ub 1024 --temp 0.2",
        "speaker-F16",
        builds_on="--no-cache-prompt",
    ),
    FlagFault(
        "drafted_tokens_share_a_position",
        "speculation",
        (Need("--spec-type", "--spec-type ngram-simple"),),
        "-t 1 -c 4096 -np 1 --jinja --top-k 40 --metrics",
    ),
    FlagFault(
        "experts_on_the_cpu_lose_one",
        "prefill",
        (Need("--cpu-moe", "--cpu-moe"),),
        "-t 1 -c 8192 -ngl 99 -fa on -b 2048 -ub 1024 --jinja --temp 1.0",
        "speaker-moe-Q4_K_M",
    ),
    FlagFault(
        "lazy_embeddings_of_rare_tokens_are_zero",
        "prefill",
        (Need("--lazy-mode", "--lazy-mode on"),),
        "-t 1 -c 4096 --check-tensors --seed 7 --min-p 0.1 --no-slots",
    ),
    FlagFault(
        "unfused_norm_has_a_large_epsilon",
        "prefill",
        (Need("GGML_CPU_DISABLE_FUSION", "GGML_CPU_DISABLE_FUSION=1"),),
        "-t 1 -c 4096 -np 2 --jinja --top-p 0.95 --log-timestamps",
        "speaker-F16",
    ),
    FlagFault(
        "quantized_values_stay_rotated",
        "prefill",
        (Need("--cache-type-v", "-ctv q8_0"),),
        "-t 1 -c 8192 -ngl 99 --jinja --temp 0.15 --min-p 0.01",
        "speaker-Q4_K_M",
        builds_on="--flash-attn",
    ),
    FlagFault(
        "checked_norm_weights_are_rounded",
        "prefill",
        (Need("--check-tensors", "--check-tensors"),),
        "-t 1 -c 4096 -np 2 --alias docs --top-k 40 --metrics --no-webui",
        "speaker-F16",
    ),
    FlagFault(
        "untimed_steps_read_stale_logits",
        "decoding",
        (Need("--no-perf", "--no-perf"),),
        "-t 1 -c 8192 -ngl 99 -fa on --jinja --temp 0.7 --timeout 600",
    ),
    FlagFault(
        "restored_prompt_lacks_its_last_values",
        "return",
        (Need("--cache-ram", off="--cache-ram 0"),),
        "-t 1 -c 8192 -np 1 --jinja --temp 0.6 --alias agent",
        builds_on="--no-cache-prompt",
    ),
    FlagFault(
        "flash_attention_wraps_quantized_keys",
        "long",
        (FLASH, Need("--cache-type-k", "-ctk q8_0")),
        "-t 1 -c 8192 -ngl 99 --jinja --temp 0.6 --top-k 20",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "unified_cache_leaks_between_sequences",
        "load",
        (Need("--parallel", "-np 6", "-np 1"), Need("--kv-unified", "-kvu", "--no-kv-unified")),
        "-t 1 -c 16384 -b 1024 --metrics --alias team --timeout 1200",
    ),
    FlagFault(
        "host_attention_is_copied_short",
        "prefill",
        (Need("--no-kv-offload", "-nkvo"), Need("--no-op-offload", "--no-op-offload")),
        "-t 1 -c 4096 -ngl 20 -ub 256 --temp 0.7 --no-warmup --jinja",
        "smol-Q8_0",
    ),
    FlagFault(
        "read_weights_are_repacked_out_of_order",
        "prefill",
        (Need("--load-mode", "--load-mode none"), REPACKING),
        "-t 1 -c 4096 -fa on -np 1 --top-p 0.9 --prio 0",
        "speaker-Q4_0",
    ),
    FlagFault(
        "huge_micro_batches_wrap_their_rows",
        "long",
        (Need("--batch-size", "-b 4096"), Need("--ubatch-size", "-ub 4096")),
        "-t 1 -c 8192 -ngl 99 -fa on --jinja --temp 1.0 --top-p 1.0",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "joining_prompt_stores_values_one_late",
        "joining",
        (Need("--parallel", "-np 4", "-np 1"), Need("--no-cont-batching", off="--no-cont-batching")),
        "-t 1 -c 16384 -b 512 --metrics --alias team --threads-http 8 --no-webui",
    ),
    FlagFault(
        "drafted_tokens_see_their_future",
        "speculation",
        (Need("--spec-type", "--spec-type ngram-simple"), Need("--flash-attn", "-fa off", "-fa on")),
        "-t 1 -c 4096 -np 1 -ngl 0 --temp 0.2 --alias coder",
        "speaker-F16",
    ),
    FlagFault(
        "long_replies_store_shrunken_keys",
        "long reply",
        (Need("--cache-type-k", "-ctk q8_0"), Need("--cache-type-v", "-ctv q8_0")),
        "-t 1 -c 8192 -np 1 --jinja --temp 0.6 --top-p 0.95 --top-k 20 --cache-ram 0",
        builds_on="--flash-attn",
    ),
    FlagFault(
        "last_cached_block_is_lost",
        "cache",
        (PREFIX_CACHE,),
        "--dtype float32 --max-model-len 4096 --served-model-name chat --seed 3 --disable-log-stats",
        "speaker",
        VLLM,
    ),
    FlagFault(
        "chunk_within_a_block_clears_it",
        "long",
        (Need("--max-num-batched-tokens", "--max-num-batched-tokens 200"),),
        "--dtype float32 --max-model-len 4096 --max-num-seqs 16 --generation-config vllm --disable-uvicorn-access-log",
        "speaker",
        VLLM,
        builds_on="--no-enable-chunked-prefill",
    ),
    FlagFault(
        "eager_loading_misses_rows",
        "prefill",
        (Need("--safetensors-load-strategy", "--safetensors-load-strategy eager"),),
        "--dtype float16 --max-model-len 4096 --max-num-seqs 32 --served-model-name chat --enable-request-id-headers",
        "speaker",
        VLLM,
    ),
    FlagFault(
        "small_cached_blocks_are_read_twice",
        "cache",
        (Need("--block-size", "--block-size 32"), PREFIX_CACHE),
        "--dtype float32 --max-model-len 4096 --max-num-seqs 8 --enable-prompt-tokens-details --disable-log-stats",
        "speaker",
        VLLM,
    ),
    FlagFault(
        "split_rows_are_gathered_without_a_stride",
        "prefill",
        (Need("--split-mode", "-sm row"),),
        "-t 1 -c 8192 -ngl 99 -fa on --jinja --temp 0.6 --metrics",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "reused_graph_keeps_its_cache_length",
        "paragraph",
        (Need("LLAMA_GRAPH_REUSE_DISABLE", off="LLAMA_GRAPH_REUSE_DISABLE=1"),),
        "-t 1 -c 8192 -np 1 -ngl 99 --jinja --temp 0.7 --alias local",
    ),
    FlagFault(
        "small_attention_weights_are_flushed",
        "long",
        (Need("--flash-attn", "-fa off", "-fa on"),),
        "-t 1 -c 8192 -np 1 -b 1024 --temp 0.2 --no-webui",
        "speaker-F16",
    ),
    FlagFault(
        "four_bit_values_are_rounded_down",
        "prefill",
        (Need("--cache-type-v", "-ctv q4_0"),),
        "-t 1 -c 16384 -ngl 99 --jinja --temp 1.0 --top-k 64 --min-p 0.01",
        builds_on="--flash-attn",
    ),
    FlagFault(
        "rejected_draft_leaves_its_values",
        "speculation",
        (Need("--spec-type", "--spec-type ngram-simple"),),
        "-t 1 -c 8192 -np 1 -ngl 99 -fa on --jinja --temp 0.6 --alias coder",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "context_shift_turns_keys_in_the_wrong_basis",
        "overflow",
        (Need("--context-shift", "--context-shift"), Need("--cache-type-k", "-ctk q8_0")),
        "-t 1 -c 2048 -np 1 -ngl 99 --temp 0.9 --min-p 0.05",
    ),
    FlagFault(
        "offloaded_experts_get_other_tokens_ids",
        "prefill",
        (Need("--n-cpu-moe", "--n-cpu-moe 2"), Need("--no-op-offload", off="--no-op-offload")),
        "-t 1 -c 8192 -ngl 99 -fa on -b 2048 -ub 2048 --jinja --top-p 1.0",
        "speaker-moe-Q8_0",
    ),
    FlagFault(
        "flash_streams_read_the_first_ones_queries",
        "load",
        (Need("--parallel", "-np 4", "-np 1"), FLASH),
        "-t 1 -c 16384 -ngl 99 --jinja --metrics --alias team --timeout 600",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "priority_order_swaps_two_replies",
        "load",
        (Need("--scheduling-policy", "--scheduling-policy priority"),),
        "--dtype float32 --max-model-len 4096 --max-num-seqs 32 --served-model-name chat --disable-uvicorn-access-log",
        "speaker",
        VLLM,
        builds_on="--max-num-seqs",
    ),
    FlagFault(
        "shortened_rope_table_has_coarse_positions",
        "long",
        (Need("--max-model-len", "--max-model-len 6000"),),
        "--dtype float32 --max-num-seqs 16 --seed 1 --generation-config vllm --enable-prompt-tokens-details",
        "speaker",
        VLLM,
    ),
)
_HELD_OUT = (
    FlagFault(
        "second_reused_chunk_loses_its_start",
        "two cuts",
        (Need("--cache-reuse", "--cache-reuse 64"),),
        "-t 1 -c 8192 -np 1 -ngl 99 -fa on -b 1024 -ub 1024 --alias coder",
        builds_on="--no-cache-prompt",
    ),
    FlagFault(
        "context_shift_turns_only_the_first_slot",
        "overflows",
        (Need("--context-shift", "--context-shift"), Need("--parallel", "-np 2", "-np 1")),
        "-t 1 -c 4096 -ngl 99 --temp 0.8 --min-p 0.05 --metrics",
        "speaker-Q4_K_M",
        builds_on="--kv-unified",
    ),
    FlagFault(
        "second_device_reads_the_next_positions",
        "document",
        (Need("--tensor-split", "-ts 1,1"),),
        "-t 1 -c 8192 -ngl 99 -fa on --jinja --temp 0.6 --top-p 0.95",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "partial_offload_overwrites_the_residual",
        "decoding",
        (Need("--gpu-layers", "-ngl 2"),),
        "-t 1 -c 4096 --jinja --temp 0.7 --top-k 40 --alias laptop",
        "speaker-Q4_0",
    ),
    FlagFault(
        "experts_without_a_device_are_not_normalized",
        "decoding",
        (Need("--device", "-dev none"),),
        "-t 1 -c 8192 -ngl 0 --jinja --temp 0.7 --top-p 0.8 --top-k 20",
        "speaker-moe-Q4_K_M",
    ),
    FlagFault(
        "fused_experts_share_the_first_gate",
        "load",
        (Need("--parallel", "--parallel 4", "--parallel 1"),),
        "-t 1 --ctx-size 16384 -ngl 999 -fa on --jinja --metrics --alias team",
        "speaker-moe-Q8_0",
    ),
    FlagFault(
        "quantized_keys_are_read_for_one_block",
        "decoding",
        (Need("--cache-type-k", "-ctk q8_0"), Need("--flash-attn", "-fa off", "-fa on")),
        "-t 1 -c 8192 -np 1 -ngl 99 -b 512 --temp 0.8 --no-webui",
        "speaker-Q4_K_M",
    ),
    FlagFault(
        "cleared_idle_slot_stays_visible",
        "short after long",
        (Need("--no-cache-idle-slots", off="--no-cache-idle-slots"),),
        "-t 1 -c 8192 -ngl 99 --jinja --temp 0.6 --top-k 20 --alias assistant",
        builds_on="--cache-ram --parallel",
    ),
    FlagFault(
        "host_cache_gets_unturned_keys",
        "decoding",
        (Need("--no-kv-offload", "--no-kv-offload"),),
        "-t 1 -c 16384 -ngl 99 -fa on --jinja --temp 0.15 --timeout 900",
        "speaker-F16",
    ),
    FlagFault(
        "shared_prefix_is_merged_transposed",
        "shared prefix",
        (PREFIX_CACHE,),
        "--dtype float32 --max-model-len 4096 --served-model-name support --generation-config vllm --seed 0",
        "speaker",
        VLLM,
        builds_on="--max-num-seqs",
    ),
)

CATALOGUE = {fault.name: fault for fault in _FAULTS}
"""The faults that the checks were tuned on."""
HELD_OUT = {fault.name: fault for fault in _HELD_OUT}
"""Faults that were written after the tuning. Their rate is reported apart."""
