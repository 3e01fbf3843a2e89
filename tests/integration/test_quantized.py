"""Checkpoints in FP8, compressed-tensors, MXFP4, bitsandbytes and torchao, written and run by their own libraries."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import converted
import inferdiff
from helpers import results_of, session_of, verdicts
from inferdiff.engines.quantized.engine import QuantizedEngine
from inferdiff.engines.registry import maker_of
from inferdiff.models.files import resolve
from inferdiff.models.schemes import parse_scheme
from records import ROOT, stored

RUNTIME, WEIGHTS = "runtime_equals_dequantized", "weights_lose_only_their_bits"
RIGHT = {RUNTIME: "pass", WEIGHTS: "pass"}
Q = "model.layers.1.self_attn.q_proj.weight"


def quantized(original, scheme):
    """A copy, as a user has one."""
    files = resolve(str(original), original)
    made = maker_of(parsed := parse_scheme(scheme)).quantize(files, parsed, "cpu", None).path
    return shutil.copytree(made, original.with_name(f"{original.name}-{scheme}"))


def edit(folder, change, **config):
    [file] = folder.glob("*.safetensors")
    change(tensors := load_file(file))
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def judged(original, folder, *checks):
    return results_of(folder, *checks or (RUNTIME, WEIGHTS), reference=str(original), dtype=None, diagnose=0)


def in_fp8(original, block):
    """With transformers' own operation: its loader would ask for a GPU."""
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    operation = Fp8Quantize(SimpleNamespace(quantization_config=settings))

    def change(tensors):
        tensors |= operation.convert({name: each for name, each in tensors.items() if name.endswith("proj.weight")})

    return edit(shutil.copytree(original, original.with_name("fp8")), change, quantization_config=settings.to_dict())


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "w8a8", "w4a16", "nvfp4", "mxfp4", "nf4", "bnb-int8"])
def test_an_honest_checkpoint_is_loss_and_no_bug(scheme):
    results = results_of(f"tiny:bpe::{scheme}", RUNTIME, WEIGHTS, "loss_on_text", "padded", dtype=None, windows=8)
    assert list(verdicts(results).values()) == ["pass"] * 4
    assert 0.8 < results[WEIGHTS].multiples["layer"] < 1.2
    assert (results["loss_on_text"].details["loss"]["figures"]["kl"]["value"] < 0.03) == ("8" in scheme)


@pytest.mark.slow
def test_torchao_is_written_read_and_run(tmp_path):
    """In GPTQModel's environment, which has it. In memory, such a model is not blamed, and has a loss."""
    code = """
import inferdiff, pytest, sys, torchao.quantization as ao, transformers
from inferdiff.cli import main
model, small = (transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]) for _ in range(2))
ao.quantize_(small, ao.Int8WeightOnlyConfig(version=2))
with pytest.raises(inferdiff.NotCompared, match="measure_loss"):
    inferdiff.assert_agree(model, small)
assert 0 < inferdiff.measure_loss(model, small, windows=1).kl.value < 0.01
checks = ["--check", "runtime_equals", "--check", "weights_lose"]
sys.exit(main(["check", sys.argv[1], "--quantize", "torchao-int8", *checks, "--out", sys.argv[2]]))
"""
    command = [converted.worker("gptqmodel"), "-c", code, resolve("tiny:bpe", tmp_path).folder, tmp_path / "out"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "src")}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert [each["verdict"] for each in stored(tmp_path / "out")] == ["pass"] * 2


@pytest.mark.parametrize("block", [(64, 64), None], ids=["blocks", "tensors"])
def test_fp8_says_that_a_cpu_runs_it_dequantized(block, tiny_folder):
    results = judged(original := tiny_folder("bpe"), in_fp8(original, block))
    assert verdicts(results) == RIGHT
    assert "no quantized kernel ran" in " ".join(results[RUNTIME].notes)


def test_the_experts_of_gpt_oss_are_read_from_mxfp4(tiny_folder):
    def pack(tensors):
        """With llama.cpp's quantizer, whose block has its scale and then the two halves in the two nibbles."""
        for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
            rows = tensors.pop(name).mT.contiguous().numpy()
            blocks = gguf.quantize(rows, gguf.GGMLQuantizationType.MXFP4).reshape(*rows.shape[:2], -1, 17)
            levels = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
            tensors[f"{name}_blocks"] = torch.tensor(levels[..., ::2] | levels[..., 1::2] << 4)
            tensors[f"{name}_scales"] = torch.tensor(blocks[..., 0])

    folder = shutil.copytree(original := tiny_folder("gpt_oss"), original.with_name("mxfp4"))
    edit(folder, pack, quantization_config={"quant_method": "mxfp4"})
    assert verdicts(judged(original, folder)) == RIGHT
    scales = "model.layers.2.mlp.experts.down_proj_scales"
    edit(folder, lambda tensors: tensors[scales][5].add_(1))
    assert judged(original, folder, WEIGHTS)[WEIGHTS].diagnosis["tensor"] == scales.removesuffix("_scales")


def _transposed(name):
    return lambda tensors: tensors.update({name: tensors[name].T})


def _twice(name):
    return lambda tensors: tensors.update({name: tensors[name].square()})


def _swapped(tensors):
    for one in [name for name in tensors if name.startswith("model.layers.2.") and ".experts.3." in name]:
        other = one.replace(".experts.3.", ".experts.6.")
        tensors[one], tensors[other] = tensors[other], tensors[one]


@pytest.mark.parametrize(
    ("model", "scheme", "fault", "blamed"),
    [
        ("bpe", None, _transposed(f"{Q}_scale_inv"), Q),
        ("bpe", "fp8-block", _transposed(f"{Q}_scale"), Q),
        ("bpe", "fp8", _twice(f"{Q}_scale"), Q),
        ("bpe", "w4a16", _twice(f"{Q}_scale"), Q),
        ("bpe", "nf4", _twice(f"{Q}.absmax"), Q),
        ("qwen3_moe", "w4a16", _swapped, "model.layers.2.mlp.experts."),
        ("mixtral", "fp8", _swapped, "model.layers.2.mlp.experts."),
    ],
)
def test_a_fault_in_the_file_is_a_bug_of_the_weights(model, scheme, fault, blamed, tiny_folder):
    original = edit(tiny_folder(model), lambda tensors: tensors[Q][: len(tensors[Q]) // 2].mul_(0.5))  # heads differ
    folder = quantized(original, scheme) if scheme else in_fp8(original, (64, 64))
    assert verdicts(judged(original, folder)) == RIGHT
    results = judged(original, edit(folder, fault))
    assert verdicts(results) == {RUNTIME: "pass", WEIGHTS: "diverged"}
    assert results[WEIGHTS].diagnosis["tensor"].startswith(blamed)


def test_a_runtime_that_applies_a_scale_twice_is_a_bug_of_the_runtime(monkeypatch):
    adopt = QuantizedEngine._adopt

    def faulty(engine, model, dtype):
        layer = model.get_submodule(Q.removesuffix(".weight"))
        layer.register_forward_hook(lambda _, x, y: y * layer.weight_scale.T)
        adopt(engine, model, dtype)

    monkeypatch.setattr(QuantizedEngine, "_adopt", faulty)
    results = results_of("tiny:bpe::w8a8", RUNTIME, WEIGHTS, dtype=None, diagnose=0)
    assert verdicts(results) == {RUNTIME: "diverged", WEIGHTS: "pass"}


def test_scales_that_smoothquant_has_moved_are_no_bug_and_hide_none(tiny_folder):
    def smooth(tensors):
        tensors["model.layers.1.input_layernorm.weight"] /= (scales := torch.linspace(0.6, 1.6, 256))
        for kind in "qkv":
            tensors[Q.replace("q_", f"{kind}_")] *= scales

    original = tiny_folder("bpe")
    folder = quantized(edit(tiny_folder("bpe", "smoothed"), smooth), "w8a8")
    assert verdicts(results := judged(original, folder)) == RIGHT
    assert "judged as a whole" in results[WEIGHTS].notes[0]
    edit(folder, lambda tensors: tensors[f"{Q}_scale"].mul_(1.25))
    assert judged(original, folder, WEIGHTS)[WEIGHTS].diagnosis["tensor"] == "model.layers.1"


def test_the_floor_clips_where_a_stored_scale_of_the_inputs_does(tiny_folder):
    folder = quantized(original := tiny_folder("bpe"), "w8a8")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["input_activations"] |= {"dynamic": False, "strategy": "tensor"}

    def calibrate(tensors):
        owners = [name.removesuffix("weight_scale") for name in tensors if name.endswith("weight_scale")]
        tensors |= {f"{owner}input_scale": torch.tensor([2.5 / 127]) for owner in owners}

    (folder / "model.safetensors.index.json").unlink()
    next(folder.glob("*.safetensors")).rename(folder / "model.safetensors")
    result = judged(original, edit(folder, calibrate, quantization_config=settings), RUNTIME)[RUNTIME]
    assert result.verdict == "pass", result.reason
    assert 0.7 < result.multiples["logits/median"] < 1.3


def _recorded(model, file):
    ids = torch.randint(3, 500, (24, 48), generator=torch.Generator().manual_seed(0))
    scores = model(ids).logits.float().log_softmax(-1)[:, 7:-1].gather(-1, ids[:, 8:, None])[..., 0]
    rows = zip(ids[:, :8].tolist(), ids[:, 8:].tolist(), scores.tolist(), strict=True)
    keys = "prompt_token_ids", "token_ids", "logprobs"
    file.write_text("".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows))
    return file


def test_a_server_in_fp8_is_judged_on_its_checkpoint_or_on_its_word(tiny_folder, tmp_path):
    folder = quantized(original := tiny_folder("bpe"), "fp8")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(False)

    def exit_code(reference, dtype=None):
        scores = _recorded(model, tmp_path / "scores.jsonl")
        return session_of(scores, reference=str(reference), dtype=dtype, diagnose=0).summary.exit_code

    assert [exit_code(folder), exit_code(original, "float8"), exit_code(original)] == [0, 0, 1]
    model.model.layers[0].self_attn.scaling *= 1.5
    assert [exit_code(folder), exit_code(original, "float8")] == [1, 1]


def test_a_quantized_image_text_model_has_its_text_path_checked(tiny_folder, tmp_path):
    text = transformers.AutoConfig.from_pretrained(tiny_folder(), initializer_range=0.15)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes), text_config=text, image_token_index=127
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(original := tmp_path / "llava")
    assert verdicts(judged(original, quantized(original, "w4a16"))) == RIGHT


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: tensors.update({f"{Q}_scale_inv": torch.ones(3, 4)}), "do not fit together"),
        (lambda tensors: tensors.update({"model.layers.7.mlp.up_proj.weight": torch.ones(2)}), "unused"),
    ],
)
def test_a_checkpoint_that_does_not_add_up_is_refused(change, said, tiny_folder):
    folder = edit(in_fp8(original := tiny_folder("bpe"), (64, 64)), change)
    scores = _recorded(transformers.AutoModelForCausalLM.from_pretrained(original), original.with_name("scores.jsonl"))
    assert said in session_of(scores, reference=str(folder), dtype=None).error
    session = session_of(folder, RUNTIME, reference=str(original), dtype=None)
    assert session.error or session.summary.exit_code == 2


def test_the_loss_of_any_loaded_model_or_function_is_measured(tiny_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder := tiny_folder("bpe"))
    assert inferdiff.measure_loss(folder, model, windows=1).kl.value < 1e-6
    small = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    loss = inferdiff.measure_loss(model, small, windows=8)
    assert 0 < loss.kl.low < loss.kl.value < loss.kl.high < loss.kl99.value
    ids = list(range(5, 15))
    true = model(torch.tensor([ids[:-1]])).logits[0, -4:].detach()
    by_hand = (true.softmax(-1) * (true.log_softmax(-1) - (2 * true).log_softmax(-1))).sum(-1).mean()
    loss = inferdiff.measure_loss(model, lambda ids: 2 * model(torch.tensor([ids])).logits, texts=[ids])
    assert (loss.kl.value, loss.flips.value, loss.positions) == (pytest.approx(float(by_hand), rel=1e-3), 0, 4)
    assert inferdiff.measure_loss(model, model, texts=["The ferry leaves at noon."]).perplexity.value == 1
    with pytest.raises(ValueError, match="the candidate returned"):
        inferdiff.measure_loss(model, lambda ids: torch.ones(3), windows=1)
    with pytest.raises(inferdiff.NotCompared, match="not finite"):
        inferdiff.measure_loss(model, lambda ids: torch.full((len(ids), 512), torch.nan), windows=1)
