"""Faults below the noise floor of 16 bits are caught and named, from an engine and from recorded scores."""

import functools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import faults
import inferdiff
import slight
from helpers import result_of, results_of, session_of
from inferdiff.cli import main
from records import stored
from reproducing import exits, planting, replay_command_of, script_of, shell_exits
from serving import llama_server, tiny_file

POOLED, RECORDED = "pooled_scores_have_no_bias", "recorded_scores_match_the_reference"


def named(result):
    suspect = result.diagnosis.get("suspect", {})
    return suspect.get("name"), suspect and suspect["estimate"] / suspect["model"]


@pytest.mark.parametrize(
    ("plant", "name", "factor"),
    [
        (slight.rope_base, "RoPE base", 0.98),
        (slight.rope_base, "RoPE base", 0.1),
        (slight.attention_scale, "attention scale", 1.01),
        (slight.temperature, "temperature", 1.01),
    ],
)
def test_a_suspect_is_named_and_estimated(plant, name, factor):
    result = result_of("tiny:llama", POOLED, plant=plant(factor), dtype="bfloat16")
    assert named(result) == (name, pytest.approx(factor, abs=abs(1 - factor) / 4))


def test_the_other_checks_do_not_see_so_small_a_fault():
    assert result_of("tiny:llama", "prompts_match", plant=slight.temperature(1.01), dtype="bfloat16").verdict == "pass"


@pytest.mark.parametrize("factor", [1.1, 1.5])
def test_a_fault_that_is_no_suspect_is_blamed_on_none(factor):
    result = result_of("tiny:llama", POOLED, plant=slight.one_mlp(factor), dtype="float16")
    assert (result.verdict, named(result)[0]) == ("diverged", None)


def test_a_bias_that_rounding_the_setting_would_give_is_no_finding():
    assert result_of("tiny:llama", POOLED, plant=slight.attention_scale(1.002), dtype="float16").verdict == "pass"


def test_a_change_that_would_have_shown_does_show():
    visible = result_of("tiny:llama", POOLED, dtype="bfloat16").details["pooled"]["visible"]
    for name, plant in (("temperature", slight.temperature), ("attention scale", slight.attention_scale)):
        result = result_of("tiny:llama", POOLED, plant=plant(1 + 1.1 * visible[name]), dtype="bfloat16", diagnose=0)
        assert result.verdict == "diverged"


@pytest.mark.parametrize(
    ("model", "field", "value", "said"),
    [
        ("tiny:mistral", "sliding_window", 9, "its sliding window were 9; the model's is 8"),
        ("tiny:gemma2", "final_logit_softcapping", None, "it had no soft cap on the logits"),
    ],
)
def test_a_setting_that_is_grossly_wrong_is_named(model, field, value, said):
    assert said in result_of(model, POOLED, plant=lambda engine: setattr(engine.model.config, field, value)).hint


def rollouts(folder, file, count=8, length=40, change=lambda entry: entry, before=(), **sampling):
    """Sampled in bfloat16, with the scores that the sampler saw."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    torch.manual_seed(0)
    prompts = torch.randint(3, 100, (count, 12))
    fed = torch.cat([torch.tensor([before] * count, dtype=torch.long), prompts], dim=1)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "eos_token_id": None} | sampling
    made = model.generate(
        fed, attention_mask=torch.ones_like(fed), output_scores=True, return_dict_in_generate=True, **settings
    )
    tokens, scores = made.sequences[:, fed.shape[1] :], torch.stack(made.scores, dim=1).log_softmax(-1)
    rows = zip(prompts.tolist(), tokens.tolist(), scores.gather(-1, tokens[..., None])[..., 0].tolist(), strict=True)
    entries = (dict(zip(("prompt_ids", "completion_ids", "logprobs"), row, strict=True)) for row in rows)
    file.write_text("".join(json.dumps(change(entry)) + "\n" for entry in entries))
    return result_of(file, RECORDED, reference=str(folder), dtype=None)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_healthy_rollouts_pass_with_their_ratios(model_type, tiny_folder, tmp_path):
    result = rollouts(tiny_folder(model_type), tmp_path / "scores.jsonl")
    assert (result.verdict, result.dtype, result.positions) == ("pass", "bfloat16", 320)
    recorded, floor = (result.details["ratios"][side]["token"] for side in ("file", "floor"))
    assert 1 < recorded < 5 * floor
    assert "bfloat16 (see --dtype)" in result.details["caveat"]


@pytest.mark.parametrize("temperature", [0.85, 0.7])
def test_forty_tokens_show_a_temperature(temperature, tiny_folder, tmp_path):
    result = rollouts(tiny_folder(), tmp_path / "scores.jsonl", count=1, temperature=temperature)
    assert named(result) == ("temperature", pytest.approx(temperature, abs=0.02))


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"top_k": 20}, "the scores after top_k=20, and"),
        ({"temperature": 0.7, "top_p": 0.9}, "and top_p=0.9, and"),
        ({"change": lambda entry: entry | {"logprobs": [-1.0, *entry["logprobs"][:-1]]}}, "that of the token before"),
        ({"before": (1,)}, "one more BOS token"),
    ],
)
def test_the_usual_mistakes_of_rollouts_are_named(how, said, tiny_folder, tmp_path):
    assert said in rollouts(tiny_folder(bos_token_id=1), tmp_path / "scores.jsonl", **how).hint


@pytest.mark.parametrize("score", [-30.0, float("nan")])
def test_one_wrong_score_is_found(score, tiny_folder, tmp_path):
    result = rollouts(
        tiny_folder(), tmp_path / "s.jsonl", change=lambda entry: entry | {"logprobs": [score, *entry["logprobs"][1:]]}
    )
    assert (result.verdict, "at token 1 of sequence" in result.reason) == ("diverged", True)
    assert inferdiff.replay(json.loads(result.to_line())) == 1


def test_the_printed_command_of_recorded_scores(tiny_folder, tmp_path):
    folder, file = tiny_folder(), tmp_path / "scores.jsonl"
    command = replay_command_of(rollouts(folder, file, count=1, temperature=0.7), tmp_path)
    shell_exits(1, command, has_inferdiff=True)
    rollouts(folder, file, count=1)
    shell_exits(0, command, has_inferdiff=True)


def test_scores_of_another_model_are_refused(tmp_path):
    (file := tmp_path / "s.jsonl").write_text('{"prompt_token_ids": [1], "token_ids": [5000], "logprobs": [-1]}')
    assert "line 1 has the token id 5,000" in session_of(file, reference="tiny:llama", dtype=None).error
    assert "need their model" in session_of(file, dtype=None).error


def test_assert_agree_sees_a_bias_that_each_sequence_hides(tiny_folder):
    reference, candidate = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        for folder in [tiny_folder()] * 2
    )
    candidate.lm_head.register_forward_hook(lambda _, x, logits: logits / 1.02)
    prompts = np.random.RandomState(0).randint(5, 100, (16, 32))
    with pytest.raises(AssertionError, match=r"after a temperature of 1\.0[12]"):
        inferdiff.assert_agree(reference, lambda ids: candidate(torch.tensor([ids])).logits[0], prompts=prompts)


@pytest.mark.slow
def test_a_server_is_recorded_and_judged_later(tmp_path, quantize):
    small = quantize(tiny_file("bpe", tmp_path))
    for name, flags in (("right", ()), ("wrong", ("--rope-freq-base", 5000))):
        with llama_server(small, *flags) as server:
            assert main(["record", server.url, "--to", str(tmp_path / f"{name}.jsonl"), "--sequences", "8"]) == 0
            assert main(["record", server.url, "--to", str(tmp_path / f"{name}.jsonl")]) == 2
    judged = [str(small), "--device", "cpu", "--out", str(tmp_path / "out")]
    assert [
        main(["compare", *judged[:1], str(tmp_path / f"{name}.jsonl"), *judged[1:]]) for name in ("right", "wrong")
    ] == [0, 1]
    [result] = stored(tmp_path / "out")
    assert result["diagnosis"]["suspect"]["estimate"] == pytest.approx(5000, rel=0.05)
    assert "what the estimated RoPE base would cause" in (tmp_path / "out/index.html").read_text()


def hiding_its_routing(*plants):
    def plant(engine):
        for each in plants:
            each(engine)
        for name in ("generate", "prefill"):
            setattr(engine, name, functools.partial(_without_routes, getattr(engine, name)))

    return plant


def _without_routes(call, *arguments):
    found = call(*arguments)
    return [replace(each, routes=None) for each in found] if isinstance(found, list) else replace(found, routes=None)


def test_a_tie_between_hidden_experts_excuses_only_what_a_flip_can_do():
    checks, options = (POOLED, "prompts_match", "long_output"), {"dtype": "bfloat16", "diagnose": 0}
    healthy = results_of("tiny:mixtral", *checks, plant=hiding_its_routing(), **options)
    assert (healthy[POOLED].verdict, any(each.is_finding for each in healthy.values())) == ("pass", False)
    wrong = results_of("tiny:mixtral", *checks, plant=hiding_its_routing(faults.stuck_on_one_token), **options)
    assert {each.verdict for each in wrong.values()} == {"diverged"}


def test_a_wrong_setting_is_named_behind_hidden_experts():
    result = result_of("tiny:mixtral", POOLED, plant=hiding_its_routing(slight.rope_base(0.5)), dtype="bfloat16")
    assert named(result) == ("RoPE base", pytest.approx(0.5, abs=0.1))


@pytest.mark.parametrize("where", ["at most positions", "at a single position"])
def test_an_error_that_would_have_shown_does_show(where):
    said = result_of("tiny:llama", "[dynamic]", dtype="bfloat16").reason
    size = 1.05 * float(re.search(rf"of ([\d.]+) {where}", said)[1])

    def plant(engine):
        def faulty(prompts, settings, generate=engine.generate):
            traces = generate(prompts, settings)
            for logits in (each.logits for each in traces):
                logits[slice(None) if "most" in where else -1] += size * (-1) ** np.arange(logits.shape[-1])
            return traces

        engine.generate = faulty

    assert result_of("tiny:llama", "[dynamic]", plant=plant, dtype="bfloat16", diagnose=0).verdict == "diverged"


def test_a_beam_score_that_is_not_the_sum_of_its_own_terms_shows_in_16_bits(tmp_path):
    fault = faults.beam_scores_add_up_in_float16
    result = result_of("tiny:llama", "beam_scores_survive", plant=fault, dtype="bfloat16", diagnose=0)
    assert "its own for the tokens add up to" in result.reason
    exits(1, script := script_of(result, tmp_path), first=planting(fault))
    exits(0, script)
