"""``inferdiff bisect``, with the real pip and a folder of wheels. Some of those plant a fault in the real engine."""

import functools
import itertools
import json
import math
import os
import subprocess
import zipfile

import pytest
from packaging.version import Version

from helpers import a_result, python, refusal, result_of
from inferdiff.checks.subject import Judge
from inferdiff.cli import main
from inferdiff.cli.releases import bisecting, findings, installing
from inferdiff.cli.releases.findings import Trial
from inferdiff.core.errors import UsageError
from inferdiff.diagnose.bisect import boundary
from inferdiff.worker import environments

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


def test_the_search_is_right_whatever_cannot_be_tested():
    def has_changed(asked, first, untestable, index):
        asked.append(index)
        return None if index in untestable else index >= first

    for count in range(2, 9):
        inner = range(1, count - 1)
        subsets = (each for size in range(count) for each in itertools.combinations(inner, size))
        for untestable, first in itertools.product(subsets, range(1, count)):
            testable, asked = set(range(count)) - set(untestable), []
            expected = max(i for i in testable if i < first), min(i for i in testable if i >= first)
            assert boundary(count, functools.partial(has_changed, asked, first, untestable)) == expected
            assert len(set(asked)) == len(asked)
            assert set(asked) <= set(inner)


@pytest.mark.parametrize(("untestable", "most"), [(range(0), math.ceil(math.log2(199))), (range(60, 140), 12)])
def test_the_search_tries_few_releases(untestable, most):
    asked = []
    assert boundary(200, lambda index: asked.append(index) or (None if index in untestable else index >= 20)) == (
        19,
        20,
    )
    assert len(asked) <= most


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


@pytest.mark.parametrize(
    ("outcomes", "said"),
    [(("good", "good"), "2 does not show"), (("bad", "bad"), "1 also shows"), (("skip", "bad"), "1 cannot be tested")],
)
def test_an_end_that_is_not_as_claimed_is_refused(outcomes, said):
    with pytest.raises(UsageError, match=said):
        bisecting.search("a", Version("1"), Version("2"), [], lambda release: Trial(outcomes[release.major - 1], ""))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--good=1", "--package=--index-url=x"], "not the name of a package"),
        (["--good=1", "--package=./folder"], "not the name of a package"),
        (["--good=1 --pre"], "not a version"),
        (["--good=1", "--release=../2"], "not a version"),
        (["--good=1", "--with=-e ."], "not a package with a version"),
        (["--good=1", "--with=local.whl"], "not a package with a version"),
        (["--good=1", "--with=a @ file:///a.whl"], "not a package with a version"),
        (["--good=1", "--with=Transformers==4"], "the package to vary"),
        (["--good=5.0"], "both the good and the bad"),
        (["--good=1", "--package=torch"], "add --bad"),
        (["--good=1", "--package=numpy"], "not a version"),  # from the stored results
        (["--good=1", "--python=sh"], "--python needs --test"),
        ([], "--good VERSION"),
    ],
)
def test_nothing_but_a_name_and_a_version_reaches_pip(arguments, said, store, capsys, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *given, **_: pytest.fail(f"It ran {given}."))
    folder = store(a_result(verdict="diverged", run={"environment": {"transformers": "5", "numpy": "2 -r file"}}))
    assert said in refusal(capsys, "bisect", folder, *arguments)


def test_a_package_that_pip_does_not_know_is_refused(index):
    with pytest.raises(UsageError, match="pip lists no release of absent"):
        installing.published("absent")


def test_a_finding_is_chosen_by_its_words(store, tmp_path):
    wanted = a_result(verdict="diverged", model="tiny:mamba")
    others = [a_result(verdict="diverged", model="tiny:mamba2"), a_result(model="tiny:t5")]
    store(a_result(verdict="diverged", model="tiny:mamba", dtype="float16"), wanted, *others)
    assert findings.choose(tmp_path, ["tiny:mamba"]) == wanted
    assert findings.choose(tmp_path, ["a_check", "float16"]).dtype == "float16"
    for texts, said in (([], "Several findings"), (["t5"], "No finding matches 't5'")):
        with pytest.raises(UsageError, match=f"(?s){said}.*tiny:mamba2"):
            findings.choose(tmp_path, texts)


def test_a_release_that_another_shadows_is_skipped(monkeypatch):
    monkeypatch.setattr(installing, "install", lambda *_: "python")
    passed = Trial("good", "", a_result(run={"environment": {"transformers": "5.27.1"}}))
    outcomes = [
        bisecting.under_release("transformers", Version(v), (), (), lambda _: passed) for v in ("5.27.1", "4.0")
    ]
    assert [trial.outcome for trial in outcomes] == ["good", "skip"]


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
