"""A new engine with a format of its own is one folder and one line of the registry."""

import os
import shlex
import shutil

import pytest

from inferdiff.models.files import resolve
from records import ROOT, python, stored
from reproducing import command_in, require_readable, shell_exits

BATCH = "padded_batch_equals_alone"


@pytest.fixture
def home(tmp_path):
    """Holds a copy of the package with the toy engine, the library that it drives, and a model in its format."""
    package = shutil.copytree(ROOT / "src/inferdiff", tmp_path / "inferdiff")
    for folder in ("suites", "fixtures"):
        shutil.copytree(ROOT / folder, package / folder)
    shutil.copytree(ROOT / "tests/toy_engine", package / "engines/toy")
    replace(package / "engines/registry.py", "server.plugin:Server\n", "server.plugin:Server\ntoy.plugin:Toy\n")
    shutil.copytree(ROOT / "examples/numpy-llama/src/numpy_llama", tmp_path / "library/numpy_llama")
    shutil.make_archive(tmp_path / "model", "zip", resolve("tiny:llama", tmp_path / "tiny").folder)
    return tmp_path


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def run(home, *arguments):
    return python(*arguments, cwd=home, env=os.environ | {"PYTHONPATH": str(home / "library")})


def test_it_gets_checks_shrinking_and_a_script(home):
    library = home / "library/numpy_llama/engine.py"
    healthy = library.read_text()
    replace(
        library, "& cache.real[:, None, :]", "& np.ones_like(cache.real)[:, None, :]"
    )  # tokens now attend to padding
    flags = ("--device", "cpu", "--diagnose", "600", "--out", "out")
    checked = run(home, "-m", "inferdiff", "compare", "tiny:llama", "model.zip", *flags)
    assert checked.returncode == 1, checked.stdout + checked.stderr
    results = {result["check"]: result for result in stored(home / "out")}
    assert {result["engine"] for result in results.values()} == {"toy"}
    assert (
        results["prompts_match_the_reference"]["verdict"] == results["metadata_match_the_original"]["verdict"] == "pass"
    )
    assert [check for check, result in results.items() if result["verdict"] == "diverged"] == [BATCH]
    assert sorted(map(len, results[BATCH]["input"]["prompts"])) == [1, 2]

    script = home / "out" / results[BATCH]["repro"]
    require_readable(script)
    command = f"cd {shlex.quote(str(home))} && PYTHONPATH=$PYTHONPATH:library {command_in(checked.stdout)}"
    shell_exits(1, command)
    library.write_text(healthy)
    shell_exits(0, command)
