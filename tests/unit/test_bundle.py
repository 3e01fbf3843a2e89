"""The bundle: what it installs on a host, and what it refuses."""

import os
import subprocess
import sys

import pytest

from acceptance import Refusal
from acceptance.bundling import pack
from acceptance.installing import choose
from acceptance.manifest import read_manifest, state_of
from records import ROOT, python
from wheels import wheel

HOST = {"torch": "2.11.0+cu130", "transformers": "5.17.0", "hub": "1.33", "xdist": "3.8", "execnet": "2.1"}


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
