"""The unit tests, the root conftest and the plugin run without torch, transformers or a download."""

from unit_tests import run_without_torch


def test_the_unit_tests_pass_without_torch():
    run = run_without_torch("tests/unit")
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_file_that_needs_torch_fails_there():
    run = run_without_torch("tests/integration/test_reference.py", "--collect-only")
    assert run.returncode != 0
    assert "A unit test must not import" in run.stdout + run.stderr
