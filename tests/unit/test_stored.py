"""What the released inferdiff wrote or read means the same today. tests/stored/README.md describes the files."""

import json
import os
import shutil
from dataclasses import asdict

import pytest

from inferdiff import __version__, cli
from inferdiff.core.results import read_results
from inferdiff.diagnose import reproduce
from inferdiff.runner.acceptance import Acceptance
from inferdiff.runner.earlier import earlier_inputs, key_of
from inferdiff.settings.flags import from_flags
from records import FORMAT_1, stored

RUNS = sorted((FORMAT_1 / "findings").iterdir())
FLAGS = json.loads((FORMAT_1 / "flags.json").read_text())
READ = json.loads((FORMAT_1 / "project/read.json").read_text())
each_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)


@each_run
def test_results_open_whole_and_give_a_report(run, tmp_path, capsys):
    results, warnings = read_results(run)
    assert not warnings
    for result, line in zip(results, stored(run), strict=True):
        assert json.loads(result.to_line()).items() >= line.items()
    exports = [f"--{kind}={tmp_path / kind}" for kind in ("csv", "junit", "markdown")]
    assert cli.main(["report", str(run), f"--out={tmp_path}", *exports]) == 1
    assert results[0].reason in capsys.readouterr().out
    for name in ("index.html", "csv", "junit", "markdown"):
        assert results[0].check in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("name", "exit_code", "words"),
    [
        ("accepted", 0, "Nothing is wrong beyond 1 finding that you have accepted."),
        ("quantized", 0, "In q8_0, it compared 64 positions with the reference model"),
        ("server", 0, "agrees with itself"),
        ("short", 0, "No output was compared in float16, bfloat16."),
        ("unanswered", 2, "--check cudnn got no verdict"),
    ],
)
def test_results_without_records_open_whole_and_keep_their_exit_code(name, exit_code, words, tmp_path, capsys):
    run = FORMAT_1.with_name("results-272dd8d") / name
    for result, line in zip(read_results(run)[0], stored(run), strict=True):
        assert json.loads(result.to_line()).items() >= line.items()
    assert cli.main(["report", str(run), f"--out={tmp_path}"]) == exit_code
    assert words in capsys.readouterr().out


@each_run
def test_a_stored_finding_gives_a_script_that_replays_it(run, tmp_path):
    for result in read_results(run)[0]:
        written = reproduce.reproducer(result, tmp_path / "script.py")
        script, bug_report = written.script, written.bug_report
        compile(script, "script", "exec")
        assert "replay(FINDING)" in script
        assert script.strip() in bug_report


@pytest.mark.parametrize("name", ["crash", "order", "scores", "text"])
def test_the_database_alone_gives_the_earlier_inputs(name, tmp_path):
    run = FORMAT_1 / "findings" / name
    shutil.copytree(run / "examples", tmp_path / "examples")
    assert earlier_inputs(tmp_path) == {key_of(line): [line["input"]] for line in stored(run)}


@pytest.fixture
def options(pytester, monkeypatch):
    """Those of a pytest run in the stored project."""
    parsed = pytester.parseconfig().option
    monkeypatch.delenv("INFERDIFF_SETTINGS", raising=False)
    monkeypatch.chdir(FORMAT_1 / "project")
    return from_flags(parsed)


def test_settings_give_the_same_options(options):
    today, then = json.loads(json.dumps(asdict(options), default=os.path.relpath)), dict(READ["options"])
    assert sorted(today.pop("from_settings")) == sorted(then.pop("from_settings"))
    assert {name: today[name] for name in then} == then


def test_known_issues_match_the_same_findings(options):
    acceptance, matches = Acceptance(options), {}
    for result in (result for run in RUNS for result in read_results(run)[0]):
        acceptance.explain(result)
        matches[f"{result.check} {result.model}"] = {"known": result.known, "accepted": result.accepted}
    assert matches == READ["matches"]


@pytest.mark.parametrize("command", [command for command in FLAGS if command != "pytest"])
def test_each_command_takes_its_flags(command):
    parser = cli._parser()
    assert parser.parse_args(" ".join([command, *FLAGS[command]]).split()).command  # an unknown flag or value exits


def test_pytest_takes_its_options(pytester):
    given = vars(pytester.parseconfig(*" ".join(FLAGS["pytest"]).split()).option)
    taken = [name for name, value in given.items() if name.startswith("inferdiff") and value is not None]
    assert len(taken) >= len(FLAGS["pytest"])


def test_the_command_tells_its_version(capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"inferdiff {__version__}\n")
