"""The real CTranslate2, against transformers and against its own plainest path."""

import json
import os
import platform

import ctranslate2
import pytest

import converted
from helpers import result_of, results_of, verdicts
from inferdiff import replay
from inferdiff.checks.comparison import IN_THE_SCORES
from inferdiff.cli import main
from inferdiff.core.trace import Greedy
from inferdiff.engines.ctranslate2.engine import CTranslate2Engine
from inferdiff.judge.exact import broken_rule
from records import stored

pytestmark = pytest.mark.usefixtures("briefly")

PROMPTS = "prompts_match_the_reference"
AFTER_END = "went on after the end token"
OVERFLOW = "sums of int8 products overflow 16 bits"
this_release = pytest.mark.skipif(ctranslate2.__version__ != "4.9.4", reason="these are faults of one release")


def ran(results):
    """The verdicts of the checks that ran, but for the live fault that has a test of its own below."""
    known = {check for check, result in results.items() if "slow_search" in check and AFTER_END in result.reason}
    return {
        check: verdict for check, verdict in verdicts(results).items() if verdict != "not-run" and check not in known
    }


def assert_right_but_for_overflow(results, overflows):
    """Where int8 overflows, that is a finding in the scores and nothing else, and each such result says why."""
    assert len(ran(results)) >= 7
    assert (OVERFLOW in results[PROMPTS].details.get("caveat", "")) == overflows
    wrong = {check: results[check] for check, verdict in ran(results).items() if verdict != "pass"}
    assert (PROMPTS in wrong) if overflows else not wrong
    assert all(each.kind in IN_THE_SCORES and OVERFLOW in each.details["caveat"] for each in wrong.values())


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("model", ["llama", "gpt2", "t5"])
def test_a_healthy_conversion_passes(model, dtype, int8_overflows):
    results = results_of(f"tiny:{model}", engines=["ctranslate2"], dtype=dtype, diagnose=0)
    assert_right_but_for_overflow(results, int8_overflows and dtype == "int8")
    assert dtype in results[PROMPTS].paths[0]


@pytest.mark.parametrize("storage", ["int8", "float16", "int16"])
@pytest.mark.parametrize("model", ["llama", "gpt2", "t5"])
def test_storage_is_no_error_in_float32(model, storage, tiny_folder, tmp_path):
    folder = converted.ctranslate2_of(original := tiny_folder(model), tmp_path / "ct2", storage)
    result = result_of(folder, PROMPTS, reference=str(original))
    assert (result.verdict, result.sensitivity < 1e-3) == ("pass", True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_wrong_tensor(dtype, tiny_folder, tmp_path):
    wrong = {"layer_2__ffn__linear_1__weight": lambda values: values[::-1]}
    folder = converted.ctranslate2_of(original := tiny_folder(), tmp_path / "ct2", **wrong)
    results = results_of(folder, "metadata", PROMPTS, reference=str(original), dtype=dtype)
    assert verdicts(results) == {"metadata_match_the_original": "pass", PROMPTS: "diverged"}


def test_a_wrong_rope_base_is_named(tiny_folder, tmp_path):
    folder = converted.ctranslate2_of(original := tiny_folder(), tmp_path / "ct2", rotary_base=lambda base: base / 2)
    out = ["--check", "metadata", "--check", PROMPTS, "--dtype", "float32", "--out", str(tmp_path / "out")]
    assert main(["compare", str(original), str(folder), *out]) == 1
    metadata, prompts = stored(tmp_path / "out")
    assert "RoPE base is 5000 (rotary_base), and the original's is 10000" in metadata["reason"]
    assert (prompts["verdict"], "RoPE base" in prompts["hint"]) == ("diverged", True)
    assert [replay(metadata), replay(prompts)] == [1, 1]


def test_a_vocabulary_in_another_order(tiny_folder, tmp_path):
    folder = converted.ctranslate2_of(original := tiny_folder(), tmp_path / "ct2")
    words = json.loads((folder / "vocabulary.json").read_text())
    words[4], words[5] = words[5], words[4]
    (folder / "vocabulary.json").write_text(json.dumps(words))
    assert "vocabulary is 'b' at 4" in result_of(folder, "metadata", reference=str(original)).reason


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        ("reused_prefix_equals_fresh", "options.pop('static_prompt', None)"),
        (
            "chunked_prefill_equals_whole",
            "options['repetition_penalty'] = 1 + options['include_prompt_in_result'] / 100",
        ),
        ("beam_scores_survive_rescoring", "options['length_penalty'] = 1"),
    ],
)
def test_a_folder_alone_shows_a_fault_on_one_path(check, fault, tiny_folder, tmp_path, python_with):
    folder = converted.ctranslate2_of(tiny_folder(), tmp_path / "ct2")
    faulty = python_with(converted.WRAP.format("Generator.generate_batch", fault))
    assert verdicts(results_of(folder, check, PROMPTS, python=faulty)) == {PROMPTS: "pass", check: "diverged"}


def test_a_tie_in_the_rounded_log_softmax_is_no_choice_against_the_logits(tiny_folder, tmp_path):
    """These logits are so close that float32 ties their log-probabilities, as bfloat16 does with ordinary ones."""
    flat = {"decoder__layer_norm__gamma": lambda values: values * 1e-8}
    engine = CTranslate2Engine(converted.ctranslate2_of(tiny_folder(), tmp_path / "ct2", **flat), "cpu", "float32")
    [trace] = engine.generate([[9, 8, 7]], Greedy(8))
    assert broken_rule(trace) is None
    [scored] = engine.plain.decode("", [[9, 8, 7]], (), 8, beam_size=1, end_token=[])
    assert scored.sequences_ids[0][0] != trace.tokens[0]  # asked for scores, the engine does pass over the best logit


def test_flash_attention_that_is_missing_is_not_run():
    results = results_of("tiny:llama", engines=["ctranslate2"], suites=["attention"])
    assert len(results) == 3
    for result in results.values():
        assert result.verdict == "not-run"
        assert "FlashAttention only supports Ampere GPUs" in result.reason
        assert "inferdiff worker ctranslate2-flash" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama", "t5"])
def test_the_build_with_flash_attention_runs_its_plain_checks(model, capsys):
    converted.worker("ctranslate2-flash")
    assert main(["worker", "ctranslate2-flash"]) == 0
    results = results_of(f"tiny:{model}", engines=["ctranslate2"], python=capsys.readouterr().out.strip())
    assert results[PROMPTS].run["environment"]["ctranslate2"] == "4.3.1"
    assert set(ran(results).values()) == {"pass"}
    assert len(ran(results)) >= 7
    refusal = results["prefill_equals_eager[flash]"].reason
    assert ("compute capability 8.x or 9.0" in refusal, "--python" in refusal) == (True, False)


@this_release
def test_live_fault_a_prompt_of_one_token_spoils_its_batch():
    finding = {"suite": "decoding", "check": "padded_batch_equals_alone", "model": "tiny:llama", "device": "cpu"}
    finding |= {"engine": "ctranslate2", "dtype": "float32"}
    assert replay(finding | {"input": {"prompts": [[9], [9, 8, 7]], "ends": 0}}) == 1
    assert replay(finding | {"input": {"prompts": [[9, 6], [9, 8, 7]], "ends": 0}}) == 0


@this_release
def test_live_fault_a_beam_goes_on_after_one_of_several_end_tokens():
    assert AFTER_END in result_of("tiny:t5", "slow_search", engines=["ctranslate2"]).reason


@pytest.mark.parametrize("int8_overflows", [{}, converted.WITHOUT_VNNI], ids=["as-is", "without-vnni"], indirect=True)
def test_live_fault_int8_is_red_exactly_where_its_products_overflow(int8_overflows):
    if converted.WITHOUT_VNNI.items() <= os.environ.items() and ctranslate2.__version__ == "4.9.4":
        assert int8_overflows == (platform.machine() == "x86_64")
    results = results_of("tiny:llama", engines=["ctranslate2"], dtype="int8", diagnose=0)
    assert_right_but_for_overflow(results, int8_overflows)
