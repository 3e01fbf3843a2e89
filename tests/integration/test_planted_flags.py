"""Faults in a real llama-server that need a flag are found on their own path, and named.

benchmarks/launch_faults.py runs all of them, on models that speak language.
"""

import pytest

import converted
from faults.with_flags import CATALOGUE
from inferdiff.cli import main
from inferdiff.core.results import read_results
from serving import chat_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param("flash_decoding_skips_the_last_tile", "decoding", id="decoding"),
        pytest.param("micro_batch_padding_shifts_positions", "long", id="long"),
        pytest.param("slots_share_a_position", "load", id="load"),
        pytest.param("shifted_keys_turn_half_way", "cache", id="cache"),
        pytest.param("host_attention_is_copied_short", "text", id="pair"),
        pytest.param("flash_attention_is_10_percent_sharp", "text", id="default"),
    ],
)
def test_a_planted_fault_is_found_and_its_flags_are_named(name, path, model, tmp_path, monkeypatch):
    fault = CATALOGUE[name]
    command = fault.command(converted.worker("llamacpp").with_name("llama-server"), model)
    for variable, value in fault.variables().items():
        monkeypatch.setenv(variable, value)
    options = ["--against", "engine", "--check", f"scores_match_the_plain_run[{path}]", "--diagnose", "600"]

    code = main(["check", "--out", str(tmp_path / "out"), *options, "--", *command])

    [result] = read_results(tmp_path / "out")[0]
    assert (code, result.verdict) == (1, "diverged"), result.reason
    assert fault.is_named_by(result.diagnosis["flags"]), result.diagnosis["flags"]
