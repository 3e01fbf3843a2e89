"""What a run does to the files that are in its folder already."""

import sys

import pytest

from inferdiff.cli import main
from inferdiff.core.errors import UsageError
from inferdiff.core.results import read_results
from inferdiff.report.folder import OutputFolder, make_way
from inferdiff.report.history import earlier_results
from inferdiff.runner.earlier import earlier_inputs
from records import a_result
from reporting import finding, on, write

EXPORTS = {"junit": "junit.xml", "markdown": "summary.md", "csv": "table.csv"}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*folders, into):
    return main(["report", *map(str, folders), *(f"--{flag}={into / name}" for flag, name in EXPORTS.items())])


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".inferdiff.lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.fixture
def green(tmp_path):
    write(out := tmp_path / "out", *on(1, a_result()))
    assert report(out, into=out) == 0
    return out


@pytest.mark.parametrize("command", [["check", "tiny:llama"], ["compare", "tiny:llama", "other"], ["sweep"]])
@pytest.mark.parametrize("death", ["on import", "bad settings"])
def test_a_run_that_dies_at_once_leaves_no_verdict(command, death, green, tmp_path, monkeypatch, capsys):
    before = files(green)
    for module in ("inferdiff.environment", "inferdiff.cli.sweep.forking"):
        monkeypatch.setitem(sys.modules, module, None)
    if death == "bad settings":
        (tmp_path / "pyproject.toml").write_text("[tool.inferdiff]\nseed = -1")
    assert main([*command, "--out", "out"]) == 2
    [archive] = (green / "earlier").iterdir()
    assert (files(archive), len(files(green))) == (before, len(before))
    assert f"{archive.name}, with junit.xml, summary.md, table.csv." in capsys.readouterr().err
    assert len(earlier_results(green, on(2, a_result()))) == 1


def test_the_exports_of_a_run_that_died_have_no_verdict(green, tmp_path, capsys):
    write(other := tmp_path / "other", *on(1, a_result(check="another")))
    assert report(green, other, into=tmp_path) == 0
    (tmp_path / "table.csv").write_text("mine")
    make_way(green)
    assert report(green, other, into=tmp_path) == 2
    assert "has no result. The runs before it are in" in capsys.readouterr().err
    assert "<error" in (tmp_path / "junit.xml").read_text()
    assert (tmp_path / "summary.md").read_text().startswith("## inferdiff: No verdict")
    assert (tmp_path / "table.csv").read_text() == "mine"
    assert [page.parent.parent.name for page in (tmp_path / "reports/merged").rglob("index.html")] == ["earlier"]


def test_the_inputs_of_findings_outlive_a_run_that_died(tmp_path):
    write(tmp_path, finding())
    make_way(tmp_path)
    assert [*earlier_inputs(tmp_path).values()] == [[{"prompt": [5]}]]


def test_a_folder_in_use_is_left_to_its_run(green):
    before, busy = files(green), OutputFolder(green)
    assert (make_way(green), files(green)) == (None, before)
    busy.close()


def test_the_note_of_an_empty_shard_does_not_outlive_its_run(tmp_path):
    output = OutputFolder(tmp_path)
    output.leave_empty("Shard 2/2 has no check.")
    output.close()
    make_way(tmp_path)
    assert not files(tmp_path)


def test_only_what_inferdiff_wrote_is_moved(tmp_path):
    write(tmp_path / "first", named := finding())
    (out := tmp_path / "out").joinpath("repro").mkdir(parents=True)
    names = ("repro/mine.py", named.repro.replace(".py", ".md"), "junit.xml", "summary.md", ".lock")
    for name in names:
        (out / name).write_text("mine")
    for _ in range(2):
        output = OutputFolder(out, lambda result: ("script", "bug report"))
        output.add(finding())
        output.close()
    make_way(out)
    assert {name: text for name, text in files(out).items() if "earlier" not in name} == dict.fromkeys(names, b"mine")
    archives = [*(out / "earlier").iterdir()]
    assert [(each / read_results(each)[0][0].bug_report).read_text() for each in archives] == ["bug report"] * 2


@pytest.mark.parametrize("name", ["results.jsonl", "index.html", "empty-shard.txt", "repro", "earlier"])
def test_a_file_of_the_users_under_one_of_our_names_stops_the_run(name, tmp_path):
    (tmp_path / name).write_text('{"format": 1, "accuracy": 0.9}\n')
    before = files(tmp_path)
    make_way(tmp_path)
    with pytest.raises(UsageError, match=f"{name} is not .* Choose another folder"):
        OutputFolder(tmp_path)
    assert files(tmp_path) == before


def test_an_export_says_what_it_replaces(green, capsys):
    (green / "summary.md").write_text("my notes")
    assert report(green, into=green) == 0
    assert [("summary.md" in line) for line in capsys.readouterr().err.splitlines()] == [True]
