"""The latest state for other programs: CSV, JUnit XML and Markdown."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from inferdiff.core.results import INTERNAL_ERROR, Result
from inferdiff.core.words import LABELS, figure, printable, some
from inferdiff.report.causes import Group
from inferdiff.report.devices import device_and_dtype
from inferdiff.report.history import Status
from inferdiff.report.launch import commands_of
from inferdiff.report.loss import Quantized, quantized_models
from inferdiff.report.summary import BLOCKED, LOST, Summary
from inferdiff.report.terminal import (
    beside_gaps,
    format_coverage,
    format_entry,
    format_finding,
    format_gaps,
    format_launch,
    format_news,
    untested_checks,
)

_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# A comment on a pull request holds 65,536 characters, and a job summary 1 MiB. These keep the Markdown within that.
_ROWS = 30
_IN_FULL = 8
_LONGEST = 300
_LONGEST_BLOCK = 8000


def as_csv(summary: Summary) -> str:
    anchors = {id(result): group.anchor for group in summary.findings for result in group.results}
    rows = []
    for result in summary.results:
        change = summary.history.changes.get(result.key)
        rows.append(_csv_row(result, anchors.get(id(result)), change.status.value if change else None))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0])
    writer.writerows(map(_without_formula, row.values()) for row in rows)
    return text.getvalue()


def _csv_row(result: Result, anchor: str | None, status: str | None) -> dict[str, object]:
    row = {name: getattr(result, name) for name in ("suite", "check", "model", "reference", "engine", "device")}
    row |= {name: getattr(result, name) for name in ("dtype", "verdict", "accepted", "kind", "reason", "hint")}
    row |= {"finding": anchor, "status": status, "known": result.known.get("id")}
    row |= {name: result.diagnosis.get(name) for name in ("needs", "position", "module", "tensor")}
    row |= {name: result.details.get(name) for name in ("prompt", "output", "expected")}
    row["multiple"] = result.largest_multiple
    row |= {name: getattr(result, name) for name in ("sensitivity", "cases", "positions", "seconds", "repro")}
    row["run_id"] = result.run.get("id")
    row |= {name: result.run.get(name) for name in ("started", "profile", "seed")}
    return row


def _without_formula(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, even in quotes. An apostrophe in front stops that."""
    if not isinstance(value, str) or not value:
        return value
    text = value.replace("\0", "\\x00")
    start = unicodedata.normalize("NFKC", text.lstrip()[:1])
    return f"'{text}" if start in ("=", "+", "-", "@") or text[0] in "\t\r\n'" else text


def as_junit(summary: Summary) -> str:
    """The results as JUnit XML. An accepted finding is a skipped test, as an expected failure is in pytest."""
    subjects = defaultdict(list)
    for result in summary.results:
        subjects[result.model, result.engine].append(result)
    root = ElementTree.Element("testsuites", name="inferdiff")
    for (model, engine), results in subjects.items():
        suite = _element(root, "testsuite", name=f"{model} in {engine}")
        for result in results:
            where = f"{model}.{engine}.{result.suite}"
            name = f"{result.check} {device_and_dtype(result)}"
            case = _element(suite, "testcase", classname=where, name=name, time=f"{result.seconds:.3f}")
            if result.verdict != "pass":
                _add_outcome(case, result)
    if len(root):  # the schemas of JUnit have no place for text at the root
        _element(root[0], "system-out", f"{format_launch(summary)}\n\n{format_coverage(summary)}".lstrip())
    if summary.incomplete:
        suite = _element(root, "testsuite", name="inferdiff")
        case = _element(suite, "testcase", classname="inferdiff", name="run")
        _element(case, "error", "\n".join(summary.unanswered), message=summary.incomplete)
    for counted in (root, *root):
        tags = Counter(element.tag for element in counted.iter())
        names = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        counted.attrib |= {name: str(tags[tag]) for name, tag in names.items()}
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_outcome(case: ElementTree.Element, result: Result) -> None:
    trace = result.details.get("traceback", "")
    if result.is_red:
        tag = "failure" if result.verdict == "diverged" else "error"
        text = f"{format_finding(result)}\n{trace}".strip()
        _element(case, tag, text, message=result.reason, type=result.kind or result.verdict)
    elif result.is_finding:
        _element(case, "skipped", format_finding(result), message=f"{result.verdict}, accepted: {result.reason}")
    else:
        tag = "error" if result.kind in (INTERNAL_ERROR, LOST, BLOCKED) else "skipped"
        _element(case, tag, trace, message=result.reason)


def _element(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    def legal(value: str) -> str:
        return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], value)

    element = ElementTree.SubElement(parent, tag, {name: legal(value) for name, value in attributes.items()})
    element.text = legal(text) or None
    return element


def as_markdown(summary: Summary) -> str:
    """A summary in Markdown. Whatever is not our own wording stands in code, where no links or mentions render."""
    headline = fenced(printable(summary.headline)) if summary.incomplete else summary.headline
    blocks = [f"## inferdiff: {summary.answer}", f"{headline}\n\n{summary.tally}."]
    for sentences in (summary.compared, summary.which_to_ship):
        if sentences:
            blocks.append(_fenced_lines(sentences))
    if summary.models_line:
        blocks.append(_fenced_lines([summary.models_line]))
    if summary.safe_paths:
        blocks += ["### Safe paths", _fenced_lines(summary.safe_paths)]
    if summary.findings:
        rows = [_finding_row(group, summary.status(group)) for group in summary.new_first(summary.findings)]
        blocks += ["### Findings", _table(("Verdict", "Checks", "Models", "What is wrong"), rows)]
        for group in summary.new_first(summary.red)[:_IN_FULL]:
            entry = format_entry(group, None, summary.status(group))
            is_cut_off = len(entry) > 8 * _LONGEST
            blocks.append(fenced(entry[: 8 * _LONGEST]))
            if is_cut_off and (commands := commands_of(group.lead)):
                blocks.append(_fenced_lines([f"{label}: {line}" for label, line in commands.items()]))
    if summary.launch:
        blocks += ["### Your command", _fenced_lines([f"{label}: {text}" for label, text in summary.launch])]
    if gaps := format_gaps(summary):
        blocks += ["### What should have run", fenced(gaps)]
    if news := format_news(summary):
        blocks += ["### What is new", fenced(news)]
    if rows := [_loss_row(model) for models in quantized_models(summary.results).values() for model in models]:
        blocks += ["### Quantizations", _table(("Model", "Runtime", "Weights", "Metadata", *LABELS.values()), rows)]
    if len(summary.unanswered) > 1:
        blocks += ["### You asked for these, and they got no verdict", _fenced_lines(summary.unanswered)]
    rows = [[_code(label), _code(areas, 3 * _LONGEST)] for label, areas in summary.coverage]
    blocks += ["### Coverage", _table(("Areas", "Which"), rows)]
    if untested := beside_gaps(summary):
        rows = [[_code(untested_checks(group)), _code(group.first.reason)] for group in untested]
        blocks += ["### Not tested", _table(("Checks", "Why"), rows)]
    if summary.warnings:
        blocks += ["### Warnings", _fenced_lines(summary.warnings)]
    return "\n\n".join(blocks) + "\n"


def _fenced_lines(lines: Sequence[str]) -> str:
    return fenced("\n".join(map(printable, lines[:_ROWS])))


def _loss_row(model: Quantized) -> list[str]:
    figures = [figure(name, model.figures[name]) if name in model.figures else "" for name in LABELS]
    return [_code(model.label), *model.verdicts.values(), *figures]


def _finding_row(group: Group, status: Status | None) -> list[str]:
    lead = group.lead
    labels = [lead.verdict]
    if lead.known:
        labels.append("known")
    if lead.accepted:
        labels.append("accepted")
    if status:
        labels.append(str(status))
    why = lead.known.get("cause") or lead.reason
    return [", ".join(labels), _code(some(group.checks)), _code(some(group.models)), _code(why)]


def _table(head: tuple[str, ...], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows[:_ROWS])]
    if len(rows) > _ROWS:
        lines += ["", f"The report has {len(rows) - _ROWS:,} more."]
    return "\n".join(lines)


def _code(text: str, longest: int = _LONGEST) -> str:
    """Text as code in a cell. Renderers disagree on a backslash before an escaped bar, so a space parts them."""
    text = printable(text if len(text) <= longest else f"{text[:longest]}...")
    text = text.replace("\\|", "\\ |").replace("|", "\\|")
    return f"{backticks(text, 1)} {text} {backticks(text, 1)}"


def fenced(text: str) -> str:
    text = text if len(text) <= _LONGEST_BLOCK else f"{text[:_LONGEST_BLOCK]}..."
    return f"{backticks(text, 3)}text\n{text}\n{backticks(text, 3)}"


def backticks(text: str, least: int) -> str:
    """A run of at least ``least`` backticks that is longer than any in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
