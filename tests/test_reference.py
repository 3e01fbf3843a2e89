"""The truth is really precise, however it is held."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.mamba import modeling_mamba

from inferdiff.engines.transformers.reference import TransformersReference
from inferdiff.trace import Forced, Precision, Trace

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
