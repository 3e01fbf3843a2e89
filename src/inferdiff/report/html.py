"""One self-contained HTML page."""

from __future__ import annotations

import os
import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import jinja2
from markupsafe import Markup

from inferdiff.report import tables
from inferdiff.report.folder import REPORT_MARK, REPORT_NAME, writing
from inferdiff.report.loss import quantized_models
from inferdiff.report.plots import size_against_loss
from inferdiff.report.results import Result
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import printable


def write_report(summary: Summary, folder: Path) -> Path:
    """``repro`` paths in the results are taken to be relative to ``folder``."""
    anchors = {id(r): f"finding-{number}" for number, group in enumerate(summary.findings, 1) for r in group.results}
    subjects: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in summary.results:
        subjects[result.model, result.engine, result.device].append(result)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inferdiff.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"shell": shlex.quote, "sides": _sides, "visible": _visible, "thousands": "{:,}".format}
    environment.globals |= {
        "tables": tables,
        "size_against_loss": size_against_loss,
        "quantized_models": quantized_models,
    }
    environment.tests["startswith"] = str.startswith
    page = environment.get_template("page.html").render(
        mark=Markup(REPORT_MARK), summary=summary, subjects=subjects, anchors=anchors
    )
    path, draft = folder / REPORT_NAME, folder / f".{REPORT_NAME}.{os.getpid()}"
    with writing(folder):
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    return path


def _visible(text: str) -> str:
    """Whitespace and other invisible characters as signs, since a token often holds nothing else."""
    signs = {" ": "\u00b7", "\n": "\\n", "\t": "\\t", "\r": "\\r"}
    return printable("".join(signs.get(char, char) for char in text))


def _sides(details: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Each side's label, the text that the sides share, and the rest."""
    sides = {"Output": details.get("output"), "Expected": details.get("expected")}
    texts = {label: text for label, text in sides.items() if text is not None}
    shared = len(os.path.commonprefix(list(texts.values())))  # noqa: RUF071 (these are texts, not paths)
    return [(label, text[:shared], text[shared:]) for label, text in texts.items()]
