"""Faults in a real llama-server that need a flag are found on their own path, and named.

benchmarks/launch_faults.py runs all of them, on models that speak language.
"""

from dataclasses import replace

import pytest

import converted
from faults.with_flags import CATALOGUE
from inferdiff.cli import main
from inferdiff.core.results import read_results
from serving import chat_file

pytestmark = pytest.mark.slow
WRONG_SHIFT = replace(CATALOGUE["context_shift_turns_keys_in_the_wrong_basis"], harmless="-t 1 -c 1024 -np 1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("model"))


@pytest.fixture
def check(model, tmp_path, monkeypatch):
    def run(fault, checks, *more):
        command = fault.command(converted.worker("llamacpp").with_name("llama-server"), model)
        for variable, value in fault.variables().items():
            monkeypatch.setenv(variable, value)
        options = ["--against", "engine", "--suite", "launch", "--check", checks, "--diagnose", "600", *more]
        code = main(["check", "--out", str(tmp_path / "out"), *options, "--", *command])
        return code, read_results(tmp_path / "out")[0]

    return run


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param("flash_decoding_skips_the_last_tile", "decoding", id="decoding"),
        pytest.param("micro_batch_padding_shifts_positions", "long", id="long"),
        pytest.param("slots_share_a_position", "load", id="load"),
        pytest.param("joining_prompt_stores_values_one_late", "joining", id="joining"),
        pytest.param("shifted_keys_turn_half_way", "cache", id="cache"),
        pytest.param("host_attention_is_copied_short", "text", id="pair"),
        pytest.param("flash_attention_is_10_percent_sharp", "text", id="default"),
    ],
)
def test_a_planted_fault_is_found_and_its_flags_are_named(name, path, check):
    fault = CATALOGUE[name]
    code, [result] = check(fault, f"scores_match_the_plain_run[{path}]")
    assert (code, result.verdict) == (1, "diverged"), result.reason
    assert fault.is_named_by(result.diagnosis["flags"]), result.diagnosis["flags"]


@pytest.mark.parametrize(
    ("options", "verdicts", "flags"),
    [
        ([], ["pass", "diverged"], ["--cache-type-k", "--context-shift"]),
        (["--accept", "flag:cache-type-k"], ["diverged"], ["--context-shift"]),
    ],
    ids=["lossy flag set aside", "lossy flag in every start"],
)
def test_a_wrong_shift_of_the_context_is_found_and_named(options, verdicts, flags, check):
    _, results = check(WRONG_SHIFT, "shift", *options)
    assert [result.verdict for result in results] == verdicts
    assert results[-1].diagnosis["flags"] == flags


def test_a_right_shift_passes_and_counts_as_a_test_of_its_flag(check):
    code, results = check(replace(WRONG_SHIFT, name=""), "shift")
    assert (code, [result.details["tested_flags"] for result in results]) == (0, [["--context-shift"]] * 2)
