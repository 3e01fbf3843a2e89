"""Today's checks go on from what the released inferdiff stored. tests/stored/README.md describes the files."""

import json
import os
import shutil

import pytest

from helpers import result_of
from inferdiff import replay
from inferdiff.cli import main
from records import FORMAT_1, python, stored
from stored import planted

FINDINGS = FORMAT_1 / "findings"
each_fault = pytest.mark.parametrize("fault", ["crash", "order", "scores", "text"])


def test_inputs_of_format_1_still_replay():
    findings = [line for line in stored(FORMAT_1) if line["verdict"] == "diverged" and line["input"]]
    assert len(findings) >= 12
    assert [replay(finding) for finding in findings] == [0] * len(findings)  # they were found with a planted fault


@each_fault
def test_a_finding_replays_until_its_fault_is_gone(fault):
    for finding in stored(FINDINGS / fault):
        with getattr(planted, fault)():
            assert replay(finding) == 1
        assert replay(finding) == 0


@pytest.mark.parametrize("run", ["metadata", pytest.param("metadata-of-hub-models", marks=pytest.mark.slow)])
def test_a_field_that_differs_replays(run, capsys):
    [finding] = stored(FINDINGS / run)
    assert replay(finding) == 1
    assert finding["reason"] in capsys.readouterr().out


@each_fault
def test_an_earlier_input_runs_first_under_another_seed(fault, tmp_path):
    shutil.copytree(FINDINGS / fault / "examples", tmp_path / "examples")
    old = stored(FINDINGS / fault)[0]
    with getattr(planted, fault)():
        again = result_of(old["model"], old["check"], out=tmp_path, seed=5, diagnose=0)
    assert (again.verdict, again.kind, again.details["replayed"]) == (old["verdict"], old["kind"], [old["input"]])
    if fault != "text":  # a tokenizer's check goes on, and sums up all texts that differ
        assert again.input == old["input"]


@pytest.mark.parametrize(
    ("fault", "model", "check", "issue"),
    [
        ("crash", "tiny:llama", "cache_equals_no_cache[dynamic]", "full-cache"),
        ("order", "tiny:llama", "call_order_changes_nothing", "stale-search"),
        ("text", "tiny:bpe", "auto_tokenizer_matches_its_file", "seven"),
    ],
)
def test_a_known_issue_matches_todays_reason(fault, model, check, issue):
    with getattr(planted, fault)():
        result = result_of(model, check, known_issues=[FORMAT_1 / "project/known.toml"], diagnose=0)
    assert result.known["id"] == issue


def test_a_golden_is_still_matched():
    assert result_of("tiny:gpt2", "output_matches_golden", goldens=FORMAT_1 / "goldens").verdict == "pass"


def test_a_golden_of_format_2_is_still_matched():
    folder = FORMAT_1.with_name("format-2")
    result = result_of(
        "tiny:gpt2", "output_matches_golden", goldens=folder / "goldens", prompts=folder / "prompts.jsonl"
    )
    assert result.verdict == "pass"


def test_the_nightly_job_goes_on_from_its_state(tmp_path):
    out = shutil.copytree(FORMAT_1 / "nightly", tmp_path / "out")

    def history():
        return [json.loads(line) for line in (out / "state/history.jsonl").read_text().splitlines()]

    before = history()
    narrow = ["--model=tiny:llama", "--engine=transformers", "--dtype=float32", "--profile=quick", "--device=cpu"]
    night = ["-m", "inferdiff", "nightly", "--out=out", "--seed=2", "--check=cache_equals_no_cache[dynamic]", *narrow]
    run = python(*night, cwd=tmp_path, env=os.environ | {"GITHUB_STEP_SUMMARY": ""})
    assert run.returncode == 2, run.stdout + run.stderr
    assert "Fixed: decoding/cache_equals_no_cache[dynamic]  tiny:llama  (its input was replayed" in run.stdout
    assert [(each["check"], each["kind"]) for each in stored(out)][1:] == [("prompts_match_the_reference", "lost")]
    assert all(kept.items() >= old.items() for kept, old in zip(history()[:4], before, strict=True))


def test_a_recording_of_llama_server_is_still_judged(tmp_path):
    file = FORMAT_1.with_name("recording-2") / "llama-server.jsonl"
    assert main(["compare", "tiny:bpe", str(file), "--device", "cpu", "--out", str(tmp_path)]) == 0
    assert [result["verdict"] for result in stored(tmp_path)] == ["pass"] * 3
    other_weights = ["compare", "tiny:bpe@1", str(file), "--check", "prompts_match", "--diagnose", "0"]
    assert main([*other_weights, "--device", "cpu", "--out", str(tmp_path)]) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_that_windows_has_saved_again_is_judged(encoding, tmp_path):
    text = (FORMAT_1.with_name("recording-2") / "llama-server.jsonl").read_text()
    file = tmp_path / "answers.jsonl"
    file.write_text(text + "\n", encoding, newline="\r\n")
    flags = ["--check", "prompts_match", "--device", "cpu", "--out", str(tmp_path / "out")]
    assert main(["compare", "tiny:bpe", str(file), *flags]) == 0


def test_scores_that_were_recorded_from_vllm_are_still_judged():
    file = FORMAT_1.with_name("scores-1") / "vllm.jsonl"
    right, wrong = (result_of(file, "recorded", reference=f"tiny:heads64@{n}", dtype=None, diagnose=0) for n in (0, 1))
    assert (right.verdict, right.positions, wrong.verdict) == ("pass", 128, "diverged")
