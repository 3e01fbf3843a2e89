"""The unit tests, the root conftest and the plugin run without torch, transformers or a download."""

import os

import pytest

from records import ROOT, python


@pytest.fixture
def run_without_torch(tmp_path):
    """Runs pytest with modules that raise in place of torch and transformers. Its child processes get them too."""
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('A unit test must not import {name}.')\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "PIP_NO_INDEX": "1"}
    environment = os.environ | offline | {"PYTHONPATH": path, "PYTEST_ADDOPTS": ""}

    def run(*arguments):
        return python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, cwd=ROOT, env=environment)

    return run


def test_the_unit_tests_pass_without_torch(run_without_torch):
    run = run_without_torch("tests/unit")
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_file_that_needs_torch_fails_there(run_without_torch):
    run = run_without_torch("tests/integration/test_reference.py", "--collect-only")
    assert run.returncode != 0
    assert "A unit test must not import" in run.stdout + run.stderr
