"""A call that is restated for a CUDA kernel computes what the call itself does, and meets the kernel's faults."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import faults
from helpers import result_of, results_of, verdicts
from inferdiff.engines.transformers import fitting
from reproducing import exits, planting, script_of

RESTATED = "calls restated to suit the kernel"


def takes_no_mask(query, key, value, attn_mask=None, **options):
    return attn_mask is None


def takes_no_groups_or_odd_strides(query, key, value, attn_mask=None, **options):
    return not options.get("enable_gqa") and (attn_mask is None or attn_mask.stride(-1) == 1)


def only(takes):
    def attend(*tensors, **options):
        assert takes(*tensors, **options)
        return scaled_dot_product_attention(*tensors, **options)

    return attend


def as_on_cuda(takes):
    return mock.patch.object(fitting, "cuda_takes", lambda kernel, *tensors, **options: takes(*tensors, **options))


@settings(deadline=None, database=None)
@given(
    keys=st.integers(1, 20),
    cached=st.integers(0, 19),
    window=st.integers(1, 25),
    paddings=st.lists(st.integers(0, 19), min_size=1, max_size=3),
    causal=st.booleans(),
    holes=st.booleans(),
)
def test_calls_without_a_mask_give_what_the_masked_call_gives(keys, cached, window, paddings, causal, holes):
    random = torch.Generator().manual_seed(0)
    at, positions = torch.arange(min(cached, keys - 1), keys)[:, None], torch.arange(keys)
    mask = ((at - positions).abs() < window) & ((positions <= at) | (not causal))
    mask = mask & (positions >= torch.tensor(paddings)[:, None, None, None])
    mask &= torch.rand(mask.shape, generator=random) >= 0.3 * holes
    query = torch.randn(len(paddings), 4, len(at), 8, generator=random, dtype=torch.float64)
    key, value = torch.randn(2, len(paddings), 2, keys, 8, generator=random, dtype=torch.float64)
    options = {"scale": 0.3, "enable_gqa": True}
    found = fitting.fitted(only(takes_no_mask), takes_no_mask, query, key, value, mask, **options)
    torch.testing.assert_close(found, scaled_dot_product_attention(query, key, value, mask, **options))


def test_a_padded_prompt_still_reaches_the_kernel_as_one_causal_call():
    shown = torch.ones(9, 9, dtype=torch.bool).tril()[3:] & (torch.arange(9) >= 3)
    [(queries, keys, causal)] = fitting.calls_for(shown)
    assert (queries.tolist(), keys.tolist(), causal) == ([[*range(6)]], [[*range(3, 9)]], True)


def test_a_mask_whose_last_axis_has_any_stride_is_copied():
    query, key, value = torch.randn(3, 1, 4, 1, 8)
    mask = torch.randn(1, 1, 4).permute(2, 0, 1)[None].contiguous()
    takes = takes_no_groups_or_odd_strides
    assert not takes(query, key, value, mask)
    torch.testing.assert_close(fitting.fitted(only(takes), takes, query, key, value, mask), value)


@pytest.mark.parametrize(
    ("model", "takes"),
    [("mistral", takes_no_mask), ("llama", takes_no_groups_or_odd_strides), ("t5", takes_no_groups_or_odd_strides)],
)
def test_a_kernel_with_the_limits_of_cuda_gets_every_check(model, takes):
    with as_on_cuda(takes):
        results = results_of(f"tiny:{model}", "[flash]")
    assert list(verdicts(results).values()) == ["pass"] * 3


def test_a_fault_at_the_edge_of_a_block_meets_a_kernel_that_takes_no_groups():
    with as_on_cuda(takes_no_groups_or_odd_strides):
        plant = faults.kernel_drops_the_key_after_a_block
        result = result_of("tiny:llama", "prefill_equals_eager[flash]", plant=plant, diagnose=0)
    assert (result.verdict, RESTATED in result.paths[0]) == ("diverged", True)


def test_a_wrong_mask_shows_in_a_kernel_that_takes_none():
    @faults.in_fused_attention
    def shows_the_padding(module, call):
        if call["attention_mask"] is not None:
            call["attention_mask"] = call["attention_mask"].clone()
            call["attention_mask"][..., 0] = True

    with as_on_cuda(takes_no_mask):
        result = result_of("tiny:llama", "padding_equals_eager[flash]", plant=shows_the_padding, diagnose=0)
    assert result.verdict == "diverged"


def test_a_bias_cannot_be_restated_for_the_flash_kernel():
    with as_on_cuda(takes_no_mask):
        result = result_of("tiny:t5", "prefill_equals_eager[flash]")
    assert (result.verdict, result.kind, "adds a bias" in result.reason) == ("not-run", "not-applicable", True)


def test_a_script_for_cuda_names_its_kernel(tmp_path):
    """Its text is that of a finding on a GPU, and it runs on the CPU."""
    plant = faults.kernel_drops_the_key_after_a_block
    result = result_of("tiny:llama", "prefill_equals_eager[flash]", plant=plant, diagnose=0)
    script = script_of(replace(result, device="cuda"), tmp_path)
    assert "SDPBackend.FLASH_ATTENTION" in script.read_text()
    script.write_text(script.read_text().replace('"cuda"', '"cpu"'))
    exits(1, script, first=planting(plant))
    exits(0, script)


def test_a_finding_in_restated_calls_gets_a_script_that_replays_it(tmp_path):
    """Left as transformers makes them, the calls would not reach the kernel."""
    with as_on_cuda(takes_no_mask):
        options = {"plant": faults.returns_nan, "diagnose": 0, "out": tmp_path}
        result = result_of("tiny:llama", "padding_equals_eager[flash]", **options)
    assert "the kernel takes its calls of attention only as" in (tmp_path / result.repro).read_text()
