"""Goldens catch what a differential check cannot, and change only on request."""

import json
import sys

import pytest

import faults
from helpers import result_of, results_of, session_of
from inferdiff.core.options import DEFAULT_MODELS, DTYPES
from records import ROOT
from releases import transformers_at

GOLDEN = "output_matches_golden"
UNQUANTIZED = [model for model in DEFAULT_MODELS if "::" not in model]
WRONG_ROPE = faults.rope_frequencies_1_percent_high


@pytest.fixture
def recorded(tiny_folder, tmp_path):
    model, goldens = tiny_folder(), tmp_path / "goldens"
    assert result_of(model, GOLDEN, goldens=goldens, update_goldens=True).verdict == "pass"
    return model, goldens, goldens / "model.float32.json"


def test_a_fault_in_both_sides_is_caught_by_the_golden_alone():
    results = results_of("tiny:llama", "prompts_match", GOLDEN, plant=WRONG_ROPE, plant_in_reference=WRONG_ROPE)
    assert results["prompts_match_the_reference"].verdict == "pass"
    assert (results[GOLDEN].verdict, results[GOLDEN].kind) == ("diverged", "drift")
    assert "--update-goldens" in results[GOLDEN].hint


def test_a_shared_loss_of_precision_is_caught():
    def sloppy(side):
        side.model.model.norm.register_forward_hook(
            lambda module, arguments, output: output.half().float().lerp(output, 0.8)
        )

    results = results_of("tiny:llama", "prompts_match", GOLDEN, plant=sloppy, plant_in_reference=sloppy)
    assert results["prompts_match_the_reference"].verdict == "pass"
    assert "rounding error of an eager pass has grown" in results[GOLDEN].reason


@pytest.mark.parametrize("model", [*UNQUANTIZED, "tiny:mamba", "tiny:recurrent_gemma"])
def test_packaged_goldens_hold(model):
    results = session_of(model, GOLDEN, dtypes=DTYPES).summary.results
    assert [result.verdict for result in results] == ["pass"] * 3


def test_a_model_without_a_golden_is_not_run_and_nothing_is_written(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = result_of(tiny_folder(), GOLDEN)
    assert result.verdict == "not-run"
    assert "--update-goldens" in result.reason
    assert not (tmp_path / "goldens").exists()


def test_record_verify_and_update(recorded):
    model, goldens, file = recorded
    before = file.read_bytes()
    assert result_of(model, GOLDEN, goldens=goldens).verdict == "pass"

    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (model / "config.json").write_text(json.dumps(config))
    assert result_of(model, GOLDEN, goldens=goldens).kind == "drift"
    assert file.read_bytes() == before

    result_of(model, GOLDEN, goldens=goldens, update_goldens=True)
    assert result_of(model, GOLDEN, goldens=goldens).verdict == "pass"


def test_other_weights_are_a_finding(recorded, tiny_folder):
    model, goldens, _ = recorded
    tiny_folder(seed=1)
    result = result_of(model, GOLDEN, goldens=goldens)
    assert (result.verdict, result.kind) == ("diverged", "weights")


def test_a_diverging_engine_is_not_pinned(recorded):
    model, goldens, file = recorded
    before = file.read_bytes()
    assert result_of(model, GOLDEN, goldens=goldens, update_goldens=True, plant=WRONG_ROPE).verdict == "diverged"
    assert file.read_bytes() == before


def test_an_update_keeps_the_prompts_of_the_golden(recorded, tmp_path):
    model, goldens, file = recorded
    (tmp_path / "mine.txt").write_text("my own prompt\n")
    for prompts in (tmp_path / "mine.txt", None):
        result_of(model, GOLDEN, goldens=goldens, update_goldens=True, prompts=prompts)
        assert [len(case["prompt"]) for case in json.loads(file.read_text())["cases"]] == [len("my own prompt")]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "Cannot read the golden"),
        (lambda text: json.dumps(json.loads(text) | {"cases": []}), "incomplete"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "Upgrade"),
    ],
)
@pytest.mark.parametrize("update", [False, True])
def test_an_unreadable_golden_is_refused_and_kept(recorded, damage, message, update):
    model, goldens, file = recorded
    file.write_text(damaged := damage(file.read_text()))
    assert message in session_of(model, GOLDEN, goldens=goldens, update_goldens=update).error
    assert file.read_text() == damaged


def test_a_golden_of_format_1_still_verifies():
    result = result_of("tiny:llama", GOLDEN, goldens=ROOT / "tests/stored/format-1")
    assert result.verdict == "pass"


def test_a_changed_tokenizer_is_a_finding(tiny_folder, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('"Hello"\n[{"role": "user", "content": "Hi"}]\n')
    ((model := tiny_folder("bpe")) / "chat_template.jinja").write_text(
        "{{ strftime_now('%f') }}{{ messages[0].content }}"
    )
    options = {"goldens": tmp_path / "goldens", "diagnose": 0}
    recording = result_of(model, GOLDEN, prompts=prompts, update_goldens=True, **options)
    assert recording.verdict == "pass", recording.reason
    cases = json.loads((tmp_path / "goldens/model.float32.json").read_text())["cases"]
    assert [case["text"]["content"] for case in cases] == ["Hello", [{"role": "user", "content": "Hi"}]]
    assert result_of(model, GOLDEN, **options).verdict == "pass"
    (model / "chat_template.jinja").write_text("user: {{ messages[0].content }}")
    changed = result_of(model, GOLDEN, **options)
    assert (changed.kind, "Since it was recorded: tokenizer" in changed.hint) == ("ids", True)


def test_a_golden_is_no_verdict_on_other_prompts(recorded, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("abc\n")
    summary = session_of(recorded[0], GOLDEN, goldens=recorded[1], prompts=prompts).summary
    assert (summary.exit_code, "recorded with other prompts" in summary.headline) == (2, True)


@pytest.mark.slow
def test_a_golden_names_the_releases_of_its_worker(tiny_folder, tmp_path):
    model = tiny_folder(rope_parameters={"rope_type": "default", "rope_theta": 5e5})  # which 4.57 does not read
    for file in model.glob("tokenizer*"):
        file.unlink()
    result_of(model, GOLDEN, goldens=tmp_path, update_goldens=True, python=transformers_at("4.57.6"))
    upgraded = result_of(model, GOLDEN, goldens=tmp_path, python=sys.executable, diagnose=0)
    assert (upgraded.kind, "transformers 4.57.6 is now 5." in upgraded.hint) == ("drift", True)
