"""The scripts and bug reports that travel inside the page."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from inferdiff.core.results import Result
from inferdiff.report import repro

_ROOM = 2_000_000
"""For all files together. A line costs its characters the first time, and one each time that it comes again."""
_GONE = "its own script was not beside the results when this page was built"


class Attachment(NamedTuple):
    label: str
    name: str
    number: int | None = None
    """Its place among the packed files, if the page holds it."""
    note: str = ""


class Attachments:
    """Scripts share most of their lines, and a bug report repeats its script, so each line is kept once."""

    def __init__(self, findings: Iterable[Result], folder: Path) -> None:
        """Where there is no room for all, the first of ``findings`` get it."""
        self._folder, self._room = folder, _ROOM
        self._lines: dict[str, int] = {}
        self._files: list[list[int]] = []
        self._attached = {id(finding): self._attach(finding) for finding in findings}

    def of(self, result: Result) -> list[Attachment]:
        return self._attached.get(id(result), [])

    def text(self, number: int) -> str:
        lines = list(self._lines)
        return "\n".join(lines[each] for each in self._files[number])

    def stored(self) -> dict[str, Any]:
        return {"lines": list(self._lines), "files": self._files}

    def _attach(self, finding: Result) -> list[Attachment]:
        attached = []
        if path := finding.repro:
            if (text := self._read(path, ".py")) is not None:
                attached.append(self._add("Script", path, text))
            else:
                attached.append(
                    self._add("Script", path, repro.script(finding, _GONE), f"It needs inferdiff: {_GONE}.")
                )
        if path := finding.bug_report:
            if (text := self._read(path, ".md")) is not None:
                attached.append(self._add("Bug report", path, text))
            else:
                note = "It was not beside the results when this page was built."
                attached.append(Attachment("Bug report", PurePath(path).name, note=note))
        return attached

    def _read(self, path: str, suffix: str) -> str | None:
        """Results may come from someone else, and the page is made to be sent: they cannot name just any file."""
        try:
            file = Path(os.path.realpath(os.path.normpath(self._folder.absolute() / path)))
            if file.parent.name != "repro" or file.suffix != suffix or not file.is_file():
                return None
            with file.open(encoding="utf-8", errors="replace") as opened:
                return opened.read(_ROOM + 1)
        except (OSError, ValueError):
            return None

    def _add(self, label: str, path: str, text: str, note: str = "") -> Attachment:
        lines = text.split("\n")
        cost = len(lines) + sum(len(line) for line in set(lines) if line not in self._lines)
        if cost > self._room or len(text) > _ROOM:
            return Attachment(label, PurePath(path).name, note=f"This page has no room for it. It is {path}.")
        self._room -= cost
        self._files.append([self._lines.setdefault(line, len(self._lines)) for line in lines])
        return Attachment(label, PurePath(path).name, len(self._files) - 1, note)
