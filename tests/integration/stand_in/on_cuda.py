"""Tests that need the stand-in as cuda:0. ../test_stand_in.py runs them, in a process of their own."""

import gc
import os
import runpy
import socket
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from kernels._internals.layer import layer as kernel_layers

import inferdiff
import local_kernels
import stand_in_device
from helpers import result_of, results_of, session_of, verdicts
from inferdiff.checks.quantization import weights
from inferdiff.core.errors import NotRun
from inferdiff.core.results import INTERNAL_ERROR, NOT_APPLICABLE
from inferdiff.core.target import Target
from inferdiff.core.trace import Forced, Precision, Trace
from inferdiff.engines.registry import RECIPES
from inferdiff.engines.transformers import loading
from inferdiff.models import memory
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.plugin.collection import TARGET
from inferdiff.reference import weight_errors
from inferdiff.reference.sweeps import StreamedReference
from inferdiff.reference.truth import TransformersReference
from inferdiff.worker import environments
from reproducing import script_of

IDS = [list(range(20, 33))]
TRACE = Trace(tuple(range(10, 30)), tuple(range(50, 56)), Forced(6), Precision.plain("float32"))
HUB, CACHE = "prefill_equals_eager[hub]", "cache_equals_no_cache[dynamic]"
RUNTIME, WEIGHTS = "runtime_equals_dequantized", "weights_lose_only_their_bits"
ON_CUDA = {"device": "cuda", "diagnose": 0}
QUANTIZED = ON_CUDA | {"quantize": ["w4a16"], "dtype": "bfloat16"}


def as_a_user_loads_it(folder, device_map="cuda", **more):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, **more)


# Hub kernels


@pytest.fixture
def wrong_rope(monkeypatch):
    monkeypatch.setenv(local_kernels.WRONG, "rope")


@pytest.fixture
def no_kernels(monkeypatch, tmp_path):
    """A host without a network that has never fetched a kernel."""
    monkeypatch.delenv("LOCAL_KERNELS")
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setattr(kernel_layers, "_CACHED_LAYER", {})


@pytest.mark.parametrize("kernel", ["rope", "norm"])
def test_assert_agree_holds_a_model_against_itself_without_its_hub_kernels(kernel, tiny_folder, monkeypatch):
    model = as_a_user_loads_it(tiny_folder())
    inferdiff.assert_agree(model, model, prompts=IDS, new_tokens=2)
    monkeypatch.setenv(local_kernels.WRONG, kernel)
    with pytest.raises(AssertionError, match="runs hub kernels for RMSNorm, SiLU, rotary_pos_emb"):
        inferdiff.assert_agree(model, model, prompts=IDS, new_tokens=2)


@pytest.mark.usefixtures("wrong_rope")
def test_a_reference_with_a_wrong_hub_kernel_convicts_no_plain_model(tiny_folder):
    """In training mode, since transformers swaps its kernels in again when the mode changes."""
    in_training = as_a_user_loads_it(folder := tiny_folder()).train()
    inferdiff.assert_agree(in_training, as_a_user_loads_it(folder, use_kernels=False), prompts=IDS, new_tokens=2)


@pytest.mark.parametrize("kernel", ["rope", "norm"])
def test_measure_loss_sees_a_wrong_hub_kernel_that_both_sides_have(kernel, tiny_folder, tmp_path, monkeypatch):
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cuda")
    places["model.layers"] = "disk"  # accelerate's hooks then wrap the kernels
    hooked = as_a_user_loads_it(tiny_folder(), places, offload_folder=tmp_path / "offloaded")
    models = as_a_user_loads_it(tiny_folder()), hooked
    assert max(inferdiff.measure_loss(model, model, texts=IDS).kl.value for model in models) < 1e-6
    monkeypatch.setenv(local_kernels.WRONG, kernel)
    assert min(inferdiff.measure_loss(model, model, texts=IDS).kl.value for model in models) > 1e-3


@pytest.mark.parametrize("host", ["wrong_rope", "no_kernels"])
def test_the_streamed_reference_neither_runs_nor_fetches_hub_kernels(host, request, tiny_folder):
    request.getfixturevalue(host)
    streamed = StreamedReference(checkpoint_source(tiny_folder()), "cuda", "float32", 10**8).rescore(TRACE)
    on_the_cpu = TransformersReference(tiny_folder(), "cpu", "float32").rescore(TRACE)
    np.testing.assert_allclose(streamed.truth, on_the_cpu.truth, atol=1e-10)
    np.testing.assert_allclose(streamed.plain, on_the_cpu.plain, atol=1e-5)


@pytest.mark.usefixtures("no_kernels")
def test_without_a_network_only_the_hub_kernels_are_not_run():
    with mock.patch.object(memory, "must_stream", return_value=True):
        results = results_of("tiny:llama", HUB, CACHE, **ON_CUDA)
    assert verdicts(results) == {HUB: "not-run", CACHE: "pass"}
    assert "the hub kernels cannot be fetched" in results[HUB].reason
    assert "offline mode" in results[HUB].reason


@pytest.mark.usefixtures("no_kernels")
def test_a_hub_that_never_answers_is_waited_for_once_and_briefly(monkeypatch):
    from inferdiff.engines.transformers import hub_kernels

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_kernels, "_SECONDS_TO_ANSWER", 0.2)
        hub_kernels._hub_answers.cache_clear()
        results = results_of("tiny:llama", "[hub]", **ON_CUDA)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert [result.reason.split(":")[0] for result in results.values()] == ["the hub kernels cannot be fetched"] * 3


def test_hub_kernels_that_are_switched_off_or_cannot_be_built_are_not_run(monkeypatch):
    monkeypatch.setenv(local_kernels.WRONG, "compiler")
    assert "the engine refuses: CalledProcessError" in result_of("tiny:llama", HUB, **ON_CUDA).reason
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    assert "USE_HUB_KERNELS" in result_of("tiny:llama", HUB, **ON_CUDA).reason


def test_hub_kernels_that_are_never_called_are_no_pass():
    def unused_norm(engine):
        engine.model.spare = transformers.models.llama.modeling_llama.LlamaRMSNorm(4)

    assert result_of("tiny:t5", HUB, **ON_CUDA).kind == NOT_APPLICABLE
    result = result_of("tiny:t5", HUB, plant=unused_norm, **ON_CUDA)
    assert (result.verdict, "never ran" in result.reason) == ("not-run", True)


def test_a_model_without_attention_has_its_hub_kernels_checked(monkeypatch):
    checks = HUB, "prefill_equals_eager[efficient]"
    monkeypatch.setenv(local_kernels.WRONG, "convolution")
    results = results_of("tiny:mamba", *checks, **ON_CUDA)
    assert (results[HUB].verdict, results[checks[1]].kind) == ("diverged", NOT_APPLICABLE)
    monkeypatch.delenv(local_kernels.WRONG)
    assert result_of("tiny:mamba", HUB, **ON_CUDA).verdict == "pass"


@pytest.mark.parametrize(("host", "verdict"), [(None, "pass"), ("wrong_rope", "diverged"), ("no_kernels", "not-run")])
def test_a_quantized_model_runs_hub_kernels_only_in_their_own_check(host, verdict, request):
    if host:
        request.getfixturevalue(host)
    with mock.patch.object(memory, "must_stream", return_value=True):
        results = results_of("tiny:llama", RUNTIME, WEIGHTS, HUB, profile="sweep", **QUANTIZED)
    assert verdicts(results) == {RUNTIME: "pass", WEIGHTS: "pass", HUB: verdict}


def test_the_script_of_a_finding_runs_the_hub_kernels_and_no_tf32(monkeypatch, tmp_path):
    monkeypatch.setenv(local_kernels.WRONG, "rope")
    script = script_of(result_of("tiny:llama", HUB, **ON_CUDA), tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # so that it is put back
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32")
    for wrong, code in (("rope", 1), ("none", 0)):
        monkeypatch.setenv(local_kernels.WRONG, wrong)
        torch.backends.cuda.matmul.allow_tf32 = True  # as a library may leave it
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script), run_name="__main__")
        assert (ended.value.code, os.environ["TRITON_F32_DEFAULT"]) == (code, "ieee")
        assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("device", "builds"), [("cpu", ["llamacpp"]), ("cuda", ["llamacpp", "llamacpp-cuda"])])
def test_llama_cpp_is_set_up_for_the_device_of_the_selected_checks(device, builds, request, monkeypatch):
    root = request.config.pluginmanager.get_plugin(str(request.config.rootpath / "conftest.py"))
    target = Target("tiny:bpe::q4_0", "llamacpp", device, "q4_0")
    check = SimpleNamespace(callspec=SimpleNamespace(params={TARGET: target}))
    monkeypatch.setenv("INFERDIFF_SET_UP_WORKERS", "1")
    with mock.patch.object(environments, "set_up") as set_up:
        root.pytest_collection_finish(SimpleNamespace(items=[check], config=request.config))
    assert [call.args for call in set_up.call_args_list] == [(name, RECIPES[name]) for name in builds]


# The device's memory


@pytest.fixture
def originals(monkeypatch):
    """The devices on which the check of the weights has tried to run its original."""
    devices, measure = [], weight_errors.measure_weights

    def noting(original, stored, device, *more):
        devices.append(device)
        return measure(original, stored, device, *more)

    monkeypatch.setattr(weight_errors, "measure_weights", noting)
    return devices


@pytest.fixture
def leave_free():
    """Takes all of the device's memory but so many bytes, as another process would."""
    taken = []

    def take(size):
        gc.collect()
        taken.append(torch.cuda.mem_get_info()[0] - size)
        stand_in_device.memory.allocate(taken[-1])

    yield take
    stand_in_device.memory.release(sum(taken))


def test_an_original_that_does_not_fit_is_compared_on_the_cpu(originals, leave_free, tiny_folder):
    roomy = result_of("tiny:llama", WEIGHTS, **QUANTIZED)
    in_float32 = 4 * loading.skeleton(tiny_folder()).num_parameters()
    leave_free(in_float32)
    cramped = result_of("tiny:llama", WEIGHTS, **QUANTIZED)
    assert cramped.verdict == "pass", cramped.reason
    assert (cramped.multiples, originals) == (roomy.multiples, ["cuda", "cuda", "cpu"])


def test_an_original_whose_room_is_taken_meanwhile_is_compared_on_the_cpu(originals, leave_free, monkeypatch):
    room_for = weights.memory.room_for_reference

    def taken_meanwhile(parameters, device, dtype, cap):
        room = room_for(parameters, device, dtype, cap)
        if (device, dtype) == ("cuda", "float32"):
            leave_free(0)
        return room

    monkeypatch.setattr(weights.memory, "room_for_reference", taken_meanwhile)
    assert (result_of("tiny:llama", WEIGHTS, **QUANTIZED).verdict, originals) == ("pass", ["cuda", "cpu"])


def test_a_reference_without_room_for_its_wide_copy_does_without(leave_free, tiny_folder):
    in_float32 = 4 * loading.skeleton(folder := tiny_folder()).num_parameters()
    expected = TransformersReference(folder, "cpu", "float32").rescore(TRACE).truth
    leave_free(2 * in_float32)
    np.testing.assert_allclose(TransformersReference(folder, "cuda", "float32").rescore(TRACE).truth, expected)
    leave_free(in_float32 // 2)
    with pytest.raises(NotRun, match="ran out of memory"):
        TransformersReference(folder, "cuda", "float32")


class FailingOnceEverywhere:
    """Refuses the first allocation of each place in the adapters, the reference and the checks."""

    FOLDERS = tuple(str(Path(inferdiff.__file__).with_name(name)) for name in ("engines", "reference", "api"))

    def __init__(self, monkeypatch):
        self.places = set()
        self._allocate = stand_in_device.memory.allocate
        monkeypatch.setattr(stand_in_device.memory, "allocate", self.allocate)

    def allocate(self, size):
        calls, frame = [], sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_filename.startswith(self.FOLDERS):
                calls.append((frame.f_code.co_name, frame.f_lineno))
        place = tuple(calls[-3:])  # the outermost
        if place and place not in self.places:
            self.places.add(place)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self._allocate(size)

    def repeat(self, attempt):
        """Yields what the attempt gives, until it gets through without a failure."""
        failures = -1
        while failures < len(self.places):
            failures = len(self.places)
            yield attempt()


def test_running_out_of_memory_anywhere_costs_only_verdicts(monkeypatch):
    failing = FailingOnceEverywhere(monkeypatch)
    checks = CACHE, "embeddings", "continuous"
    for session in failing.repeat(lambda: session_of("tiny:llama", *checks, profile="sweep", **ON_CUDA)):
        assert session.error is None
        for result in session.summary.results:
            assert result.kind != INTERNAL_ERROR, result.details["traceback"]
            assert result.verdict == "pass" or (result.verdict == "not-run" and "memory" in result.reason), result
    assert {result.verdict for result in session.summary.results} == {"pass"}
    assert len(failing.places) > 8


def test_assert_agree_gives_no_verdict_where_its_reference_runs_out_of_memory(monkeypatch, tiny_folder):
    reference = as_a_user_loads_it(folder := tiny_folder())
    candidate = as_a_user_loads_it(folder, "cpu", dtype="bfloat16")
    failing = FailingOnceEverywhere(monkeypatch)

    def outcome():
        try:
            return inferdiff.assert_agree(reference, candidate, prompts=IDS, new_tokens=2)
        except inferdiff.NotCompared as reason:
            return str(reason)

    *reasons, agreement = failing.repeat(outcome)
    assert all("out of memory" in reason for reason in reasons if isinstance(reason, str))
    assert len(reasons) > 3
    assert agreement.positions >= 8
