"""The reference's 16-bit linear layers on a CPU round as torch's own do, so the noise floor is the real one."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear

from inferdiff.reference.half_products import fast_half_products


def on_a_cpu(dtype):
    return fast_half_products(SimpleNamespace(device=torch.device("cpu"), dtype=dtype))


def drawn(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("contiguous", [True, False])
def test_the_error_is_that_of_torchs_own_product(dtype, biased, contiguous):
    """The weight takes two slices, of which the last is short."""
    values, weight, bias = drawn(dtype, (3, 2, 512), (2500, 512), (2500,))
    arguments = (values if contiguous else values.transpose(0, 1), weight, *[bias] * biased)
    own, truth = linear(*arguments), linear(*(each.double() for each in arguments))
    with on_a_cpu(dtype):
        fast = linear(*arguments)
    assert (fast.dtype, fast.shape) == (dtype, own.shape)
    assert (fast != own).float().mean() < 0.01
    assert float((fast - truth).norm() / (own - truth).norm()) == pytest.approx(1, abs=0.001)


def test_the_product_runs_in_float32_and_still_overflows():
    values = torch.full((1, 4), 200.0, dtype=torch.float16)
    with torch.profiler.profile(record_shapes=True) as profile, on_a_cpu(torch.float16):
        assert linear(values, values).isinf().all()
    assert {tuple(event.input_dtypes) for event in profile.events() if event.name == "aten::mm"} == {("float", "float")}


def test_mixed_dtypes_are_still_refused():
    [values] = drawn(torch.bfloat16, (2, 4))
    with on_a_cpu(torch.bfloat16), pytest.raises(RuntimeError, match="dtype"):
        linear(values, values.float())
