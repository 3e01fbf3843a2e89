"""Long sequences are checked in memory that grows with their length, and slow passes are paid for once."""

from unittest import mock

import numpy as np
import pytest
import torch

import faults
from helpers import result_of
from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Forced, Precision, Trace
from inferdiff.reference import stored_passes, truth
from inferdiff.reference.truth import TransformersReference


def trace_of(length):
    tokens = tuple(np.random.RandomState(0).randint(5, 100, length).tolist())
    return Trace(tokens[:-8], tokens[-8:], Forced(8), Precision.plain("float32"))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_attention_in_blocks_holds_no_square_and_changes_nothing(model_type, tiny_folder):
    folder, trace, sizes = tiny_folder(model_type), trace_of(1200), []

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.extend([result.shape] if isinstance(result, torch.Tensor) else [])
            return result

    with Sizes():
        in_blocks = TransformersReference(folder, "cpu", "float32").rescore(trace)
    assert not [size for size in sizes if sum(each > 1000 for each in size) > 1]
    with mock.patch.object(truth, "_WHOLE", 2000):
        whole = TransformersReference(folder, "cpu", "float32").rescore(trace)
    assert np.abs(in_blocks.truth - whole.truth).max() < 1e-10


def test_a_model_that_cannot_run_in_blocks_runs_whole_while_that_fits(tiny_folder):
    folder = tiny_folder("bloom")
    assert np.isfinite(TransformersReference(folder, "cpu", "float32").rescore(trace_of(1200)).truth).all()
    with pytest.raises(NotRun, match="attention over 1,200 tokens does not fit"):
        TransformersReference(folder, "cpu", "float32", room=10**6).rescore(trace_of(1200))


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (faults.positions_are_held_in_float16, "long_context"),
        (faults.kernel_drops_the_key_after_a_block, "long_output"),
    ],
)
def test_length_makes_a_fault_show_in_bfloat16(fault, check):
    assert result_of("tiny:llama", check, plant=fault, dtype="bfloat16", diagnose=0).verdict == "diverged"


@pytest.fixture
def passes(tiny_folder, tmp_path, monkeypatch):
    """Rescores with a new reference, and says whether that took a pass over the trace."""
    monkeypatch.setattr(stored_passes, "_WORTH", float("inf"))
    folder = tiny_folder("mixtral")

    def rescore(length=40, change=lambda reference: None, most=10**7):
        reference, fed = TransformersReference(folder, "cpu", "float32", store=(tmp_path / "passes", most)), []
        change(reference)
        reference.truth.get_input_embeddings().register_forward_hook(lambda _, x, y: fed.append(y.shape[1]))
        return reference.rescore(trace_of(length)), length - 1 in fed

    return rescore


def test_a_second_reference_reads_the_pass_of_the_first(passes):
    (first, ran), (second, ran_again) = passes(), passes()
    assert (ran, ran_again) == (True, False)
    assert all(np.array_equal(getattr(first, name), getattr(second, name)) for name in ("truth", "plain"))
    assert np.array_equal(first.routers[-1].chosen, second.routers[-1].chosen)


def swap_two_embeddings(reference):
    table = reference.model.get_input_embeddings().weight
    table[[50, 51]] = table[[51, 50]]


@pytest.mark.parametrize("change", [swap_two_embeddings, faults.wrong_norm_epsilon])
def test_another_model_gets_no_stored_pass(change, passes):
    passes()
    assert passes(change=change)[1]


def test_a_damaged_pass_is_made_again_and_old_ones_make_room(passes, tmp_path):
    passes()
    [file] = (tmp_path / "passes").iterdir()
    size = len(whole := file.read_bytes())
    file.write_bytes(whole[:500])
    assert passes()[1]
    passes(length=41, most=int(1.5 * size))
    assert [each == file for each in (tmp_path / "passes").iterdir()] == [False]


@pytest.mark.parametrize("model_type", ["doge", "bigbird_pegasus"])
def test_attention_that_turns_sparse_raises_no_alarm(model_type):
    assert result_of(f"tiny:{model_type}", "long_context", diagnose=0).verdict == "pass"
