"""GPTQ and AWQ checkpoints from the real GPTQModel, in GPTQModel, auto-gptq and exllama."""

import json
import os
import shutil
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import converted
from faults import packing
from helpers import result_of, results_of, verdicts
from inferdiff import replay
from inferdiff.engines.registry import CATALOG, maker_of
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.files import resolve
from inferdiff.models.schemes import parse_scheme
from records import ROOT, refusal
from reproducing import command_of, shell_exits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
RUNTIME, WEIGHTS, STATE = "runtime_equals_dequantized", "weights_lose_only_their_bits", "call_order_changes_nothing"
ACT_ORDER = "gptq4-g32-act-asym"
needs_exllama = pytest.mark.skipif(
    not os.environ.get("INFERDIFF_EXLLAMA"), reason="exllama is in no package: set INFERDIFF_EXLLAMA to its checkout"
)


@pytest.fixture(scope="module", autouse=True)
def _gptqmodel():
    converted.worker("gptqmodel")


@pytest.fixture(scope="module")
def autogptq():
    return str(converted.worker("autogptq"))


def packed(scheme, scratch):
    files = resolve("tiny:bpe", scratch)
    return maker_of(parsed := parse_scheme(scheme)).quantize(files, parsed, "cpu", None).path


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A packed checkpoint, as a user has one."""
    return packed(ACT_ORDER, tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize("scheme", ["gptq3-g0", "gptq8-asym-v2", "awq4"])
def test_honest_quantization_is_loss_and_no_bug(scheme):
    results = results_of("tiny:bpe", RUNTIME, WEIGHTS, "loss_on_text", "beam_scores", quantize=[scheme], dtype=None)
    assert list(verdicts(results).values()) == ["pass"] * 4
    kl = results["loss_on_text"].details["loss"]["figures"]["kl"]
    assert 0 < kl["low"] < kl["value"] < kl["high"]
    assert (kl["value"] < 0.01) == ("8" in scheme)


def test_auto_gptq_runs_a_users_checkpoint(checkpoint, autogptq):
    checks = RUNTIME, WEIGHTS, STATE, "beam_scores", "beam_ladder", "padded_batch"
    results = results_of(checkpoint, *checks, reference="tiny:bpe", engines=["autogptq"])
    assert list(verdicts(results).values()) == ["pass"] * 6
    assert "QuantLinear" in results[RUNTIME].paths[0]


def test_the_floor_sums_in_float16_only_for_the_kernels_that_do(checkpoint):
    """No CUDA kernel runs. Each layer gets the class that GPTQModel would choose for it on a GPU."""
    code = """
import pathlib, sys
from unittest import mock
import torch
from gptqmodel import GPTQModel
from gptqmodel.nn_modules.qlinear import exllamav2, gemm_awq, marlin, torch as plain
from inferdiff.engines.packed.gptqmodel import GptqModelEngine

loaded = GPTQModel.load(sys.argv[1], backend="torch", device="cpu", dtype=torch.float16)

def sums(kernel, capability=(9, 0), **attributes):
    for layer in loaded.model.modules():
        if hasattr(layer, "qweight"):
            layer.__class__ = kernel
            vars(layer).update({"fp32": True, "fp32_accum": True} | attributes)
    with mock.patch.object(GPTQModel, "load", return_value=loaded):
        with mock.patch("torch.cuda.get_device_capability", return_value=capability):
            return GptqModelEngine(pathlib.Path(sys.argv[1]), "cpu", "float16").precision.accumulation

narrow = sums(exllamav2.ExllamaV2Linear), sums(marlin.MarlinLinear, (7, 5)), sums(marlin.MarlinLinear, fp32=False)
assert {*narrow, sums(gemm_awq.AwqGEMMLinear, fp32_accum=False)} == {"float16"}
assert {sums(plain.TorchLinear), sums(marlin.MarlinLinear), sums(gemm_awq.AwqGEMMLinear)} == {"float32"}
"""
    variables = os.environ | dict(CATALOG["gptqmodel"].environment)
    variables |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT / "src")}
    command = [converted.worker("gptqmodel"), "-c", code, checkpoint]
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_checkpoint_without_its_original_gets_a_verdict_on_the_runtime(checkpoint):
    results = results_of(checkpoint, RUNTIME, WEIGHTS, "loss_on_text", dtype=None)
    assert verdicts(results) == {RUNTIME: "pass", WEIGHTS: "not-run", "loss_on_text": "not-run"}
    assert "inferdiff compare" in results[WEIGHTS].reason


@pytest.mark.parametrize("fault", packing.FAULTS)
def test_a_fault_in_the_file_is_a_bug_of_the_weights(fault, checkpoint, autogptq, tmp_path):
    folder = packing.in_a_copy(checkpoint, tmp_path / "model", fault)
    results = results_of(folder, RUNTIME, WEIGHTS, reference="tiny:bpe", engines=["autogptq"])
    assert verdicts(results) == {RUNTIME: "pass", WEIGHTS: "diverged"}
    if fault is packing.one_layers_scales_wrong:
        assert results[WEIGHTS].reason.startswith(packing.LAYER)
        assert replay(json.loads(results[WEIGHTS].to_line())) == 1


@pytest.mark.parametrize("fault", packing.FAULTS)
def test_a_fault_in_reading_it_is_a_bug_of_the_runtime(fault, checkpoint, autogptq, python_with):
    faulty = python_with(packing.in_the_runtime(fault), autogptq)
    results = results_of(checkpoint, RUNTIME, WEIGHTS, reference="tiny:bpe", engines=["autogptq"], python=faulty)
    assert verdicts(results) == {RUNTIME: "diverged", WEIGHTS: "pass"}


def test_the_script_of_a_fault_in_auto_gptq(checkpoint, autogptq, python_with, tmp_path):
    faulty = python_with(packing.in_the_runtime(packing.one_layers_scales_wrong), autogptq)
    result = result_of(checkpoint, RUNTIME, reference="tiny:bpe", engines=["autogptq"], python=faulty, diagnose=0)
    command = command_of(result, tmp_path)
    shell_exits(1, command)
    python_with("", autogptq)
    shell_exits(0, command)


def test_the_script_of_a_fault_in_gptqmodel(checkpoint, python_with, tmp_path):
    wrong_activation = "import torch\ntorch.nn.functional.silu = lambda values, inplace=False: values.relu()\n"
    gptqmodel = str(converted.worker("gptqmodel"))
    faulty = python_with(wrong_activation, gptqmodel)
    result = result_of(checkpoint, RUNTIME, reference="tiny:bpe", dtype=None, python=faulty, diagnose=0)
    command = command_of(result, tmp_path)
    shell_exits(1, command)
    python_with("", gptqmodel)
    shell_exits(0, command)


def test_undoing_the_scales_of_awq_hides_no_fault(tmp_path):
    folder = packing.in_a_copy(packed("awq4", tmp_path), tmp_path / "model", packing.one_layers_scales_wrong)
    result = result_of(folder, WEIGHTS, reference="tiny:bpe", dtype=None)
    assert (result.verdict, "layers.1.mlp" in result.reason) == ("diverged", True)


def test_checkpoints_that_cannot_be_read(checkpoint, tmp_path, capsys):
    def refused(folder):
        return refusal(capsys, "compare", "tiny:bpe", folder, "--check", WEIGHTS, "--out", tmp_path / "out")

    [file] = shutil.copytree(checkpoint, tmp_path / "cut").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:100_000])
    assert "cut off or damaged" in refused(file.parent)
    config = shutil.copytree(checkpoint, tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "hqq"}}))
    assert "is quantized as hqq" in refused(config.parent)


@needs_exllama
def test_exllamas_own_code_decodes_right_and_crashes_on_in_beam_search(checkpoint):
    results = results_of(checkpoint, RUNTIME, STATE, "decoding/", reference="tiny:bpe", engines=["exllama"], dtype=None)
    crash = results.pop(STATE)
    assert set(verdicts(results).values()) == {"pass"}
    assert (crash.verdict, "'NoneType' object has no attribute" in crash.reason) == ("crashed", True)
    assert crash.details["call"] == "in_beam_search = True, then generate(13 tokens)"
    assert "replaced exllama's CUDA kernels" in crash.details["caveat"]
    assert replay(json.loads(crash.to_line())) == 1


def test_exllama_without_its_source_is_not_run(checkpoint, monkeypatch):
    monkeypatch.delenv("INFERDIFF_EXLLAMA", raising=False)
    result = result_of(checkpoint, STATE, engines=["exllama"], dtype=None)
    assert (result.verdict, "INFERDIFF_EXLLAMA" in result.reason) == ("not-run", True)


@pytest.mark.parametrize(("model_type", "scheme"), [("mixtral", "gptq4"), ("qwen3_moe", "awq4")])
def test_a_mixture_of_experts_is_unpacked(model_type, scheme, tiny_folder):
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 4, "moe_intermediate_size": 64, "num_local_experts": 4}
    results = results_of(tiny_folder(model_type, **sizes), RUNTIME, WEIGHTS, quantize=[scheme], dtype=None)
    assert {check: result.reason for check, result in results.items() if result.verdict != "pass"} == {}
    assert "routing" in results[RUNTIME].multiples


def test_the_text_model_within_a_wrapper_for_images_is_unpacked(checkpoint, tmp_path):
    """GPTQModel needs torchvision for such a model, so its real tensors get the names that they have in one."""
    config = json.loads((checkpoint / "config.json").read_text())
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {"quantization_config": config.pop("quantization_config")}
    whole = transformers.LlavaConfig(vision_config=transformers.CLIPVisionConfig(**sizes), text_config=config)
    transformers.LlavaForConditionalGeneration(whole).save_pretrained(folder := tmp_path / "llava")
    tensors = {f"language_model.{name}": each for name, each in load_file(checkpoint / "model.safetensors").items()}
    tensors |= {name: each for name, each in load_file(folder / "model.safetensors").items() if "language" not in name}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(whole.to_dict() | settings))
    alone, within = (checkpoint_source(each) for each in (checkpoint, folder))
    for name in alone.names:
        assert torch.equal(alone.read(name), within.read(name.replace("model.", "model.language_model.")))
