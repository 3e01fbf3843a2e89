"""The real llama.cpp, against transformers."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gguf
import pytest
import transformers

import converted
from faults.other_engines import KEEPS_A_TOKEN_TOO_MANY
from helpers import result_of, results_of, verdicts
from inferdiff.core.errors import UsageError
from inferdiff.engines.llamacpp.converter import SCRIPT, Converter
from inferdiff.engines.registry import RECIPES
from inferdiff.models.gguf.file import GgufFile
from inferdiff.worker import environments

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
    faulty = python_with(KEEPS_A_TOKEN_TOO_MANY, llama_python)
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


def test_the_oldest_converter_and_bindings_still_work(tiny_folder, tmp_path):
    """That converter reads the RoPE base only from a config of transformers 4. The user's files stay as they are."""
    oldest = converted.oldest_llama_cpp()
    original = tiny_folder("olmo2", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    before = {file.name: file.read_bytes() for file in original.iterdir()}
    Converter(oldest.with_name(SCRIPT)).convert(original, file := tmp_path / "model.gguf", "float32")
    assert {file.name: file.read_bytes() for file in original.iterdir()} == before
    checks = "metadata", PROMPTS, "reused", "prefill_equals_eager"
    results = results_of(file, *checks, reference=str(original), python=str(oldest))
    assert list(verdicts(results).values()) == ["pass"] * 4


def test_a_build_with_blas_is_held_to_unrounded_activations(quantize, tiny_folder, tmp_path):
    small = quantize(converted.gguf_of(original := tiny_folder(), tmp_path / "whole.gguf"), "Q8_0")
    for python, has_blas in ((converted.oldest_llama_cpp(), True), (converted.worker("llamacpp"), False)):
        result = result_of(small, "runtime_equals", reference=str(original), dtype=None, python=str(python))
        assert (result.verdict, any("BLAS" in path for path in result.paths)) == ("pass", has_blas)


def test_a_tokenizer_that_the_converter_refuses_is_written_by_inferdiff(llama_python, tiny_folder, tmp_path):
    original = tiny_folder("bpe")
    with mock.patch(f"{Converter.__module__}.run", wraps=converted.run_in_this_process) as run:
        Converter(Path(llama_python).with_name(SCRIPT)).convert(original, file := tmp_path / "model.gguf", "bfloat16")
    assert run.call_count == 2
    results = results_of(file, "metadata", PROMPTS, "ids_match[text]", reference=str(original), dtype=None)
    assert list(verdicts(results).values()) == ["pass"] * 3


def test_the_build_names_a_compiler_that_is_missing(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match="no-such-compiler is not on the PATH"):
        environments.set_up("without-a-compiler", replace(RECIPES["llamacpp"], borrows=("pip",)))


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="a fault beside one release")
def test_live_fault_an_old_converter_loses_the_rope_base(tiny_folder, tmp_path):
    oldest = converted.oldest_llama_cpp()
    original = converted.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "original")
    small = tiny_folder(vocab_size=49152, rope_parameters={"rope_type": "default", "rope_theta": 1e5})
    for name in ("config.json", "model.safetensors"):
        (original / name).write_bytes((small / name).read_bytes())
    theirs = converted.by_llama_cpp(original, tmp_path / "theirs.gguf", "--outtype", "f32", python=oldest)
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
