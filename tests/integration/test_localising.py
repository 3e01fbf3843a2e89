"""A finding names the token, the module or the tensor at which it starts, and names none where none is to blame."""

import math
import re

import numpy as np
import pytest
import torch
import transformers

import converted
import faults
from faults.planting import after, before
from helpers import result_of, results_of

PROMPTS = "prompts_match_the_reference"
AMPLE = 120
# benchmarks/localisation.py also takes those that need a long context.
IN_ONE_MODULE = [
    fault for fault in faults.CATALOGUE.values() if fault.module and not fault.shared and "long_" not in fault.checks[0]
]


@pytest.fixture(autouse=True)
def _only_localise(monkeypatch):
    """That is quicker, and the whole case is harder to follow than a shrunk one."""
    monkeypatch.setattr("inferdiff.diagnose.needs.Needs.sentence", lambda *_: None)
    monkeypatch.setattr("inferdiff.diagnose.shrinking.Shrinker.run", lambda _: None)


@pytest.mark.parametrize("fault", IN_ONE_MODULE, ids=lambda fault: fault.name)
def test_a_fault_in_one_module_is_named(fault):
    *_, result = faults.run(fault, fault.checks[0], diagnose=AMPLE)
    assert result.diagnosis.get("module") == fault.module, result.notes


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="these are faults of one release")
@pytest.mark.parametrize(
    ("model", "check", "module"),
    [
        ("mamba", "chunked_prefill", "backbone.layers.0.mixer"),
        ("recurrent_gemma", "beam_scores", "model.layers.0.temporal_block"),
    ],
)
def test_a_live_fault_is_named(model, check, module):
    assert result_of(f"tiny:{model}", check, diagnose=AMPLE).diagnosis["module"] == module


@pytest.mark.parametrize(
    ("fault", "module"),
    [
        (faults.rollback_spoils_the_cache, "model.layers.0.self_attn"),
        (faults.positions_count_the_padding, "transformer.wpe"),
        (faults.encoder_output_is_tiled_across_beams, "decoder.block.0.layer.1.EncDecAttention"),
        (faults.length_penalty_counts_the_prompt, None),
        (faults.best_continuation_is_dropped, None),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_fault_outside_the_modules_names_the_first_that_it_reaches(fault, module):
    [result] = faults.run(fault, fault.checks[0], diagnose=AMPLE)
    assert result.diagnosis.get("module") == module
    assert result.diagnosis["output"]


def test_a_difference_that_goes_nowhere_is_not_named():
    """Shifting all positions changes the rotary module's output, but no attention score."""

    def plant(engine):
        faults.in_inputs(lambda call: call.update(position_ids=call["position_ids"] + 1))(engine)
        after("model.layers.2.mlp")(lambda module, arguments, output: output * 1.01)(engine)

    diagnosis = result_of("tiny:llama", PROMPTS, plant=plant, diagnose=AMPLE).diagnosis
    assert diagnosis["module"] == "model.layers.2.mlp"
    layers = {each["module"]: each["multiple"] for each in diagnosis["by_layer"]}
    assert [name for name in layers if re.fullmatch(r"model.layers.\d", name)] == [
        f"model.layers.{n}" for n in range(4)
    ]
    assert next(name for name, multiple in layers.items() if multiple > diagnosis["limit"]) == "model.layers.2.mlp"


def test_the_first_wrong_token_and_both_sides_choices():
    def plant(engine):
        fed = []
        faults.in_inputs(lambda call: fed.append(call["cache"].get_seq_length() if call.get("cache") else 0))(engine)
        # From the third pass of a call on: the first is the only one with an empty cache.
        after("lm_head")(lambda module, arguments, logits: -logits if all(fed[-2:]) else logits)(engine)

    result = result_of("tiny:llama", PROMPTS, plant=plant, diagnose=AMPLE)
    diagnosis = result.diagnosis
    assert diagnosis["position"] == 2
    assert [multiple > diagnosis["limit"] for multiple in diagnosis["by_position"][:3]] == [False, False, True]
    output, expected = diagnosis["output"], diagnosis["expected"]
    assert "".join(token["text"] for token in output) == result.details["output"]
    assert "".join(token["text"] for token in expected) == result.details["expected"]
    assert output[2]["text"] != expected[2]["text"]
    for token in output + expected:
        texts, scores = zip(*token["top"], strict=True)
        assert (len(texts), texts[0], list(scores)) == (5, token["text"], sorted(scores, reverse=True))
        assert sum(map(math.exp, scores)) <= 1


def test_an_overflow_is_named_though_the_reference_shares_it(tiny_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder := tiny_folder())
    model.model.layers[1].mlp.down_proj.weight.data *= 3e4
    model.save_pretrained(folder)
    result = result_of(folder, PROMPTS, dtype="float16", diagnose=AMPLE)
    assert (result.kind, result.diagnosis["module"]) == ("floor", "model.layers.1.mlp.down_proj")
    assert result.to_line()


def test_a_crash_names_the_module_that_raised():
    @before("model.layers.1.mlp")
    def breaks(module, arguments, call):
        torch.zeros(2).view(3)

    result = result_of("tiny:llama", PROMPTS, plant=breaks, diagnose=AMPLE)
    assert (result.verdict, result.diagnosis["module"]) == ("crashed", "model.layers.1.mlp")


def test_a_module_is_named_in_a_worker(python_with):
    code = """
from transformers.models.llama.modeling_llama import LlamaAttention
forward = LlamaAttention.forward
def faulty(self, *arguments, **keywords):
    output, *rest = forward(self, *arguments, **keywords)
    return output * (1.01 if self.layer_idx == 2 and self.config._attn_implementation == "sdpa" else 1), *rest
LlamaAttention.forward = faulty
"""
    result = result_of("tiny:llama", "beam_scores", python=python_with(code), diagnose=AMPLE)
    assert result.diagnosis["module"] == "model.layers.2.self_attn"


@pytest.mark.parametrize("storage", [None, "int8"])
def test_a_damaged_tensor_of_ctranslate2_is_named(storage, tiny_folder, tmp_path):
    name = "decoder/layer_2/ffn/linear_1/weight" + "_scale" * bool(storage)
    wrong = {name.replace("/", "__"): lambda values: values[::-1]}
    folder = converted.ctranslate2_of(original := tiny_folder(), tmp_path / "ct2", storage, **wrong)
    result = result_of(folder, PROMPTS, reference=str(original), diagnose=AMPLE)
    assert result.diagnosis["tensor"] == "decoder/layer_2/ffn/linear_1/weight"
    assert not [note for note in result.notes if "tensors are not" in note]


def test_a_wrong_field_is_named(tiny_folder, tmp_path):
    folder = converted.ctranslate2_of(original := tiny_folder(), tmp_path / "ct2", rotary_base=lambda base: base / 2)
    results = results_of(folder, "metadata", PROMPTS, reference=str(original), diagnose=AMPLE)
    assert [result.diagnosis["tensor"] for result in results.values()] == ["rotary_base"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_damaged_tensor_of_a_gguf_file_is_named(dtype, tiny_folder, tmp_path, llama_python):
    damage = ("blk.1.ffn_up.weight", lambda values: np.roll(values, 1, axis=0))
    file = converted.gguf_of(original := tiny_folder(), tmp_path / "model.gguf", dtype, tensor=damage)
    result = result_of(file, PROMPTS, reference=str(original), dtype=None, diagnose=AMPLE)
    assert result.diagnosis["tensor"] == "blk.1.ffn_up.weight"
    assert not [note for note in result.notes if "tensors are not" in note]


def test_a_changed_tensor_of_a_checkpoint_is_named_but_not_one_of_another_model(tiny_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(original := tiny_folder())
    model.model.layers[3].mlp.up_proj.weight.data[7] = 0
    model.save_pretrained(tmp_path / "changed")
    diagnosis = result_of(tmp_path / "changed", PROMPTS, reference=str(original), diagnose=AMPLE).diagnosis
    assert (diagnosis["module"], diagnosis["tensor"]) == (
        "model.layers.3.mlp.up_proj",
        "model.layers.3.mlp.up_proj.weight",
    )
    other = result_of(tiny_folder(name="other", seed=1), PROMPTS, reference=str(original), diagnose=AMPLE)
    assert "tensor" not in other.diagnosis
