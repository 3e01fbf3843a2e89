"""``inferdiff bisect``, with the real pip and a folder of wheels. Some of those plant a fault in the real engine."""

import json
import os
import subprocess
import zipfile

import pytest

from helpers import result_of
from inferdiff.checks.judge import Judge
from inferdiff.cli import main
from inferdiff.cli.releases import installing
from inferdiff.core.errors import UsageError
from inferdiff.worker import environments
from records import python

ON_A_STATIC_PROMPT = """
import sys
if "-c" in sys.argv[:1]:  # a worker, and not pip
    sys.modules.update(torch=None, transformers=None)  # only its converters need them, and they are slow to import
    import ctranslate2
    generate = ctranslate2.Generator.generate_batch

    def faulty(*arguments, **options):
        if options.get("static_prompt"):
            {}
        return generate(*arguments, **options)

    ctranslate2.Generator.generate_batch = faulty
"""
HEALTHY, FORGETS, RAISES = map(ON_A_STATIC_PROMPT.format, ("pass", "del options['static_prompt']", "raise KeyError"))


def write_wheel(folder, version, code, requires=None):
    info = f"culprit-{version}.dist-info"
    needs = f"Requires-Dist: {requires}\n" if requires else ""
    files = {
        "culprit.py": code,
        "culprit.pth": "import culprit\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: culprit\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(folder / f"culprit-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in (files | {f"{info}/RECORD": "".join(f"{name},,\n" for name in files)}).items():
            wheel.writestr(name, text)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """pip sees this folder, and nothing else."""
    (folder := tmp_path / "wheels").mkdir()
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder}
    for name, value in (settings | {"INFERDIFF_CACHE": tmp_path / "cache"}).items():
        monkeypatch.setenv(name, str(value))
    return folder


@pytest.fixture
def store(tmp_path):
    def write(*results):
        (tmp_path / "results.jsonl").write_text("".join(result.to_line() for result in results))
        return str(tmp_path)

    return write


_FOUND = []


@pytest.fixture
def found(store, python_with):
    """A folder with the real finding of an engine that forgets its static prompt."""
    if not _FOUND:
        faulty = python_with(FORGETS)
        _FOUND.append(result_of("tiny:llama", "reused_prefix", engines=["ctranslate2"], python=faulty, diagnose=0))
    assert _FOUND[0].verdict == "diverged"
    return store(*_FOUND)


def test_it_finds_the_release_that_broke_and_the_one_that_fixed(found, index, capsys):
    for version, code in {"1.0": HEALTHY, "1.9": HEALTHY, "1.10": FORGETS, "2.1": HEALTHY}.items():
        write_wheel(index, version, code)
    write_wheel(index, "2.0", HEALTHY, requires="absent")
    bisect = ["bisect", found, "--package", "Culprit", "--bad", "1.10", "--good"]
    assert main([*bisect, "1.0"]) == 0
    assert "The first bad release is culprit 1.10. The last good one is 1.9." in capsys.readouterr().out
    assert main([*bisect, "2.1"]) == 125
    said = capsys.readouterr().out
    assert "skip  it does not install" in said
    assert "The first fixed release of culprit is one of 2.0 and 2.1: 1 release could not be tested." in said


@pytest.mark.parametrize(
    ("code", "exit_code"), [(HEALTHY, 0), (FORGETS, 1), (RAISES, 125), ("import os; os._exit(1)", 125)]
)
def test_one_environment_gives_the_codes_of_git_bisect(code, exit_code, found, python_with):
    assert main(["bisect", found, "--test", "--python", python_with(code)]) == exit_code


def test_bad_input_stops_git_bisect_instead_of_blaming_a_commit(found, tmp_path):
    assert main(["bisect", str(tmp_path / "nothing"), "--test"]) == 128
    assert main(["bisect", found, "--test", "--good", "1"]) == 128
    assert python("-m", "inferdiff", "bisect", found, "--test", "--pyhton", "x").returncode == 128


def test_ctrl_c_ends_the_search_and_is_no_skip(found, python_with, monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(Judge, "equal_up_to_rounding", interrupt)
    assert main(["bisect", found, "--test", "--python", python_with(HEALTHY)]) == 128


def test_a_package_that_pip_does_not_know_is_refused(index):
    with pytest.raises(UsageError, match="pip lists no release of absent"):
        installing.published("absent")


def test_an_environment_sees_only_what_it_borrows_and_leaves_that_alone(index):
    """It installs over a borrowed package, which pip must not remove from inferdiff's own environment."""
    (own := index.parent / "own").mkdir()
    for version in ("1.0", "2.0"):
        write_wheel(index, version, f"VERSION = {version}")
    assert not python("-m", "pip", "install", "--target", own, "culprit==2.0").returncode
    before = sorted(own.rglob("*"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(own)
        recipe = environments.Recipe(None, pip=(("culprit==1.0",),), borrows=("pip", "culprit"))
        interpreter = environments.set_up("culprit", recipe)
    ask = "import culprit, importlib.util as u, json; print(json.dumps([culprit.VERSION, bool(u.find_spec('torch'))]))"
    assert json.loads(subprocess.check_output([interpreter, "-c", ask])) == [1.0, False]
    assert sorted(own.rglob("*")) == before
