"""Exit code 0 needs an answer to all that was asked, and every summary says what was not looked at."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from answers import left_open
from inferdiff.checks.evidence import Evidence
from inferdiff.core.compared import Aspect
from inferdiff.core.migrations import inferred_records
from inferdiff.core.options import Options
from inferdiff.core.results import NOT_APPLICABLE
from inferdiff.engines.pairing import Pairing
from inferdiff.engines.registry import CATALOG
from inferdiff.report import exports, terminal
from inferdiff.report.summary import Summary
from inferdiff.runner.outcome import result_of
from inferdiff.runner.questions import questions
from records import READERS, a_result, refusal

CHECKS = {
    "tokenization/ids_match_on_your_text": ["any"],
    "decoding/prompts_match_the_reference": ["float32", "bfloat16"],
    "decoding/beam_ladder": ["float32"],
    "state/call_order": ["float32"],
    "quantization/weights_lose_only_their_bits": ["float32"],
    "quantization/loss_on_text": ["float32"],
    "quantization/loss_on_code_completions": ["float32"],
}
MISSING = {"verdict": "not-run", "reason": "the engine is missing"}
OUTCOMES = [
    MISSING,
    {"verdict": "not-run", "reason": "the model has no such path", "kind": NOT_APPLICABLE},
    {"details": {"refused": {"count": 2, "reason": "the engine refuses"}}},
]


def summary_of(options, outcome=lambda check: {}, **facts):
    pairings = [
        Pairing(model, CATALOG[engine], (), frozenset(), ())
        for model in options.models
        for engine in options.engines or ["transformers"]
    ]
    planned = [
        dict(zip(("suite", "check"), name.split("/"), strict=True), model=each.model, engine=each.engine, dtype=dtype)
        for each in pairings
        for name, dtypes in CHECKS.items()
        for dtype in dtypes
        if name.partition("/")[0] in options.suites and any(text in name for text in options.checks or [""])
        if dtype in ("any", *(options.dtypes or dtypes))
    ]
    declared = [check | {"compares_output": check["suite"] == "decoding"} for check in planned]
    asked = [each.stored() for each in questions(options, pairings, declared, READERS, narrowed=False)]
    run = json.loads(json.dumps({"id": "one", "asked": asked, **facts}))
    return Summary(
        [a_result(**check, **{"compared": records_of(check)} | outcome(check), run=run) for check in planned]
    )


def records_of(check):
    return inferred_records(check | {"verdict": "pass", "positions": 40, "cases": 2})


def some_of(*values):
    return st.lists(st.sampled_from(values), unique=True, max_size=2)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.fixed_dictionaries(
        {"models": st.sampled_from([["a"], ["a", "b"]])},
        optional={
            "engines": some_of("transformers", "llamacpp"),
            "suites": some_of("tokenization", "decoding", "state", "quantization", "golden").map(
                lambda x: x or ["state"]
            ),
            "checks": some_of("ladder", "loss_on_text", "weights", "no such check"),
            "dtypes": some_of("float32", "bfloat16"),
            "budget": some_of(("kl", 0.1), ("exact", 0.1)),
            "prompts": st.just(Path("prompts.txt")),
        },
    ),
    st.randoms(use_true_random=False),
    st.sampled_from([0.0, 0.1, 0.5]),
)
def test_no_drawn_run_exits_0_with_an_open_question(chosen, random, trouble):
    options = Options(**chosen)
    summary = summary_of(options, lambda check: random.choice(OUTCOMES) if random.random() < trouble else {})
    if summary.results and left_open(options, summary.results):
        assert summary.exit_code == 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"suites": ["tokenization"], "dtypes": ["float32"]},
        {"checks": ["weights"]},
        {"engines": ["transformers", "llamacpp"], "budget": [("kl", 0.1)], "prompts": Path("prompts.txt")},
        {
            "suites": ["state"],
            "budget": [("kl", 0.1)],
            "prompts": Path("a.txt"),
            "from_settings": ["budget", "prompts"],
        },
    ],
)
def test_a_run_whose_checks_all_pass_exits_0(options):
    assert summary_of(Options(models=["a"], **options)).exit_code == 0


def test_a_default_model_or_check_that_cannot_run_is_only_a_gap():
    assert summary_of(Options(), lambda check: MISSING if "::" in check["model"] else {}).exit_code == 0
    assert summary_of(Options(models=["a"]), lambda check: MISSING if check["suite"] == "state" else {}).exit_code == 0


def test_an_accepted_crash_answers_nothing():
    crash = {"verdict": "crashed", "accepted": True, "known": {"id": "ours"}, "compared": []}
    summary = summary_of(Options(models=["a"]), lambda check: crash if "prompts_match" in check["check"] else MISSING)
    assert summary.exit_code == 2
    assert Summary([a_result(**crash)]).exit_code == 2


@pytest.mark.parametrize("aspect", [Aspect.CALLS, Aspect.CONSTRAINED, Aspect.SAMPLER, Aspect.LOSS, Aspect.REPLIES])
def test_a_lone_pass_that_compared_no_output_is_no_verdict_on_a_model(aspect):
    lone = {"compared": [{"what": str(aspect), "against": "the engine itself", "count": 500}]}
    summary = summary_of(Options(models=["a"]), lambda check: lone if check["suite"] == "state" else MISSING)
    assert (summary.counts["pass"], summary.exit_code) == (1, 2)


def test_a_check_that_only_writes_a_sentence_has_not_run():
    identity = dict.fromkeys(("suite", "check", "model", "engine", "device", "dtype"), "a")
    result = result_of(identity, Evidence(summary="All is well.", cases=3), None)
    assert (result.verdict, result.reason) == ("not-run", "nothing was compared")


def test_a_named_suite_needs_a_verdict_on_each_model_that_it_applies_to():
    options = Options(models=["a", "b"], suites=["decoding", "state"])

    def only_for_b(outcome):
        return summary_of(options, lambda check: outcome if (check["model"], check["suite"]) == ("b", "state") else {})

    assert only_for_b(MISSING).unanswered == [
        "--suite state for b in transformers got no verdict: the engine is missing."
    ]
    assert only_for_b(OUTCOMES[1]).exit_code == 0


def test_each_summary_names_the_open_question_and_the_coverage():
    def outcome(check):
        return MISSING if check["dtype"] != "any" else {"details": {"set_aside": "generation_config.json: top_k=3"}}

    options = Options(models=["<a>"], suites=["tokenization", "decoding", "serving"])
    summary = summary_of(options, outcome, no_check={"transformers": ["serving"]}, prompts_note="Read 3 prompts.")
    junit = "".join(ElementTree.fromstring(exports.as_junit(summary)).itertext())
    for text in (terminal.format_summary(summary, None, Path("index.html")), exports.as_markdown(summary), junit):
        assert "--suite decoding got no verdict: the engine is missing." in text
        assert "--suite serving got no verdict: no selected check applies" in text
        for listed in (
            "tokenization (1 of 1)",
            "serving (needs a server)",
            "conversion, attention",
            "top_k=3",
            "Read 3",
        ):
            assert listed in text


@pytest.mark.parametrize("run", [{"asked": [1]}, {"asked": [{"what": "x", "fields": {"age": "1"}}]}, {"no_check": [1]}])
def test_damaged_questions_are_named(run, tmp_path, capsys):
    (tmp_path / "results.jsonl").write_text(a_result(run=run).to_line())
    assert "run.asked or run.no_check" in refusal(capsys, "report", tmp_path)
