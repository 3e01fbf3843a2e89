"""Results open or are refused, and the report shows them as text."""

import ast
import json
import shutil
from collections import Counter
from html.parser import HTMLParser

import pytest

from inferdiff.cli import main
from inferdiff.core.results import read_results
from inferdiff.report.html import write_report
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary
from records import FORMAT_1, a_result, stored
from reporting import DIAGNOSIS, HOSTILE, KNOWN, finding, generation, write


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.links, self.ids, self.text = Counter(), set(), [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= dict(attributes).keys()
        self.links += [value for name, value in attributes if name in ("href", "src")]
        self.ids |= {value for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text(tmp_path):
    everywhere = {"model": HOSTILE, "reason": HOSTILE, "promise": HOSTILE, "notes": [HOSTILE], "paths": [HOSTILE]}
    details = dict.fromkeys(("call", "prompt", "output", "expected", "traceback"), HOSTILE)
    summary = write(
        tmp_path,
        a_result(verdict="diverged", hint=HOSTILE, details=details, input={"prompt": HOSTILE}, **everywhere),
        a_result(check="beam_ladder", generations=[generation(HOSTILE, 1), generation(HOSTILE, 5)], **everywhere),
        a_result(check=HOSTILE, verdict="not-run", run={"environment": {HOSTILE: HOSTILE}}, **everywhere),
    )
    page = Page(write_report(summary, tmp_path))
    assert page.tags["script"] == 2
    assert "onerror" not in page.attributes
    assert page.text.count(HOSTILE) >= 18
    assert all(link.startswith(("data:", "./repro/")) or link.removeprefix("#") in page.ids for link in page.links)
    assert "\x1b" not in format_summary(summary, tmp_path, tmp_path)

    [script] = (tmp_path / "repro").iterdir()
    [stored_finding] = [node.value for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.Assign)]
    assert ast.literal_eval(stored_finding)["input"] == {"prompt": HOSTILE}


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [(["pass", "not-run"], 0), (["pass", "diverged"], 1), (["crashed"], 1), (["not-run"], 2)],
)
def test_exit_codes(verdicts, code):
    assert Summary([a_result(verdict=verdict) for verdict in verdicts]).exit_code == code


def test_one_finding_in_three_dtypes_is_one_entry():
    summary = Summary([a_result(verdict="diverged", dtype=dtype) for dtype in ("float32", "float16", "bfloat16")])
    assert [group.dtypes for group in summary.findings] == ["float32, float16, bfloat16"]


def crash(error="KeyError: 3", line=7, file="generation/utils.py", **changes):
    frames = f'  File "{file}", line {line}, in step\n  File "/lib/torch/nn/linear.py", line 1, in forward\n'
    return {"verdict": "crashed", "reason": f"A call raised {error}", "details": {"traceback": frames}} | changes


IN_MLP, IN_NORM = {"diagnosis": {"module": "layers.0.mlp"}}, {"diagnosis": {"module": "norm"}}


def called(prompts=1, **settings):
    method = "search" if "width" in settings else "generate"
    return IN_MLP | {"request": {"method": method, "arguments": {"prompts": [[1]] * prompts, "settings": settings}}}


OUTPUT = {"details": {"prompt": "a", "tokens": [1, 2]}}


def measured(error, *signs, **changes):
    return {"details": OUTPUT["details"] | {"signs": list(signs)}, "request": {"error": error}} | changes


def raising(message, reason):
    return {"verdict": "crashed", "reason": reason, "details": {"raised": {"type": "KeyError", "message": message}}}


@pytest.mark.parametrize(
    ("one", "other", "entries"),
    [
        ({}, {}, 2),
        ({"known": KNOWN}, {"known": KNOWN, "model": "b"}, 1),
        ({"known": KNOWN}, {"known": KNOWN | {"id": "another"}}, 2),
        ({"known": KNOWN}, {"known": KNOWN, "accepted": True}, 2),
        ({"known": KNOWN} | IN_MLP, IN_MLP, 2),
        (IN_MLP, IN_MLP, 1),
        (IN_MLP, IN_NORM, 2),
        (called(width=2), called(width=8, allowed=[1, 2]), 1),
        (called(width=2), called(prompts=2), 2),
        (called(width=2), called(), 1),
        (IN_MLP, IN_MLP | {"model": "b"}, 2),
        (OUTPUT, OUTPUT, 1),
        (OUTPUT, OUTPUT | {"reason": "It is off by another amount."}, 2),
        (measured(0.5), measured(0.5, reason="It is worded otherwise."), 1),
        (measured(0.5), measured(0.7), 2),
        (measured(None, "wrong-length"), measured(None, "not-greedy"), 2),
        (raising("'a'", "One wording."), raising("'a'", "Another."), 1),
        (raising("'a'", "One wording."), raising("'b'", "One wording."), 2),
        (crash(), crash("KeyError: 12", model="b"), 1),
        (crash(), crash(line=90), 1),
        (crash(), crash(file="models/b.py", model="b"), 2),
        (crash(), crash("TypeError: no"), 2),
        (crash("AssertionError"), crash("AssertionError", line=90), 2),
    ],
)
def test_findings_are_one_entry_only_with_one_cause(one, other, entries):
    assert len(Summary([finding(check="one", **one), finding(check="other", **other)]).findings) == entries


def test_an_accepted_finding_stays_visible_and_is_not_red(tmp_path):
    summary = Summary([a_result(), finding(check="beams", known=KNOWN, accepted=True, run={"warnings": ["Stale."]})])
    text = format_summary(summary, tmp_path, tmp_path)
    assert summary.exit_code == 0
    assert f"Accepted:\n  diverged  decoding/beams  tiny:llama\n    beam-state: {KNOWN['cause']}" in text
    assert "1 passed, 1 diverged" in text
    assert "No finding" not in text
    assert "Stale." in text


def test_a_known_issue_explains_a_finding_and_leaves_it_red(tmp_path):
    summary = Summary(
        [finding(known=KNOWN, diagnosis=DIAGNOSIS, repro="a b.py", details={"python": "/old env/python"})]
    )
    text = format_summary(summary, tmp_path, tmp_path)
    assert summary.exit_code == 1
    assert all(each in text for each in (KNOWN["cause"], KNOWN["versions"], KNOWN["workaround"], DIAGNOSIS["needs"]))
    assert "Known issues explain it." in text
    assert "The error first shows at output token 2, in layers.1.mlp." in text
    assert f"Reproduce: '/old env/python' '{tmp_path}/a b.py'" in text


@pytest.mark.parametrize(("budget", "answer"), [(None, "if the loss is acceptable"), (0.5, "as far as tested")])
def test_a_loss_that_no_budget_judged_is_left_to_the_reader(budget, answer):
    loss = {"figures": {"kl": {"value": 0.2, "low": 0.1, "high": 0.3, "budget": budget}}}
    assert Summary([a_result(suite="quantization", details={"loss": loss})]).answer.endswith(answer)


@pytest.mark.parametrize(
    ("named", "alone"),
    [
        ({"model": "http://localhost:8000"}, True),
        ({"model": "http://localhost:8000", "reference": "a"}, False),
        ({}, False),
    ],
)
def test_a_server_without_a_reference_is_not_said_to_agree_with_one(named, alone, tmp_path):
    without_records = json.loads(a_result(positions=40, **named).to_line()) | {"compared": None}
    (tmp_path / "results.jsonl").write_text(json.dumps(without_records))
    assert ("agrees with itself" in Summary(read_results(tmp_path)[0]).headline) == alone


def test_repetition_is_plotted_and_loops_are_marked(tmp_path):
    generations = [generation("all is well", 1), generation("sss of of of of of", 100)]
    summary = Summary([a_result(model="mine", check="beam_ladder", generations=generations)])
    page = write_report(summary, tmp_path).read_text()
    assert 'sss<span class="loop"> of of of of of</span>' in page
    assert "degenerate outputs at each beam width" in page


def test_an_entry_keeps_what_each_of_its_checks_showed(tmp_path):
    results = [
        finding(check=name, known=KNOWN, details={"output": f"{name} said", "stderr": f"{name} died"}) for name in "ab"
    ]
    text = Page(write_report(Summary(results), tmp_path)).text
    assert all(f"{name} {what}" in text for name in "ab" for what in ("said", "died"))


def test_the_summary_of_a_sweep_stays_short(tmp_path):
    results = [finding(model=f"tiny:{number}") for number in range(200)]
    results += [a_result(model=f"tiny:{n}", check="other", verdict="not-run", reason=f"no {n}") for n in range(200)]
    text = format_summary(Summary([*results, a_result(model="tiny:unbuilt", verdict="not-run")]), tmp_path, tmp_path)
    assert len(text.splitlines()) < 100
    assert "172 more in the report" in text
    assert "Of 201 models, 200 with findings and 0 without; no check ran on tiny:unbuilt." in text


def test_report_merges_folders_and_points_to_their_scripts(tmp_path, capsys):
    write(tmp_path / "a", a_result(model="first"))
    write(tmp_path / "b", a_result(model="second", verdict="crashed"))
    assert main(["report", *(str(tmp_path / name) for name in "aba"), "--out", str(tmp_path / "both")]) == 1
    printed = capsys.readouterr().out
    assert "1 passed, 0 diverged, 1 crashed" in printed
    assert (tmp_path / printed.partition("Reproduce: ")[2].splitlines()[0].split()[-1]).is_file()
    assert "first, second" in Page(tmp_path / "both/index.html").text


def test_half_a_last_line_costs_only_itself(tmp_path, capsys):
    (tmp_path / "results.jsonl").write_text(a_result().to_line() + a_result().to_line()[:40])
    main(["report", str(tmp_path)])
    printed = capsys.readouterr()
    assert "cut off" in printed.err
    assert "1 passed" in printed.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ("", "holds no results"),
        ("nonsense\n" + a_result().to_line(), "line 1 is not JSON"),
        ('{"a": 1}\n', "no format version"),
        ('{"format": 2}\n', "Upgrade"),
        ('{"format": 1}\n', "has no suite"),
        (a_result(verdict="fine").to_line(), "unknown verdict"),
        (a_result(generations=[{"text": 1}]).to_line(), "generations"),
        (a_result(run="yesterday").to_line(), "run"),
        (a_result(run={"planned": "all"}).to_line(), "run.planned"),
        (a_result(accepted="no").to_line(), "accepted"),
    ],
)
def test_unreadable_results(text, message, tmp_path, capsys):
    if text is not None:
        (tmp_path / "results.jsonl").write_text(text)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_results_of_format_1_open_whole(tmp_path):
    results, warnings = read_results(FORMAT_1)
    assert not warnings
    for result, line in zip(results, stored(FORMAT_1), strict=True):
        assert json.loads(result.to_line()).items() >= line.items()
    shutil.copy(FORMAT_1 / "results.jsonl", tmp_path)
    assert main(["report", str(tmp_path)]) == 1
    assert "Beam ladder" in Page(tmp_path / "index.html").text
