"""Results as text for a terminal."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from inferdiff.core.results import Result
from inferdiff.core.words import LABELS, figure, plural, printable, some
from inferdiff.report.causes import Group
from inferdiff.report.devices import device_and_dtype
from inferdiff.report.history import Status
from inferdiff.report.launch import changed_command, commands_of
from inferdiff.report.loss import METADATA, Quantized, quantized_models
from inferdiff.report.next_step import next_step
from inferdiff.report.repro import command
from inferdiff.report.summary import BLOCKED, LOST, Summary

_IN_FULL = 8
"""Up to this many findings each get a paragraph."""
_IN_FULL_OF_MANY = 3
"""If there are more, only this many do."""
_LISTED = 25
"""How many further findings get two lines, and the length of other long lists."""
_REASONS = 8
"""The length of a short list."""
_WIDTH = 160


def format_finding(result: Result, folder: Path | None = None, dtypes: str | None = None) -> str:
    return paragraph(_head(result, dtypes), *_explanation(result), *_files(result, folder), _next(result))


def format_glimpse(result: Result) -> str:
    """A finding in two lines, while its run goes on. The summary has it in full."""
    return paragraph(f"Found: {check_line(result)}", _clipped(result.reason))


def format_entry(group: Group, folder: Path | None, status: Status | None = None) -> str:
    """A paragraph on the findings of one cause."""
    lead, *others = group.parts
    also = None
    if others:
        rest = Group([result for part in others for result in part.results])
        where = "" if group.models == lead.models else f" on {some(rest.models)}"
        names = some([name.partition("/")[2] for name in rest.checks])
        also = f"These checks fail too, with {' or '.join(group.ties)}: {names}{where}"
    head = _head(group.lead, lead.dtypes, status)
    return paragraph(head, *_explanation(group.lead), also, *_files(group.lead, folder), _next(group.lead))


def format_summary(summary: Summary, folder: Path | None, report: Path) -> str:
    """What the terminal shows at the end of a run. ``folder`` is where the reproduction scripts are."""
    red = summary.new_first(summary.red)
    in_full = len(red) if len(red) <= _IN_FULL else _IN_FULL_OF_MANY
    blocks = [format_entry(group, folder, summary.status(group)) for group in red[:in_full]]
    for title, groups in (("More findings:", red[in_full:]), ("Accepted:", summary.accepted)):
        blocks.append(_listing(title, [_brief(group, summary.status(group)) for group in groups], _LISTED))
    translated = [_translation(result) for result in summary.results if "translation" in result.details]
    blocks.append(_listing("chrF:", translated, _LISTED))
    for original, models in quantized_models(summary.results).items():
        blocks.append("\n".join([printable(f"Quantizations of {original}:"), *map(_quantized, models)]))
    blocks.append(format_launch(summary))
    blocks.append(format_gaps(summary))
    blocks.append(_listing("Not tested:", [*map(_not_run, beside_gaps(summary))], _REASONS))
    blocks.append(format_coverage(summary))
    if len(summary.unanswered) > 1:
        title = "You asked for these, and they got no verdict:"
        blocks.append(_listing(title, _indented(summary.unanswered), _REASONS))
    blocks.append(printable(summary.models_line or ""))
    blocks.append(format_news(summary))
    blocks.append(_listing("Warnings:", _indented(summary.warnings), _LISTED))
    blocks.append(_listing("Safe paths:", _indented(summary.safe_paths), _REASONS))
    compared = _at_most(_indented(summary.compared), _REASONS)
    advice = map(printable, summary.which_to_ship)
    blocks.append("\n".join([printable(summary.headline), *compared, *advice, summary.tally, f"Report: {report}"]))
    return "\n\n".join(filter(None, blocks))


def _indented(lines: list[str]) -> list[str]:
    return [f"  {printable(line)}" for line in lines]


def format_coverage(summary: Summary) -> str:
    return "\n".join(["Coverage:", *(printable(f"  {label}: {text}") for label, text in summary.coverage)])


def format_launch(summary: Summary) -> str:
    lines = _indented([f"{label}: {text}" for label, text in summary.launch])
    return "\n".join(["Your command:", *lines]) if lines else ""


def format_gaps(summary: Summary) -> str:
    """What a nightly job should have run, and did not."""
    lost = "Lost checks, which are red until they run again or --let-go names them:"
    blocks = (
        _by_reason("Parts that could not run in full:", summary.blocked, lambda part: f"{part.engine}  {part.device}"),
        _by_reason(lost, summary.lost, check_line),
    )
    return "\n\n".join(filter(None, blocks))


def beside_gaps(summary: Summary) -> list[Group]:
    """The checks that did not run, but for those that ``format_gaps`` lists."""
    return [group for group in summary.untested if group.first.kind not in (LOST, BLOCKED)]


def check_line(result: Result) -> str:
    return f"{result.name}  {result.model}  {result.engine}  {device_and_dtype(result)}".removesuffix(" any").rstrip()


def _by_reason(title: str, results: list[Result], name: Callable[[Result], str]) -> str:
    """List the names of results, each reason once below those that share it."""
    names_by_reason = defaultdict(list)
    for result in results:
        names_by_reason[result.reason].append(name(result))
    items = []
    for reason, names in names_by_reason.items():
        lines = [*_at_most(_indented(names), _REASONS), f"    {printable(reason)}"]
        items.append("\n".join(lines))
    return _listing(title, items, _REASONS)


def format_news(summary: Summary) -> str:
    """What changed since the run before, but for the findings that are listed anyway."""
    if not summary.news_line:
        return ""
    labels = {
        Status.FIXED: "Fixed",
        Status.UNCONFIRMED: "Not seen again, but its input was not replayed",
        Status.NOT_RECHECKED: "Not rechecked",
    }
    lines = [printable(summary.news_line)]
    for status, label in labels.items():
        groups = summary.news.get(status, [])
        listed = [printable(f"  {label}: {_where(group)}{_replay_note(summary, group)}") for group in groups]
        lines += _at_most(listed, _REASONS)
    changes = summary.history.rounds[-1].changes
    lines += _at_most([printable(f"  Changed: {name} {old} -> {new}") for name, old, new in changes], _LISTED)
    return "\n".join(lines)


def _replay_note(summary: Summary, group: Group) -> str:
    fix = summary.change(group, Status.FIXED)
    replayed = fix and fix.finding.input in fix.witness.details.get("replayed", ())
    return "  (its input was replayed, and passed)" if replayed else ""


def known_issue(result: Result) -> str | None:
    known = result.known
    if not known:
        return None
    label = "Documented behaviour" if known.get("status") == "documented" else "Known issue"
    versions = f" ({known['versions']})" if known.get("versions") else ""
    return f"{label} {known.get('id', '')}{versions}: {known.get('cause', '')}"


def location(result: Result) -> str | None:
    """A sentence on where the error first shows, if the diagnosis found that."""
    diagnosis = result.diagnosis
    places = []
    if diagnosis.get("position") is not None:
        places.append(f"at output token {diagnosis['position'] + 1}")
    places += [f"in {diagnosis[name]}" for name in ("module", "tensor") if diagnosis.get(name)]
    return f"The error first shows {', '.join(places)}." if places else None


def _head(result: Result, dtypes: str | None, status: Status | None = None) -> str:
    where = f"{result.model}  {result.engine_release}  {device_and_dtype(result, dtypes)}".removesuffix(" any").rstrip()
    return f"{result.verdict.upper()}  {result.name}  {where}{_tags(result.accepted and 'accepted', status)}"


def _tags(*tags: object) -> str:
    return "".join(f"  [{tag}]" for tag in tags if tag)


def _explanation(result: Result) -> list[str | None]:
    call = result.details.get("call")
    return [
        result.reason,
        result.hint,
        result.details.get("caveat"),
        result.details.get("plain_caveat"),
        known_issue(result),
        result.diagnosis.get("needs"),
        changed_command(result),
        *(f"{label}: {line}" for label, line in commands_of(result).items()),
        location(result),
        call and f"Call: {call}",
    ]


def _next(result: Result) -> str | None:
    step = next_step(result)
    return f"Next: {step}" if step else None


def _files(result: Result, folder: Path | None) -> list[str | None]:
    if folder is None:
        return []
    return [
        result.bug_report and f"Bug report: {os.path.normpath(folder / result.bug_report)}",
        result.repro and f"Reproduce: {command(result, folder)}",
    ]


def paragraph(*lines: str | None) -> str:
    """The lines that are not empty, each after the first indented."""
    return "\n  ".join(printable(line) for line in lines if line)


def _where(group: Group) -> str:
    return f"{some(group.checks, 1)}  {some(group.models, 2)}"


def _brief(group: Group, status: Status | None) -> str:
    lead = group.lead
    why = f"{lead.known.get('id')}: {lead.known.get('cause')}" if lead.known else lead.reason
    head = f"{lead.verdict}  {_where(group)}{_tags(status)}"
    return f"  {printable(head)}\n    {_clipped(printable(why))}"


def _clipped(line: str) -> str:
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."


def _listing(title: str, items: list[str], most: int) -> str:
    return "\n".join([title, *_at_most(items, most)]) if items else ""


def _at_most(items: list[str], most: int) -> list[str]:
    if len(items) <= most + 1:
        return items
    return [*items[:most], f"  ... and {len(items) - most:,} more in the report"]


def _quantized(model: Quantized) -> str:
    verdicts = [f"{part} {word}" for part, word in model.verdicts.items() if part != METADATA or word == "bug"]
    lines = [f"{model.label}: {', '.join(verdicts)}"]
    lines += [f"  {LABELS[name]} {figure(name, stored)}" for name, stored in model.figures.items()]
    return "\n".join(_indented(lines))


def _translation(result: Result) -> str:
    translation = result.details["translation"]
    sides = (f"{side['name']} {side['chrf']:.1f} ({side['degenerate']} degenerate)" for side in translation["sides"])
    where = f"{result.check}, {result.engine} {result.dtype}, {plural(translation['sentences'], 'sentence')}"
    return printable(f"  {where}: {', '.join(sides)}")


def _not_run(group: Group) -> str:
    return printable(f"  {untested_checks(group)}: {group.first.reason}")


def untested_checks(group: Group) -> str:
    """A count of a group's checks with the first of their names, or of their variants where they have one."""
    names = [result.check for result in group.results]
    variants = list(dict.fromkeys(name.partition("[")[2].rstrip("]") or name for name in names))
    checks = f"{plural(len(names), 'check')} ({some(variants)})"
    if len(group.models) > 1 or group.first.run.get("profile") == "sweep":
        return f"{checks} on {some(group.models, 2)}"
    return checks
