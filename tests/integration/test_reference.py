"""The truth is really precise, however it is held."""

import operator

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.mamba import modeling_mamba

from inferdiff.core.trace import Forced, Precision, Trace
from inferdiff.judge.floor import measure_floor, unexplained
from inferdiff.reference.precise import promoted
from inferdiff.reference.truth import TransformersReference

TRACE = Trace(tuple(range(10, 40)), tuple(range(50, 60)), Forced(10), Precision.plain("float32"))


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.seen.add(result.dtype)
        return result


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "t5", "mamba", "recurrent_gemma"])
def test_no_step_of_the_truth_is_in_float32(model_type, tiny_folder):
    reference = TransformersReference(tiny_folder(model_type), "cpu", "float32")
    with Dtypes() as dtypes:
        reference.next_logits(TRACE.prompt, [TRACE.tokens], TRACE.settings)
    assert dtypes.seen == {torch.float64}


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "t5", "mamba"])
def test_a_truth_without_room_for_its_own_weights_is_the_same(model_type, tiny_folder):
    folder = tiny_folder(model_type)
    resident, lean = (TransformersReference(folder, "cpu", "float32", resident_truth=flag) for flag in (True, False))
    assert {p.data_ptr() for p in lean.truth.parameters()} == {p.data_ptr() for p in lean.model.parameters()}
    np.testing.assert_allclose(lean.rescore(TRACE).truth, resident.rescore(TRACE).truth, rtol=0, atol=1e-12)


class DividingAsCuda(TorchDispatchMode):
    """CUDA divides by a scalar through its reciprocal."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.div.Tensor, torch.ops.aten.div_.Tensor) and isinstance(args[1], int | float):
            dividend = args[0] if args[0].is_floating_point() else args[0].to(torch.get_default_dtype())
            product = dividend * (1 / torch.tensor(args[1], dtype=torch.promote_types(dividend.dtype, torch.float32)))
            return args[0].copy_(product) if func is torch.ops.aten.div_.Tensor else product
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_truth_of_t5_does_not_depend_on_how_the_device_divides(dtype, tiny_folder):
    """In float64, the reciprocal puts a distance of 64 tokens into the bucket before its own."""
    trace = Trace(tuple(range(10, 110)), TRACE.tokens, Forced(10), Precision.plain(dtype))
    folder = tiny_folder("t5")
    exact = TransformersReference(folder, "cpu", dtype).rescore(trace)
    reference = TransformersReference(folder, "cpu", dtype)
    with DividingAsCuda():
        rescored = reference.rescore(trace)
    np.testing.assert_array_equal(rescored.truth, exact.truth)
    assert unexplained(rescored, measure_floor(rescored)) is None


@pytest.mark.parametrize(
    "divide",
    [operator.truediv, operator.itruediv, torch.div, torch.true_divide, torch.Tensor.div_, torch.Tensor.divide],
)
def test_each_way_to_divide_is_exact_in_the_truth(divide):
    with DividingAsCuda():
        assert divide(torch.tensor([49.0], dtype=torch.float64), 49).item() < 1
        with promoted(torch.float64):
            assert divide(torch.tensor([49.0]), 49).item() == 1


def test_whole_numbers_stay_whole_in_the_truth():
    with promoted(torch.float64):
        assert torch.div(torch.tensor([7]), 2, rounding_mode="floor").dtype == torch.int64


def test_tf32_is_off_during_a_pass_and_restored_after_it(tiny_folder):
    reference, during = TransformersReference(tiny_folder(), "cpu", "float32"), []
    reference.model.register_forward_pre_hook(lambda *_: during.append(torch.backends.cudnn.allow_tf32))
    reference.rescore(TRACE)
    assert (during, torch.backends.cudnn.allow_tf32) == ([False], True)


def test_the_reference_bypasses_the_switch_to_optional_kernels(tiny_folder):
    reference = TransformersReference(tiny_folder("mamba"), "cpu", "float32")
    switch, during = modeling_mamba.mamba_selective_scan, []
    reference.truth.register_forward_pre_hook(lambda *_: during.append(modeling_mamba.mamba_selective_scan))
    reference.rescore(TRACE)
    assert during[0].__code__.co_name == "mamba_selective_scan"
    assert during[0] is not switch is modeling_mamba.mamba_selective_scan
