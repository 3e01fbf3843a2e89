"""CSV, JUnit XML, Markdown and pandas, read back by other people's parsers."""

import csv
import io
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import inferdiff
from inferdiff.cli import main
from inferdiff.report.exports import as_csv, as_junit, as_markdown
from inferdiff.report.summary import Summary
from records import ROOT, a_result, python, refusal, stored
from reporting import HOSTILE, KNOWN, finding, on, write

AWKWARD = f"{HOSTILE} \0 \ud800 \uffff ]]> ``` | \\| [a](b) ![c](d) @team *e* https://example.org\n\n# f\r"


def exported(tmp_path, kind, *results):
    """Through the command, since encoding is part of the job."""
    (tmp_path / "results.jsonl").write_text("".join(result.to_line() for result in results))
    main(["report", str(tmp_path), f"--{kind}", str(tmp_path / "exports/file")])
    return (tmp_path / "exports/file").read_bytes().decode()


def everywhere(text):
    named = {"model": text, "reason": text, "check": text}
    details = dict.fromkeys(("prompt", "output", "expected", "traceback", "call"), text)
    known = KNOWN | {"id": text, "cause": text}
    return on(
        1,
        finding(hint=text, details=details, known=known, **named),
        a_result(verdict="not-run", dtype="float16", **named),
        warnings=[text],
    )


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\n=1", "＝1", "'quoted"])
def test_no_text_in_the_csv_is_a_formula(text):
    row, _ = csv.DictReader(io.StringIO(as_csv(Summary(everywhere(text))), newline=""))
    assert {row[name] for name in ("model", "check", "reason", "hint", "known", "prompt", "output")} == {f"'{text}"}


def test_the_csv_keeps_other_text_and_numbers(tmp_path):
    results = on(1, finding(details={"prompt": HOSTILE, "output": "\0\ud800"}, multiples={"a": 2.5}), seed=-1)
    [row] = csv.DictReader(io.StringIO(exported(tmp_path, "csv", *results), newline=""))
    assert (row["prompt"], row["output"], row["multiple"], row["seed"]) == (HOSTILE, "\\x00\\ud800", "2.5", "-1")


def test_the_csv_tells_causes_acceptance_and_history():
    before = on(1, a_result(), finding(check="b"), a_result(check="c"))
    after = on(
        2, finding(known=KNOWN, accepted=True), a_result(check="b"), finding(check="c", known=KNOWN, accepted=True)
    )
    a, b, c = csv.DictReader(io.StringIO(as_csv(Summary(before + after))))
    assert (a["verdict"], a["accepted"], a["known"], a["status"]) == ("diverged", "True", "beam-state", "new")
    assert (b["status"], b["finding"]) == ("fixed", "")
    assert a["finding"] == c["finding"] != ""


def test_junit_is_valid_for_any_text(tmp_path):
    root = ElementTree.fromstring(exported(tmp_path, "junit", *everywhere(AWKWARD)))
    assert root.find(".//failure").get("message").startswith(HOSTILE.replace("\x1b", "\\x1b"))


def test_junit_is_red_where_the_run_is():
    results = [a_result(), finding(check="b"), finding(check="c", verdict="crashed")]
    results += [finding(check="d", accepted=True, known=KNOWN), a_result(check="e", verdict="not-run")]
    root = ElementTree.fromstring(as_junit(Summary(results)))
    outcomes = [[each.tag for each in case] for case in root.iter("testcase")]
    assert outcomes == [[], ["failure"], ["error"], ["skipped"], ["skipped"]]
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "2"]
    assert root.find(".//skipped").get("message").startswith("diverged, accepted")
    assert KNOWN["cause"] in root.find(".//skipped").text
    assert ElementTree.fromstring(as_junit(Summary(on(1, a_result(), planned=2)))).get("errors") == "1"


def test_text_in_the_markdown_stays_text(tmp_path):
    def shape(text):
        blocks = MarkdownIt("commonmark").enable("table").parse(exported(tmp_path, "markdown", *everywhere(text)))
        tokens = [token for block in blocks for token in (block, *(block.children or ()))]
        return [token.type for token in tokens], "".join(token.content for token in tokens if token.type == "text")

    assert shape(AWKWARD) == shape("plain")


def test_the_markdown_of_a_large_report_fits_a_comment():
    results = [finding(model=f"{number}" * 200, reason="long " * 500) for number in range(300)]
    text = as_markdown(Summary([*results, finding(check="old", accepted=True)]))
    assert text.startswith("## inferdiff: Not ready to ship\n\n300 findings")
    assert "1 finding that you have accepted" in text
    assert len(text) < 65_536


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["results.jsonl"], "write over"),
        (["index.html"], "write over"),
        (["a", "a"], "write over"),
        (["."], "a folder"),
    ],
)
def test_an_export_destroys_nothing(names, message, tmp_path, capsys):
    write(tmp_path, a_result())
    flags = [f"--{flag}={tmp_path / name}" for flag, name in zip(("csv", "junit"), names, strict=False)]
    assert message in refusal(capsys, "report", tmp_path, *flags)
    assert len(stored(tmp_path)) == 1


def test_results_load_into_pandas(tmp_path):
    write(tmp_path, *on(1, finding(multiples={"a": 3.0, "b": None}, known=KNOWN)))
    old = ROOT / "tests/stored/format-1"
    table = inferdiff.load_results(str(old), tmp_path / "results.jsonl")
    assert list(table.verdict) == [line["verdict"] for line in stored(old)] + ["diverged"]
    last = table.iloc[-1]
    assert (last.run_id, last.started.day, last.multiple, last.known["id"]) == ("run-1", 1, float("inf"), "beam-state")
    with pytest.raises(ValueError, match="Cannot read"):
        inferdiff.load_results(tmp_path / "missing")
    assert python("-c", "import sys, inferdiff; sys.exit('pandas' in sys.modules)").returncode == 0
