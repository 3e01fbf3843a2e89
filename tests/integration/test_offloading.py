"""A reference that does not fit beside its engine gives the same numbers from disk."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from helpers import result_of, results_of, verdicts
from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Forced, Precision, Trace
from inferdiff.engines.transformers.loading import load
from inferdiff.models import memory
from inferdiff.reference.truth import TransformersReference

TRACE = Trace(tuple(range(10, 30)), tuple(range(50, 56)), Forced(6), Precision.plain("float32"))


def assert_same(one, other, dtype="float32"):
    first, second = (each.rescore(replace(TRACE, precision=Precision.plain(dtype))) for each in (one, other))
    np.testing.assert_array_equal(first.truth, second.truth)
    np.testing.assert_array_equal(first.plain, second.plain)


def share_on_disk(model):
    return sum(p.numel() for p in model.parameters() if p.is_meta) / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("llama", "bfloat16"), ("mixtral", "float32"), ("t5", "float16"), ("mamba", "float32")]
)
def test_offloaded_layers_give_the_same_truth_and_floor(model_type, dtype, tiny_folder, tmp_path):
    folder = tiny_folder(model_type)
    offloaded = TransformersReference(folder, "cpu", dtype, offload=tmp_path / "scratch")
    assert_same(offloaded, TransformersReference(folder, "cpu", dtype, resident_truth=False), dtype)
    assert min(share_on_disk(offloaded.model), share_on_disk(offloaded.truth)) > 0.8
    assert not list((tmp_path / "scratch").iterdir())


def test_dequantized_weights_replace_offloaded_ones(tiny_folder, tmp_path):
    folder = tiny_folder()
    weights = [(name, each.numpy().round(1)) for name, each in load(folder, "cpu", "float32").named_parameters()]
    offloaded = TransformersReference(folder, "cpu", "float32", offload=tmp_path, weights=weights)
    assert_same(offloaded, TransformersReference(folder, "cpu", "float32", resident_truth=False, weights=weights))
    assert share_on_disk(offloaded.model) > 0.8


def test_a_folder_that_cannot_be_written_is_no_finding(tiny_folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotRun, match="cannot offload the model to"):
        TransformersReference(tiny_folder(), "cpu", "float32", offload=tmp_path / "file")


@pytest.fixture
def room_for_one_copy(tiny_folder):
    parameters = sum(each.numel() for each in load(tiny_folder(), "cpu", "float32").parameters())
    with mock.patch.object(memory, "free_bytes", return_value=1.05 * memory.needed_bytes(parameters, "float32")):
        yield


@pytest.mark.usefixtures("room_for_one_copy")
def test_a_run_with_room_for_the_engine_alone_passes_and_still_finds_and_localises_a_fault():
    references = []
    healthy = results_of("tiny:llama", "[dynamic]", "slow_search", plant_in_reference=references.append)
    assert set(verdicts(healthy).values()) == {"pass"}
    assert share_on_disk(references[0].model) > 0.8

    def scale(engine):
        engine.model.model.layers[2].self_attn.scaling *= 1.1

    found = result_of("tiny:llama", "[dynamic]", plant=scale, diagnose=120)
    assert (found.verdict, found.diagnosis["module"]) == ("diverged", "model.layers.2.self_attn")


@pytest.mark.slow
@pytest.mark.usefixtures("llama_python")
def test_the_loss_of_a_quantization_is_the_same_from_an_offloaded_original(tmp_path):
    def loss():
        return result_of("tiny:bpe::q4_0", "loss_on_text", dtype=None, windows=2).details["loss"]

    with mock.patch.object(memory, "offload_folder", return_value=tmp_path / "scratch"):
        offloaded = loss()
    assert (tmp_path / "scratch").is_dir()
    assert offloaded == loss()


@pytest.mark.parametrize(("model_type", "dtype"), [("mixtral", "bfloat16"), ("t5", "float16")])
def test_a_loaded_model_gives_the_reference_of_its_checkpoint_and_is_left_alone(model_type, dtype, tiny_folder):
    folder = tiny_folder(model_type)
    model = load(folder, "cpu", "float32").train()
    kernel = model.config._attn_implementation
    assert_same(TransformersReference(model, "cpu", dtype), TransformersReference(folder, "cpu", dtype), dtype)
    assert (model.training, model.config._attn_implementation) == (True, kernel)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
