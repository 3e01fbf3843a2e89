"""What a run does to the files that are in its folder already."""

import contextlib
import sys

import pytest

from inferdiff.cli import main
from inferdiff.cli.nightly.folders import locked_folders
from inferdiff.core.errors import UsageError
from inferdiff.core.results import read_results
from inferdiff.report.attachments import Attachments
from inferdiff.report.folder import OutputFolder, make_way
from inferdiff.report.history import earlier_results
from inferdiff.report.repro import Reproducer
from inferdiff.runner.earlier import earlier_inputs
from records import a_result, python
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
    for module in ("inferdiff.environment", "inferdiff.core.processes.child"):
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


def with_its_data(result, script):
    return Reproducer("script", {f"{script.stem}.json": "{}"}, bug_report="bug report")


def test_only_what_inferdiff_wrote_is_moved(tmp_path):
    write(tmp_path / "first", named := finding())
    (out := tmp_path / "out").joinpath("repro").mkdir(parents=True)
    names = ("repro/mine.py", named.repro.replace(".py", ".md"), "junit.xml", "summary.md", ".lock")
    for name in names:
        (out / name).write_text("mine")
    for _ in range(2):
        output = OutputFolder(out, with_its_data)
        output.add(finding())
        output.close()
    make_way(out)
    assert {name: text for name, text in files(out).items() if "earlier" not in name} == dict.fromkeys(names, b"mine")
    archives = [*(out / "earlier").iterdir()]
    assert [(each / read_results(each)[0][0].bug_report).read_text() for each in archives] == ["bug report"] * 2
    assert [len(list(archive.glob("repro/*.json"))) for archive in archives] == [1, 1]


@pytest.mark.parametrize("name", ["results.jsonl", "index.html", "empty-shard.txt", "repro", "earlier"])
def test_a_file_of_the_users_under_one_of_our_names_stops_the_run(name, tmp_path):
    (tmp_path / name).write_text('{"format": 1, "accuracy": 0.9}\n')
    before = files(tmp_path)
    make_way(tmp_path)
    with pytest.raises(UsageError, match=f"{name} is not .* Choose another folder"):
        OutputFolder(tmp_path)
    assert files(tmp_path) == before


@pytest.mark.parametrize(("flag", "name"), EXPORTS.items())
def test_an_export_replaces_no_file_of_the_users(flag, name, green, capsys):
    (green / name).write_text("my notes")
    before = files(green)
    assert report(green, into=green) == 2
    assert f"--{flag} would write over {green / name}, which inferdiff did not write" in capsys.readouterr().err
    assert files(green) == before
    (green / name).write_text("")
    assert report(green, into=green) == 0


@pytest.mark.parametrize(
    "command",
    [
        "check tiny:llama --dtpye float32 --out out",
        "check tiny:llama --dtype float33 --out=out",
        "chek tiny:llama --out out",
        "compare tiny:llama --out out",
        "sweep --workers none --out out",
    ],
)
def test_a_command_line_that_is_refused_leaves_no_green(command, green):
    with pytest.raises(SystemExit):
        main(command.split())
    assert main(["report", "out"]) == 2


@pytest.mark.parametrize("command", ["check tiny:llama --help", "reprot out", "report out --out out --cvs x", "doctr"])
def test_a_command_that_is_no_run_leaves_the_folder_alone(command, green, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.inferdiff]\nout = "out"')
    before = files(green)
    with pytest.raises(SystemExit):
        main(command.split())
    assert files(green) == before


@pytest.mark.parametrize(("setting", "flags"), [("seed = -1", []), ("seed = 1", ["--sead=2"])])
def test_a_refused_run_clears_the_folder_that_the_settings_name(setting, flags, green, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f'[tool.inferdiff]\nout = "out"\n{setting}')
    with contextlib.suppress(SystemExit):
        main(["check", "tiny:llama", *flags])
    assert main(["report", "out"]) == 2


@pytest.mark.parametrize(("setting", "flags"), [("seed = -1", []), ("seed = 1", ["--sead=2"])])
def test_a_night_that_does_not_start_leaves_no_green(setting, flags, tmp_path):
    with locked_folders(out := tmp_path / "reports/nightly", None):
        write(out, *on(1, a_result()))
    (tmp_path / "pyproject.toml").write_text(f"[tool.inferdiff]\n{setting}")
    with contextlib.suppress(SystemExit):
        main(["nightly", *flags])
    assert main(["report", str(out)]) == 2
    assert len(list((out / "state").rglob("results.jsonl"))) == 1


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--inferdiff", "--inferdiff-modle=tiny:llama"], "unrecognized arguments"),
        (["--inferdiff", "--inferdiff-dtype=float33"], "invalid choice"),
        (["--inferdiff-model=tiny:llama"], "has no effect without inferdiff's suites. Add --inferdiff"),
    ],
)
def test_a_run_of_pytest_that_is_refused_leaves_no_green(arguments, error, green):
    run = python("-m", "pytest", "--inferdiff-out=out", *arguments)
    assert (run.returncode, error in run.stderr) == (pytest.ExitCode.USAGE_ERROR, True)
    assert main(["report", "out"]) == 2


def test_a_file_of_settings_without_the_table_is_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "inferdiff.toml").write_text("budget = { kl = 0.1 }")
    monkeypatch.setenv("INFERDIFF_SETTINGS", "inferdiff.toml")
    assert main(["check", "tiny:llama"]) == 2
    assert "has no table [tool.inferdiff]" in capsys.readouterr().err


def test_the_page_holds_a_scripts_data_file_and_no_file_from_elsewhere(tmp_path):
    (tmp_path / "private.json").write_text('"private"')
    output = OutputFolder(tmp_path, with_its_data)
    output.add(result := finding())
    output.close()
    result.details["script_files"] += ["../private.json", "models/tiny_llama"]
    page_files = Attachments([result], tmp_path)
    script, data, private, _ = page_files.of(result)
    assert "repro/models/tiny_llama" in script.note
    assert (data.name, page_files.text(data.number)) == (script.name.replace(".py", ".json"), "{}")
    assert private.number is None
