"""Shrinking and known issues go by a finding's data, whatever its sentences say."""

import math

import pytest

from inferdiff.checks.evidence import Evidence
from inferdiff.core.errors import Breach, Crash, Finding, UsageError
from inferdiff.core.failures import engine_call
from inferdiff.core.measure import Measure
from inferdiff.core.processes.channel import Channel
from inferdiff.diagnose.shrinking import same_fault
from inferdiff.runner.outcome import result_of
from inferdiff.settings.known import PACKAGED, read_issues

IDENTITY = dict.fromkeys(("suite", "check", "model", "engine", "device", "dtype"), "any")
ISSUE = 'format = 1\n[[issue]]\nid = "ours"\nengine = "transformers"\nversions = "*"\nchecks = "*"\ncause = "Known."\n'


def not_finite():
    finding = Finding("scores", Measure("logits/worst", math.nan, 40, 1e-6, "The logits are off."), "Beam 2 of 3: ")
    finding.remark("lone-token", "Its batch has a prompt of one token.")
    return finding


def crash_of(call):
    with pytest.raises(Crash) as caught, engine_call("Greedy(new_tokens=1)"):
        call()
    return caught.value


def test_a_reason_is_rendered_from_its_parts_and_its_signs_are_stored():
    result = result_of(IDENTITY, Evidence(), not_finite())
    assert result.reason == (
        "Beam 2 of 3: The logits are off. The engine's scores are not finite. Its batch has a prompt of one token."
    )
    assert result.details["signs"] == ["lone-token", "not-finite"]


def test_a_finding_comes_whole_from_a_worker():
    sent = crash_of(lambda: {}["key"])
    sent.remark("lone-token", "It is alone.")
    worker, run = Channel.pair()
    with worker, run:
        worker.send(sent)
        received = run.receive()
    assert (type(received), vars(received), str(received)) == (Crash, vars(sent), sent.reason)


def test_two_faults_are_told_apart_by_rule_and_cause_and_not_by_words():
    one, reworded = (Finding("rule", Breach("wrong-length", said)) for said in ("Too short.", "It ends early."))
    reworded.hint = "Look at the cache."
    assert same_fault(one, reworded)
    assert not same_fault(one, Finding("rule", Breach("not-greedy", "Too short.")))
    reworded.cause = "deeper"
    assert not same_fault(one, reworded)


def test_two_crashes_are_told_apart_by_the_line_that_raised():
    one, again = (crash_of(lambda key=key: {}[key]) for key in ("a", "b"))
    other = crash_of(lambda: {}["a"])
    assert one.details["raised"]["file"] == __file__
    assert (same_fault(one, again), same_fault(one, other)) == (True, False)


@pytest.mark.parametrize(
    ("line", "explained"),
    [
        ("", (True, True)),
        ('signs = "not-finite"', (True, False)),
        ('signs = ["not-finite", "lone-token"]', (True, False)),
        ('signs = ["not-finite", "degenerate"]', (False, False)),
        ('error = "KeyError: 7"', (False, True)),
        ('error = "Greedy"', (False, False)),
        ('reason = "Greedy"', (False, True)),
        ('reason = "scores  are not finite"', (True, False)),
    ],
)
def test_a_known_issue_goes_by_signs_error_or_reason(line, explained, tmp_path):
    (file := tmp_path / "known.toml").write_text(ISSUE + line)
    [issue] = read_issues([file])
    findings = not_finite(), crash_of(lambda: {}[7])
    assert tuple(issue.explains("check", each, {}) for each in findings) == explained
    assert tuple(issue.explains("check", result_of(IDENTITY, Evidence(), each), {}) for each in findings) == explained


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('cause = "Known."', 'cause = " "', "issue 1 lacks its cause."),
        ('checks = "*"\ncause = "Known."', "", "issue 1 lacks its cause and checks."),
        ('checks = "*"', 'checks = ["a", 3]', "checks must be a list of texts"),
        ('checks = "*"', 'checks = "*"\nkinds = ""', "kinds must be a list of texts"),
        ('checks = "*"', 'checks = "*"\nsign = "degenerate"', "Did you mean signs?"),
        ('checks = "*"', 'checks = "*"\nerror = ["a"]', "error must be text"),
        ('checks = "*"', 'checks = "*"\nstatus = "{open}"', "its status is fault or documented, and not '{open}'."),
        ("[[issue]]", "[[issues]]", "Did you mean issue?"),
    ],
)
def test_a_wrong_field_is_named_with_its_file(old, new, message, tmp_path):
    (file := tmp_path / "known.toml").write_text(ISSUE.replace(old, new))
    with pytest.raises(UsageError) as refusal:
        read_issues([file])
    assert str(refusal.value).startswith(str(file))
    assert message in str(refusal.value)


def test_no_packaged_issue_goes_by_the_words_of_a_reason():
    issues = read_issues([PACKAGED])
    assert [issue.id for issue in issues if issue.reason] == []
    assert any(issue.signs for issue in issues)
    assert any(issue.error for issue in issues)
