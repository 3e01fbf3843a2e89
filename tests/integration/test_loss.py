"""What a quantization costs, on files from the real llama.cpp and CTranslate2."""

import json
import re
import subprocess
from unittest import mock

import gguf
import numpy as np
import pytest

import converted
from helpers import result_of, results_of, session_of, verdicts
from inferdiff import replay
from inferdiff.checks.quantization import passes
from inferdiff.cli import main
from inferdiff.judge import loss
from inferdiff.judge.intervals import mean_of, quantile_of, share_of
from inferdiff.report.loss import Quantized
from records import ROOT, refusal, stored

RUNTIME, WEIGHTS = "runtime_equals_dequantized", "weights_lose_only_their_bits"
ON_TEXT, ON_CODE = "loss_on_text", "loss_on_code_completions"
GPT_2 = "distilbert/distilgpt2"


def q4_0(check, **options):
    return result_of("tiny:bpe::q4_0", check, dtype=None, **options)


@pytest.mark.slow
@converted.on_both_kinds_of_cpu
def test_quantizations_share_one_pass_one_table_and_one_plot(llama_python, tmp_path, capsys, int8_overflows):
    schemes = ["q8_0", "int8", "q4_k_m", "q3_k_m"]
    arguments = [f"--quantize={each}" for each in schemes] + ["--suite=quantization", f"--out={tmp_path}"]
    with mock.patch.object(passes, "Baseline", wraps=passes.Baseline) as baseline:
        assert main(["check", "tiny:bpe", "--device=cpu", *arguments]) == int8_overflows
    wrong = [(each["check"], each["dtype"]) for each in stored(tmp_path) if each["verdict"] == "diverged"]
    assert wrong == [(RUNTIME, "int8")] * int8_overflows
    found = [result["details"]["loss"] for result in stored(tmp_path) if result["check"] == ON_TEXT]
    assert baseline.call_count == found[0]["windows"]
    q8, int8, q4, q3 = (each["figures"]["kl"] for each in found)
    assert q8["high"] < q4["low"] < q4["high"] < q3["low"]
    assert int8["low"] > q8["high"] if int8_overflows else int8["high"] < q4["low"]
    assert capsys.readouterr().out.count("runtime right, weights right") == 4 - int8_overflows
    assert (tmp_path / "index.html").read_text().count('alt="Mean KL against size') == 1


@pytest.mark.slow
def test_half_the_rope_base_is_a_bug_and_no_loss(quantize, tiny_folder, tmp_path):
    original = tiny_folder("bpe", rope_parameters={"rope_type": "default", "rope_theta": 1e5})
    wrong = converted.gguf_of(original, tmp_path / "wrong.gguf", metadata={"llama.rope.freq_base": 5e4})
    results = results_of(quantize(wrong), RUNTIME, WEIGHTS, reference=str(original), dtype=None)
    assert verdicts(results) == {RUNTIME: "diverged", WEIGHTS: "pass"}
    assert "RoPE base" in results[RUNTIME].hint


@pytest.mark.slow
def test_swapped_nibbles_in_one_tensor_of_a_gguf_file(quantize, tiny_folder, tmp_path):
    file = quantize(converted.gguf_of(original := tiny_folder("bpe"), tmp_path / "whole.gguf"))
    [tensor] = [each for each in gguf.GGUFReader(file, "r+").tensors if each.name == "blk.1.attn_k.weight"]
    levels = tensor.data.reshape(-1, 18)[:, 2:]
    levels[:] = (levels << 4) | (levels >> 4)
    results = results_of(file, RUNTIME, WEIGHTS, reference=str(original), dtype=None)
    assert verdicts(results) == {RUNTIME: "pass", WEIGHTS: "diverged"}
    assert results[WEIGHTS].reason.startswith(tensor.name)


@converted.on_both_kinds_of_cpu
def test_wrong_metadata_that_rounded_activations_hide(tiny_folder, tmp_path, int8_overflows):
    wrong = {"rotary_base": lambda base: base * np.float32(1.01)}
    folder = converted.ctranslate2_of(original := tiny_folder("bpe"), tmp_path / "ct2", "int8", **wrong)
    result = result_of(folder, RUNTIME, reference=str(original), dtype="int8")
    if int8_overflows:  # then the scores are wrong by more than rounding, and the metadata are named beside them
        assert (result.kind, "RoPE base" in result.hint) == ("scores", True)
        assert "overflow" in result.details["caveat"]
    else:
        assert (result.kind, "RoPE base is 10100" in result.reason) == ("metadata", True)


def test_slightly_wrong_scales_in_a_ctranslate2_folder(tiny_folder, tmp_path):
    wrong = {"layer_1__ffn__linear_1__weight_scale": lambda scales: scales * np.float32(1.01)}
    folder = converted.ctranslate2_of(original := tiny_folder("bpe"), tmp_path / "ct2", "int8", **wrong)
    result = result_of(folder, WEIGHTS, reference=str(original), dtype="int8")
    assert result.verdict == "diverged"
    assert Quantized([result]).verdicts["weights"] == "bug"


@pytest.mark.slow
def test_kl_and_perplexity_are_those_of_llama_perplexity(quantize, tiny_folder, tmp_path):
    small = quantize(whole := converted.gguf_of(original := tiny_folder("bpe"), tmp_path / "whole.gguf"))
    text = ROOT / "src/inferdiff/checks/comparison.py"
    tool = converted.oldest_llama_cpp().with_name("llama-perplexity")  # the pinned build leaves it out
    command = [tool, "-f", text, "-c", "512", "-b", "512", "--chunks", "8"]
    command += ["--no-escape", "-t", "1", "--kl-divergence-base", tmp_path / "logits"]
    subprocess.run([*command, "-m", whole], check=True, capture_output=True)
    said = subprocess.run([*command, "-m", small, "--kl-divergence"], check=True, capture_output=True).stdout.decode()
    ours = result_of(small, ON_TEXT, reference=str(original), dtype=None, texts=[text], windows=8).details["loss"]
    for name, value in [(r"KLD", ours["figures"]["kl"]["value"]), (r"PPL\(Q\)", ours["perplexities"][1])]:
        theirs, error = map(float, re.search(rf"Mean +{name} *: *(\S+) ± *(\S+)", said).groups())
        assert value == pytest.approx(theirs, abs=error)


@pytest.mark.slow
@pytest.mark.usefixtures("llama_python")
def test_a_budget_is_kept_exceeded_or_undecided():
    over = q4_0(ON_TEXT, budget=[("kl", 0.001)])
    assert (over.verdict, over.kind, replay(json.loads(over.to_line()))) == ("diverged", "loss", 1)
    kl = over.details["loss"]["figures"]["kl"]
    assert q4_0(ON_TEXT, budget=[("kl", 2 * kl["high"])]).verdict == "pass"
    # The estimate is 12 / 0.45**2, rounded up. At half the interval it would be 48 or 49, by the CPU's last bit.
    budget = [("kl", kl["value"] + 0.45 * (kl["high"] - kl["value"]))]
    more = q4_0(ON_TEXT, budget=budget)
    assert more.cases > 12
    assert "12 windows did not decide the budget, so more were taken." in more.notes
    summary = session_of("tiny:bpe::q4_0", ON_TEXT, dtype=None, budget=budget, windows=12).summary
    [close] = summary.results
    assert summary.exit_code == 2
    assert (close.verdict, close.reason) == (
        "not-run",
        "not enough evidence on mean KL in 12 windows: it takes about 60 windows",
    )


@pytest.mark.slow
@pytest.mark.usefixtures("llama_python")
def test_too_little_text_or_skill_is_no_pass():
    few = q4_0(ON_TEXT, windows=2)
    assert (few.verdict, "it takes about 8 windows" in few.reason) == ("not-run", True)
    assert "completes no line" in q4_0(ON_CODE).reason


@pytest.mark.slow
def test_a_drop_in_exact_match_is_split_by_cause(quantize, tmp_path):
    """A file without merges, whose tokenizer loses what its weights do not."""
    (code := tmp_path / "code").mkdir()
    for index in range(8):
        (code / f"{index}.py").write_text(f"import module{index}\nvalue = compute(first, second)\n" * (8 + index))
    original = converted.from_hub(GPT_2, tmp_path / "original", weights=True)
    file = converted.gguf_of(
        original, tmp_path / "whole.gguf", metadata={"tokenizer.ggml.merges": lambda all: all[:50]}
    )
    result = result_of(quantize(file, "Q8_0"), ON_CODE, reference=str(original), dtype=None, code=code, windows=8)
    found = result.details["completions"]
    assert (result.verdict, found["exact"][0] > 0.8) == ("pass", True)
    assert found["split"]["tokenizer"]["low"] > 0.3
    assert max(abs(found["split"][part]["value"]) for part in ("weights", "runtime")) < 0.1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--quantize", "gptq5"], "no quantization that inferdiff makes"),
        (["--budget", "kl=0.1"], "this run measures none"),
        (["--quantize", "int8", "--code", "missing"], "Cannot read the text missing"),
    ],
)
def test_bad_options(arguments, said, tmp_path, capsys):
    assert said in refusal(capsys, "check", "tiny:bpe", *arguments, "--out", tmp_path)


def test_intervals_cover_the_truth_when_documents_differ():
    random, covered = np.random.RandomState(1), 0
    for _ in range(200):
        estimate = mean_of([random.normal(random.normal(), 1, size=50) for _ in range(10)])
        covered += estimate.low <= 0 <= estimate.high
    assert 180 <= covered < 200  # an interval over tokens would cover it about 70 times


def test_a_quantile_and_a_share_of_nothing():
    assert quantile_of(np.arange(1000.0).reshape(10, 100), 0.99).value == 989
    assert share_of(np.zeros((10, 30))).high == 0.01


def test_kl_is_from_the_original():
    original, other = np.log([[0.5, 0.5], [0.9, 0.1]]), np.log([[0.9, 0.1], [0.9, 0.1]])
    scored = loss.Baseline(original, [1, 0]).compare(other + 7)
    assert scored.kl == pytest.approx([0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(5), 0], abs=1e-6)
    assert scored.surprise == pytest.approx(-np.log([0.1, 0.9]), abs=1e-6)


def test_a_line_starts_after_its_indentation_and_holds_code():
    pieces = ["cut", "\n", "   ", " a", "=1", "\n", "\n", "#", " note", "\n", "b", ")\n", "rest"]
    assert loss.lines_of(pieces) == [(3, 5), (10, 11)]
    assert loss.completes([1, 2], [1, 3], ("\n    ", "\n"))
    assert not loss.completes([1, 2], [1, 3], (" +", "\n"))
