"""Results as text for a terminal."""

from __future__ import annotations

import shlex
from pathlib import Path

from inferdiff.report.loss import LABELS, Quantized, figure, quantized_models
from inferdiff.report.results import Result
from inferdiff.report.summary import Group, Summary, plural


def format_finding(result: Result, folder: Path | None = None, dtypes: str | None = None) -> str:
    version = result.run.get("environment", {}).get(result.engine, "")
    where = f"{result.model}  {result.engine} {version}".rstrip()
    dtypes = dtypes or result.dtype
    lines = [result.reason, result.hint]
    lines.append(result.details.get("caveat"))
    if call := result.details.get("call"):
        lines.append(f"Call: {call}")
    if folder is not None and result.repro:
        lines.append(f"Reproduce: python {shlex.quote(str(folder / result.repro))}")
    head = f"{result.verdict.upper()}  {result.name}  {where}  {result.device} {dtypes}".removesuffix(" any")
    return "\n  ".join(printable(line) for line in [head, *lines] if line)


def format_summary(summary: Summary, folder: Path | None, report: Path) -> str:
    """``folder`` is where the reproduction scripts are."""
    blocks = [format_finding(group.first, folder, group.dtypes) for group in summary.findings]
    if translated := [result for result in summary.results if "translation" in result.details]:
        blocks.append("\n".join(["chrF:", *map(_translation, translated)]))
    for original, models in quantized_models(summary.results).items():
        blocks.append("\n".join([printable(f"Quantizations of {original}:"), *map(_quantized, models)]))
    if summary.untested:
        blocks.append("\n".join(["Not tested:", *map(_not_run, summary.untested)]))
    skipped = sum(len(group.results) for group in summary.not_applicable)
    aside = f" ({skipped} of these do not apply to the model)" if skipped else ""
    blocks.append(f"{summary.headline}\n{summary.tally}{aside}\nReport: {report}")
    return "\n\n".join(blocks)


def _quantized(model: Quantized) -> str:
    lines = [f"{model.label}: runtime {model.runtime}, weights {model.weights}"]
    lines += [f"  {LABELS[name]} {figure(name, stored)}" for name, stored in model.figures.items()]
    return "\n".join(f"  {printable(line)}" for line in lines)


def _translation(result: Result) -> str:
    found = result.details["translation"]
    sides = (f"{side['name']} {side['chrf']:.1f} ({side['degenerate']} degenerate)" for side in found["sides"])
    where = f"{result.check}, {result.engine} {result.dtype}, {plural(found['sentences'], 'sentence')}"
    return printable(f"  {where}: {', '.join(sides)}")


def _not_run(group: Group) -> str:
    names = [result.check for result in group.results]
    variants = dict.fromkeys(name.partition("[")[2].rstrip("]") or name for name in names)
    shown = ", ".join(list(variants)[:4]) + (", ..." if len(variants) > 4 else "")
    return printable(f"  {plural(len(names), 'check')} ({shown}): {group.first.reason}")


def printable(text: str) -> str:
    """Keep a model's output, or a file's name, from acting on the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
