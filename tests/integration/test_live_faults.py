"""Faults that transformers 5.27.1 really has, found by checks that know nothing of these models."""

import pytest
import transformers

from helpers import result_of
from inferdiff import replay
from inferdiff.cli import main
from records import ROOT, stored
from reproducing import command_in, exits, require_readable, script_of, shell_exits

pytestmark = pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="these are faults of one release")


@pytest.mark.parametrize(
    ("model", "wrong", "right", "hint"),
    [
        ("recurrent_gemma", "beam_scores_survive_rescoring", "one_beam_equals_greedy", "not reordered between beams"),
        ("mamba", "chunked_prefill_equals_whole", "beam_scores_survive_rescoring", "lost between chunks"),
    ],
)
def test_live_fault_is_named_and_reproduced(model, wrong, right, hint, tmp_path, capsys, tiny_folder):
    arguments = ["--check", wrong, "--check", right, "--dtype", "float32", "--device", "cpu", "--out", str(tmp_path)]
    assert main(["check", f"tiny:{model}", *arguments]) == 1
    results = {result["check"]: result for result in stored(tmp_path)}
    assert {check: result["verdict"] for check, result in results.items()} == {wrong: "diverged", right: "pass"}
    printed = capsys.readouterr().out
    assert f"DIVERGED  decoding/{wrong}  tiny:{model}" in printed
    assert hint in printed

    script = tmp_path / results[wrong]["repro"]
    require_readable(script)
    assert "rounding explains" in shell_exits(1, command_in(printed))
    exits(0, script, tiny_folder("llama"))
    assert (tmp_path / results[wrong]["repro"]).read_text() in (tmp_path / results[wrong]["bug_report"]).read_text()
    assert [replay(results[wrong]), replay(results[wrong] | {"model": "tiny:llama"})] == [1, 0]


@pytest.mark.parametrize(("model", "healthy"), [("rwkv", "llama"), ("reformer", "mamba"), ("fsmt", "t5")])
def test_the_script_of_a_second_turn_hands_the_cache_on_as_the_engine_does(model, healthy, tmp_path, tiny_folder):
    script = script_of(result_of(f"tiny:{model}", "continued_conversation", diagnose=0), tmp_path)
    exits(1, script)
    exits(0, script, tiny_folder(healthy))


def test_no_check_knows_these_models():
    sources = [
        *ROOT.glob("suites/*.py"),
        *ROOT.glob("src/inferdiff/judge/*.py"),
        *ROOT.glob("src/inferdiff/checks/*.py"),
        *ROOT.glob("src/inferdiff/runner/*.py"),
    ]
    assert sources
    assert not [path for path in sources if any(name in path.read_text().lower() for name in ("mamba", "gemma"))]
