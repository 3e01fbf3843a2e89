"""The cache of converted models and environments follows a change of the model, and of its own place."""

import shutil
import subprocess

import pytest

from inferdiff.models.files import resolve
from inferdiff.models.gguf.export import to_gguf
from inferdiff.worker import environments


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERDIFF_CACHE", str(tmp_path / "cache"))


def test_a_changed_model_is_converted_again(tiny_folder, tmp_path):
    first = to_gguf(resolve(str(tiny_folder()), tmp_path), "float32")
    assert to_gguf(resolve(str(tiny_folder()), tmp_path), "float32") == first
    assert to_gguf(resolve(str(tiny_folder(seed=1)), tmp_path), "float32") != first


BORROWING = environments.Recipe(None, borrows=("pip", "filelock"))


def sees_what_it_borrows(python):
    return subprocess.run([python, "-I", "-c", "import filelock"]).returncode == 0


@pytest.mark.parametrize("linked", ["", "workers"])
def test_an_environment_outlives_the_link_that_it_was_made_through(linked, tmp_path, monkeypatch):
    (tmp_path / "cache/workers").mkdir(parents=True)
    (link := tmp_path / "passing" / linked).parent.mkdir(exist_ok=True)
    link.symlink_to(tmp_path / "cache" / linked)
    with monkeypatch.context() as patch:
        patch.setenv("INFERDIFF_CACHE", str(tmp_path / "passing"))
        made = environments.set_up("one", BORROWING)
    link.unlink()
    assert sees_what_it_borrows(found := environments.set_up("one", BORROWING))
    assert found == made


def test_an_environment_is_made_again_in_a_cache_that_has_moved(tmp_path, monkeypatch):
    environments.set_up("one", BORROWING)
    monkeypatch.setenv("INFERDIFF_CACHE", str(shutil.move(tmp_path / "cache", tmp_path / "elsewhere")))
    assert sees_what_it_borrows(environments.set_up("one", BORROWING))
