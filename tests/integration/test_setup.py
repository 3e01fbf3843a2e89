"""scripts/setup with a real pip, on a small project whose packages are empty wheels."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from records import ROOT
from wheels import pip_folder, wheel

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a CPU build")]

BACKEND = """
import pathlib, shutil
def build_editable(folder, config_settings=None, metadata_directory=None):
    return pathlib.Path(shutil.copy(next(pathlib.Path().glob("*.whl")), folder)).name
"""
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
dependencies = ["client>=2", "torch>=2.11"]
optional-dependencies.parquet = ["arrow"]

[tool.inferdiff-setup]
not-for-servers = ["torch"]
"""


class Checkout:
    def __init__(self, root):
        self.root = root
        (root / "scripts").mkdir()
        shutil.copy(ROOT / "scripts/setup", root / "scripts")
        (root / "backend.py").write_text(BACKEND)
        (root / "pyproject.toml").write_text(PYPROJECT)
        needs = "torch>=2.11", "client>=2", "cublas; extra == 'ctranslate2-cuda'", "linter; extra == 'dev'"
        wheel(root, "project", "1", *needs, extras=("dev", "outlines", "engines", "ctranslate2-cuda"))
        wheel(root / "index", "linter", "1")
        wheel(root / "index", "client", "2")
        wheel(root / "index", "arrow", "3")
        wheel(root / "index", "cublas", "12")
        for version in ("2.10.0", "2.11.0+cu130", "2.12.0+cpu", "2.13.0+cpu"):
            wheel(root / "index", "torch", version)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
        self._site = next(root.glob(".venv/lib/*/site-packages"))
        (self._site / "pip").symlink_to(pip_folder())

    def run(self, *command):
        variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.root / "index")}
        variables["PATH"] = f"{self.root}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(command, cwd=self.root, env=variables, capture_output=True, text=True)

    def install(self, requirement):
        assert self.run(".venv/bin/python", "-m", "pip", "install", requirement).returncode == 0

    def set_up(self, torch, *level, gpu=False):
        (self.root / "constraints.txt").write_text(f"torch=={torch}\n")
        (self.root / "nvidia-smi").write_text(f"#!/bin/sh\nexit {int(not gpu)}\n")
        (self.root / "nvidia-smi").chmod(0o755)
        return self.run("scripts/setup", *level)

    @property
    def packages(self):
        return {each.name: each.version for each in metadata.distributions(path=[str(self._site)])}


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_the_torch_that_it_installed_itself_follows_the_pin(checkout):
    for pin in ("2.12.0", "2.13.0"):
        assert checkout.set_up(pin).returncode == 0
        assert checkout.packages == {"project": "1", "client": "2", "linter": "1", "torch": f"{pin}+cpu"}


@pytest.mark.parametrize("gpu", [False, True])
def test_a_users_torch_stays_and_only_a_gpu_gets_cublas(checkout, gpu):
    checkout.install("torch==2.11.0+cu130")
    assert checkout.set_up("2.13.0", gpu=gpu).returncode == 0
    assert checkout.packages == {"project": "1", "client": "2", "linter": "1", "torch": "2.11.0+cu130"} | (
        {"cublas": "12"} if gpu else {}
    )


def test_each_level_installs_only_what_it_needs_and_is_enough_for_those_below(checkout):
    assert checkout.set_up("2.13.0", "server", gpu=True).returncode == 0
    assert checkout.packages.keys() == {"project", "client"}
    assert checkout.set_up("2.13.0", "parquet").returncode == 0
    assert checkout.packages.keys() == {"project", "client", "arrow"}
    assert "installing inferdiff[outlines]" in checkout.set_up("2.13.0", "check").stderr
    assert checkout.packages.keys() == {"project", "client", "arrow", "torch"}
    assert checkout.set_up("2.13.0", "server").stderr == ""
    for_the_tests = checkout.set_up("2.13.0")
    assert for_the_tests.returncode == 0
    assert "installing torch" not in for_the_tests.stderr
    assert "linter" in checkout.packages
    assert checkout.set_up("2.13.0", "check").stderr == ""


def test_a_users_torch_that_is_too_old_is_named_and_not_replaced(checkout):
    checkout.install("torch==2.10.0")
    refused = checkout.set_up("2.13.0")
    assert refused.returncode == 2
    assert "If torch 2.10.0 is too old" in refused.stderr
    assert checkout.packages == {"torch": "2.10.0"}


def test_a_failed_set_up_for_servers_says_why_and_is_tried_again(checkout):
    [client] = checkout.root.glob("index/client-*")
    client.unlink()
    refused = checkout.set_up("2.13.0", "server")
    assert refused.returncode == 2
    assert "client>=2" in refused.stderr
    assert not (checkout.root / ".venv/installed").exists()
