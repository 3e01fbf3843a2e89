"""A finding as a bug report in Markdown. What came from a user or a model stays text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import PurePath

from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce.literals import literal
from inferdiff.diagnose.reproduce.scripts import KEY, title
from inferdiff.report.exports import backticks

_MARKUP = re.compile(r"[\\`*\[\]<>&~$|#]|(?<![^\W_])_|_(?![^\W_])")
_OWN_TOOLS = ("hypothesis",)


def bug_report(result: Result, script: str, *, standalone: bool) -> str:
    return "\n\n".join(_blocks(result, script, standalone)) + "\n"


def _blocks(result: Result, script: str, standalone: bool) -> Iterator[str]:
    details, diagnosis, known = result.details, result.diagnosis, result.known
    yield f"# {_text(title(result))}"
    yield "## What happens"
    if result.promise:
        yield f"**Expected.** {_text(result.promise)}"
    yield f"**Actual.** {_text(result.reason)}"
    shown = {"prompt": "Prompt", "expected": "Expected output", "output": "Actual output"}
    for key, label in (shown | {"traceback": "Traceback", "stderr": "Standard error"}).items():
        if details.get(key):
            yield f"{label}:\n\n{_fenced(_visible(str(details[key])), 'text')}"
    position = diagnosis.get("position")
    causes = {
        "Call": details.get("call") and _code(details["call"]),
        "What matters": _text(diagnosis.get("needs", "")),
        "First wrong output token": position is not None and str(position + 1),
        "First wrong module": diagnosis.get("module") and _code(diagnosis["module"]),
        "Wrong tensor or field": diagnosis.get("tensor") and _code(diagnosis["tensor"]),
        "Hint": _text(result.hint or ""),
        "Known cause": _text(known.get("cause", "")),
        "Workaround": _text(known.get("workaround", "")),
        "Caveat": _text(details.get("caveat", "")),
    }
    if listed := _listed(causes):
        yield f"## Where it goes wrong\n\n{listed}"
    yield "## To reproduce"
    needs = "does not need inferdiff, which found this" if standalone else "needs inferdiff, which found this"
    yield f"The script exits 1 while the bug is there, 0 once it is fixed, and 2 if it cannot tell. It {needs}."
    if standalone and (files := [path for path in _files(result) if literal(path) in script]):
        yield f"It reads {' and '.join(map(_code, files))}, which this report does not include."
    yield _fenced(script, "python")
    setting = {"model": result.model, "original": result.reference, "device": result.device, "dtype": result.dtype}
    environment = {name: value for name, value in result.run.get("environment", {}).items() if name not in _OWN_TOOLS}
    versions = {_text(name): value and _code(str(value)) for name, value in (setting | environment).items()}
    yield f"## Versions\n\n{_listed(versions)}"


def _files(result: Result) -> list[str]:
    named = dict.fromkeys(result.details[KEY].get(role) for role in ("file", "original"))
    return [name for name in named if name and PurePath(name).is_absolute()]


def _listed(values: dict[str, object] | dict[str, str]) -> str:
    return "\n".join(f"- {label}: {value}" for label, value in values.items() if value)


def _visible(text: str, kept: str = "\n\t") -> str:
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text)


def _text(text: str) -> str:
    """For the middle of a line."""
    return _MARKUP.sub(r"\\\g<0>", _visible(text, kept=""))


def _code(text: str) -> str:
    ticks, padding = backticks(text, 1), " " * ("`" in text)
    return f"{ticks}{padding}{_visible(text, kept='')}{padding}{ticks}"


def _fenced(text: str, language: str) -> str:
    ticks = backticks(text, 3)
    return f"{ticks}{language}\n{text.removesuffix(chr(10))}\n{ticks}"
