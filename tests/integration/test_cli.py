"""The command, as a user meets it."""

import json
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

import faults
from helpers import session_of
from inferdiff.cli import main
from inferdiff.report.folder import OutputFolder
from records import a_result, python, refusal, stored
from reporting import write

ONE_CHECK = ["--check", "[dynamic]", "--dtype", "fp32", "--device", "cpu"]
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_healthy_run_writes_its_report_and_nothing_else(tmp_path, capsys):
    assert main(["check", "tiny:llama", *ONE_CHECK]) == 0
    assert "1 passed, 0 diverged" in capsys.readouterr().out
    [result] = stored("reports/latest")
    contract = {"format": 1, "suite": "decoding", "model": "tiny:llama", "engine": "transformers", "device": "cpu"}
    assert result.items() >= (contract | {"dtype": "float32", "verdict": "pass"}).items()
    assert (tmp_path / "reports/latest/index.html").is_file()
    assert [path.name for path in tmp_path.iterdir()] == ["reports"]


def test_the_run_before_is_kept(tmp_path):
    for seed in "123":
        assert main(["check", "tiny:llama", *ONE_CHECK, "--seed", seed]) == 0
    runs = [*sorted((tmp_path / "reports/latest/earlier").iterdir()), tmp_path / "reports/latest"]
    assert [[result["run"]["seed"] for result in stored(run)] for run in runs] == [[1], [2], [3]]
    assert main(["check", "tiny:lama"]) == 2
    assert [stored(run)[0]["run"]["seed"] for run in sorted((tmp_path / "reports/latest/earlier").iterdir())] == [
        1,
        2,
        3,
    ]
    assert not [name for name in ("index.html", "results.jsonl") if (tmp_path / "reports/latest" / name).exists()]


def test_pytest_puts_the_run_before_away_unless_it_only_lists_the_checks(pytester):
    write(out := pytester.path / "out", a_result())
    pytester.makepyprojecttoml("[tool.inferdiff]\nseed = -1")
    for more, stays in (["--collect-only"], True), ([], False):
        assert pytester.runpytest_subprocess("--inferdiff", f"--inferdiff-out={out}", *more).ret == 4
        assert (out / "results.jsonl").exists() == stays


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny:lama"], "Did you mean tiny:llama?"),
        (["tiny:llama@x"], "names no text-generating model type"),
        (["./missing"], "There is no folder or file './missing'"),
        ([""], "There is no folder"),
        (["."], "has no config.json"),
        (["tiny:llama", "--prompts", "missing.txt"], "Cannot read the prompt file missing.txt"),
        (["tiny:llama", "--check", "nonsense"], "No check of the chosen suites has a name with 'nonsense'"),
        (["tiny:llama", "--goldens", "missing"], "no folder of goldens"),
        (["tiny:llama", "--update-goldens", "--suite", "decoding"], "needs the golden suite"),
        (["tiny:llama", "--device", "cuda:99"], "No GPU"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert message in refusal(capsys, "check", *arguments)


def test_a_hub_model_that_cannot_be_had(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "the hub did not provide it" in refusal(capsys, "check", "nobody/no-such-model")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "layers.1.mlp.up" not in k}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load the model"),
        (drop_a_tensor, "lacks 1 of the model's tensors"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be read (JSONDecodeError"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "Cannot load the tokenizer"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "does not generate text"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "is quantized as hqq"),
        (lambda folder: edit_config(folder, hidden_size=2**16, intermediate_size=2**23), "is too large"),
    ],
)
def test_bad_model_folders(damage, message, tiny_folder, capsys):
    damage(folder := tiny_folder())
    assert message in refusal(capsys, "check", folder, *ONE_CHECK)


def test_bad_output_folders(tmp_path, capsys):
    (tmp_path / "index.html").write_text("my own page")
    assert "is not an inferdiff report" in refusal(capsys, "check", "tiny:llama", "--out", ".")
    assert "it is a file" in refusal(capsys, "check", "tiny:llama", "--out", "index.html")
    assert (tmp_path / "index.html").read_text() == "my own page"
    busy = OutputFolder(tmp_path / "busy")
    assert "Another run is writing" in refusal(capsys, "check", "tiny:llama", "--out", "busy")
    busy.close()


def test_a_run_in_which_nothing_ran_is_not_green(capsys):
    assert main(["check", "tiny:mamba", "--suite", "attention", "--dtype", "float32"]) == 2
    assert "--suite attention got no verdict: the model has no attention layers" in capsys.readouterr().out


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_and_reports_its_results(stop, tmp_path, capsys):
    command = [sys.executable, "-m", "inferdiff", "check", "tiny:llama", "--device", "cpu", "--out", "out"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as run:
        file = tmp_path / "out/results.jsonl"
        while run.poll() is None and not (file.exists() and file.read_text().count("\n") >= 2):
            time.sleep(0.05)
        run.send_signal(stop)
        printed = run.communicate()[0]
    if stop == signal.SIGKILL:
        assert main(["report", "out"]) == 2
        printed = capsys.readouterr().out
    else:
        assert run.returncode == 2
        assert stored("out")[-1]["kind"] == "interrupted"
    assert "The run stopped early" in printed
    assert "Traceback" not in printed
    assert "prompts_match_the_reference" in (tmp_path / "out/index.html").read_text()


def test_a_finding_survives_ctrl_c_while_it_is_shrunk():
    def plant(engine):
        faults.wrong_norm_epsilon(engine)
        generate, calls = engine.generate, []

        def interrupted_later(*call):
            calls.append(call)
            if len(calls) == 3:
                raise KeyboardInterrupt
            return generate(*call)

        engine.generate = interrupted_later

    summary = session_of("tiny:llama", "[dynamic]", "[static]", plant=plant).summary
    assert [(result.verdict, result.kind) for result in summary.results] == [
        ("diverged", "scores"),
        ("not-run", "interrupted"),
    ]
    assert summary.exit_code == 1


def test_the_callers_pytest_configuration_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit(9)\n")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k nothing")
    assert main(["check", "tiny:llama", *ONE_CHECK]) == 0


def test_help_imports_nothing_heavy():
    imported = python("-X", "importtime", "-m", "inferdiff", "check", "--help")
    assert "--update-goldens" in imported.stdout
    assert not [name for name in ("torch", "numpy", "pandas", "pytest") if f" {name}\n" in imported.stderr]


@no_gpu
def test_doctor(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "flash       runs (float32, float16, bfloat16)" in printed
    assert "cuda: No GPU" in printed
    assert "ctranslate2   4." in printed
    assert "  ctranslate2: runs (float32, int8" in printed
    assert "inferdiff worker ctranslate2-flash" in printed
