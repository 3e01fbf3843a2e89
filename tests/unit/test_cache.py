"""The cache survives interruption and parallel runs, and empties nothing that is not its own."""

import subprocess
import sys
import time

import pytest

from inferdiff import cache
from inferdiff.core.errors import UsageError
from inferdiff.engines.registry import RECIPES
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


def test_a_half_made_entry_is_removed_once_its_run_is_dead(tmp_path):
    finished = cache.entry("models/finished", lambda folder: (folder / "whole").touch())
    (own := tmp_path / "cache/models/own").mkdir()
    (tmp_path / "cache/models/own.lock").touch()
    with maker(tmp_path, 600) as killed:
        while killed.poll() is None and not (tmp_path / "cache/models/one/first half").exists():
            time.sleep(0.02)
        cache.remove_unfinished()
        was_kept = (tmp_path / "cache/models/one/first half").exists()
        killed.kill()
    cache.remove_unfinished()
    assert was_kept
    assert {path for path in own.parent.iterdir() if path.suffix != ".lock"} == {own, finished}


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
        environments.set_up("ollama", RECIPES["ollama"])
    assert environments.existing("ollama", RECIPES["ollama"]) is None
