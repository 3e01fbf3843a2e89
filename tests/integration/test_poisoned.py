"""After some CUDA errors, every call of the same process fails. That costs one result, and then a fresh process."""

import os
import sys
from unittest import mock

import pytest
import torch

from helpers import results_of, verdicts
from inferdiff.engines.transformers import failures
from inferdiff.plugin import session
from records import ROOT, python, stored

CHECKS = {
    "cache_equals_no_cache[dynamic]": "pass",
    "cache_equals_no_cache[static]": "crashed",
    "cache_equals_no_cache[float8]": "crashed",
    "padded_batch_equals_alone": "pass",
    "chunked_prefill_equals_whole": "pass",
}
PLANTED = """
import torch, transformers
generate, linear = transformers.GenerationMixin.generate, torch.nn.Linear.forward

def fail(*arguments):
    raise RuntimeError("CUDA error: device-side assert triggered")

def poison(model):
    if model.device.type == "cuda":
        torch.zeros(1, device=model.device)[torch.tensor([5], device=model.device)]  # it fails only later
    else:
        torch.nn.Linear.forward = fail

def faulty(model, *ids, **call):
    if call.get("cache_implementation") in ("static", "quantized"):
        poison(model)
    return generate(model, *ids, **call)

transformers.GenerationMixin.generate = faulty
"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def available(checks):
    """Older releases of transformers have no float8 cache."""
    has_float8 = hasattr(sys.modules["transformers.cache_utils"], "Fp8QuantizedLayer")
    return {check: verdict for check, verdict in checks.items() if has_float8 or "float8" not in check}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_each_poisoning_check_is_one_crash_and_the_others_get_their_verdicts(device, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PLANTED)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    options = [f"--device={device}", "--dtype=float32", f"--out={tmp_path / 'out'}"]
    options += [f"--check={check}" for check in available(CHECKS)]
    run = python("-m", "inferdiff", "check", "tiny:llama", *options, env=os.environ | {"PYTHONPATH": path}, cwd=ROOT)
    results = stored(tmp_path / "out")
    assert {result["check"]: result["verdict"] for result in results} == available(CHECKS), run.stdout + run.stderr
    assert (run.returncode, len(results)) == (1, len(available(CHECKS)))
    for crash in (result for result in results if result["verdict"] == "crashed"):
        assert (crash["kind"], "device-side assert" in crash["reason"]) == ("crash:device", True)
        assert crash["input"]["prompt"]


def test_a_poisoned_worker_is_replaced(python_with):
    """Within one process of the run, so only the worker can be new."""
    with mock.patch.object(session, "ReplacementProcess", return_value=None):
        results = results_of("tiny:llama", "[static]", "padded_batch", python=python_with(PLANTED))
    assert list(verdicts(results).values()) == ["crashed", "pass"]


def test_a_reference_that_poisons_the_process_is_not_the_engines_crash():
    lost = mock.Mock(return_value=None)

    def poisoning(reference):
        def fail(*_):  # as with CUDA, the call itself returns
            lost.return_value = RuntimeError("CUDA error: an illegal memory access was encountered")

        reference.model.register_forward_hook(fail)

    with mock.patch.object(failures, "sticky_cuda_error", lost), mock.patch.object(session, "sticky_cuda_error", lost):
        results = results_of("tiny:llama", "[dynamic]", "padded_batch", plant_in_reference=poisoning)
    first, second = results.values()
    assert (first.verdict, "the reference pass failed" in first.reason) == ("not-run", True)
    assert second.verdict == "pass"
