"""A reference that does not fit streams its layers, and gives the same numbers for few readings of the weights."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from inferdiff.core import suspects
from inferdiff.core.deferral import Deferral, each
from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Forced, Precision, Trace
from inferdiff.engines.transformers.loading import load
from inferdiff.judge.floor import measure_floor
from inferdiff.judge.rounding import router_noise
from inferdiff.judge.routing import flipped
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.tiny import write_tiny
from inferdiff.reference import lockstep, weight_store
from inferdiff.reference.sweeps import StreamedReference
from inferdiff.reference.truth import TransformersReference

TRACE = Trace(tuple(range(10, 30)), tuple(range(50, 56)), Forced(6), Precision.plain("float32"))


def traces(precision, lengths=(20, 3, 9)):
    return [replace(TRACE, prompt=tuple(10 + n % 90 for n in range(length)), precision=precision) for length in lengths]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.truth, expected.truth)
    np.testing.assert_array_equal(actual.plain, expected.plain)
    for one, other in zip(actual.routers, expected.routers, strict=True):
        kept = np.isfinite(one.truth)
        np.testing.assert_array_equal(one.truth[kept], other.truth[kept])
        assert router_noise(one, actual) == router_noise(other, expected)
        np.testing.assert_array_equal(one.chosen, other.chosen)


def streamed(folder, dtype="float32", **room):
    reference = StreamedReference(checkpoint_source(folder), "cpu", dtype, 10**8, Deferral())
    reference.store.room = replace(reference.store.room, **room)
    return reference


def together(reference, function, items):
    return reference.deferral.until_answered(lambda: each(function, items))


@pytest.mark.parametrize(
    ("model_type", "precision", "room"),
    [
        ("llama", Precision.plain("bfloat16"), {}),
        ("gemma2", Precision("float32", "int8", "float16", gelu="float16"), {"keeps_wide": False}),
        ("mixtral", Precision.plain("float32"), {"keeps_experts": False}),
        ("gpt_oss", Precision("bfloat16", "bfloat16", "float8"), {"keeps_experts": False, "keeps_wide": False}),
        ("t5", Precision.plain("float16"), {}),
        ("diffllama", Precision.plain("float32"), {}),
        ("gptj", Precision.plain("bfloat16"), {}),
        ("mamba", Precision.plain("float32"), {}),
        ("recurrent_gemma", Precision.plain("float32"), {}),
    ],
)
def test_passes_in_one_sweep_equal_those_in_memory_bit_for_bit(model_type, precision, room, tiny_folder):
    folder = tiny_folder(model_type)
    in_memory = TransformersReference(folder, "cpu", precision.weights)
    reference = streamed(folder, precision.weights, **room)
    with mock.patch.object(reference.store.source, "read", wraps=reference.store.source.read) as read:
        rescored = together(reference, reference.rescore, traces(precision))
    for actual, trace in zip(rescored, traces(precision), strict=True):
        assert_same(actual, in_memory.rescore(trace))
    of_the_store = [(call.args[0], call.args[1].start) for call in read.call_args_list[1:]]  # the first is timed
    assert len(of_the_store) == len(set(of_the_store))


def test_the_few_scores_kept_of_many_experts_flip_the_same_ties(tmp_path):
    write_tiny("qwen3_moe", 0, tmp_path, num_experts=32, num_hidden_layers=2)
    reference = streamed(tmp_path)
    in_memory = TransformersReference(tmp_path, "cpu", "float32")
    for precision in (TRACE.precision, Precision("float32", "int8", "float16")):  # the second finds its truth kept
        trace = replace(TRACE, precision=precision)
        both = [side.rescore(trace) for side in (reference, in_memory)]
        assert_same(*both)
        assert np.isfinite(both[0].routers[0].truth).mean() < 0.2
        np.testing.assert_array_equal(*(flipped(rescored, measure_floor(rescored)) for rescored in both))


def test_a_rope_table_that_grows_in_one_pass_reaches_no_other(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "dynamic")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "dynamic", "factor": 4.0}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))
    reference = streamed(folder)
    longest_first = traces(TRACE.precision, (60, 20))
    in_memory = TransformersReference(folder, "cpu", "float32")
    for actual, trace in zip(together(reference, reference.rescore, longest_first), longest_first, strict=True):
        assert_same(actual, in_memory.rescore(trace))


def test_long_passes_and_all_suspects_share_a_sweep_with_outputs_on_disk(tiny_folder):
    folder = tiny_folder("qwen2_moe")
    [long] = traces(TRACE.precision, [1200])
    rows, ids = np.arange(6), np.arange(12).reshape(6, 2)

    def ask(reference):
        def answer(name):
            return reference.altered(TRACE, name, 0.5, rows, ids) if name else reference.rescore(long).truth

        return each(answer, [None, *reference.settings()])

    in_memory = TransformersReference(folder, "cpu", "float32")
    assert {suspects.ROPE_BASE, *suspects.DECOYS} <= in_memory.settings().keys()
    reference = streamed(folder, keeps_experts=False)
    reference._outputs._room = 0
    for actual, expected in zip(reference.deferral.until_answered(lambda: ask(reference)), ask(in_memory), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert reference.progress.count == 1
    scratch = reference._outputs._scratch.path
    reference.forget()
    assert not scratch.exists()


def test_the_vocabulary_in_pieces_gives_the_same_logits(tiny_folder):
    with mock.patch.object(weight_store, "_ROWS_AT_ONCE", 3000):
        actual = streamed(tiny_folder(), vocabulary=20_000).rescore(TRACE)
    expected = TransformersReference(tiny_folder(), "cpu", "float32").rescore(TRACE)
    np.testing.assert_allclose(actual.truth, expected.truth, rtol=0, atol=1e-13)
    np.testing.assert_allclose(actual.plain, expected.plain, rtol=0, atol=1e-5)


def test_a_pass_that_fails_is_not_run_and_spoils_no_other(tiny_folder):
    reference = streamed(tiny_folder("mixtral"), keeps_experts=False)
    wrong = replace(TRACE, prompt=(10**6,))
    reference.sweep([*reference.truth_and_plain(wrong), *reference.truth_and_plain(TRACE)])
    with pytest.raises(NotRun, match="the reference pass failed: IndexError"):
        reference.rescore(wrong)
    assert_same(
        reference.rescore(TRACE), TransformersReference(tiny_folder("mixtral"), "cpu", "float32").rescore(TRACE)
    )
    assert reference.progress.count == 1


def test_ctrl_c_in_a_sweep_leaves_torch_as_it_was(tiny_folder):
    reference = streamed(tiny_folder("mixtral"), keeps_experts=False)

    def interrupt(stop):
        if len(stop) > 1:
            raise KeyboardInterrupt

    with mock.patch.object(reference.progress, "reaches", interrupt), pytest.raises(KeyboardInterrupt):
        together(reference, reference.rescore, traces(TRACE.precision))
    assert (torch.get_default_dtype(), torch._C._len_torch_function_stack()) == (torch.float32, 0)
    assert torch.is_grad_enabled()


def test_calls_go_on_at_the_earliest_stop_in_their_order():
    seen = []

    def call(name, *stops):
        for stop in stops:
            lockstep.wait_at(stop)
            seen.append((stop, name))
        return name

    assert lockstep.together([lambda: call("a", (0,), (1,)), lambda: call("b", (0,), (0, 5), (1,))]) == ["a", "b"]
    assert seen == [((0,), "a"), ((0,), "b"), ((0, 5), "b"), ((1,), "a"), ((1,), "b")]


@pytest.mark.parametrize(("model_type", "dtype"), [("mixtral", "bfloat16"), ("t5", "float16")])
def test_a_loaded_model_gives_the_reference_of_its_checkpoint_and_is_left_alone(model_type, dtype, tiny_folder):
    folder = tiny_folder(model_type)
    model = load(folder, "cpu", "float32").train()
    kernel = model.config._attn_implementation
    [trace] = traces(Precision.plain(dtype), [20])
    assert_same(*(TransformersReference(source, "cpu", dtype).rescore(trace) for source in (model, folder)))
    assert (model.training, model.config._attn_implementation) == (True, kernel)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
