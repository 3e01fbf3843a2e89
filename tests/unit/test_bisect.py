"""``inferdiff bisect``: its search, its choice of a finding, and what it refuses."""

import functools
import itertools
import math
import os
import subprocess

import pytest
from packaging.version import Version

from inferdiff.cli.releases import bisecting, findings, installing
from inferdiff.cli.releases.findings import Trial
from inferdiff.core.errors import UsageError
from inferdiff.diagnose.bisect import boundary
from records import a_result, refusal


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
