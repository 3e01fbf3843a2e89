"""Compiled ``generate``, and the turns that checks which compile take on a GPU."""

import functools
from collections import Counter
from unittest import mock

import pytest
import torch

import faults
from helpers import result_of, session_of
from inferdiff.core.options import DTYPES, Options
from inferdiff.core.target import Target
from inferdiff.runner import turns
from reproducing import exits, script_of

COMPILED = "compiled_equals_uncompiled"
ONE_CASE = {"replay": {"prompt": list(range(8, 21))}, "diagnose": 0}
ONLY_WHEN_COMPILED = """
import torch, transformers
transformers.models.llama.modeling_llama.LlamaMLP.forward = lambda mlp, x: mlp.down_proj(
    mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x) * (1.01 if torch.compiler.is_compiling() else 1.0)
)
"""
WITHOUT_INDUCTOR = "import torch; torch.compiler.set_stance(force_backend='eager')\n"


@pytest.fixture
def without_inductor():
    """torch still captures and runs the graph, and spends no time on C++."""
    with torch.compiler.set_stance(force_backend="eager"):
        yield


@pytest.fixture
def model(tiny_folder):
    return tiny_folder(num_hidden_layers=1)


def wrong_when_compiled(engine):
    def scaled(module, arguments, output):
        return output * 1.01 if torch.compiler.is_compiling() else output

    engine.model.model.layers[0].mlp.register_forward_hook(scaled)


@pytest.mark.slow
def test_a_model_that_inductor_compiles_passes(model):
    result = result_of(model, COMPILED, **ONE_CASE)
    assert (result.verdict, result.positions) == ("pass", 20), result.reason
    assert result.paths == ["compiled steps, sdpa attention, StaticCache"]


@pytest.mark.usefixtures("without_inductor")
def test_a_fault_in_the_compiled_code_alone_is_found_and_its_script_shows_it(model, tmp_path):
    results = session_of(model, COMPILED, "[static]", plant=wrong_when_compiled, diagnose=0).summary.results
    assert [result.verdict for result in results] == ["pass", "diverged"]
    script = script_of(results[1], tmp_path)
    exits(1, script, first=WITHOUT_INDUCTOR + ONLY_WHEN_COMPILED)
    exits(0, script, first=WITHOUT_INDUCTOR)


@pytest.mark.usefixtures("without_inductor")
def test_a_graph_that_keeps_the_cache_of_its_first_call_is_found(model):
    def plant(engine):
        compile_step, first = engine.model.get_compiled_call, {}

        def stale(step, **inputs):
            kept = first.setdefault("cache", inputs["cache"])
            if kept is not inputs["cache"]:
                inputs["cache"].layers[0].values[:, :, :13] = kept.layers[0].values[:, :, :13]
            return step(**inputs)

        engine.model.get_compiled_call = lambda config: functools.partial(stale, compile_step(config))

    result = result_of(model, COMPILED, plant=plant, **ONE_CASE)
    assert (result.verdict, result.positions) == ("diverged", 20)


def test_steps_that_stay_uncompiled_are_no_pass(model):
    with torch.compiler.set_stance("force_eager"):
        result = result_of(model, COMPILED, **ONE_CASE)
    assert (result.verdict, result.reason) == ("not-run", "generate ran its decoding steps uncompiled")


def test_a_fault_of_the_static_cache_is_left_to_its_own_check():
    plant = faults.empty_slots_of_a_static_cache_are_attended
    static, compiled = session_of("tiny:llama", COMPILED, "[static]", plant=plant, diagnose=0).summary.results
    assert (static.verdict, compiled.verdict) == ("diverged", "not-run")
    assert "uncompiled static cache fails already" in compiled.reason


def dealt(models, checks):
    items = [(model, check, dtype) for model in range(models) for dtype in DTYPES for check in range(checks)]
    return turns.with_a_turn({each: ("a suite", each[1], Target(each[0], "e", "cuda", each[2])) for each in items})


@pytest.mark.parametrize("checks", [1, 3])
@pytest.mark.parametrize("models", [1, 2, 3, 7])
def test_every_model_and_check_gets_a_turn_and_the_dtypes_share_them(models, checks):
    chosen = dealt(models, checks)
    of_models, of_checks, of_dtypes = map(Counter, zip(*chosen, strict=True))
    assert (len(chosen), len(of_models), len(of_checks)) == (max(models, checks), models, checks)
    assert (len(of_dtypes), "float32" in of_dtypes) == (min(len(chosen), len(DTYPES)), True)


@pytest.mark.parametrize(
    ("options", "device", "taken"),
    [
        ({}, "cuda:1", True),
        ({}, "cpu", False),
        ({"profile": "nightly"}, "cuda", False),
        ({"checks": ["x"]}, "cuda", False),
    ],
)
def test_only_the_quick_profile_on_a_gpu_takes_turns(options, device, taken):
    assert turns.are_taken(Options(**options), device) is taken


@pytest.mark.usefixtures("without_inductor")
def test_a_check_without_a_turn_is_not_run_and_one_with_a_turn_runs_one_case(model):
    with mock.patch.object(turns, "are_taken", return_value=True):
        results = session_of(model, COMPILED, dtype=None).summary.results
    assert [(result.verdict, result.cases) for result in results] == [("pass", 1), ("not-run", 0), ("not-run", 0)]
    assert results[1].reason == turns.NO_TURN
