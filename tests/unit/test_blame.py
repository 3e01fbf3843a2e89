"""Which findings share a cause, and which paths are called safe."""

from pathlib import Path

import pytest

from inferdiff.core.calls import Chat, ChatSettings, GenerateInForm, GenerateWithLora, Score, ScorePrompt
from inferdiff.core.trace import Greedy
from inferdiff.report.causes import by_cause
from inferdiff.report.html import write_report
from inferdiff.report.loss import Quantized
from inferdiff.report.safe_paths import safe_paths
from inferdiff.report.tables import is_a_ladder
from records import a_result
from reporting import finding, generation, write


def wrong_scores(check, *signs, dtype="float32", **settings):
    arguments = {"prompts": [[5]], "settings": {"type": "Greedy", "new_tokens": 1, **settings}}
    request = {"method": "generate", "arguments": arguments, "error": 0.5}
    return finding(check=check, dtype=dtype, kind="scores", request=request, details={"signs": list(signs)})


@pytest.mark.parametrize(("sign", "causes"), [("without-feature", 1), ("needs-feature", 2), ("second-fault", 2)])
def test_a_feature_joins_the_plain_paths_finding_only_if_it_adds_nothing(sign, causes):
    assert len(by_cause([wrong_scores("plain"), wrong_scores("chunks", sign, chunk=2)])) == causes


def wrong_in(call, check="another", **fields):
    return finding(check=check, kind="scores", request=call.to_json(), details={"signs": []}, **fields)


@pytest.mark.parametrize(
    ("call", "causes"),
    [
        (Score.of([5, 6], 1), 1),
        (Chat.of("Hello", ChatSettings(4)), 1),
        (GenerateInForm.of("continuous", [[5]], Greedy(1)), 2),
        (GenerateWithLora.of(Path("adapter"), [[5]], (True,), Greedy(1)), 2),
        (ScorePrompt.of([5, 6]), 2),
    ],
    ids=lambda value: getattr(value, "method", None),
)
def test_only_a_plain_call_joins_the_plain_paths_finding_without_a_control(call, causes):
    assert len(by_cause([wrong_scores("plain"), wrong_in(call)])) == causes


def test_two_forms_of_a_prompt_are_two_causes_even_in_one_module():
    findings = [
        wrong_in(GenerateInForm.of(form, [[5]], Greedy(1)), form, diagnosis={"module": "layers.0.self_attn"})
        for form in ("embeddings", "continuous")
    ]
    assert len(by_cause(findings)) == 2


def test_a_call_of_a_later_release_is_a_cause_of_its_own_and_is_shown(tmp_path):
    request = {"method": "transcribe", "arguments": {"settings": "fast", "prompts": 3}, "row": None}
    later = finding(check="sound", kind="scores", reason="It mishears.", request=request)
    summary = write(tmp_path, wrong_scores("plain"), later)
    assert len(summary.findings) == 2
    assert "It mishears." in write_report(summary, tmp_path).read_text()


@pytest.mark.parametrize(
    ("passed", "signs", "is_safe"),
    [
        ({"check": "plain", "sensitivity": 0.01}, (), True),
        ({"check": "plain", "sensitivity": 0.9}, (), False),
        ({"check": "another", "sensitivity": 0.01}, (), False),
        ({"check": "plain", "sensitivity": 0.01}, ("wrong-metadata",), False),
    ],
    ids=["right", "its noise hides the error", "it was not given the check", "it reads the same file"],
)
def test_a_path_is_safe_only_if_it_would_have_shown_the_fault(passed, signs, is_safe):
    said = safe_paths([wrong_scores("plain", *signs, dtype="float16"), a_result(dtype="int8", positions=8, **passed)])
    assert said == ["For tiny:llama in transformers on cpu, int8 is right as far as tested; avoid float16."] * is_safe


@pytest.mark.parametrize(
    ("check", "records_its_cache", "is_of_caches"),
    [("any_name", True, True), ("cache_equals_no_cache", False, True), ("any_name", False, False)],
    ids=["recorded", "stored without the record", "a variant of something else"],
)
def test_a_cache_is_a_path_where_the_result_says_so(check, records_its_cache, is_of_caches):
    wrong = wrong_scores(f"{check}[static]", "needs-feature")
    right = a_result(check=f"{check}[dynamic]", positions=8, sensitivity=0.01)
    if records_its_cache:
        wrong.details["cache"] = "static"
        right.details["cache"] = "dynamic"
    advice = " ".join(safe_paths([wrong, right]))
    assert ("the dynamic cache is right as far as tested; avoid the static cache" in advice) == is_of_caches


@pytest.mark.parametrize(
    ("fields", "runtime", "weights"),
    [
        ({"details": {"part": "runtime"}}, "right", "not checked"),
        ({"details": {"part": "weights"}}, "not checked", "right"),
        ({"details": {"part": "runtime"}, "verdict": "diverged"}, "bug", "not checked"),
        ({"details": {"part": "weights"}, "verdict": "crashed"}, "not checked", "bug"),
        ({"check": "weights_lose_only_their_bits", "verdict": "diverged"}, "not checked", "bug"),  # as it was stored
        ({"check": "loss_on_text", "verdict": "crashed"}, "not checked", "not checked"),
    ],
)
def test_a_part_of_a_quantized_model_is_judged_by_its_own_check(fields, runtime, weights):
    verdicts = Quantized([a_result(suite="quantization", **fields)]).verdicts
    assert (verdicts["runtime"], verdicts["weights"]) == (runtime, weights)


@pytest.mark.parametrize(("widths", "expected"), [((1, 5, 100), True), ((2, 4), False), ((None, 1), False)])
def test_a_ladder_goes_from_one_beam_to_more(widths, expected):
    assert is_a_ladder(a_result(generations=[generation("text", width) for width in widths])) == expected
