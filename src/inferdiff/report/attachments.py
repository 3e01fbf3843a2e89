"""The scripts, their data files and the bug reports that travel inside the page."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from inferdiff.core.results import Result
from inferdiff.report import repro

_ROOM = 2_000_000
"""Characters, for all files. A line costs its length the first time, and one each time that it comes again."""
_GONE = "its own script was not beside the results when this page was built"


class Attachment(NamedTuple):
    label: str
    name: str
    number: int | None = None
    """Its place among the packed files, if the page holds it."""
    note: str = ""


class Attachments:
    """The files of a page. Scripts share many lines, and a bug report repeats its script, so each is kept once."""

    def __init__(self, findings: Iterable[Result], folder: Path) -> None:
        """Where there is no room for all, the first of ``findings`` get it."""
        self._folder = folder
        self._room = _ROOM
        self._lines: dict[str, int] = {}
        self._files: list[list[int]] = []
        self._attached = {id(finding): self._attach(finding) for finding in findings}

    def of(self, result: Result) -> list[Attachment]:
        return self._attached.get(id(result), [])

    def text(self, number: int) -> str:
        lines = list(self._lines)
        return "\n".join(lines[index] for index in self._files[number])

    def stored(self) -> dict[str, Any]:
        return {"lines": list(self._lines), "files": self._files}

    def _attach(self, finding: Result) -> list[Attachment]:
        attached = self._script_with_its_data(finding, finding.repro) if finding.repro else []
        if finding.bug_report:
            attached.append(self._file("Bug report", finding.bug_report, ".md"))
        return attached

    def _script_with_its_data(self, finding: Result, path: str) -> list[Attachment]:
        script = self._read(path, ".py")
        if script is None:
            return [self._add("Script", path, repro.replaying(finding, _GONE).script, f"It needs inferdiff: {_GONE}.")]
        folder = PurePath(path).parent
        data_files = [name for name in repro.files_of(finding) if name.endswith(".json")]
        models = [str(folder / name) for name in repro.files_of(finding) if name not in data_files]
        note = f"It loads the tiny model in {' and '.join(models)}, which this page does not hold." if models else ""
        attached = [self._add("Script", path, script, note)]
        for name in data_files:
            attached.append(self._file("Data", str(folder / name), ".json", "Save it beside the script."))
        return attached

    def _file(self, label: str, path: str, suffix: str, note: str = "") -> Attachment:
        text = self._read(path, suffix)
        if text is None:
            return Attachment(
                label, PurePath(path).name, note="It was not beside the results when this page was built."
            )
        return self._add(label, path, text, note)

    def _read(self, path: str, suffix: str) -> str | None:
        """The text of a file in a folder ``repro``, or ``None``.

        Results may come from someone else, and the page is made to be sent. So they cannot name just any file.
        """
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
