"""Real published releases: the pairs of a bug and its fix, and the oldest transformers that a worker can hold."""

import pytest

from helpers import results_of
from release_pairs import read_pairs
from releases import transformers_at
from reproducing import command_of, exits, shell_exits


@pytest.mark.slow
def test_mambas_beam_search_is_red_before_its_fix_and_green_after():
    [pair] = read_pairs(["mamba-beams"])
    for release, verdict, outcome in ((pair.red, "diverged", "bad"), (pair.green, "pass", "good")):
        transformers_at(release)
        trial = pair.run(release)
        assert trial.outcome == outcome, trial.reason
        assert (trial.result.verdict, trial.result.run["environment"]["transformers"]) == (verdict, release)


@pytest.mark.slow
def test_what_the_oldest_release_lacks_is_not_run_and_never_its_crash(tmp_path):
    options = {"suites": ["decoding", "attention"], "profile": "sweep", "diagnose": 0}
    results = results_of("tiny:llama", python=transformers_at("4.39.0"), **options)
    assert {result.kind for result in results.values() if result.verdict == "not-run"} <= {None, "not-applicable"}
    # The end token of a beam, and positions after a draft: two of the pairs.
    real = {"beams_equal_slow_search", "beams_equal_exhaustive_search"}
    real |= {f"speculative_equals_greedy[{draft}]" for draft in ("assistant", "lookup")}
    assert {check for check, result in results.items() if result.is_finding} <= real
    assert {result.known.get("id") for result in results.values() if result.is_finding} == {
        "first-end-token",
        "draft-positions",
    }
    assert not [check for check, result in results.items() if result.verdict == "crashed"]
    ran = ("cache_equals_no_cache[dynamic]", "continued_conversation_equals_fresh", "decoding_equals_eager[flash]")
    assert [results[check].verdict for check in ran] == ["pass"] * 3
    for finding in (result for result in results.values() if result.is_finding):
        assert "Traceback" not in shell_exits(1, command_of(finding, tmp_path))
        exits(0, tmp_path / finding.repro)  # in the installed release, which has the fix
