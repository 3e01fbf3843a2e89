"""What did not run is never a pass, and what is not the engine's fault is never a finding."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationMixin

import faults
from helpers import result_of, results_of, session_of
from inferdiff.engines.transformers import calls, kernels
from inferdiff.models import memory


def ignoring(argument):
    def plant(engine):
        generate = engine.model.generate
        engine.model.generate = lambda **call: generate(**{k: v for k, v in call.items() if k != argument})

    return plant


@pytest.mark.parametrize(
    ("argument", "check", "reason"),
    [
        ("cache_implementation", "[static]", "ignored the request for a static cache"),
        ("prefill_chunk_size", "chunked_prefill", "not split into chunks"),
        ("assistant_model", "[assistant]", "no draft"),
        ("prompt_lookup_num_tokens", "[lookup]", "no draft"),
        ("custom_generate", "one_beam", "did not run its beam search"),
        ("cache", "continued_conversation", "fed the whole conversation again"),
    ],
)
def test_an_ignored_setting_is_not_a_pass(argument, check, reason):
    result = result_of("tiny:llama", check, plant=ignoring(argument))
    assert result.verdict == "not-run"
    assert reason in result.reason


def test_width_one_drives_the_real_beam_code():
    with mock.patch.object(GenerationMixin, "_beam_search", side_effect=KeyError("beam code")):
        assert result_of("tiny:llama", "one_beam").verdict == "crashed"


def test_a_pass_names_the_kernel_that_ran():
    result = result_of("tiny:t5", "prefill_equals_eager[flash]")
    assert result.verdict == "pass"
    assert result.paths == ["aten::_scaled_dot_product_flash_attention_for_cpu"]
    assert "cross-attention" in result.notes[0]
    assert 0 < result.sensitivity < 1e-4


def test_a_silent_fallback_inside_torch_is_not_a_pass():
    with mock.patch.object(kernels, "sdpa_kernel", side_effect=lambda backend: sdpa_kernel(SDPBackend.MATH)):
        result = result_of("tiny:llama", "prefill_equals_eager[flash]")
    assert (result.verdict, result.reason) == ("not-run", "attention fell back from the flash kernel to another one")


def test_a_model_that_stays_on_eager_attention_is_not_a_pass():
    def plant(engine):
        engine.model.set_attn_implementation("eager")
        engine.model.set_attn_implementation = lambda name: None

    result = result_of("tiny:llama", "decoding_equals_eager[flash]", plant=plant)
    assert result.verdict == "not-run"
    assert "never ran" in result.reason


def test_a_kernel_that_takes_no_mask_does_not_pass_the_padding_check_on_unpadded_draws():
    @faults.in_fused_attention
    def takes_no_mask(module, call):
        if call["attention_mask"] is not None:
            raise RuntimeError("No available kernel. Aborting execution.")

    result = result_of("tiny:llama", "padding_equals_eager[flash]", plant=takes_no_mask)
    assert result.verdict == "not-run"
    assert "No available kernel" in result.reason


def test_kernels_that_a_cpu_lacks_are_not_run():
    results = results_of("tiny:llama", "prefill_equals_eager")
    assert [check for check, result in results.items() if result.verdict == "pass"] == ["prefill_equals_eager[flash]"]
    assert "needs a CUDA device" in results["prefill_equals_eager[cudnn]"].reason


def flex_prefill(model, **options):
    replayed = {"replay": {"tokens": list(range(8, 41))}, "profile": "nightly"}
    return result_of(model, "prefill_equals_eager[flex]", **replayed, **options)


@pytest.mark.slow
def test_flex_attention_passes_only_when_compiled():
    with torch.compiler.set_stance("force_eager"):
        assert "uncompiled" in flex_prefill("tiny:llama").reason
    compiled = flex_prefill("tiny:llama")
    assert (compiled.verdict, compiled.paths) == ("pass", ["compiled flex_attention"]), compiled.reason
    assert flex_prefill("tiny:llama", plant=faults.wrong_norm_epsilon).verdict == "diverged"


@pytest.mark.slow
def test_flex_attention_is_compiled_again_after_torch_gave_up_on_another_model():
    with torch._dynamo.config.patch(accumulated_recompile_limit=0):
        assert "uncompiled" in flex_prefill("tiny:mistral").reason
    assert flex_prefill("tiny:llama").paths == ["compiled flex_attention"]


@pytest.mark.slow
def test_a_failed_compilation_is_a_crash_even_after_outlines_has_told_torch_to_hide_it():
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=RuntimeError("planted")),
    ):
        result = flex_prefill("tiny:llama", diagnose=0)
    assert (result.verdict, result.kind) == ("crashed", "crash:BackendCompilerFailed"), result.reason


def test_a_model_that_ignores_its_prompt_gives_no_verdict():
    def deaf(side):
        for model in filter(None, (side.model, getattr(side, "truth", None))):
            model.model.embed_tokens.weight.data.fill_(0.1)

    session = session_of("tiny:llama", plant=deaf, plant_in_reference=deaf)
    assert {result.verdict for result in session.summary.results} == {"not-run"}
    assert "does not depend on its prompt" in session.summary.results[0].reason
    assert session.summary.exit_code == 2


def test_a_floor_that_rounding_does_not_explain_is_a_finding():
    def sloppy(side):
        side.model.model.norm.register_forward_hook(lambda module, arguments, output: output.bfloat16().float())

    result = result_of("tiny:llama", "[dynamic]", plant=sloppy, plant_in_reference=sloppy)
    assert (result.verdict, result.kind) == ("diverged", "floor")


def test_a_lossy_cache_that_ruins_a_model_is_not_a_finding():
    def with_an_outlier(side):
        for model in filter(None, (side.model, getattr(side, "truth", None))):
            for layer in model.model.layers:  # one huge value that no later layer reads sets the cache's scale
                layer.self_attn.v_proj.weight.data[0] *= 1e7
                layer.self_attn.o_proj.weight.data[:, [0, 16]] = 0

    results = results_of(
        "tiny:llama", "[float8]", "[dynamic]", plant=with_an_outlier, plant_in_reference=with_an_outlier
    )
    assert [result.verdict for result in results.values()] == ["pass", "not-run"]
    assert "moves the model's logits so far" in results["cache_equals_no_cache[float8]"].reason


def test_overflow_in_float16_is_a_finding():
    def overflowing(side):
        side.model.model.norm.register_forward_hook(lambda module, arguments, output: output * 1e6 / 1e6)

    result = result_of("tiny:llama", "[dynamic]", plant=overflowing, plant_in_reference=overflowing, dtype="float16")
    assert (result.verdict, result.kind) == ("diverged", "floor")
    assert "not finite in float16" in result.reason


def test_a_failing_reference_is_not_blamed_on_the_engine():
    def broken(reference):
        reference.model.lm_head.forward = mock.Mock(side_effect=RuntimeError("no such kernel"))

    result = result_of("tiny:llama", "[dynamic]", plant_in_reference=broken)
    assert (result.verdict, result.reason) == ("not-run", "the reference pass failed: RuntimeError: no such kernel")


def test_a_fault_in_inferdiff_is_neither_a_finding_nor_green():
    with mock.patch.object(calls, "prove", side_effect=ZeroDivisionError("ours")):
        session = session_of("tiny:llama", "[dynamic]", "prefill_equals_eager[flash]")
    ours, other = sorted(session.summary.results, key=lambda each: each.check)
    assert (ours.verdict, ours.kind, other.verdict) == ("not-run", "internal-error", "pass")
    assert session.summary.exit_code == 2


def test_running_out_of_memory_is_not_a_crash():
    def greedy_for_memory(engine):
        faults.in_inputs(lambda call: torch.empty(2**60, dtype=torch.uint8))(engine)

    result = result_of("tiny:llama", "[dynamic]", plant=greedy_for_memory)
    assert (result.verdict, result.reason) == ("not-run", "the device ran out of memory")


def test_a_default_dtype_that_does_not_fit_costs_only_its_own_checks():
    with mock.patch.object(memory, "free_bytes", return_value=600_000):
        results = session_of("tiny:llama", "[dynamic]", dtypes=()).summary.results
    assert [(result.dtype, result.verdict) for result in results] == [
        ("float32", "not-run"),
        ("float16", "pass"),
        ("bfloat16", "pass"),
    ]
    assert "too large" in results[0].reason
