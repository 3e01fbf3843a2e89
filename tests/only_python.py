"""Makes any machine look, to the tests of the quick tier, like one that has only Python.

The conftest of each quick folder imports the fixtures and the hook. A quick test that needs a pinned engine, a
compiler, a browser or a download then fails on every machine, also on one that has them. Such a test belongs in
tests/integration.
"""

import os
import shutil

import pytest
from huggingface_hub import constants as hub_settings

PROGRAMS = ("bash", "cat", "env", "git", "sh", "sleep", "uname")
"""What stays on the PATH. A machine that has cloned this repository has all of them."""


@pytest.fixture(scope="session")
def bare_machine(tmp_path_factory):
    """A folder whose ``bin`` has ``PROGRAMS`` alone, and in which the caches start empty."""
    folder = tmp_path_factory.mktemp("bare-machine")
    (folder / "bin").mkdir()
    for name in PROGRAMS:
        if program := shutil.which(name):
            (folder / "bin" / name).symlink_to(program)
    return folder


@pytest.fixture(autouse=True, scope="module")  # so that it also holds for a module's own fixtures
def only_python(bare_machine):
    variables = {
        "PATH": bare_machine / "bin",
        "INFERDIFF_CACHE": bare_machine / "cache",
        "HF_HUB_CACHE": bare_machine / "hub",
        "HF_HUB_OFFLINE": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        for name in ("CC", "CXX", "PIP_FIND_LINKS"):
            patch.delenv(name, raising=False)
        # huggingface_hub has read its variables already, so those above reach only child processes.
        patch.setattr(hub_settings, "HF_HUB_OFFLINE", True)
        patch.setattr(hub_settings, "HF_HUB_CACHE", str(bare_machine / "hub"))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A quick test that skips itself fails. Only ``skipif`` may skip one, as for another operating system."""
    report = yield
    is_declared = item.get_closest_marker("skipif") and report.when == "setup"
    if report.skipped and not is_declared and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = (
            f"{reason}\nA quick test runs on a machine that has only Python. Move it to tests/integration."
        )
    return report
