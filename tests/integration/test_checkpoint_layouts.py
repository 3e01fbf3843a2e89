"""Quantized checkpoints as other tools lay them out. Each is an honest one of a known layout, stored anew."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import converted
from helpers import result_of
from inferdiff.core.errors import UsageError
from inferdiff.engines.quantized import compressed
from inferdiff.engines.registry import owner_of
from inferdiff.models.files import resolve
from inferdiff.models.gguf.restore import open_gguf
from inferdiff.models.quantized_checkpoint import QuantizedCheckpoint
from inferdiff.models.tiny import write_tiny
from spoiling import edit_json, edit_tensors, set_fields

UP = "model.layers.0.mlp.up_proj"
QUARK = {"fp8": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}, "mxfp4": {"dtype": "fp4", "qscheme": "per_group"}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_tiny("bpe", 0, folder := tmp_path_factory.mktemp("layouts") / "original", num_hidden_layers=1)
    return folder


def quantized(original, scheme, folder):
    folder.mkdir(exist_ok=True)
    compressed.write(resolve(str(original), folder), scheme, folder)
    return folder


def opened(folder):
    return QuantizedCheckpoint(resolve(str(folder), folder))


def weights_of(folder):
    source = opened(folder).weights(None, "float32")
    return {name: source.read(name).numpy() for name in source.names}


def assert_same(actual, expected):
    """compressed-tensors gives the expected values of NVFP4 in bfloat16."""
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=2**-8, err_msg=name)


def without_the_names_of_compressed_tensors(tensors):
    for name in list(tensors):
        if name.endswith("weight_packed"):
            tensors[name.removesuffix("_packed")] = tensors.pop(name)
        elif name.endswith("weight_global_scale"):
            tensors[name.replace("global_scale", "scale_2")] = 1 / tensors.pop(name)[0]
        elif name.endswith("weight_scale") and tensors[name].shape[-1] == 1:
            tensors[name] = tensors[name][:, 0].clone()


def test_layers_for_drafts_and_mistrals_own_file_are_passed_over(original, tmp_path):
    expected = weights_of(folder := quantized(original, "fp8", tmp_path))
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.layers.0.fc.weight": torch.ones(2, 2)}))
    assert_same(weights_of(folder), expected)
    save_file({"layers.0.attention.wq.weight": torch.ones(2, 2)}, folder / "consolidated.safetensors")
    assert_same(weights_of(folder), expected)
    assert opened(folder).size == (folder / "model.safetensors").stat().st_size


def test_a_quantization_config_under_the_text_config(original, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = transformers.AutoConfig.from_pretrained(original), transformers.CLIPVisionConfig(**sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=127)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    expected = weights_of(folder := quantized(tmp_path / "llava", "fp8", tmp_path / "fp8"))

    def move(stored):
        stored["text_config"]["quantization_config"] = stored.pop("quantization_config")

    edit_json(folder / "config.json", move)
    assert owner_of(str(folder)).name == "transformers-quantized"
    assert_same(weights_of(folder), expected)


@pytest.mark.parametrize("in_its_own_file", [False, True])
@pytest.mark.parametrize(
    ("scheme", "algorithm", "inputs"),
    [("nvfp4", "NVFP4", "float4/16"), ("fp8", "FP8_PER_CHANNEL_PER_TOKEN", "float8/row")],
)
def test_modelopt(scheme, algorithm, inputs, in_its_own_file, original, tmp_path):
    expected = weights_of(folder := quantized(original, scheme, tmp_path))
    edit_tensors(folder, without_the_names_of_compressed_tensors)
    if in_its_own_file:
        shutil.copy(original / "config.json", folder)
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    else:
        set_fields(folder / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    assert_same(weights_of(folder), expected)
    assert opened(folder).precision("bfloat16").activations == inputs
    assert "serve it" in result_of(folder, "runtime_equals", dtype=None).reason


@pytest.mark.parametrize("scheme", QUARK)
def test_quark(scheme, original, tmp_path):
    expected = weights_of(folder := quantized(original, scheme, tmp_path))
    edit_tensors(folder, without_the_names_of_compressed_tensors)
    settings = {"quant_method": "quark", "global_quant_config": {"weight": QUARK[scheme], "input_tensors": None}}
    set_fields(folder / "config.json", quantization_config=settings)
    assert_same(weights_of(folder), expected)

    settings["global_quant_config"]["weight"] = {"dtype": "uint4", "qscheme": "per_group"}
    set_fields(folder / "config.json", quantization_config=settings)
    with pytest.raises(UsageError, match="has Quark's uint4 per_group"):
        opened(folder)


def in_words(levels):
    """Eight numbers of 4 bits to a word, along the last axis and the lowest first."""
    return (levels.unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).to(torch.int32)


@pytest.mark.parametrize(("packing", "stored_zero"), [("auto_round:auto_gptq", 7), ("auto_round", 8)])
def test_auto_round(packing, stored_zero, original, tmp_path):
    folder, expected = shutil.copytree(original, tmp_path / "rounded"), []

    def pack(tensors):
        rows, columns = tensors.pop(f"{UP}.weight").shape
        levels = torch.randint(16, (rows, columns), generator=torch.Generator().manual_seed(0))
        tensors[f"{UP}.qweight"] = in_words(levels).T.contiguous()
        tensors[f"{UP}.qzeros"] = in_words(torch.full((1, rows), stored_zero))
        tensors[f"{UP}.scales"] = torch.full((1, rows), 0.25)
        expected.append((levels - 8) * 0.25)

    edit_tensors(folder, pack)
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "data_type": "int", "sym": True}
    set_fields(folder / "config.json", quantization_config=settings)
    np.testing.assert_array_equal(weights_of(folder)[f"{UP}.weight"], expected[0])


def test_an_nvfp4_matrix_in_a_gguf_file_is_multiplied_by_its_second_scale(original, tmp_path, monkeypatch):
    name, add_tensor, expected = "blk.0.ffn_up.weight", gguf.GGUFWriter.add_tensor, []

    def in_nvfp4(writer, own, values, **more):
        if own != name:
            return add_tensor(writer, own, values, **more)
        blocks = np.random.default_rng(0).integers(0, 64, (len(values), values.shape[1] // 64 * 36), np.uint8)
        expected.append(gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4) * 0.25)
        add_tensor(writer, name, blocks, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
        add_tensor(writer, "blk.0.ffn_up.input_scale", np.array([3], np.float32))
        return add_tensor(writer, "blk.0.ffn_up.scale", np.array([0.25], np.float32))

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", in_nvfp4)
    file = open_gguf(converted.gguf_of(original, tmp_path / "model.gguf"))
    for beside in (original, None):
        np.testing.assert_array_equal(file.weights(beside, "float32").read(f"{UP}.weight"), expected[0])
