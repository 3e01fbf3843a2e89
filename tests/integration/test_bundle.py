"""The bundle: what it carries, and that its acceptance runs on a host without a network."""

import json
import os
import platform
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

from acceptance.manifest import state_of
from records import ROOT

NOT_IN_THE_IMAGE = ("gguf", "jsonschema", "msgspec", "pydantic", "outlines", "ctranslate2", "playwright", "inferdiff")


def image(folder):
    """The interpreter of an environment with the packages of this one, but for those that a GPU image lacks."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = next(folder.glob("lib/*/site-packages"))
    for package in metadata.distributions():
        if not package.name.lower().startswith(NOT_IN_THE_IMAGE):
            for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
                if not (site / top).is_symlink():
                    (site / top).symlink_to(package.locate_file(top))
    return folder / "bin/python"


def without_network():
    can = subprocess.run(["sh", "-c", "unshare -n true"], capture_output=True).returncode == 0
    return ["unshare", "-n"] if can else []


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="a bundle is for x86-64 Linux")
def test_the_bundle_unpacks_and_its_acceptance_leaves_an_archive(tmp_path):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    how = {"cwd": tmp_path, "capture_output": True, "text": True}
    make = [ROOT / "scripts/bundle", "--python={}.{}".format(*sys.version_info), "--out=bundle.tar.gz"]
    made = subprocess.run(make, env=outside | {"INFERDIFF_PYTHON": sys.executable}, **how)
    assert made.returncode == 0, made.stderr
    subprocess.run(["tar", "-xzf", "bundle.tar.gz"], check=True, **how)
    carried = {each.name.partition("-")[0] for each in (tmp_path / "inferdiff-bundle/wheels").iterdir()}
    assert "transformers" in carried
    assert not any(name.startswith(("torch", "nvidia")) for name in carried)

    host = image(tmp_path / "image")
    before = set(host.parents[1].glob("lib/*/site-packages/*"))
    narrowed = (
        "--inferdiff-model=tiny:llama --inferdiff-dtype=float32 -k 'prompts_match or satisfies_constraint and choice'"
    )
    accept = [*without_network(), "inferdiff-bundle/accept", "--device=cpu", "--part=pytest"]
    ran = subprocess.run(accept, env=outside | {"PYTHON": str(host), "PYTEST_ADDOPTS": narrowed}, **how)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert {each.name for each in set(host.parents[1].glob("lib/*/site-packages/*")) - before} <= {"__pycache__"}

    [archive] = (tmp_path / "reports").iterdir()
    with tarfile.open(archive) as files:
        names = {Path(*Path(name).parts[1:]).as_posix(): name for name in files.getnames()}
        summary = json.load(files.extractfile(names["summary.json"]))
    assert {"environment.json", "pytest/log.txt", "pytest/index.html", "pytest/results.jsonl"} <= names.keys()
    assert (summary["format"], summary["commit"]) == (1, state_of(ROOT)[0])
    assert summary["environment"]["variables"]["PYTEST_ADDOPTS"] == narrowed
    installed = {name.partition("-")[0] for name in summary["installed"]}
    assert {"gguf", "jsonschema", "msgspec", "outlines"} <= installed
    assert all(name.startswith(NOT_IN_THE_IMAGE) for name in installed)
    [part] = summary["parts"]
    assert (part["outcome"], part["counts"], part["jobs"][0]["exit_code"]) == ("green", {"pass": 2}, 0)
