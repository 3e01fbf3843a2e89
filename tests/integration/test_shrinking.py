"""A finding is shrunk to the least that shows the same fault, and says which settings it needs."""

import json
from unittest import mock

import pytest

import faults
from faults.planting import after
from helpers import result_of, results_of, session_of
from inferdiff import replay
from inferdiff.checks.evidence import Evidence
from inferdiff.core.calls import Call
from inferdiff.core.errors import Finding
from inferdiff.diagnose import diagnosis, localising
from inferdiff.diagnose.shrinking import Shrinker
from inferdiff.engines.transformers.plugin import Transformers

PROMPTS = "prompts_match_the_reference"
AMPLE = 120


@pytest.fixture
def _no_other_settings(monkeypatch):
    monkeypatch.setattr("inferdiff.diagnose.needs.Needs.sentence", lambda *_: None)


def shrunk(case, least, fails):
    tries = []

    def attempt(smaller):
        tries.append(smaller)
        return Finding("kind", "reason") if fails(**smaller) else None

    prompts = {name: 1 for name, value in least.items() if isinstance(value, list)}
    values = {name: value for name, value in least.items() if name not in prompts}
    finding = Finding("kind", "reason")
    shrinker = Shrinker(finding, case, attempt, lambda count: [-1] * count, prompts=prompts, values=values)
    shrinker.run()
    return shrinker.case, tries


def test_a_length_is_found_in_few_and_short_tries():
    case, tries = shrunk({"prompt": list(range(8000))}, {"prompt": [0]}, lambda prompt: len(prompt) > 300)
    assert len(case["prompt"]) == 301
    assert len(tries) < 35
    assert max(len(each["prompt"]) for each in tries) <= 512


def test_tokens_that_matter_are_all_that_is_kept():
    def fails(prompts, width):
        return width >= 5 and any({70, 150, 151} <= set(prompt) for prompt in prompts)

    case, _ = shrunk({"prompts": [[1, 2], list(range(400)), [3]], "width": 100}, {"prompts": [[0]], "width": 2}, fails)
    assert case == {"prompts": [[70, 150, 151]], "width": 5}


def replayed(result, plant):
    def build(*arguments):
        plant(engine := real(*arguments))
        return engine

    real = Transformers.load_engine
    with mock.patch.object(Transformers, "load_engine", build):
        return replay(json.loads(result.to_line()))


@faults.in_inputs
def breaks_on_a_tilde_after_a_hash(call):
    ids = call["input_ids"][0].tolist()
    if MARKS[0] in ids and MARKS[1] in ids[ids.index(MARKS[0]) :]:
        call["input_ids"] = call["input_ids"].flip(1)


MARKS = (68, 97)


def test_an_own_prompt_is_shrunk_and_replays(tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("some words # more words, more ~ and the rest " * 2)
    options = {"plant": breaks_on_a_tilde_after_a_hash, "prompts": tmp_path / "prompts.txt"}
    result = result_of("tiny:llama", PROMPTS, diagnose=AMPLE, **options)
    assert result.details["prompt"] == "#~"
    assert result.request["arguments"] == {"prompts": [list(MARKS)], "settings": {"type": "Greedy", "new_tokens": 1}}
    assert result.request["error"] > result.request["allowed"]
    assert result.diagnosis["needs"].startswith("The fault needs a prompt with these tokens")
    assert replayed(result, breaks_on_a_tilde_after_a_hash) == 1
    assert result.reason in capsys.readouterr().out
    assert replay(json.loads(result.to_line())) == 0


@pytest.mark.usefixtures("_no_other_settings")
def test_a_check_without_cases_stores_its_shrunk_call(capsys):
    result = result_of("tiny:llama", "matches_golden", plant=faults.wrong_norm_epsilon, diagnose=AMPLE)
    call = Call.from_json(result.input["request"])
    assert (call, len(call.prompts[0])) == (Call.from_json(result.request), 1)
    assert replayed(result, faults.wrong_norm_epsilon) == 1
    assert result.reason in capsys.readouterr().out
    assert replay(json.loads(result.to_line())) == 0
    assert replay(json.loads(result.to_line()) | {"input": {"request": {"method": "fly"}}}) == 2


@pytest.mark.parametrize(
    ("fault", "needs"),
    [
        (
            faults.last_layers_cache_is_not_reordered,
            "The fault needs 2 or more beams, the KV cache and 3 or more new tokens. "
            "It also shows with eager attention and in any dtype.",
        ),
        (faults.kernel_pairs_grouped_heads_wrongly, "The fault needs the flash kernel. It also shows in any dtype."),
        (faults.cache_is_held_in_float16, "The fault needs the KV cache. It also shows with eager attention."),
        (
            faults.kernel_ignores_the_mask,
            "The fault needs a batch with padding and the flash kernel. "
            "It also shows without the KV cache and in any dtype.",
        ),
        (
            faults.crashes_on_long_prompts,
            "The fault needs a prompt of 6 or more tokens. It also shows without the KV cache and in any dtype.",
        ),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_the_settings_that_matter(fault, needs):
    [result] = faults.run(fault, fault.checks[0], diagnose=AMPLE)
    assert result.diagnosis["needs"] == needs


def test_a_cache_that_cannot_be_turned_off_supports_no_claim():
    def plant(engine):
        faults.wrong_norm_epsilon(engine)
        generate = engine.model.generate
        engine.model.generate = lambda **call: generate(**call | {"use_cache": True})

    assert "cache" not in result_of("tiny:llama", PROMPTS, plant=plant, diagnose=AMPLE).diagnosis["needs"]


def test_a_setting_that_does_not_matter_is_dropped():
    result = result_of("tiny:llama", "chunked_prefill", plant=faults.wrong_norm_epsilon, diagnose=AMPLE)
    assert result.request["arguments"]["settings"] == {"type": "Greedy", "new_tokens": 1}
    assert "also shows without prefill in chunks" in result.diagnosis["needs"]


@pytest.mark.usefixtures("_no_other_settings")
def test_shrinking_does_not_wander_to_another_fault():
    def plant(engine):
        for layer, lengths in ((1, range(7, 100)), (3, [2, 3])):
            change = after(f"model.layers.{layer}.mlp")
            change(lambda module, given, output, at=lengths: output * (2 if output.shape[1] in at else 1))(engine)

    result = result_of("tiny:llama", "[dynamic]", plant=plant, diagnose=AMPLE)
    assert (result.diagnosis["module"], len(result.input["prompt"])) == ("model.layers.1.mlp", 7)


@pytest.mark.usefixtures("_no_other_settings")
def test_shrinking_does_not_wander_to_another_crash():
    @faults.in_inputs
    def plant(call):
        if call["input_ids"].shape[1] > 8:
            raise IndexError("too long")
        raise IndexError("too short")

    result = result_of("tiny:llama", "[dynamic]", plant=plant, diagnose=AMPLE)
    assert (result.reason.endswith("too long"), len(result.input["prompt"])) == (True, 9)


def counting(plant=None):
    """A fault that also counts the engine's passes."""
    passes = []

    def counted(engine):
        if plant:
            plant(engine)
        faults.in_inputs(lambda call: passes.append(call["input_ids"].tolist()))(engine)

    return counted, passes


def test_a_healthy_run_does_no_more_for_its_budget():
    counts = []
    for seconds in (0, AMPLE):
        plant, passes = counting()
        assert result_of("tiny:llama", "[dynamic]", plant=plant, diagnose=seconds).verdict == "pass"
        counts.append(len(passes))
    assert counts[0] == counts[1]


@pytest.fixture(scope="module")
def undiagnosed():
    plant, passes = counting(faults.wrong_norm_epsilon)
    result = result_of("tiny:llama", "[dynamic]", plant=plant, diagnose=0)
    assert (result.diagnosis, len(result.input["prompt"]), result.request["method"]) == ({}, 13, "generate")
    return result, passes


def essence(result):
    return result.verdict, result.reason, result.hint, result.input, result.request


def test_no_experiment_starts_after_the_budget(undiagnosed):
    plant, passes = counting(faults.wrong_norm_epsilon)
    result = result_of("tiny:llama", "[dynamic]", plant=plant, diagnose=1e-9)
    assert (essence(result), passes) == (essence(undiagnosed[0]), undiagnosed[1])
    assert "needs" not in result.diagnosis
    assert any("--diagnose" in note for note in result.notes)


def with_evidence(**fields):
    class WithFields(diagnosis.Judge):
        def __init__(self, subject, evidence):
            vars(evidence).update(fields)
            super().__init__(subject, evidence)

    return mock.patch("inferdiff.plugin.session.Judge", WithFields)


def test_an_accepted_finding_is_left_as_it_is(undiagnosed):
    with with_evidence(accepts=lambda finding: True):
        result = result_of("tiny:llama", "[dynamic]", plant=faults.wrong_norm_epsilon, diagnose=AMPLE)
    assert (essence(result), result.diagnosis) == (essence(undiagnosed[0]), {})


@pytest.mark.usefixtures("_no_other_settings")
def test_a_finding_is_not_shrunk_into_an_accepted_one():
    with with_evidence(accepts=lambda finding: len(finding.input["prompt"]) < 4):
        result = result_of("tiny:llama", "[dynamic]", plant=faults.wrong_norm_epsilon, diagnose=AMPLE)
    assert len(result.input["prompt"]) == 4


@pytest.mark.parametrize("error", [RuntimeError("a slip"), KeyboardInterrupt()], ids=["error", "ctrl-c"])
def test_a_failure_in_the_diagnosis_leaves_the_finding(error, undiagnosed):
    with (
        mock.patch("inferdiff.diagnose.diagnosis.same_fault", side_effect=error),
        mock.patch.object(localising, "in_modules", side_effect=error),
    ):
        [result] = session_of("tiny:llama", "[dynamic]", plant=faults.wrong_norm_epsilon).summary.results
    assert essence(result) == essence(undiagnosed[0])
    assert isinstance(error, KeyboardInterrupt) or "Shrinking stopped: RuntimeError: a slip" in result.notes


def test_earlier_inputs_run_first_where_they_fit():
    good, bad = {"prompt": [5, 6], "settings": {"new_tokens": 2}}, {"prompt": list(MARKS)}
    unfit = [{"prompt": [5, 10**6]}, {"prompt": [5] * 10**5}, {"tokens": [5]}, {"prompt": []}, {"prompt": "text"}]
    unfit += [{"prompt": [[5]]}, {"prompt": [5], "settings": {"new_tokens": "many"}}]
    with with_evidence(earlier=[*unfit, good, bad]):
        plant, passes = counting()
        [healthy] = results_of("tiny:llama", "[dynamic]", plant=plant).values()
        faulty = result_of("tiny:llama", "[dynamic]", plant=breaks_on_a_tilde_after_a_hash, diagnose=0)
    assert (healthy.verdict, healthy.details["replayed"], passes[0]) == ("pass", [good, bad], [[5, 6]])
    assert (faulty.verdict, faulty.input, faulty.details["replayed"]) == ("diverged", bad, [good, bad])


def test_what_is_seen_aside_does_not_count():
    evidence = Evidence(cases=2)
    with evidence.aside():
        evidence.note("an experiment")
        assert evidence.cases == 0
    assert (evidence.cases, evidence.notes) == (2, {})
