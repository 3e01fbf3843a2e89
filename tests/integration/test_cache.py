"""The cache of converted models and environments survives interruption, parallel runs and a change of place."""

import shutil
import subprocess
import sys
import time

import pytest

from inferdiff import cache
from inferdiff.core.errors import UsageError
from inferdiff.models import conversion
from inferdiff.models.files import resolve
from inferdiff.worker import environments

MAKER = """
import pathlib, sys, time
from inferdiff import cache

def make(folder):
    with open(sys.argv[1], "a") as log:
        log.write("made ")
    (folder / "first half").touch()
    time.sleep(float(sys.argv[2]))
    (folder / "second half").touch()

assert (cache.entry("models/one", make) / "second half").exists()
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERDIFF_CACHE", str(tmp_path / "cache"))


def maker(tmp_path, seconds):
    return subprocess.Popen([sys.executable, "-c", MAKER, tmp_path / "log", str(seconds)])


def test_of_parallel_runs_one_converts(tmp_path):
    runs = [maker(tmp_path, 1) for _ in range(3)]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert (tmp_path / "log").read_text() == "made "


def test_what_a_killed_run_leaves_is_made_again(tmp_path):
    with maker(tmp_path, 600) as killed:
        while killed.poll() is None and not (tmp_path / "cache/models/one/first half").exists():
            time.sleep(0.02)
        killed.kill()
    folder = cache.entry("models/one", lambda folder: (folder / "whole").touch())
    assert {path.name for path in folder.glob("[!.]*")} == {"whole"}


def test_a_changed_model_is_converted_again(tiny_folder, tmp_path):
    first = conversion.to_gguf(resolve(str(tiny_folder()), tmp_path), "float32")
    assert conversion.to_gguf(resolve(str(tiny_folder()), tmp_path), "float32") == first
    assert conversion.to_gguf(resolve(str(tiny_folder(seed=1)), tmp_path), "float32") != first


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(UsageError, match="INFERDIFF_CACHE"):
        cache.entry("models/one", print)


def test_the_folder_behind_a_linked_entry_is_never_emptied(tmp_path):
    (kept := tmp_path / "own/kept").mkdir(parents=True)
    (tmp_path / "cache/models").mkdir(parents=True)
    (tmp_path / "cache/models/one").symlink_to(kept.parent)
    with pytest.raises(UsageError, match="Cannot write"):
        cache.entry("models/one", print)
    assert kept.exists()


def test_a_worker_that_cannot_be_set_up_leaves_nothing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="needs micromamba"):
        environments.set_up("llamacpp")
    assert environments.existing("llamacpp") is None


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
