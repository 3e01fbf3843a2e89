"""One self-contained HTML page."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import json
import os
from collections import Counter, defaultdict
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from inferdiff.core.failures import raised
from inferdiff.core.options import SUITES
from inferdiff.core.results import Result
from inferdiff.core.words import plural, some
from inferdiff.report import batch, devices, launch, loss_tables, matrix, outputs, plots, repro, tables, terminal
from inferdiff.report.attachments import Attachments
from inferdiff.report.causes import Group
from inferdiff.report.folder import REPORT_MARK, REPORT_NAME, writing
from inferdiff.report.history import Status, run_name, when
from inferdiff.report.loss import quantized_models
from inferdiff.report.summary import Summary

_MOST = {
    "written out": 8,
    "plotted": 16,
    "full": 150,
    "entries": 1000,
    "listed": 60,
    "all members": 2000,
    "subjects": 8,
}
"""What keeps a large report small and quick. Beyond these, a result is still a cell of the matrix."""


def write_report(summary: Summary, folder: Path) -> Path:
    """Write the page into ``folder``, and return its path.

    Paths in the results are taken to be relative to ``folder``. Its earlier runs tell ``summary`` what is new.
    """
    summary.look_back(folder)
    entries = summary.new_first(summary.findings)
    members_per_entry = _MOST["all members"] // max(1, len(entries))
    most = _MOST | {"members": max(1, min(_MOST["listed"], members_per_entry))}
    others = (result for group in entries for result in group.results if result is not group.lead)
    files = Attachments([*(group.lead for group in entries), *others], folder)
    merged = len(summary.runs) > 1 or summary.shows_trends
    checked = {result.suite for result in summary.results if result.verdict != "not-run"}
    subjects: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in summary.results:
        subjects[result.model, result.engine, result.device].append(result)
    style = _asset("page.css")
    script = _asset("page.js")
    page = _template().render(
        mark=Markup(REPORT_MARK),
        style=style,
        script=script,
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'",
        summary=summary,
        most=most,
        entries=entries,
        foremost=_foremost(entries[: len(summary.red) or None], summary),
        subjects=subjects,
        models=list(dict.fromkeys(model for model, _, _ in subjects)),
        grid=matrix.Matrix(summary, entries[: _MOST["entries"]], files, merged=merged),
        files=files,
        merged=merged,
        unchecked=[suite for suite in SUITES if suite not in checked],
    )
    page = page.lstrip().replace("\r", "&#13;")  # a browser would read it as a line feed
    path = folder / REPORT_NAME
    draft = folder / f".{REPORT_NAME}.{os.getpid()}"
    with writing(folder):
        draft.write_text(page, encoding="utf-8", errors="backslashreplace", newline="")
        draft.replace(path)
    return path


def _foremost(entries: list[Group], summary: Summary) -> list[Group]:
    """The entries for the first screen: what is new, then one finding of each model before a second of any."""
    seen_of_model: Counter[str] = Counter()
    ranks = {}
    candidates = entries[: _MOST["entries"]]
    for group in candidates:
        ranks[id(group)] = (summary.status(group) != Status.NEW, seen_of_model[group.lead.model])
        seen_of_model[group.lead.model] += 1
    return sorted(candidates, key=lambda group: ranks[id(group)])[:5]


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inferdiff.report", "page"), autoescape=True, lstrip_blocks=True
    )
    environment.filters |= {
        "json": functools.partial(json.dumps, ensure_ascii=False),
        "packed": _packed,
        "plural": plural,
        "run_name": run_name,
        "some": some,
        "thousands": "{:,}".format,
        "visible": outputs.visible,
        "when": when,
    }
    environment.globals |= {
        "batch": batch,
        "devices": devices,
        "launch": launch,
        "loss_tables": loss_tables,
        "matrix": matrix,
        "outputs": outputs,
        "plots": plots,
        "quantized_models": quantized_models,
        "raised": raised,
        "Status": Status,
        "SUITES": SUITES,
        "tables": tables,
        "repro": repro,
        "terminal": terminal,
    }
    environment.tests["ladder"] = tables.is_a_ladder
    environment.tests["startswith"] = str.startswith
    return environment.get_template("page.html")


def _packed(value: object) -> str:
    """A value as JSON, in gzip and base64: that is a tenth of the size, and no text in it can end its tag."""
    compact = json.dumps(value, separators=(",", ":")).encode()
    return base64.b64encode(gzip.compress(compact, 4, mtime=0)).decode()


def _asset(name: str) -> Markup:
    return Markup(resources.files("inferdiff.report").joinpath("page", name).read_text(encoding="utf-8"))


def _hash(text: str) -> str:
    """The source expression by which the page's security policy allows an inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
