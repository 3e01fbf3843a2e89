"""Tiny models of many architectures, converted and quantized by llama.cpp's own tools."""

import json
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import converted
from architectures import LIKE_PUBLISHED, ONE_GROUP, SLIDING, TIED
from helpers import results_of, session_of, verdicts
from inferdiff.engines.llamacpp.converter import SCRIPT, Converter
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.gguf.layouts import LAYOUTS

pytestmark = pytest.mark.slow

CHECKS = ("metadata_match", "runtime_equals", "weights_lose")
RUNTIME, WEIGHTS = "runtime_equals_dequantized", "weights_lose_only_their_bits"
HEALTHY = """
phi3 olmo olmo2 qwen2_moe mixtral granitemoe gpt_oss gpt_neox bloom starcoder2 stablelm mamba2 glm4 nemotron
ernie4_5_moe gemma gemma2 cohere phi olmoe mamba jamba deepseek_v3 qwen3_moe smollm3 qwen3_5_text gemma4_text
""".split()  # noqa: SIM905 (a list would take a line for each)


@pytest.fixture(scope="module")
def converter(llama_python):
    return Converter(Path(llama_python).with_name(SCRIPT))


@pytest.fixture
def shipped(converter, quantize):
    def convert(folder, kind="Q4_0"):
        with mock.patch(f"{Converter.__module__}.run", converted.run_in_this_process):
            converter.convert(folder, whole := folder.with_suffix(".gguf"), "float32")
        return quantize(whole, kind)

    return convert


def judged(folder, file, *checks):
    return results_of(file, *checks or CHECKS, reference=str(folder), dtype=None, diagnose=0)


def assert_right(results):
    assert len(results) == 3
    assert {check: result.reason for check, result in results.items() if result.verdict != "pass"} == {}


@pytest.mark.parametrize("model_type", HEALTHY)
def test_an_honest_file_has_a_right_runtime_and_right_weights(model_type, tiny_folder, shipped):
    folder = tiny_folder(model_type, **LIKE_PUBLISHED.get(model_type, {}))
    assert_right(judged(folder, shipped(folder)))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "smollm3", "exaone4", "bamba"])
def test_a_setting_that_llama_cpp_has_built_in_is_a_finding(model_type, tiny_folder, shipped):
    """docs/reference/faults.md has each cause."""
    folder = tiny_folder(model_type)
    found = verdicts(judged(folder, shipped(folder)))
    assert (found[RUNTIME], found[WEIGHTS]) == ("diverged", "pass")


def test_an_output_layer_that_the_converter_drops_is_laid_to_the_file(tiny_folder, shipped):
    folder = tiny_folder("gemma2", tie_word_embeddings=False)
    results = judged(folder, shipped(folder, "Q8_0"), RUNTIME, WEIGHTS)
    assert verdicts(results) == {RUNTIME: "pass", WEIGHTS: "diverged"}
    assert results[WEIGHTS].reason.startswith("output.weight (the file has none")


def _in_place(file, name, change):
    [tensor] = (each for each in gguf.GGUFReader(file, "r+").tensors if each.name == name)
    tensor.data[...] = change(np.array(tensor.data))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("blk.1.ffn_up_exps.weight", lambda blocks: blocks[[0, 1, 3, 2, 4, 5, 6, 7]]),
        ("blk.0.attn_q.weight", lambda blocks: blocks[::-1]),
        ("blk.2.attn_norm.weight", lambda values: values + 1),
    ],
    ids=["two experts swapped", "rows reversed", "one added to a norm"],
)
def test_a_fault_in_one_layer_is_laid_to_the_file(name, change, tiny_folder, shipped):
    file = shipped(folder := tiny_folder("mixtral"))
    _in_place(file, name, change)
    result = judged(folder, file, WEIGHTS)[WEIGHTS]
    assert (result.verdict, result.kind) == ("diverged", "packing")
    assert result.diagnosis["tensor"] in (name, name.replace("up", "gate"))  # transformers joins the two


def test_a_wrong_arrangement_in_every_layer_is_laid_to_the_file(tiny_folder, shipped):
    file = shipped(folder := tiny_folder("olmo2"))
    for layer in range(4):
        _in_place(file, f"blk.{layer}.attn_v.weight", lambda blocks: blocks[::-1])
    assert verdicts(judged(folder, file, RUNTIME, WEIGHTS)) == {RUNTIME: "pass", WEIGHTS: "diverged"}


def test_a_file_of_other_weights_and_of_an_unknown_layout_gets_no_verdict(tiny_folder, shipped, monkeypatch):
    monkeypatch.delitem(LAYOUTS, "olmo2")
    file = shipped(tiny_folder("olmo2", "other", seed=1))
    summary = session_of(file, suites=["quantization"], reference=str(tiny_folder("olmo2")), dtype=None).summary
    assert (summary.exit_code, summary.counts["pass"]) == (2, 1)  # the loss alone says nothing
    assert "made from other weights" in summary.results[0].reason


def test_layers_that_predict_further_tokens_are_no_difference(tiny_folder, shipped):
    folder = tiny_folder("glm4_moe", attention_bias=True, num_hidden_layers=5, **ONE_GROUP)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    shapes = {"eh_proj": (64, 128), "embed_tokens": (128, 64), "shared_head.head": (128, 64)}
    shapes |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (64,))
    tensors |= {f"model.layers.4.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config |= {"num_hidden_layers": 4, "num_nextn_predict_layers": 1, "num_mtp_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    file = shipped(folder)
    assert GgufFile(file).setting("block_count") == 5
    assert_right(judged(folder, file))


def test_a_vocabulary_without_its_padding_is_no_difference(tiny_folder, shipped, tmp_path):
    folder = tiny_folder("gemma3_text", vocab_size=832, **SLIDING, **TIED)
    for file in converted.sentencepiece_model(tmp_path / "words").glob("tokenizer*"):
        file.replace(folder / file.name)
    whole = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(whole | {"vocab_size": 800}))  # as if it stated no size
    file = shipped(folder)
    (folder / "config.json").write_text(json.dumps(whole))
    assert GgufFile(file).values("token_embd.weight").shape == (800, 64)
    assert_right(judged(folder, file))
    [loss] = results_of(file, "loss_on_text", reference=str(folder), dtype=None, windows=8).values()
    assert loss.verdict == "pass", loss.reason


def test_a_file_is_named_as_its_maker_named_it(tiny_folder, shipped):
    file = GgufFile(shipped(tiny_folder("olmo2"), "Q4_K_M"))
    assert file.tensors["blk.0.attn_q.weight"].tensor_type.name == "Q5_0"  # its rows are too short for Q4_K
    assert file.dtype == "q4_k_m"


@pytest.mark.parametrize(("dtype", "fits"), [("q4_k_m", True), ("q4_k", True), ("q5_0", True), ("q8_0", False)])
def test_a_known_issue_names_a_file_as_its_maker_did_or_by_its_tensors(dtype, fits, tiny_folder, shipped, tmp_path):
    file = shipped(folder := tiny_folder("exaone4"), "Q4_K_M")
    issue = {"id": "ours", "engine": "llamacpp", "versions": "*", "cause": "It is built in.", "checks": RUNTIME}
    lines = (f'{key} = "{value}"' for key, value in (issue | {"dtypes": dtype}).items())
    (issues := tmp_path / "known.toml").write_text("\n".join(["format = 1", "[[issue]]", *lines]))
    options = {"known_issues": [issues], "accept": ["ours"], "dtype": None, "diagnose": 0}
    result = results_of(file, RUNTIME, reference=str(folder), **options)[RUNTIME]
    assert (result.verdict, result.accepted) == ("diverged", fits)


def test_a_mixture_of_experts_is_quantized_by_name_and_decodes_on_its_own_routes(llama_python):
    results = results_of("tiny:qwen2_moe::q8_0", RUNTIME, "cache_equals_no_cache[float32", "chunked", dtype=None)
    assert set(verdicts(results).values()) == {"pass"}
    assert all("routing" in result.multiples for result in results.values())
