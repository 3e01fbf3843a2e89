"""The sweep accounts for every check of every architecture, whatever becomes of its process."""

import os

import pytest

from inferdiff.cli import main
from inferdiff.models.tiny_config import CAUSAL, tiny_config
from records import python, refusal, stored

FAULTS = """
import importlib.machinery, os, signal, time

execute = importlib.machinery.SourceFileLoader.exec_module

def with_faults(loader, module):
    execute(loader, module)
    if module.__name__ == "transformers.generation.utils":
        search = module.GenerationMixin._beam_search

        def faulty(model, *arguments, **keywords):
            if model.config.model_type == "gpt2":
                os.kill(os.getpid(), signal.SIGSEGV)
            if model.config.model_type == "opt":
                time.sleep(600)
            return search(model, *arguments, **keywords)

        module.GenerationMixin._beam_search = faulty
    if module.__name__ == "inferdiff.checks.comparison":
        rescore = module.Comparison.rescore

        def our_own_fault(judge, *arguments, **keywords):
            if judge.subject.target.model == "tiny:phi":
                os._exit(3)
            return rescore(judge, *arguments, **keywords)

        module.Comparison.rescore = our_own_fault

importlib.machinery.SourceFileLoader.exec_module = with_faults
"""
CHECKS = ("prompts_match_the_reference", "beam_scores_survive_rescoring", "chunked_prefill_equals_whole")


@pytest.mark.slow
def test_a_model_that_hangs_dies_or_does_not_build_costs_only_itself(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = python(
        *("-m", "inferdiff", "sweep", "opt", "gpt2", "phi", "musicgen", "tiny:llama", "llama", "--workers", 2),
        *(f"--check={check}" for check in CHECKS),
        *("--timeout", 10, "--device", "cpu", "--diagnose", 0, "--out", tmp_path / "out"),
        env=os.environ | {"PYTHONPATH": path},
    )
    assert run.returncode == 1, run.stderr
    assert "Checked 3 of 5 model types" in run.stdout
    results = stored(tmp_path / "out")
    found = {(each["model"].removeprefix("tiny:"), each["check"]): each for each in results}
    assert len(found) == len(results) == results[-1]["run"]["planned"] == 15
    assert len({each["run"]["id"] for each in results}) == 1
    assert {model: [found[model, check]["verdict"] for check in CHECKS] for model, _ in found} == {
        "llama": ["pass"] * 3,
        "gpt2": ["pass", "crashed", "pass"],
        "opt": ["pass", "crashed", "not-run"],
        "phi": ["not-run"] * 3,
        "musicgen": ["not-run"] * 3,
    }
    assert found["gpt2", CHECKS[1]]["kind"] == "crash:SIGSEGV"
    assert found["opt", CHECKS[1]]["kind"] == "crash:timeout"
    assert "exited with code 3" in found["phi", CHECKS[0]]["reason"]
    assert "says nothing about the engine" in found["musicgen", CHECKS[0]]["reason"]


def test_the_shards_of_a_sweep_merge(tmp_path, capsys):
    folders = [str(tmp_path / str(index)) for index in (1, 2, 3)]
    for index, out in enumerate(folders, start=1):
        assert main(["sweep", "llama", "gpt2", "--check=[dynamic]", f"--shard={index}/3", f"--out={out}"]) == 0
    assert [[each["model"] for each in stored(out)] for out in folders[:2]] == [["tiny:gpt2"], ["tiny:llama"]]
    assert "Shard 3/3 has no check" in capsys.readouterr().out
    assert main(["report", *folders, f"--out={tmp_path}/merged"]) == 0
    assert main(["report", *folders[1:], f"--out={tmp_path}/merged"]) == 2


def test_a_misspelt_type_is_refused_before_anything_runs(tmp_path, capsys):
    assert "Did you mean llama?" in refusal(capsys, "sweep", "gpt2", "Lama", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model_type", "field"), [("gemma3", "layer_types"), ("zamba2", "layers_block_type"), ("axk1", "mlp_layer_types")]
)
def test_shrinking_keeps_a_layer_of_each_kind(model_type, field):
    assert model_type in CAUSAL
    config = tiny_config(model_type).get_text_config()
    assert (config.hidden_size, config.vocab_size, len(getattr(config, field))) == (64, 128, 4)
    assert len(set(getattr(config, field))) == 2
