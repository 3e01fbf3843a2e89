"""Faults that only an order of calls shows."""

import contextlib
import itertools
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from helpers import result_of, results_of, session_of, verdicts
from inferdiff import replay
from inferdiff.core.errors import Crash
from inferdiff.runner.earlier import remember
from records import issue_for
from reporting import finding

STATE, PROMPTS = "call_order_changes_nothing", "prompts_match_the_reference"


def stale(leaves, spoil=lambda hidden: hidden * 1.001):
    """After a pass that ``leaves`` picks by its shape, all passes of one row are spoiled."""

    def hook(module, _, hidden):
        was, module.left = getattr(module, "left", False), getattr(module, "left", False) or leaves(*hidden.shape[:2])
        return spoil(hidden) if was and len(hidden) == 1 else hidden

    return lambda engine: engine.model.model.norm.register_forward_hook(hook)


def calls(result):
    return [step["call"] for step in result.input["calls"]]


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        ("t5", "transformers"),
        ("mamba", "transformers"),
        ("llama", "transformers"),
        ("llama", "ctranslate2"),
        ("t5", "ctranslate2"),
        pytest.param("llama", "llamacpp", marks=pytest.mark.slow),
    ],
)
def test_a_healthy_engine_passes(model, engine, request):
    if engine == "llamacpp":
        request.getfixturevalue("llama_python")
    result = result_of(f"tiny:{model}", STATE, engines=[engine], profile="nightly" if model == "llama" else "quick")
    assert (result.verdict, result.notes, result.cases > 3) == ("pass", [], True)


def test_state_left_by_a_search_shrinks_to_two_calls():
    results = results_of("tiny:llama", STATE, PROMPTS, "beam_scores", plant=stale(lambda rows, _: rows > 1))
    assert [check for check, verdict in verdicts(results).items() if verdict != "pass"] == [STATE]
    assert calls(results[STATE]) == ["search", "generate"]


def test_the_machine_finds_what_no_fixed_order_has():
    plant = stale(lambda rows, length: rows > 1 and length == 2, spoil=lambda hidden: hidden[None, None].view(7))
    result = result_of("tiny:llama", STATE, plant=plant, profile="nightly")
    assert (result.verdict, len(calls(result))) == ("crashed", 2)
    assert result.details["call"].startswith("search(2 tokens), then ")


@pytest.mark.slow
def test_a_reset_that_keeps_the_record_of_a_cleared_cache(python_with, llama_python):
    code = "import llama_cpp\nllama_cpp.Llama.reset = lambda self: self._ctx.kv_cache_clear()"
    result = result_of("tiny:llama", STATE, engines=["llamacpp"], python=python_with(code, llama_python))
    assert result.is_finding
    assert len(calls(result)) == 3
    assert calls(result)[1] == "reset"
    stored = json.loads(result.to_line())
    assert [replay(stored), replay(stored | {"run": {}})] == [1, 0]


def test_a_death_of_the_engine_shrinks_too(python_with):
    code = """
import os, ctranslate2
unload = ctranslate2.Generator.unload_model
def faulty(self):
    unload(self)
    ctranslate2.Generator.generate_batch = lambda *_, **__: os.abort()
ctranslate2.Generator.unload_model = faulty
"""
    result = result_of("tiny:llama", STATE, engines=["ctranslate2"], python=python_with(code))
    assert (result.kind, calls(result)) == ("crash:SIGABRT", ["reset", "generate"])


def test_an_order_of_calls_is_replayed_under_another_seed(tmp_path):
    plant = stale(lambda rows, _: rows > 1)
    found, mended, back = (
        session_of("tiny:llama", STATE, plant=each, seed=seed, out=tmp_path, profile="sweep")
        for seed, each in enumerate((plant, None, plant))
    )
    assert "0 new, 1 fixed" in mended.text
    assert back.summary.results[0].input == found.summary.results[0].input


def test_calls_that_the_engine_does_not_have_are_not_replayed(tmp_path):
    fitting = [{"call": "generate", "prompt": [5, 6]}]
    unfit = [[{"call": "generate", "prompt": [10**6]}], [{"call": "set", "name": "gone", "value": 1}], [], ["reset"]]
    for calls in (*unfit, fitting):
        remember(tmp_path, finding(suite="state", check=STATE, input={"calls": calls}))
    result = result_of("tiny:llama", STATE, out=tmp_path, profile="sweep")
    assert (result.verdict, result.details["replayed"]) == ("pass", [{"calls": fitting}])


def test_a_tie_between_experts_is_no_finding():
    """A kept static cache is longer than a fresh one, and rounds otherwise. With AVX2, that picks another expert."""
    settings = {"cache_implementation": "static", "repetition_penalty": 1.3}
    steps = [{"call": "set", "name": name, "value": value} for name, value in settings.items()]
    steps += [{"call": "fail", "prompt": [80] * 13}, {"call": "generate", "prompt": [80, 67]}]
    assert result_of("tiny:mixtral", STATE, dtype="bfloat16", replay={"calls": steps}).verdict == "pass"


def test_state_that_picks_other_experts_is_a_finding():
    def plant(engine):
        def hook(module, arguments):
            was, module.left = getattr(module, "left", False), True
            return (-arguments[0],) if was else arguments

        engine.model.model.layers[0].mlp.register_forward_pre_hook(hook)

    result = result_of("tiny:mixtral", STATE, plant=plant, diagnose=0)
    assert (result.kind, result.multiples["routing"] > 1000) == ("state", True)


def after_the_first_call(change):
    """``change`` edits each trace of a session's later calls."""

    def plant(engine):
        new_session = engine.new_session

        def faulty():
            session, count = new_session(), itertools.count()
            generate = session.generate
            session.generate = lambda prompt: [*map(change, generate(prompt))] if next(count) else generate(prompt)
            return session

        engine.new_session = faulty

    return plant


@pytest.mark.parametrize("steps", [[], [{"call": "set", "name": "repetition_penalty", "value": 1.3}]])
def test_another_token_is_a_finding_unless_the_two_are_tied(steps):
    def worst_last(trace):
        """The scores differ by one unit in the last place, as they may after a kept cache."""
        tokens = (*trace.tokens[:-1], int(trace.logits[-1].argmin()))
        return replace(trace, tokens=tokens, logits=np.nextafter(trace.logits, np.float32(np.inf) * trace.logits))

    twice = [*steps, *[{"call": "generate", "prompt": [80, 67]}] * 2]
    result = result_of("tiny:llama", STATE, plant=after_the_first_call(worst_last), replay={"calls": twice})
    assert (result.kind, "At token 4 it chose id" in result.reason) == ("state", True)


def test_another_token_that_is_tied_is_no_finding():
    def with_twins(side):
        for model in filter(None, (side.model, getattr(side, "truth", None))):
            model.lm_head.weight.data[64:] = model.lm_head.weight.data[:64]

    def other_twin(trace):
        tokens = (*trace.tokens[:-1], (trace.tokens[-1] + 64) % 128)
        return replace(trace, tokens=tokens, logits=np.nextafter(trace.logits, np.float32(np.inf) * trace.logits))

    def plant(engine):
        with_twins(engine)
        after_the_first_call(other_twin)(engine)

    twice = {"calls": [{"call": "generate", "prompt": [80, 67]}] * 2}
    result = result_of("tiny:llama", STATE, plant=plant, plant_in_reference=with_twins, replay=twice)
    assert (result.verdict, "choice" in result.multiples) == ("pass", True)


def test_an_accepted_finding_hides_no_other(tmp_path):
    """The fixed orders search before they abandon a stream."""
    (issues := tmp_path / "known.toml").write_text(issue_for(STATE, kinds=["state"]))

    def plant(engine):
        stale(lambda rows, _: rows > 1)(engine)
        session = type(engine.new_session())
        patches.enter_context(mock.patch.object(session, "abandon", side_effect=Crash("crash:KeyError", "Planted.")))

    with contextlib.ExitStack() as patches:
        result = result_of("tiny:llama", STATE, plant=plant, known_issues=[issues], accept=["ours"])
    assert (result.kind, result.accepted, calls(result)) == ("crash:KeyError", False, ["abandon"])


def test_shrinking_keeps_to_its_budget():
    result = result_of("tiny:llama", STATE, plant=stale(lambda rows, _: rows > 1), diagnose=1e-9)
    assert len(calls(result)) > 2
    assert "see --diagnose" in result.notes[0]
