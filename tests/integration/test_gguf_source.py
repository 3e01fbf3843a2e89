"""A GGUF file as the reference's weights, with nothing of its original but the config."""

import json
import shutil
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

import architectures
import converted
from helpers import results_of, session_of, verdicts
from inferdiff.cli import main
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.results import read_results
from inferdiff.models.file_ranges import FileRange
from inferdiff.models.files import ModelFiles
from inferdiff.models.gguf import dequantize, names, rearrangements
from inferdiff.models.gguf.layouts import LAYOUTS, Layout
from inferdiff.models.gguf.restore import open_gguf
from inferdiff.models.gguf.tensor import StoredTensor
from inferdiff.reference.assembly import fill, skeleton_in

pytestmark = pytest.mark.slow

RUNTIME, METADATA = "runtime_equals_dequantized", "metadata_match_the_original"
WEIGHTS = "weights_lose_only_their_bits"
GATE_AND_UP = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a model's checkpoint and its float32 file, which are made once."""
    root = tmp_path_factory.mktemp("made")

    def make(model_type):
        folder = root / model_type
        if not folder.exists():
            architectures.convert(architectures.write_model(model_type, folder))
        return folder, folder.with_suffix(".gguf")

    return make


@pytest.fixture
def shipped(made, quantize, tmp_path):
    """Gives a folder with only config.json, which has these changes, and a quantized file."""

    def ship(model_type, kind="Q8_0", /, **changes):
        folder, whole = made(model_type)
        (bare := tmp_path / "config").mkdir()
        (bare / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
        return bare, quantize(whole, kind)

    return ship


def judged(original, file, *checks, **options):
    return results_of(file, *checks, reference=original and str(original), dtype=None, diagnose=0, **options)


# The layouts


@pytest.mark.parametrize("model_type", architectures.MODEL_TYPES)
def test_each_known_layout_comes_back_from_the_converter_unchanged(model_type, made):
    assert architectures.changed_by_a_round_trip(*made(model_type)) == []


def test_a_round_trip_shows_a_rearrangement_that_is_missing(made, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "qwen3_5_text", Layout("qwen35", (rearrangements.norms_plus_one,)))
    assert "model.layers.0.linear_attn.out_proj.weight" in architectures.changed_by_a_round_trip(*made("qwen3_5_text"))


@pytest.mark.parametrize(
    ("model_type", "flag", "tensor"),
    [("llama", "--fuse-qkv", "attn_qkv"), ("qwen3_5_moe_text", "--fuse-gate-up-exps", "ffn_gate_up_exps")],
)
def test_tensors_that_the_converter_has_joined_come_apart(model_type, flag, tensor, tmp_path):
    folder = architectures.write_model(model_type, tmp_path / "model")
    file = architectures.convert(folder, flag)
    assert f"blk.0.{tensor}.weight" in open_gguf(file).tensors
    assert architectures.changed_by_a_round_trip(folder, file) == []


def test_the_originals_values_show_a_layout_that_is_not_known(made, quantize, monkeypatch):
    folder, whole = made("qwen3_5_text")
    file = open_gguf(quantize(whole))
    known = file.weights(folder, "float32")
    monkeypatch.delitem(LAYOUTS, "qwen3_5_text")
    matched = file.weights(folder, "float32")
    assert matched.places.keys() == known.places.keys()
    assert all(matched.read(name).equal(known.read(name)) for name in known.names)


# Verdicts


@pytest.mark.parametrize(
    ("model_type", "kind", "published_as"),
    [
        ("qwen3_5", "Q4_0", None),
        ("gemma3", "F16", None),
        ("gpt_oss", "MXFP4_MOE", {"quant_method": "mxfp4"}),
        ("deepseek_v3", "Q8_0", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ],
)
def test_a_config_is_enough_for_a_verdict_on_the_runtime(model_type, kind, published_as, shipped):
    bare, file = shipped(model_type, kind, **{"quantization_config": published_as} if published_as else {})
    of_runtime, of_weights = ("chunked", "tensors_match") if kind == "F16" else (RUNTIME, WEIGHTS)
    results = judged(bare, file, METADATA, of_runtime, of_weights)
    [needs_weights] = (result for check, result in results.items() if of_weights in check)
    assert {result.verdict for result in results.values() if result is not needs_weights} == {"pass"}
    assert needs_weights.verdict == "not-run"
    assert needs_weights.reason.startswith("this needs the original's weights")


def test_a_vocabulary_that_the_file_has_trimmed_needs_no_tokenizer(shipped):
    results = judged(*shipped("gemma3_text", vocab_size=192), METADATA, RUNTIME)
    assert verdicts(results) == {METADATA: "pass", RUNTIME: "pass"}


def test_a_file_that_tells_its_config_needs_nothing_else(shipped):
    _, file = shipped("qwen3_moe")
    assert verdicts(judged(None, file, RUNTIME, memory=400_000)) == {RUNTIME: "pass"}


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "gemma3_text", "qwen3_5_moe_text", "lfm2"])
def test_the_config_from_the_metadata_gives_the_originals_logits(model_type, made):
    folder, file = made(model_type)

    def logits(original):
        source = open_gguf(file).weights(original, "float32")
        model = fill(skeleton_in(source, "float32"), source, "cpu")
        return model(torch.arange(5, 25)[None]).logits

    torch.testing.assert_close(logits(None), logits(folder), atol=1e-4, rtol=0)


def test_another_file_says_how_to_name_its_config(made):
    with pytest.raises(NotRun, match=r"folder with config\.json is enough: `inferdiff compare ORIGINAL FILE`"):
        open_gguf(made("gpt_oss")[1]).weights(None, "float32")


def test_a_setting_that_no_field_stands_for_is_not_ignored(tiny_folder, tmp_path):
    file = converted.gguf_of(tiny_folder(), tmp_path / "model.gguf", metadata={"llama.embedding_scale": 2})
    with pytest.raises(NotRun, match=r"llama\.embedding_scale"):
        open_gguf(file).weights(None, "float32")


def test_the_runtime_of_a_quantized_file_fetches_no_weights(made, shipped):
    _, file = shipped("olmo2")
    with mock.patch.object(ModelFiles, "fetch_weights") as fetch_weights:
        assert verdicts(judged(made("olmo2")[0], file, RUNTIME)) == {RUNTIME: "pass"}
    fetch_weights.assert_not_called()


def test_a_launch_command_takes_the_served_files_weights(shipped, llama_python, tmp_path):
    bare, file = shipped("gpt_oss")
    command = [str(Path(llama_python).with_name("llama-server")), "-m", str(file), "-t", "1", "-c", "512"]
    options = ["--against", "model", "--check", "prompts_match", "--diagnose", "0", "--out", str(tmp_path / "out")]
    code = main(["check", str(bare), *options, "--", *command])
    [result] = read_results(tmp_path / "out")[0]
    assert (code, result.verdict, result.dtype) == (0, "pass", "q8_0"), result.reason


# What is not proven


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e3}}, "RoPE base 5000 against 10000"),
        ({"num_experts_per_tok": 3}, "num_experts_per_tok 3 against 2 (qwen3moe.expert_used_count)"),
    ],
)
def test_a_config_that_contradicts_the_file_is_not_laid_to_the_engine(changes, named, shipped):
    results = judged(*shipped("qwen3_moe", **changes), METADATA, RUNTIME)
    assert verdicts(results) == {METADATA: "diverged", RUNTIME: "not-run"}
    assert "contradicts the metadata" in results[RUNTIME].reason
    assert named in results[RUNTIME].reason


def test_a_finding_says_what_no_weights_have_confirmed(made, shipped):
    bare, file = shipped("qwen3_moe", hidden_act="relu")
    on_trust = judged(bare, file, RUNTIME)[RUNTIME]
    assert on_trust.verdict == "diverged"
    assert "`inferdiff compare ORIGINAL FILE` with the original's weights" in on_trust.details["caveat"]
    original, _ = made("qwen3_moe")
    assert "caveat" not in judged(original, file, RUNTIME)[RUNTIME].details
    with mock.patch.object(ModelFiles, "shortage_of_disk", return_value="The disk is full."):
        assert "caveat" in judged(original, file, RUNTIME)[RUNTIME].details


def test_a_wrong_mapping_gives_no_verdict(shipped, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "gpt_oss", Layout("gpt-oss", (rearrangements.gate_and_up_in_turns,)))
    bare, file = shipped("gpt_oss")
    summary = session_of(file, RUNTIME, reference=str(bare), dtype=None).summary
    [result] = summary.results
    assert (summary.exit_code, result.verdict) == (2, "not-run")
    assert "where the model needs (8, 64, 256) for model.layers.0.mlp.experts.gate_up_proj" in result.reason


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attention_bias": True}, "the file has no tensor for model.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 3}, "the model has no parameter for blk.3."),
        ({"moe_intermediate_size": 64}, "blk.0.ffn_gate_exps.weight has the shape"),
        ({"model_type": "olmoe"}, "whose GGUF architecture is olmoe, but that of .* is qwen3moe"),
        ({"model_type": "apertus"}, "apertus is arranged from the original's weights"),
    ],
)
def test_a_config_that_the_tensors_do_not_fit_is_refused(changes, reason, shipped):
    bare, file = shipped("qwen3_moe", **changes)
    with pytest.raises(NotRun, match=reason):
        open_gguf(file).weights(bare, "float32")


def test_a_tensor_does_not_serve_for_two_parameters(made, monkeypatch):
    folder, file = made("qwen3")
    source = open_gguf(file)
    without_keys = {name: tensor for name, tensor in source.tensors.items() if "attn_k_norm" not in name}
    monkeypatch.setattr(source, "tensors", without_keys)
    monkeypatch.setitem(names._OWN_NAMES, "k_norm.weight", ["attn_q_norm.weight"])
    with pytest.raises(NotRun, match=r"attn_q_norm\.weight has 16 weights, where the model needs 32"):
        source.weights(architectures.without_weights(folder), "float32")


# Reading


def split(file, count):
    """The paths of the file's parts, which have about equally many tensors."""
    reader = gguf.GGUFReader(file)
    most = -(-len(reader.tensors) // count)
    writer = gguf.GGUFWriter(file.with_name("split.gguf"), open_gguf(file).architecture, split_max_tensors=most)
    for key, field in reader.fields.items():
        if key.startswith(f"{writer.arch}."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(file.parent.glob("split-*.gguf"))


def test_an_expert_and_some_tokens_are_read_alone_from_a_split_file(shipped):
    _, file = shipped("qwen3_moe", "Q4_0")
    whole = open_gguf(file).weights(None, "float32")
    parts = split(file, 3)
    source = open_gguf(parts[0]).weights(None, "float32")
    assert all(source.read(name).equal(whole.read(name)) for name in whole.names)
    for name, rows, share in ((GATE_AND_UP, slice(5, 6), 1 / 8), ("lm_head.weight", slice(96, None), 1 / 4)):
        with mock.patch.object(FileRange, "read_into", autospec=True, side_effect=FileRange.read_into) as read_into:
            values = source.read(name, rows)
        assert sum(call.args[0].size for call in read_into.call_args_list) == share * source.stored_bytes(name)
        assert values.equal(whole.read(name)[rows])
    if (maps := Path("/proc/self/maps")).exists():
        assert not any(str(part) in maps.read_text() for part in parts)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda parts: parts[1].unlink(), r"00002-of-00003\.gguf is missing"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-100]), r"00003-of-00003\.gguf is cut off"),
        (lambda parts: shutil.copyfile(parts[1], parts[2]), "a copy of another part"),
    ],
    ids=["missing", "cut off", "copied"],
)
def test_a_spoiled_part_is_refused_from_the_headers(spoil, message, shipped):
    parts = split(shipped("qwen3_moe")[1], 3)
    spoil(parts)
    with pytest.raises(UsageError, match=message):
        open_gguf(parts[0])


@pytest.mark.parametrize("kind", [*dequantize.GGML_BLOCK, gguf.GGMLQuantizationType.Q5_0])
def test_every_dequantizer_gives_the_values_of_the_gguf_package(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(dequantize, "_AT_ONCE_ON_A_CPU", 768)
    kind = gguf.GGMLQuantizationType(kind)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(0).integers(0, 256, (8, 256 // block_size * block_bytes), np.uint8)
    stored.tofile(path := tmp_path / "bytes")
    with np.errstate(all="ignore"):
        values = dequantize.read_rows(StoredTensor("any", kind, (8, 256), path, 0, stored.size), slice(1, 8))
        np.testing.assert_array_equal(values.numpy(), gguf.dequantize(stored, kind)[1:])
