"""The sampling and LoRA suites, and other forms of input, in transformers itself."""

import json
from dataclasses import replace

import pytest

from helpers import result_of, results_of, session_of, verdicts
from inferdiff.checks import subject
from inferdiff.core.options import SUITES
from inferdiff.models import lora
from releases import transformers_at
from request_faults import IN_PROCESS

WITH_LORA = {"suites": ("decoding", "sampling", "lora"), "diagnose": 0}


@pytest.mark.parametrize("name", IN_PROCESS)
def test_a_planted_fault_is_found(name):
    plant, check, kind, says = IN_PROCESS[name]
    result = result_of("tiny:llama", check, plant=plant, **WITH_LORA)
    assert (result.verdict, result.kind) == ("diverged", kind), result.reason
    assert says in f"{result.reason} {result.hint}"


@pytest.mark.parametrize("name", [name for name, (_, check, *_) in IN_PROCESS.items() if "options_are" in check])
def test_all_options_in_one_call_find_and_name_the_same_faults(name, monkeypatch):
    """A large model on a CPU gets only that call."""
    plant, check, kind, says = IN_PROCESS[name]
    whole = subject.effort_for
    monkeypatch.setattr(subject, "effort_for", lambda *given: replace(whole(*given), lean=True, draws=0))
    healthy, result = (result_of("tiny:llama", check, plant=each, diagnose=0) for each in (None, plant))
    assert (healthy.verdict, healthy.cases, result.verdict, result.kind) == ("pass", 1, "diverged", kind)
    assert says in result.reason


@pytest.mark.parametrize(("only_sampling", "verdict"), [(True, "crashed"), (False, "not-run")])
def test_a_crash_is_laid_to_sampling_only_if_greedy_decoding_runs(only_sampling, verdict):
    def plant(engine):
        real = engine.model.generate

        def generate(**arguments):
            if arguments.get("do_sample") or not only_sampling:
                raise RuntimeError("planted")
            return real(**arguments)

        engine.model.generate = generate

    assert result_of("tiny:llama", "setting[top_k]", plant=plant, diagnose=0).verdict == verdict


def test_the_same_checks_pass_without_a_fault():
    results = results_of("tiny:llama", *(check for _, check, *_ in IN_PROCESS.values()), **WITH_LORA)
    assert set(verdicts(results).values()) == {"pass"}


def test_a_crash_that_every_model_has_needs_to_be_asked_for():
    name = "stop_strings_end_the_output[speculative]"
    assert result_of("tiny:llama", "output[speculative]").verdict == "not-run"
    assert result_of("tiny:llama", name, diagnose=0).known["id"] == "assistant-stop-strings"


def with_settings(folder, **settings):
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


@pytest.mark.slow
def test_a_penalty_that_counts_the_padding_is_red_until_its_fix(tiny_folder):
    folder, check = with_settings(tiny_folder(), repetition_penalty=1.3), "own_settings_are_applied[padded]"
    old = result_of(folder, check, python=transformers_at("4.57.6"), diagnose=0)
    assert (old.verdict, old.known.get("id")) == ("diverged", "penalty-counts-padding")
    assert result_of(folder, check).verdict == "pass"


def test_the_settings_of_a_summariser_are_applied_in_each_mode(tiny_folder):
    own = {
        "no_repeat_ngram_size": 2,
        "min_length": 6,
        "forced_bos_token_id": 5,
        "forced_eos_token_id": 2,
        "num_beams": 4,
    }
    folder = with_settings(tiny_folder("bart"), suppress_tokens=[9], **own)
    results = results_of(folder, "own_settings", diagnose=0)
    assert set(verdicts(results).values()) == {"pass"}, [each.reason for each in results.values()]


def test_the_penalty_of_a_checkpoint_that_samples_is_judged_without_its_cuts(tiny_folder):
    own = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    results = results_of(with_settings(tiny_folder(), **own), "own_settings", diagnose=0)
    assert set(verdicts(results).values()) == {"pass"}, [result.reason for result in results.values()]


def test_a_setting_that_is_not_modelled_is_no_pass(tiny_folder):
    result = result_of(with_settings(tiny_folder(), do_sample=True, typical_p=0.5), "own_settings_are_applied[alone]")
    assert (result.verdict, "typical_p" in result.reason) == ("not-run", True)


@pytest.fixture
def adapter(tiny_folder, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    lora.write_random(tiny_folder(), folder)
    return folder


def test_an_adapter_of_the_user_runs_without_naming_the_suite(adapter):
    config = json.loads((adapter / lora.CONFIG).read_text()) | {"use_rslora": True, "alpha_pattern": {"v_proj": 3}}
    (adapter / lora.CONFIG).write_text(json.dumps(config))
    assert set(verdicts(results_of("tiny:llama", "adapter_", lora=adapter, suites=SUITES)).values()) == {"pass"}


def test_an_adapter_that_changes_nothing_is_no_pass(adapter):
    config = json.loads((adapter / lora.CONFIG).read_text()) | {"lora_alpha": 0}
    (adapter / lora.CONFIG).write_text(json.dumps(config))
    assert session_of("tiny:llama", "adapter_", lora=adapter).summary.exit_code == 2


def test_a_wrong_adapter_is_refused_with_its_cause(adapter, tmp_path):
    assert "does not fit" in session_of("tiny:bpe", "adapter_", lora=adapter).error
    assert "it has no adapter_config.json" in session_of("tiny:llama", "adapter_", lora=tmp_path).error
