"""Which tests scripts/test runs. Each test file is in exactly one tier."""

import shutil
import subprocess
import sys
import tomllib

import pytest

from records import ROOT

TEST_FILES = {
    path.relative_to(ROOT).as_posix()
    for folder in ("benchmarks", "scripts", "src", "suites", "tests")
    for pattern in ("test_*.py", "*_test.py")
    for path in (ROOT / folder).rglob(pattern)
}
SUITE_FILES = {name for name in TEST_FILES if name.startswith("suites/")}


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    """Runs the real script in a checkout that has one empty test in place of each test file. Returns their files."""
    checkout = tmp_path_factory.mktemp("checkout")
    for name in TEST_FILES:
        marker = "@pytest.mark.gpu" if name in SUITE_FILES else ""
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(f"import pytest\n{marker}\ndef test_nothing(): ...\n")
    testpaths = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]["testpaths"]
    (checkout / "pytest.ini").write_text(
        f"[pytest]\ntestpaths = {' '.join(testpaths)}\nmarkers = gpu\n"
        "addopts = --import-mode=importlib --disable-plugin-autoload --collect-only -q\n"
    )
    (checkout / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--inferdiff-model')")
    for name, code in (("scripts/setup", ""), (".venv/bin/python", f'exec "{sys.executable}" "$@"')):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(f"#!/bin/sh\n{code}\n")
        (checkout / name).chmod(0o755)
    script = shutil.copy(ROOT / "scripts/test", checkout / "scripts")

    def collect(*arguments):
        run = subprocess.run([script, *arguments], capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return {line.removesuffix("::test_nothing") for line in run.stdout.splitlines() if "::" in line}

    return collect


def test_no_test_is_lost_between_the_tiers_or_runs_in_both(collected):
    quick, rest = collected(), collected("--rest")
    assert quick | rest == collected("--all") == TEST_FILES
    assert quick & rest == set()


def test_the_quick_tier_is_the_folders_that_have_only_python(collected):
    guarded = [file.parent for file in ROOT.glob("tests/*/conftest.py") if "only_python import" in file.read_text()]
    assert len(guarded) == 2
    assert collected() == {name for name in TEST_FILES if any((ROOT / name).is_relative_to(path) for path in guarded)}


def test_a_path_a_marker_or_an_option_of_the_suites_chooses_among_all_tests(collected):
    assert collected("tests/integration/test_tiers.py") == {"tests/integration/test_tiers.py"}
    assert collected("-m", "gpu") == collected("-mgpu") == SUITE_FILES
    assert collected("--inferdiff-model", "tiny:llama") == TEST_FILES


def test_a_keyword_chooses_within_the_tier(collected):
    assert collected("-k", "test_every_suite or test_tiers") == {"tests/quick/test_every_suite.py"}
