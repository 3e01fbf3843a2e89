"""What a finding tells its reader to do, and the examples of --help."""

import shlex

import pytest

from inferdiff.cli import _parser, _split_off_the_command
from inferdiff.cli.examples import EXAMPLES
from inferdiff.core import tags
from inferdiff.report.next_step import next_step
from records import a_result

KNOWN = {"id": "leak", "workaround": "Pad on the right."}


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({}, "Confirm it with the script"),
        ({"known": KNOWN}, "Pad on the right. To keep the run green until it is fixed, add --accept leak."),
        ({"verdict": "crashed"}, "Run the script to see the error"),
        ({"kind": "packing"}, "Do not ship this file"),
        ({"kind": "loss"}, "raise --budget"),
        ({"suite": "golden", "kind": "drift"}, "--update-goldens"),
        ({"details": {"signs": [tags.WRONG_METADATA]}}, "Correct the fields"),
        ({"details": {"signs": [tags.NEEDS_FEATURE]}}, "Do without this feature"),
        ({"kind": "stop", "diagnosis": {"stage": "stop"}}, "end tokens and stop strings"),
        ({"kind": "parsed-reply", "diagnosis": {"stage": "parsed-reply"}}, "parser of this model"),
        ({"diagnosis": {"suspect": "RoPE base"}}, "Look for that setting"),
    ],
)
def test_each_finding_has_a_next_step(fields, says):
    assert says in next_step(a_result(**{"verdict": "diverged", "kind": "scores"} | fields))


def test_what_is_not_red_has_none():
    assert next_step(a_result()) is None
    assert next_step(a_result(verdict="diverged", known=KNOWN, accepted=True)) is None


@pytest.mark.parametrize("command", EXAMPLES)
def test_the_help_shows_examples_that_the_command_takes(command, tmp_path, monkeypatch, capsys):
    (python := tmp_path / "env/bin/python").parent.mkdir(parents=True)
    python.touch(0o755)
    monkeypatch.chdir(tmp_path / "env")
    with pytest.raises(SystemExit):
        _parser().parse_args([command, "--help"])
    shown = capsys.readouterr().out
    for example in EXAMPLES[command]:
        assert f"inferdiff {example}" in shown
        own_arguments, _ = _split_off_the_command(shlex.split(example))
        _parser().parse_args(own_arguments)
