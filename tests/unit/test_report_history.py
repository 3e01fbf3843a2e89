"""Several runs: what is new, what is fixed, and what only looks so."""

import shutil

import pytest

from inferdiff.cli import main
from inferdiff.report.html import write_report
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary
from records import a_result
from reporting import KNOWN, finding, on, write


def news(*runs):
    summary = Summary([result for run in runs for result in run])
    return {str(status): len(groups) for status, groups in summary.news.items()}, summary.exit_code


def replayed(*prompt):
    return a_result(details={"replayed": [{"prompt": list(prompt)}]})


def not_run(**changes):
    return a_result(verdict="not-run", reason="no engine", **changes)


def other():
    return a_result(check="other")


@pytest.mark.parametrize(
    ("runs", "expected", "code"),
    [
        ([on(1, a_result()), on(2, finding())], "new", 1),
        ([on(2, finding()), on(1, a_result())], "new", 1),
        ([on(1, a_result()), on(2, not_run()), on(3, finding())], "new", 1),
        ([on(1, finding()), on(2, a_result()), on(3, finding())], "new", 1),
        ([on(1, other()), on(2, other(), finding())], "first checked", 1),
        ([on(1, not_run()), on(2, finding())], "first checked", 1),
        ([on(1, finding()), on(2, finding(verdict="crashed"))], "still failing", 1),
        ([on(1, finding()), on(2, finding(accepted=True))], "still failing", 0),
        ([on(1, finding(accepted=True, known=KNOWN)), on(2, finding(known=KNOWN))], "still failing", 1),
        ([on(1, finding(accepted=True, known=KNOWN)), on(2, finding())], "new", 1),
        ([on(1, finding()), on(2, a_result(), seed=1), on(3, finding())], "still failing", 1),
        ([on(1, finding()), on(2, a_result())], "fixed", 0),
        ([on(1, finding()), on(2, replayed(5), seed=1)], "fixed", 0),
        ([on(1, finding(input=None)), on(2, a_result(), seed=1)], "fixed", 0),
        ([on(1, finding()), on(2, a_result(), seed=1), on(3, a_result())], "fixed", 0),
        ([on(1, finding()), on(2, a_result()), on(3, a_result(), seed=1)], "fixed earlier", 0),
        ([on(1, finding()), on(2, a_result(), seed=1)], "not seen again", 0),
        ([on(1, finding()), on(2, replayed(6), seed=1)], "not seen again", 0),
        ([on(1, finding(), profile="nightly"), on(2, a_result())], "not seen again", 0),
        ([on(1, finding(), prompts="one file"), on(2, a_result(), prompts="another")], "not seen again", 0),
        ([on(1, finding()), on(2, not_run(), other())], "not rechecked", 1),
        ([on(1, finding(), other()), on(2, other())], "not rechecked", 1),
        ([on(1, finding()), on(2, not_run(kind="not-applicable"), other())], "not rechecked", 0),
    ],
)
def test_what_became_of_a_finding(runs, expected, code):
    assert news(*runs) == ({expected: 1}, code)


@pytest.mark.parametrize("part", [{"model": "b"}, {"check": "b"}, {"dtype": "float16"}, {"reference": "b"}])
@pytest.mark.parametrize("days", [(1, 2), (2, 1)])
def test_parts_of_one_job_are_neither_new_nor_fixed(part, days):
    assert news(on(days[0], finding()), on(days[1], a_result(**part))) == ({}, 1)


def test_each_part_is_compared_with_its_own_past():
    runs = [on(1, a_result()), on(2, finding()), on(3, finding(model="b")), on(4, a_result(model="b"))]
    assert news(*runs) == ({"new": 1, "fixed": 1}, 1)


def test_an_old_pass_does_not_hide_that_a_check_no_longer_runs():
    summary = Summary(on(1, a_result(), other()) + on(2, not_run(), other()))
    assert [group.first.reason for group in summary.untested] == ["no engine"]


def test_only_the_latest_run_must_be_complete():
    assert news(on(1, a_result(), planned=2), on(2, a_result(), other()))[1] == 0
    assert news(on(1, a_result(), not_run(check="other", kind="interrupted")), on(2, a_result(), other()))[1] == 0
    assert news(on(1, a_result(), other()), on(2, a_result(), planned=2))[1] == 2


def test_a_finding_that_was_not_replayed_does_not_read_as_ready():
    assert "may remain" in Summary(on(1, finding()) + on(2, a_result(), seed=1)).answer


def test_the_command_tells_the_story_and_the_environment(tmp_path, capsys):
    write(tmp_path / "old", *on(1, finding(), other()))
    write(tmp_path / "new", *on(2, a_result(), finding(check="other"), environment={"transformers": "5.2"}))
    shutil.copytree(tmp_path / "new", tmp_path / "copy")
    assert main(["report", *(str(tmp_path / name) for name in ("new", "old", "copy")), f"--out={tmp_path}"]) == 1
    printed = capsys.readouterr().out
    assert "DIVERGED  decoding/other  tiny:llama  transformers 5.2  cpu float32  [new]" in printed
    assert "Since 2026-03-01 01:00 UTC: 1 new, 1 fixed, 0 still failing.\n  Fixed: decoding/a_check" in printed
    assert "Changed: transformers 5.1 -> 5.2" in printed
    assert "1 passed, 1 diverged" in printed
    assert "Failed checks, run by run" in (tmp_path / "index.html").read_text()


def test_a_run_is_compared_with_the_last_one_of_its_model_in_the_folder(tmp_path):
    write(tmp_path, *on(1, finding(), finding(check="left out")))
    write(tmp_path, *on(2, finding(model="b")))
    (tmp_path / "earlier/damaged").mkdir()
    (tmp_path / "earlier/damaged/results.jsonl").write_text("nonsense\n")
    summary = write(tmp_path, *on(3, a_result()))
    text = format_summary(summary, tmp_path, write_report(summary, tmp_path))
    assert "0 new, 1 fixed, 0 still failing, 1 not rechecked." in text
    assert (summary.exit_code, len(summary.results)) == (0, 1)
