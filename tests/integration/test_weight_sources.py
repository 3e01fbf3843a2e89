"""A checkpoint as a source of weights: the tensors of ``from_pretrained``, for the price of the rows that are read."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inferdiff.core.errors import UsageError
from inferdiff.engines.quantized import compressed
from inferdiff.models import lora
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.file_ranges import FileRange
from inferdiff.models.files import resolve
from inferdiff.models.rounding import InIntegers, Rounded
from inferdiff.models.weights import load_whole
from spoiling import edit_tensors, set_fields

EXPERTS = "model.layers.1.mlp.experts"
Q = "model.layers.1.self_attn.q_proj.weight"


def assert_gives(source, model):
    """Also rows from the start, the middle and the end of each tensor."""
    expected = model.state_dict()
    assert {name for name, _ in model.named_parameters(remove_duplicate=False)} <= set(source.names)
    for name in source.names:
        assert torch.equal(source.read(name), expected[name]), name
        assert_rows_agree(source, name)


def assert_rows_agree(source, name):
    whole = source.read(name)
    for rows in (slice(0, 1), slice(len(whole) // 3, len(whole) // 2 + 1), slice(-1, None)) if whole.ndim else ():
        part = source.read(name, rows)
        assert part.is_contiguous()
        assert torch.equal(part, whole[rows]), (name, rows)


@pytest.fixture
def bytes_read(monkeypatch):
    """A function that tells how many bytes of tensors a call reads."""
    sizes, read_into = [], FileRange.read_into
    monkeypatch.setattr(FileRange, "read_into", lambda self, buffer: (sizes.append(self.size), read_into(self, buffer)))

    def measure(call, *arguments):
        sizes.clear()
        call(*arguments)
        return sum(sizes)

    return measure


def quantized(original, scheme):
    (folder := original.with_name(f"{original.name}-{scheme}")).mkdir()
    compressed.write(resolve(str(original), folder), scheme, folder)
    return folder


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "deepseek_v3", "marian", "hrm_text"])
def test_the_tensors_are_those_that_transformers_loads(model_type, tiny_folder):
    """Tied, renamed, stacked, stored as buffers, not stored at all, and split."""
    model = load_whole(folder := tiny_folder(model_type, max_position_embeddings=64))
    source = checkpoint_source(folder)
    assert_gives(source, model)
    assert source.model.generation_config == model.generation_config
    assert (source.folder, list(source.changed)) == (folder, [])


def test_a_checkpoint_in_torchs_own_format(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_gives(checkpoint_source(folder), load_whole(folder))


def test_a_stored_output_layer_is_read_though_the_config_ties_it(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("gpt2"), tmp_path / "untied")
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["transformer.wte.weight"] * 2}))
    assert_gives(checkpoint_source(folder), load_whole(folder))


@pytest.mark.parametrize("scheme", [None, "fp8", "fp8-block", "w4a16", "nvfp4"])
def test_an_expert_or_a_row_costs_only_its_own_bytes(scheme, tiny_folder, bytes_read):
    folder = quantized(tiny_folder("qwen3_moe"), scheme) if scheme else tiny_folder("qwen3_moe")
    source = checkpoint_source(folder)
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj", "model.embed_tokens.weight"):
        whole = source.stored_bytes(name)
        assert bytes_read(source.read, name) == pytest.approx(whole, rel=0.01)
        assert bytes_read(source.read, name, slice(2, 3)) == pytest.approx(whole / len(source.read(name)), rel=0.01)
        source.read_ahead(name, slice(2, 3))
        assert_rows_agree(source, name)
    assert_rows_agree(source, Q)
    assert source.read(Q).dtype == torch.float32
    if (maps := Path("/proc/self/maps")).exists():
        assert str(folder) not in maps.read_text()


@pytest.mark.parametrize("method", [None, "mxfp4", "fp8"])
def test_one_of_fused_experts_costs_only_its_own_bytes(method, tiny_folder, tmp_path, bytes_read):
    name = f"{EXPERTS}.down_proj"
    folder = shutil.copytree(tiny_folder("gpt_oss"), tmp_path / "fused")

    def in_mxfp4(tensors):
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 130, (experts, outputs, inputs // 32), dtype=torch.uint8)

    def in_fp8(tensors):
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand(tensors[name][:, ::24, ::24].shape)

    if method:
        edit_tensors(folder, {"mxfp4": in_mxfp4, "fp8": in_fp8}[method])
        set_fields(folder / "config.json", quantization_config={"quant_method": method, "weight_block_size": [24, 24]})
    source = checkpoint_source(folder)
    assert_rows_agree(source, name)
    assert bytes_read(source.read, name, slice(1, 2)) == source.stored_bytes(name) / len(source.read(name))


def test_rows_of_a_matrix_in_blocks_of_fp8(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "blocks")
    stored = load_file(folder / "model.safetensors")["lm_head.weight"].to(torch.float8_e4m3fn)
    scales = torch.rand(stored[::24, ::24].shape)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": stored, "lm_head.weight_scale_inv": scales}))
    set_fields(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [24, 24]})
    source = checkpoint_source(folder)
    of_each = torch.kron(scales, torch.ones(24, 24))[: len(stored), : stored.shape[1]]
    assert torch.equal(source.read("lm_head.weight"), stored.float() * of_each)
    assert_rows_agree(source, "lm_head.weight")


def _stored_as(name, tensor):
    return lambda tensors: tensors.update({name: tensor})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: tensors.pop(Q), f"lacks 1 of the model's tensors, such as {Q}"),
        (lambda tensors: tensors.pop(f"{EXPERTS}.2.up_proj.weight"), f"lacks 1 .* {EXPERTS}.2.up_proj.weight"),
        (_stored_as(Q, torch.ones(3, 4)), rf"{Q} has the shape \(3, 4\)"),
        (_stored_as(f"{EXPERTS}.2.up_proj.weight", torch.ones(3, 4)), f"such as {EXPERTS}.2.up_proj.weight"),
        (_stored_as("model.layers.9.self_attn.q_proj.weight", torch.ones(2)), "unused.*model.layers.9"),
    ],
    ids=["missing", "missing expert", "misshapen", "misshapen expert", "unused"],
)
def test_a_checkpoint_that_is_not_whole_is_refused_from_its_headers(change, said, tiny_folder, tmp_path, bytes_read):
    edit_tensors(folder := shutil.copytree(tiny_folder("qwen3_moe"), tmp_path / "spoilt"), change)
    source = checkpoint_source(folder)

    def refuse():
        with pytest.raises(UsageError, match=said):
            source.check()

    assert bytes_read(refuse) == 0


def test_a_shard_that_is_missing_or_cut_off_is_named(tiny_folder, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(tiny_folder()).save_pretrained(tmp_path, max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    checked = checkpoint_source(tmp_path)
    checked.check()
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UsageError, match=f"{shard.name} is cut off"):
        [checked.read(name) for name in checked.names]
    unchecked = checkpoint_source(tmp_path)
    assert (unchecked.folder, list(unchecked.changed)) == (tmp_path, [])
    with pytest.raises(UsageError, match=f"{shard.name} is cut off"):
        unchecked.check()
    shard.unlink()
    with pytest.raises(UsageError, match=f"lacks 1 file .*{shard.name}"):
        checkpoint_source(tmp_path).check()


def _in_int8(matrix):
    scales = torch.tensor(127.0) / matrix.abs().amax(1, keepdim=True)
    return (matrix * scales).round() / scales


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_rounding_and_an_adapter_are_applied_to_the_rows_that_are_read(model_type, tiny_folder, tmp_path):
    original = checkpoint_source(folder := tiny_folder(model_type))
    halved = Rounded(folder, "float16", lambda name, like: like.ndim > 1)
    assert (halved.folder, list(Rounded(folder, "float32").changed)) == (folder, [])
    for name in original.names:
        whole = original.read(name)
        assert (name in halved.changed) == (whole.ndim > 1)
        assert torch.equal(halved.read(name), whole.half() if whole.ndim > 1 else whole)
        for source in (
            halved,
            InIntegers(folder, "float32", "int8", None),
            InIntegers(folder, "float16", None, "int16"),
        ):
            assert_rows_agree(source, name)

    is_transposed = model_type == "gpt2"
    name = "transformer.h.1.mlp.c_fc.weight" if is_transposed else "model.layers.1.mlp.up_proj.weight"

    def by_output(source):
        return source.read(name).T if is_transposed else source.read(name)

    outputs, inputs = by_output(original).shape
    factors = {"A": torch.randint(-3, 4, (2, inputs)) / 8, "B": torch.randint(-3, 4, (outputs, 2)) / 8}
    owner = f"base_model.model.{name.removesuffix('.weight')}"
    save_file({f"{owner}.lora_{side}.weight": each for side, each in factors.items()}, tmp_path / lora.WEIGHTS)
    (tmp_path / lora.CONFIG).write_text(json.dumps({"lora_alpha": 4, "fan_in_fan_out": is_transposed}))
    assert list(lora.Lora(tmp_path).merged(original).changed) == [name]
    merged = lora.Lora(tmp_path).merged(InIntegers(folder, "float32", "int8", None))
    assert torch.equal(by_output(merged), _in_int8(by_output(original)) + 2 * factors["B"] @ factors["A"])
    assert_rows_agree(merged, name)
