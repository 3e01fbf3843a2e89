"""The real llama.cpp, against transformers."""

import json

import gguf
import pytest
import transformers

import converted
from helpers import result_of, results_of, verdicts
from inferdiff.models.gguf.file import GgufFile

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("llama_python"), pytest.mark.usefixtures("briefly")]
PROMPTS = "prompts_match_the_reference"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("model", "dtype"),
    [("llama", "float32"), ("llama", "bfloat16"), ("qwen2", "float16"), ("qwen3", "float32"), ("gpt2", "float32")],
)
def test_a_healthy_conversion_passes(model, dtype):
    results = results_of(f"tiny:{model}", engines=["llamacpp"], dtype=dtype)
    refused = {check for check, result in results.items() if result.verdict != "pass"}
    assert refused == {"cache_equals_no_cache[q8_0]", "cache_equals_no_cache[q4_0]"}
    assert "multiple of 32" in results["cache_equals_no_cache[q8_0]"].reason
    assert results["decoding_equals_eager[flash]"].paths == ["f16 cache, flash attention"]


@pytest.mark.parametrize("rope", [LLAMA_3, {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}])
@pytest.mark.parametrize("alone", [False, True])
def test_scaled_rope_survives_conversion_both_ways(rope, alone, tiny_folder, tmp_path):
    file = converted.gguf_of(original := tiny_folder(rope_parameters=rope), tmp_path / "model.gguf")
    assert result_of(file, PROMPTS, reference=None if alone else str(original)).verdict == "pass"


def test_a_quantized_cache(tiny_folder):
    result = result_of(tiny_folder(head_dim=32), "[q8_0]", engines=["llamacpp"])
    assert (result.verdict, result.paths) == ("pass", ["q8_0 cache, flash attention"])


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M"])
def test_quantization_loss_is_no_fault_of_the_runtime(kind, quantize, tiny_folder, tmp_path):
    small = quantize(converted.gguf_of(original := tiny_folder(**WIDE), tmp_path / "whole.gguf"), kind)
    for reference in (str(original), None):
        result = result_of(small, PROMPTS, reference=reference, dtype=None)
        assert (result.verdict, result.dtype) == ("pass", kind.lower()), result.reason


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_wrong_tensor(dtype, tiny_folder, tmp_path):
    wrong = ("blk.2.ffn_down.weight", lambda values: values[::-1])
    file = converted.gguf_of(original := tiny_folder(), tmp_path / "model.gguf", dtype, tensor=wrong)
    results = results_of(file, "metadata", PROMPTS, reference=str(original), dtype=dtype)
    assert verdicts(results) == {"metadata_match_the_original": "pass", PROMPTS: "diverged"}


@pytest.mark.parametrize(
    ("key", "value", "said", "in_the_logits"),
    [
        ("llama.rope.freq_base", 5000.0, "RoPE base is 5000", True),
        ("llama.attention.layer_norm_rms_epsilon", 1e-5, "norm epsilon is 1e-05", True),
        ("llama.context_length", 512, "context length is 512", False),
        ("tokenizer.ggml.eos_token_id", 7, "EOS id is 7", False),
    ],
)
def test_wrong_metadata_is_named(key, value, said, in_the_logits, tiny_folder, tmp_path):
    file = converted.gguf_of(original := tiny_folder(), tmp_path / "model.gguf", metadata={key: value})
    metadata, prompts = results_of(file, "metadata", PROMPTS, reference=str(original)).values()
    assert (metadata.verdict, said in metadata.reason, key in metadata.reason) == ("diverged", True, True)
    assert prompts.verdict == ("diverged" if in_the_logits else "pass")


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (
            "micro_batches_equal_whole",
            "options['rope_freq_scale'] = 0.99 if options['n_ubatch'] < options['n_batch'] else 0",
        ),
        ("decoding_equals_eager[flash]", "options['rope_freq_scale'] = 0.99 if options['flash_attn'] else 0"),
        ("cache_equals_no_cache[float16]", "options['rope_freq_scale'] = 0.99 if options['type_k'] else 0"),
    ],
)
def test_a_fault_on_one_path(check, fault, python_with, llama_python):
    code = f"""
import llama_cpp
load = llama_cpp.Llama.__init__
def faulty(self, path, **options):
    {fault}
    load(self, path, **options)
llama_cpp.Llama.__init__ = faulty
"""
    results = results_of("tiny:llama", check, PROMPTS, engines=["llamacpp"], python=python_with(code, llama_python))
    assert verdicts(results) == {PROMPTS: "pass", check: "diverged"}


def test_a_stale_prefix(python_with, llama_python):
    code = """
import llama_cpp
evaluate = llama_cpp.Llama.eval
def faulty(self, tokens):
    if self.n_tokens < llama_cpp.llama_memory_seq_pos_max(self._ctx.memory, 0):
        self.n_tokens, tokens = self.n_tokens + 1, tokens[1:]  # keeps one token too many of the prompt before
    evaluate(self, tokens)
llama_cpp.Llama.eval = faulty
"""
    faulty = python_with(code, llama_python)
    results = results_of("tiny:llama", "reused", PROMPTS, engines=["llamacpp"], python=faulty)
    assert verdicts(results) == {PROMPTS: "pass", "reused_prefix_equals_fresh": "diverged"}


@pytest.mark.parametrize(("ignored", "check"), [("flash_attn", "prefill_equals_eager"), ("n_ubatch", "micro_batches")])
def test_a_setting_that_is_ignored_is_not_run(ignored, check, python_with, llama_python):
    code = f"""
import llama_cpp
load = llama_cpp.Llama.__init__
llama_cpp.Llama.__init__ = lambda self, path, {ignored}, **options: load(self, path, **options)
"""
    result = result_of("tiny:llama", check, engines=["llamacpp"], python=python_with(code, llama_python))
    assert (result.verdict, "ignored" in result.reason) == ("not-run", True)


def test_any_architecture_that_llama_cpp_has_is_converted():
    known, unknown = (result_of(f"tiny:{each}", PROMPTS, engines=["llamacpp"]) for each in ("mamba", "opt"))
    assert (known.verdict, unknown.verdict) == ("pass", "not-run")
    assert "does not know the architecture" in unknown.reason


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="a fault beside one release")
def test_live_fault_llama_cpps_converter_loses_the_rope_base(tiny_folder, tmp_path):
    original = converted.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "original")
    small = tiny_folder(vocab_size=49152, rope_parameters={"rope_type": "default", "rope_theta": 1e5})
    for name in ("config.json", "model.safetensors"):
        (original / name).write_bytes((small / name).read_bytes())
    theirs = converted.by_llama_cpp(original, tmp_path / "theirs.gguf", "--outtype", "f32")
    metadata, prompts = results_of(theirs, "metadata", PROMPTS, reference=str(original)).values()
    assert "RoPE base is not set, which means 10000" in metadata.reason
    assert "The fault is in the converted files" in metadata.hint
    assert (prompts.verdict, prompts.engine, "RoPE base" in prompts.hint) == ("diverged", "llamacpp", True)

    ours = converted.gguf_of(original, tmp_path / "ours.gguf")
    assert set(verdicts(results_of(ours, "metadata", PROMPTS, reference=str(original))).values()) == {"pass"}
    # Apart from that, the two conversions hold the same tensors.
    files = GgufFile(ours), GgufFile(theirs)
    assert files[0].tensors.keys() == files[1].tensors.keys()
    assert all((files[0].values(name) == files[1].values(name)).all() for name in files[0].tensors)


def test_the_quick_reader_reads_what_the_library_reads(tiny_folder, tmp_path):
    path = converted.gguf_of(tiny_folder(), tmp_path / "model.gguf", "bfloat16")
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    contents = {key: field.contents() for key, field in theirs.fields.items()}
    assert json.dumps(ours.metadata) == json.dumps({k: v for k, v in contents.items() if not isinstance(v, list)})
    assert [tensor.data_offset for tensor in ours.tensors.values()] == [tensor.data_offset for tensor in theirs.tensors]
