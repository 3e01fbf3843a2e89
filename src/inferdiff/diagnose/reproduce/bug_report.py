"""A finding as a bug report in Markdown. What came from a user or a model stays text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import PurePath

from inferdiff.core.results import LAUNCHED, Result
from inferdiff.diagnose.reproduce.rendering import KEY, title
from inferdiff.report import repro
from inferdiff.report.devices import device_label
from inferdiff.report.exports import backticks
from inferdiff.report.launch import commands_of
from inferdiff.report.references import chosen_reference

_MARKUP = re.compile(r"[\\`*\[\]<>&~$|#]|(?<![^\W_])_|_(?![^\W_])")
_OWN_TOOLS = ("hypothesis",)
_SHOWN_DETAILS = {
    "prompt": "Prompt",
    "expected": "Expected output",
    "output": "Actual output",
    "traceback": "Traceback",
    "stderr": "Standard error",
}


def bug_report(result: Result, written: repro.Reproducer, script_name: str) -> str:
    blocks = [f"# {_text(title(result))}", *_what_happens(result)]
    if causes := _listed(_causes(result)):
        blocks.append(f"## Where it goes wrong\n\n{causes}")
    blocks += _to_reproduce(result, written, script_name)
    blocks.append(f"## Versions\n\n{_listed(_versions(result))}")
    return "\n\n".join(blocks) + "\n"


def _what_happens(result: Result) -> Iterator[str]:
    yield "## What happens"
    if result.promise:
        yield f"**Expected.** {_text(result.promise)}"
    yield f"**Actual.** {_text(result.reason)}"
    for key, label in _SHOWN_DETAILS.items():
        if result.details.get(key):
            yield f"{label}:\n\n{_fenced(_visible(str(result.details[key])), 'text')}"


def _causes(result: Result) -> dict[str, str | None]:
    details = result.details
    diagnosis = result.diagnosis
    position = diagnosis.get("position")
    return {
        "Call": details.get("call") and _code(details["call"]),
        "What matters": _text(diagnosis.get("needs", "")),
        **{label: _code(line) for label, line in commands_of(result).items()},
        "The command of this check": details.get(LAUNCHED) and _code(details[LAUNCHED]),
        "The plain run": details.get("plain_command") and _code(details["plain_command"]),
        "The run's reference": _text(chosen_reference(result.run) or ""),
        "Limit of the reference": _text(details.get("plain_caveat", "")),
        "First wrong output token": None if position is None else str(position + 1),
        "First wrong module": diagnosis.get("module") and _code(diagnosis["module"]),
        "Wrong tensor or field": diagnosis.get("tensor") and _code(diagnosis["tensor"]),
        "Hint": _text(result.hint or ""),
        "Known cause": _text(result.known.get("cause", "")),
        "Workaround": _text(result.known.get("workaround", "")),
        "Caveat": _text(details.get("caveat", "")),
    }


def _to_reproduce(result: Result, written: repro.Reproducer, script_name: str) -> Iterator[str]:
    yield "## To reproduce"
    needs = "needs inferdiff" if written.is_a_replay else "does not need inferdiff"
    exits = "The script exits 1 while the bug is there, 0 once it is fixed, and 2 if it cannot tell."
    yield f"{exits} It {needs}, which found this."
    if result.run.get("command"):
        yield "It starts the server. Give it another command as its arguments to try that one, which needs inferdiff."
    if model := _model_files(result, written):
        yield f"It reads {_code(model)}, which this report does not include."
    yield _fenced(_visible(repro.command_for(written.python, script_name), kept=""), "sh")
    yield f"{_code(script_name)}:\n\n{_fenced(written.script, 'python')}"
    for name, text in written.data_files.items():
        yield f"{_code(name)}, beside the script:\n\n{_fenced(text, 'json')}"


def _model_files(result: Result, written: repro.Reproducer) -> str | None:
    """The path of the model that the script loads, unless that is on the hub."""
    if written.is_a_replay:
        return None
    if written.tiny_model:
        return written.tiny_model.place
    model = result.details[KEY]["model"]
    return str(model["name"]) if model and PurePath(model["name"]).is_absolute() else None


def _versions(result: Result) -> dict[str, str | None]:
    setting = {
        "model": result.model,
        "original": result.reference,
        "device": device_label(result),
        "dtype": result.dtype,
    }
    packages = {name: release for name, release in result.run.get("environment", {}).items() if name not in _OWN_TOOLS}
    return {_text(name): version and _code(str(version)) for name, version in (setting | packages).items()}


def _listed(values: dict[str, str | None]) -> str:
    return "\n".join(f"- {label}: {value}" for label, value in values.items() if value)


def _visible(text: str, kept: str = "\n\t") -> str:
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text)


def _text(text: str) -> str:
    """The text with its markup escaped, for the middle of a line."""
    return _MARKUP.sub(r"\\\g<0>", _visible(text, kept=""))


def _code(text: str) -> str:
    ticks = backticks(text, 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{_visible(text, kept='')}{padding}{ticks}"


def _fenced(text: str, language: str) -> str:
    ticks = backticks(text, 3)
    return f"{ticks}{language}\n{text.removesuffix(chr(10))}\n{ticks}"
