"""The suites under pytest itself."""

import shlex
import sys

import pytest
import torch

from records import ROOT, python, stored

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")
NARROW = ["--inferdiff-model=tiny:llama", "--inferdiff-dtype=float32"]


def pytest_on_suites(out, *arguments):
    return python("-m", "pytest", "suites", "-p", "no:cacheprovider", f"--inferdiff-out={out}", *arguments, cwd=ROOT)


@no_gpu
@pytest.mark.parametrize("workers", [[], ["-n", "1"]])
def test_gpu_checks_without_a_gpu_say_so_in_one_line_and_fail(workers, tmp_path):
    run = pytest_on_suites(tmp_path, "-m", "gpu", *workers)
    assert run.returncode == 2
    assert len([line for line in (run.stdout + run.stderr).splitlines() if "No GPU" in line]) == 1


def test_each_check_has_a_cpu_and_a_gpu_instance(tmp_path):
    listed = pytest_on_suites(tmp_path, "--collect-only", "-q", "-m", "cpu or gpu").stdout.splitlines()
    on_cpu = {line.replace("-cpu-", "-cuda-") for line in listed if "-cpu-" in line}
    assert on_cpu == {line for line in listed if "-cuda-" in line}
    assert len(on_cpu) > 300
    for comparison in (
        "test_decoding.py::test_one_beam_equals_greedy[tiny:llama-transformers",
        "test_attention.py::test_prefill_equals_eager[tiny:llama-transformers",
        "test_quantization.py::test_loss_on_text[tiny:bpe::gptq4-gptqmodel",
        "test_tokenization.py::test_ids_match[tiny:bpe::q4_0-llamacpp",
    ):
        assert any(comparison in line for line in on_cpu)


def test_verdicts_become_pytest_outcomes(tmp_path):
    chosen = ["--inferdiff-model=tiny:llama", "--inferdiff-model=tiny:mamba", "--inferdiff-dtype=float32"]
    chosen += ["-o", "addopts=--import-mode=importlib"]  # without this repository's acceptance of that fault
    run = pytest_on_suites(tmp_path, "-m", "cpu", *chosen, "-k", "chunked or (cudnn and prefill)")
    assert run.returncode == 1
    assert "1 failed, 1 passed, 2 skipped" in run.stdout
    assert f"Reproduce: {shlex.quote(sys.executable)} " in run.stdout
    assert sorted(result["verdict"] for result in stored(tmp_path)) == ["diverged", "not-run", "not-run", "pass"]
    assert (tmp_path / "index.html").is_file()


def test_a_pytest_run_in_which_every_check_is_skipped_is_not_green(tmp_path):
    assert pytest_on_suites(tmp_path, "-m", "cpu", *NARROW, "-k", "cudnn").returncode == 2


def test_the_plugin_leaves_other_projects_alone(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_nothing_heavy():
            assert "inferdiff.plugin" in sys.modules
            assert not {"torch", "numpy", "pandas", "transformers", "inferdiff.runner"} & set(sys.modules)
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert not (pytester.path / "reports").exists()
