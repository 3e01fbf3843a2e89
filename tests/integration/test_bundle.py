"""The bundle: what it carries, what it installs on a host, and that its acceptance runs there without a network."""

import json
import os
import platform
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

from acceptance import Refusal
from acceptance.bundling import pack
from acceptance.installing import choose
from acceptance.manifest import read_manifest, state_of
from helpers import ROOT, python
from wheels import wheel

HOST = {"torch": "2.11.0+cu130", "transformers": "5.17.0", "hub": "1.33", "xdist": "3.8", "execnet": "2.1"}
NOT_IN_THE_IMAGE = ("gguf", "jsonschema", "pydantic", "outlines", "ctranslate2", "playwright", "inferdiff")


@pytest.fixture
def wheels(tmp_path):
    needs = "torch>=2.11", "transformers>=5.17", "xdist>=3.9", "outlines; extra == 'outlines'", "ruff; extra == 'dev'"
    wheel(tmp_path, "inferdiff", "1", *needs)
    wheel(tmp_path, "transformers", "5.27.1", "hub>=2")
    wheel(tmp_path, "xdist", "3.9", "execnet", "backport; python_version < '3'")
    for name in ("hub", "execnet", "outlines"):
        wheel(tmp_path, name, "2.8")
    return tmp_path


def chosen(folder, *wanted, host=HOST):
    return {each.name.partition("-")[0] for each in choose(folder, wanted, host.get)}


def test_only_what_the_host_lacks_or_has_too_old_is_installed(wheels):
    assert chosen(wheels, "inferdiff[outlines]") == {"inferdiff", "xdist", "outlines"}


def test_the_pinned_transformers_brings_what_it_needs(wheels):
    assert chosen(wheels, "transformers==5.27.1", "inferdiff") == {"inferdiff", "xdist", "transformers", "hub"}


def test_a_torch_that_is_too_old_is_named(wheels):
    with pytest.raises(Refusal, match=r"lacks torch>=2\.11 \(it has 2\.4\)"):
        chosen(wheels, "inferdiff", host=HOST | {"torch": "2.4"})


def test_a_bundle_for_another_python_says_how_to_make_the_right_one(tmp_path):
    wheel(tmp_path, "compiled", "1", tag="cp38-cp38-manylinux2014_x86_64")
    with pytest.raises(Refusal, match="scripts/bundle --python {}.{}".format(*sys.version_info)):
        chosen(tmp_path, "compiled")


@pytest.mark.parametrize(("text", "said"), [("{", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "another")])
def test_a_manifest_that_cannot_be_read_is_refused(tmp_path, text, said):
    (tmp_path / "bundle.json").write_text(text)
    with pytest.raises(Refusal, match=said):
        read_manifest(tmp_path)


def test_a_bundle_that_is_too_large_is_refused_and_replaces_no_other(tmp_path):
    (bundle := tmp_path / "bundle").mkdir()
    (bundle / "weights.bin").write_bytes(os.urandom(200_000))
    (out := tmp_path / "bundle.tar.gz").write_text("earlier")
    with pytest.raises(Refusal, match=r"must stay under 0\.1\. Its largest files are weights\.bin"):
        pack(bundle, out, largest=100_000)
    assert out.read_text() == "earlier"
    assert set(tmp_path.iterdir()) == {bundle, out}


def test_a_changed_or_new_file_makes_the_tree_dirty(tmp_path):
    with pytest.raises(Refusal, match="must be a checkout"):
        state_of(tmp_path)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), (*author, "commit", "--no-verify", "--allow-empty", "-m", "first")):
        subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
    commit, dirty = state_of(tmp_path)
    assert (len(commit), dirty) == (40, False)
    (tmp_path / "new").touch()
    assert state_of(tmp_path) == (commit, True)


@pytest.mark.parametrize(("flag", "value", "said"), [("--python", "3.9", "use 3.11"), ("--out", ROOT, "is a folder")])
def test_bad_input_is_refused_in_a_sentence(flag, value, said):
    refused = python(ROOT / "scripts/make_bundle.py", flag, value)
    assert (refused.returncode, said in refused.stderr) == (2, True)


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
    assert {"gguf", "jsonschema", "outlines"} <= installed
    assert all(name.startswith(NOT_IN_THE_IMAGE) for name in installed)
    [part] = summary["parts"]
    assert (part["outcome"], part["counts"], part["jobs"][0]["exit_code"]) == ("green", {"pass": 2}, 0)
