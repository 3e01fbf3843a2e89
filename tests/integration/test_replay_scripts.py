"""Findings whose script has inferdiff replay them: the script is red with the fault, and green without.

Each engine's printed command goes through the shell. That takes seconds of imports, and these scripts differ only in
their finding, so the other kinds run in this process.
"""

import json
import shutil
from unittest import mock

import pytest
import transformers
from safetensors.torch import load_file, save_file

import faults
import request_faults
from faults.planting import instead_of
from helpers import planted, result_of
from inferdiff.engines.registry import maker_of
from inferdiff.engines.transformers.plugin import Transformers
from inferdiff.models.files import resolve
from inferdiff.models.schemes import parse_scheme
from inferdiff.models.tiny_chat import write_tiny_chat
from reproducing import replay_command_of, replay_exits, shell_exits


@instead_of(transformers.MaxLengthCriteria, "__init__")
def stops_one_token_early(real, criteria, max_length, **more):
    real(criteria, max_length - 1, **more)


@pytest.mark.parametrize(
    ("kind", "model", "check", "plant"),
    [
        ("routing", "tiny:mixtral", "prompts_match", faults.router_prefers_the_first_expert),
        ("distribution", "tiny:llama", "setting[temperature]", request_faults.temperature_multiplies),
        ("processor", "tiny:llama", "options_are_applied[alone]", request_faults.processors_run_twice),
        ("length", "tiny:llama", "options_are_applied[alone]", stops_one_token_early),
    ],
    ids=["routing", "distribution", "processor", "length"],
)
def test_a_fault_in_transformers(kind, model, check, plant, tmp_path):
    result = result_of(model, check, plant=plant, diagnose=0)
    assert result.kind == kind, result.reason
    command = replay_command_of(result, tmp_path)
    with mock.patch.object(Transformers, "load_engine", planted(Transformers.load_engine, plant)):
        replay_exits(1, command)
    replay_exits(0, command)


def edit_json(file, change):
    content = json.loads(file.read_bytes())
    change(content)
    file.write_text(json.dumps(content))


def square_a_tensor(folder, name="model.layers.1.self_attn.q_proj.weight", stored_as=None):
    [file] = folder.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors[stored_as or name] = tensors[name].square()
    save_file(tensors, file, {"format": "pt"})


def tie_unequal_weights(folder):
    square_a_tensor(folder, "model.embed_tokens.weight", stored_as="lm_head.weight")


def hide_a_marker(folder):
    def hide(tokenizer):
        [marker] = [token for token in tokenizer["added_tokens"] if token["content"] == "<think>"]
        marker["special"] = True

    edit_json(folder / "tokenizer.json", hide)


def lose_the_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    ("kind", "check", "spoil"),
    [
        ("tensors", "tensors_match", square_a_tensor),
        ("config", "tied_weights", tie_unequal_weights),
        ("hidden-tokens", "hidden_tokens", hide_a_marker),
        ("tokenizer-files", "folder_has", lose_the_tokenizer),
    ],
)
def test_a_fault_in_a_models_files(kind, check, spoil, tmp_path):
    original = tmp_path / "original"
    write_tiny_chat(original)
    candidate = shutil.copytree(original, tmp_path / "candidate")
    spoil(candidate)
    result = result_of(candidate, check, reference=str(original), diagnose=0)
    assert result.kind == kind, result.reason
    command = replay_command_of(result, tmp_path)
    replay_exits(1, command)
    shutil.copytree(original, candidate, dirs_exist_ok=True)
    replay_exits(0, command)


def test_other_weights_than_the_goldens(tiny_folder, tmp_path):
    options = {"goldens": tmp_path / "goldens", "diagnose": 0}
    result_of(tiny_folder(), "output_matches_golden", update_goldens=True, **options)
    result = result_of(tiny_folder(seed=1), "output_matches_golden", **options)
    assert result.kind == "weights"
    command = replay_command_of(result, tmp_path)
    replay_exits(1, command)
    tiny_folder()
    replay_exits(0, command)


def quantize_into(folder, scheme_name):
    scheme = parse_scheme(scheme_name)
    quantized = maker_of(scheme).quantize(resolve("tiny:bpe", folder.parent), scheme, "cpu", None).path
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(quantized, folder)


def test_a_loss_over_its_budget(tmp_path):
    folder = quantize_into(tmp_path / "quantized", "w4a16")
    result = result_of(folder, "loss_on_text", reference="tiny:bpe", dtype=None, windows=8, budget=[("kl", 0.03)])
    assert result.kind == "loss", result.reason
    command = replay_command_of(result, tmp_path)
    replay_exits(1, command)
    quantize_into(folder, "w8a8")
    replay_exits(0, command)


def test_a_wrong_scale_in_a_quantized_checkpoint(tmp_path):
    folder = quantize_into(tmp_path / "quantized", "w4a16")
    square_a_tensor(folder, "model.layers.1.self_attn.q_proj.weight_scale")
    result = result_of(folder, "weights_lose", reference="tiny:bpe", dtype=None, diagnose=0)
    assert (result.engine, result.kind) == ("transformers-quantized", "packing")
    command = replay_command_of(result, tmp_path)
    shell_exits(1, command, has_inferdiff=True)
    quantize_into(folder, "w4a16")
    shell_exits(0, command, has_inferdiff=True)
