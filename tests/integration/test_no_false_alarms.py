"""Healthy differences on which a naive noise floor raises an alarm. Each test also shows that it would."""

import contextlib
import random
import string
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import cache_utils

import faults
from helpers import result_of, results_of
from inferdiff.core.interfaces import RopeSwitch
from inferdiff.core.options import DTYPES
from inferdiff.engines.transformers import passes
from inferdiff.judge.floor import log_softmax
from inferdiff.models import tiny_config
from inferdiff.reference import precise, truth

pytestmark = pytest.mark.usefixtures("briefly")

GREEDY = "cache_equals_no_cache[dynamic]"


def accurate_rope(engine):
    rope = engine.model.config.rope_parameters

    def forward(hidden, position_ids):
        size = engine.model.config.head_dim
        angles = position_ids[..., None].double() * rope["rope_theta"] ** (-torch.arange(0, size, 2).double() / size)
        angles = torch.cat([angles, angles], dim=-1)
        return angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)

    engine.model.model.rotary_emb.forward = forward


@pytest.mark.parametrize("length", [2000, 8000])
def test_a_more_accurate_rope(length, tiny_folder, tmp_path):
    model = tiny_folder(num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=2)
    prompts = tmp_path / "long.txt"
    prompts.write_text("".join(random.Random(0).choices(string.ascii_letters, k=length)))
    run = {"plant": accurate_rope, "prompts": prompts}
    result = result_of(model, "prompts_match", **run)
    assert result.verdict == "pass"
    assert result.multiples["logits/median"] < 1
    with (
        mock.patch.object(truth, "promoted", contextlib.nullcontext),
        mock.patch.object(precise, "_recomputed_buffers", return_value={}),
    ):
        naive = result_of(model, "prompts_match", **run)
    assert naive.multiples["logits/median"] > 3


def float16_cache(engine):
    def update(original, layer, keys, values, *more, **keywords):
        return original(layer, keys.half().float(), values.half().float(), *more, **keywords)

    faults.replacing(cache_utils.DynamicLayer, "update", update)(engine)


def int8_activations(engine):
    def quantize(module, arguments):
        blocks = arguments[0].unflatten(-1, (-1, 32))
        scale = 127 / blocks.abs().amax(-1, keepdim=True)
        return ((blocks * scale).to(torch.float32).round().to(torch.int8) / scale).flatten(-2)

    for module in engine.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(quantize)


def float16_accumulation(engine):
    def linear(module, arguments, output):
        total = torch.zeros_like(output, dtype=torch.float16)
        for start in range(0, module.in_features, 16):
            total += (arguments[0][..., start : start + 16] @ module.weight[:, start : start + 16].T).half()
        return total.float()

    for module in engine.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(linear)


@pytest.mark.parametrize(
    ("model", "path", "declared"),
    [
        ("tiny:llama", float16_cache, {"cache": "float16"}),
        ("tiny:t5", float16_cache, {"cache": "float16"}),
        ("tiny:llama", int8_activations, {"activations": "int8"}),
        ("tiny:llama", float16_accumulation, {"accumulation": "float16"}),
    ],
)
def test_a_declared_precision_profile(model, path, declared):
    def declaring(engine):
        path(engine)
        engine.precision = replace(engine.precision, **declared)

    def declaring_and_broken(engine):
        declaring(engine)
        faults.first_cached_values_are_misread(engine)

    assert result_of(model, GREEDY, plant=declaring).verdict == "pass"
    assert result_of(model, GREEDY, plant=path).verdict == "diverged"
    assert result_of(model, GREEDY, plant=declaring_and_broken).verdict == "diverged"


def reporting_only(evidence):
    def reduce(trace):
        logprobs = log_softmax(trace.logits).astype(np.float32)
        if evidence == "token":
            return replace(trace, logits=None, logprobs=logprobs[np.arange(len(logprobs)), trace.tokens])
        ids = np.argsort(-logprobs)[:, :5]
        return replace(trace, logits=None, top=(ids, np.take_along_axis(logprobs, ids, -1)))

    def plant(engine):
        generate = engine.generate
        engine.generate = lambda *call: list(map(reduce, generate(*call)))

    return plant


@pytest.mark.parametrize("evidence", ["token", "top-k"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_poorer_evidence(evidence, dtype):
    results = results_of("tiny:llama", "prompts_match", "padded_batch", plant=reporting_only(evidence), dtype=dtype)
    assert [result.verdict for result in results.values()] == ["pass", "pass"]
    assert all(f"{evidence}/worst" in result.multiples for result in results.values())


@pytest.mark.parametrize("evidence", ["token", "top-k"])
def test_poorer_evidence_still_shows_a_small_fault(evidence):
    def plant(engine):
        reporting_only(evidence)(engine)
        faults.wrong_norm_epsilon(engine)

    assert result_of("tiny:llama", "prompts_match", plant=plant).verdict == "diverged"


ROPES = {
    "dynamic": {"max_position_embeddings": 48, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
    "longrope": {
        "max_position_embeddings": 512,
        "rope_parameters": {
            "rope_type": "longrope",
            "original_max_position_embeddings": 48,
            "factor": 512 / 48,
            "short_factor": [1.0] * 8,
            "long_factor": [4.0] * 8,
        },
    },
}


@pytest.fixture(params=ROPES)
def switching_model(request, tiny_folder):
    changes = ROPES[request.param]
    return tiny_folder(**changes | {"rope_parameters": changes["rope_parameters"] | {"rope_theta": 10000.0}})


def test_rope_that_changes_with_the_length(switching_model):
    results = results_of(switching_model)
    assert {result.verdict for result in results.values()} == {"pass", "not-run"}
    assert results["rope_switch"].verdict == "pass"
    assert any("After crossing the switch" in note for note in results["rope_switch"].notes)
    with mock.patch.object(RopeSwitch, "comparable_steps", lambda self, start, steps: steps):
        assert result_of(switching_model, "rope_switch").verdict == "diverged"


def test_a_rope_that_never_switches_is_caught(switching_model):
    def plant(engine):
        engine.model.model.rotary_emb.rope_type = "default"

    assert result_of(switching_model, "rope_switch", plant=plant).verdict == "diverged"


def test_ties_between_experts():
    run = {"dtype": "bfloat16", "seed": 1}
    checks = ("prompts_match", "prefill_equals_eager[flash]", "beam_scores", "padded_batch", "speculative_equals")
    results = results_of("tiny:mixtral", *checks, **run).values()
    assert {result.verdict for result in results} == {"pass"}
    assert max(result.multiples["routing"] for result in results) > 0  # some router did flip
    with mock.patch.object(passes.Passes, "routes", return_value=None):
        blind = results_of("tiny:mixtral", *checks, **run).values()
    # Without the routes the flip is a spike, and a case that has one gives no verdict.
    assert not any(result.is_finding for result in blind)
    assert any("tie between experts" in " ".join([result.reason, *result.notes]) for result in blind)


def test_a_loop_that_the_reference_shares():
    stuck = faults.stuck_on_one_token
    result = result_of("tiny:llama", "prompts_match", plant=stuck, plant_in_reference=stuck)
    assert result.verdict == "pass"
    assert all("character run" in generation["repetition"]["flags"] for generation in result.generations)


def test_a_checkpoints_own_generation_settings(tiny_folder):
    model = tiny_folder()
    (model / "generation_config.json").write_text(
        '{"do_sample": true, "temperature": 3.0, "repetition_penalty": 5.0, "no_repeat_ngram_size": 1,'
        ' "min_length": 99, "num_beams": 3, "length_penalty": 4.0, "forced_eos_token_id": 9, "eos_token_id": [2, 7]}'
    )
    results = results_of(model, "prompts_match", "beam_scores", "slow_search")
    assert [result.verdict for result in results.values()] == ["pass"] * 3


def test_a_router_that_takes_maxima_is_followed_too():
    result = result_of("tiny:phimoe@31", "prompts_match", dtype="float16", seed=31, profile="sweep")
    assert result.verdict == "pass"
    assert "routing" in result.multiples


@pytest.mark.parametrize(
    ("model", "reason"), [("kolibri1_1", "rounds to 8-bit floats"), ("xlnet", "feeds this model tokens of its own")]
)
def test_a_model_without_a_truth_is_not_judged(model, reason, monkeypatch):
    monkeypatch.delitem(tiny_config._EXCEPTIONS, "kolibri1_1")  # which leaves out the layers that round
    result = result_of(f"tiny:{model}", "prompts_match", profile="sweep")
    assert result.verdict == "not-run"
    assert reason in result.reason


def test_a_table_of_sines_survives_in_a_tiny_model():
    assert result_of("tiny:roformer", "padded_batch", profile="sweep").verdict == "pass"
