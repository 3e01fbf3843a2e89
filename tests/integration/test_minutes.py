"""Runs under --minutes, and what a run shows while it goes on. Their time is either long past or ample."""

import re
import shlex
from collections import Counter

import pytest

import faults
from helpers import session_of
from inferdiff.cli import main
from inferdiff.core.results import NO_TIME
from records import refusal, stored

NONE, AMPLE = 1e-6, 1000
PROMPTS = "prompts_match_the_reference"


@pytest.mark.usefixtures("briefly")
def test_without_time_each_suite_gets_one_verdict_and_the_rest_is_said_to_be_left():
    session = session_of("tiny:llama", dtype=None, minutes=NONE)
    results = session.summary.results
    answered = Counter(result.suite for result in results if result.verdict == "pass")
    assert answered == dict.fromkeys(("decoding", "attention", "sampling", "state", "constrained", "golden"), 1)
    assert session.summary.exit_code == 0
    assert {result.verdict for result in results if result.kind == NO_TIME} == {"not-run"}
    more = dict(session.summary.coverage)["More time would add"]
    assert re.fullmatch(r"\d+ checks \(.+\); more runs of the other checks in .*bfloat16.*", more)


def test_ample_time_leaves_nothing_out():
    limited, whole = (session_of("tiny:llama", "cache_equals", minutes=each).summary for each in (AMPLE, None))
    assert [(each.check, each.verdict, each.cases) for each in limited.results] == [
        (each.check, each.verdict, each.cases) for each in whole.results
    ]
    assert "More time would add" not in dict(limited.coverage)


def test_a_dtype_that_was_named_gets_its_verdict():
    summary = session_of("tiny:llama", suites=["decoding"], dtypes=["float32", "bfloat16"], minutes=NONE).summary
    assert [each.dtype for each in summary.results if each.verdict == "pass"] == ["float32", "bfloat16"]


def test_a_fault_is_red_however_short_the_time():
    summary = session_of("tiny:llama", suites=["decoding"], plant=faults.wrong_norm_epsilon, minutes=NONE).summary
    assert summary.exit_code == 1


def test_what_was_asked_for_and_found_no_time_is_not_green(tmp_path):
    assert session_of("tiny:llama", PROMPTS, "chunked_prefill", minutes=NONE).summary.exit_code == 2
    (tmp_path / "prompts.txt").write_text("".join(f"Prompt number {each}\n" for each in range(9)))
    summary = session_of("tiny:llama", PROMPTS, prompts=tmp_path / "prompts.txt", minutes=NONE).summary
    assert summary.exit_code == 2
    assert "--minutes" in summary.headline


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "1,5", "soon"])
def test_a_bad_time_is_refused(minutes, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["check", "tiny:llama", f"--minutes={minutes}"])
    assert stop.value.code == 2
    assert "a number of minutes above 0" in capsys.readouterr().err


def test_a_limit_of_time_is_no_setting(tmp_path, monkeypatch, capsys):
    (tmp_path / "pyproject.toml").write_text("[tool.inferdiff]\nminutes = 1\n")
    monkeypatch.chdir(tmp_path)
    assert "Use the flag --minutes" in refusal(capsys, "check", "tiny:llama")


def test_a_finding_is_shown_as_it_comes_once_for_its_cause_and_ends_with_what_to_do(tmp_path, capfd):
    checks = "--check chunked_prefill --check continued_conversation --dtype float32 --device cpu --diagnose 0"
    assert main(["check", "tiny:mamba", *shlex.split(checks), f"--out={tmp_path}"]) == 1
    summary, progress = capfd.readouterr()
    assert [each["verdict"] for each in stored(tmp_path)] == ["diverged", "diverged"]
    assert "0 passed, 0 failed, 2 to go. Now: " in progress
    assert re.findall(r"Found: (\S+)", progress) == ["decoding/chunked_prefill_equals_whole"]
    assert re.search(r"Next: .* add --accept mamba-scan-restarts\.", " ".join(summary.split()))
