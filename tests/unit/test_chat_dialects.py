"""What is assumed of servers that cannot run here. Each answer has the shape that the server's source gives it."""

from types import SimpleNamespace

import numpy as np
import pytest

from inferdiff.core.responses import ChatResponse, Choice, TokenLogprob
from inferdiff.core.sampler import Drawn, Sampler
from inferdiff.engines.server.dialects import DIALECTS, dialect_of
from inferdiff.engines.server.served import Served
from inferdiff.judge.picks import Picks

OLLAMA, SGLANG = DIALECTS["Ollama"], DIALECTS["SGLang"]


def client_that_gets(answers):
    return SimpleNamespace(optional_object=lambda path, body=None: answers.get(path, {}), sanitize=str)


@pytest.mark.parametrize(
    ("release", "settings", "is_ignored"),
    [
        ("0.5.23", {}, True),
        ("0.5.23", {"enable_deterministic_inference": True}, False),
        ("1.0.1", {}, False),
        ("1.0.1", {"speculative_algorithm": "EAGLE"}, True),
    ],
)
def test_sglang_takes_a_seed_only_in_some_modes(release, settings, is_ignored):
    served = Served("", "", "model", SGLANG.kind, release)
    assert bool(SGLANG.why_seeds_are_ignored(client_that_gets({"/server_info": settings}), served)) == is_ignored


@pytest.mark.parametrize(("tokens", "is_right"), [((0, 1), True), ((1, 2), False), ((0, 0), False)])
def test_sglangs_repetition_penalty_counts_only_the_output(tokens, is_right):
    sampler, [rules] = Sampler(temperature=0, repetition_penalty=2.0), SGLANG.traits.sampler_rules
    drawn = Drawn(prompt=(0,), tokens=tokens, logits=np.array([[3.0, 2.5, 2.0]] * 2))
    assert Picks.of([drawn], sampler, rules).follow(sampler) == is_right


@pytest.mark.parametrize(
    ("level", "quantization", "dtype"),
    [("nvfp4", "nvfp4", None), ("int8", "int8", None), ("bfloat16", None, "bfloat16")],
)
def test_ollamas_safetensors_run_on_mlx_in_their_own_precision(level, quantization, dtype):
    client = client_that_gets({"/api/show": {"details": {"format": "safetensors", "quantization_level": level}}})
    served = OLLAMA.describe(client, Served("", "", "model", OLLAMA.kind), {})
    assert (served.quantization, served.dtype, dialect_of(served).traits.runs_ggml) == (quantization, dtype, False)


@pytest.mark.parametrize(
    ("names", "has_a_gap"), [(["a", "b"], False), (["a", "b", ""], False), (["a"], True), (["é", ""], True)]
)
def test_a_token_that_ollama_drops_shows_whether_or_not_its_end_token_is_listed(names, has_a_gap):
    choice = Choice(finish="stop", logprobs=[TokenLogprob(name, -1.0, []) for name in names])
    assert ChatResponse([choice], new_tokens=3).lists_too_few == has_a_gap
