"""The engines that come with inferdiff: how to get each, and which checks it can take."""

from __future__ import annotations

from inferdiff.core.options import DTYPES, INTEGER_DTYPES
from inferdiff.engines.spec import EngineSpec


def _offers(names: str) -> frozenset[str]:
    return frozenset(names.split())


INSTALL_OUTLINES = "pip install outlines"

BUILT_IN = {
    "transformers": EngineSpec(
        "transformers",
        "transformers",
        "pip install torch transformers",
        _offers(
            "weights attention beam_search one_beam allowed_tokens batches chunked_prefill conversation rope_switch "
            "state constraints compiled"
        ),
        script="inferdiff.engines.transformers.script",
        adapter="inferdiff.engines.transformers.engine:TransformersEngine",
        tokenizer="inferdiff.engines.transformers.tokenizer:AutoTokenizerSide",
        kernels=("flash", "efficient", "cudnn", "flex", "flash_attn", "flash_attn_3", "flash_attn_4"),
        caches=("dynamic", "static", "offloaded", "offloaded_static", "float8"),
        drafts=("assistant", "lookup"),
    ),
    "ctranslate2": EngineSpec(
        "CTranslate2",
        "ctranslate2",
        "pip install ctranslate2 sentencepiece",
        _offers("weights attention beam_search one_beam batches chunked_prefill prefix_reuse rope_switch state"),
        script="inferdiff.engines.ctranslate2.script",
        adapter="inferdiff.engines.ctranslate2.engine:CTranslate2Engine",
        dtypes=(*DTYPES, *INTEGER_DTYPES),
        kernels=("flash",),
        caches=("dynamic",),
    ),
    "llamacpp": EngineSpec(
        "llama.cpp",
        "llama_cpp",
        "pip install llama-cpp-python, which compiles it, or run `inferdiff worker llamacpp` for a ready-made build",
        _offers("weights attention chunked_prefill micro_batches conversation prefix_reuse tokenizer state"),
        script="inferdiff.engines.llamacpp.script",
        adapter="inferdiff.engines.llamacpp.engine:LlamaCppEngine",
        tokenizer="inferdiff.engines.llamacpp.tokenizer:LlamaCppTokenizer",
        kernels=("flash",),
        caches=("float32", "float16", "bfloat16", "q8_0", "q4_0"),
        drafts=("lookup",),
    ),
    "gptqmodel": EngineSpec(
        "GPTQModel",
        "gptqmodel",
        "run `inferdiff worker gptqmodel`",
        _offers("weights beam_search one_beam allowed_tokens batches chunked_prefill conversation state constraints"),
        script="inferdiff.engines.packed.script",
        adapter="inferdiff.engines.packed.gptqmodel:GptqModelEngine",
        dtypes=("float16",),
        caches=("dynamic",),
        packed=True,
        # It fails with one thread, its default on two cores. Its packing extension would have to be compiled first.
        environment=(("GPTQMODEL_CPU_WORKERS", "2"), ("GPTQMODEL_DISABLE_PACK_EXT", "1")),
    ),
    "autogptq": EngineSpec(
        "auto-gptq",
        "auto_gptq",
        "run `inferdiff worker autogptq`",
        _offers("weights beam_search batches state"),
        script="inferdiff.engines.packed.script",
        adapter="inferdiff.engines.packed.autogptq:AutoGptqEngine",
        dtypes=("float32", "float16"),
        packed=True,
    ),
    "exllama": EngineSpec(
        "exllama",
        "inferdiff.engines.exllama.source",
        "clone https://github.com/turboderp/exllama, and set INFERDIFF_EXLLAMA to that folder",
        _offers("weights chunked_prefill prefix_reuse state"),
        adapter="inferdiff.engines.exllama.engine:ExllamaEngine",
        dtypes=("float16",),
        packed=True,
    ),
    "ctransformers": EngineSpec(
        "ctransformers",
        "ctransformers",
        "pip install ctransformers",
        _offers("tokenizer"),
        script="inferdiff.engines.ctransformers.script",
        tokenizer="inferdiff.engines.ctransformers.tokenizer:LegacyTokenizer",
    ),
    "server": EngineSpec(
        "The server",
        "urllib3",
        "pip install urllib3",
        _offers("weights serving conversation prefix_reuse"),
        script="inferdiff.engines.server.script",
        adapter="inferdiff.engines.server.engine:ServerEngine",
    ),
}
