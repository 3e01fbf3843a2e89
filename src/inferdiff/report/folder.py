"""The output folder of one run."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from inferdiff.core.errors import UsageError
from inferdiff.core.results import EARLIER, EMPTY_NAME, FILE_NAME, Result, read_results
from inferdiff.report import repro

REPORT_NAME = "index.html"
REPORT_MARK = '<meta name="generator" content="inferdiff">'
_REPRO, _LOCK = "repro", ".inferdiff.lock"
_OURS = {
    REPORT_NAME: (re.escape(REPORT_MARK), "an inferdiff report"),
    FILE_NAME: (r'\A(\s*\{\s*"format":\s*\d+,\s*"suite":|\Z)', "a file of inferdiff's results"),
    EMPTY_NAME: (r"\A(Shard \d|\Z)", "inferdiff's note of an empty shard"),
}
"""The files that a run writes: what shows near the start of each that it is one, and what it is called."""
_EXPORT = r'\A(<\?xml[^>]*>\s*<testsuites name="inferdiff"|## inferdiff: |"suite","check","model","reference",)'

Texts = Callable[[Result], tuple[str, str | None]]
"""Gives a finding's script, and its bug report if it has one."""


class OutputFolder:
    """Takes results as they come. Whatever is left of the run before moves to ``earlier/`` when the first arrives."""

    def __init__(self, path: Path, texts: Texts = lambda result: (repro.script(result), None)) -> None:
        self.path = path
        self._texts = texts
        self.results: list[Result] = []
        prepare(path)
        with writing(path):
            _require_ours(path, FILE_NAME, EMPTY_NAME)
            for name in (_REPRO, EARLIER):
                if os.path.lexists(path / name) and not (path / name).is_dir():
                    raise UsageError(f"{path / name} is not a folder. Choose another folder with --out.")
        self._lock = FileLock(path / _LOCK)
        try:
            self._lock.acquire(blocking=False)
        except Timeout as error:
            raise UsageError(f"Another run is writing to {path}. Choose another folder with --out.") from error

    def add(self, result: Result) -> None:
        with writing(self.path):
            if not self.results:
                _put_away(self.path)
            if result.is_finding:
                self._write_texts(result)
            with (self.path / FILE_NAME).open("a", encoding="utf-8") as file:
                file.write(result.to_line())
        self.results.append(result)

    def leave_empty(self, why: str) -> None:
        """For a shard without checks. An earlier run's results must not pass for this one's."""
        with writing(self.path):
            _put_away(self.path)
            (self.path / EMPTY_NAME).write_text(f"{why}\n", encoding="utf-8")

    def close(self) -> None:
        self._lock.release()

    def _write_texts(self, result: Result) -> None:
        script, report = self._texts(result)
        file = _unused(self.path / _REPRO, repro.script_name(result), ".py", ".md")
        file.write_text(script, encoding="utf-8", errors="backslashreplace")
        result.repro, result.bug_report = f"repro/{file.name}", None
        if report is not None:
            file.with_suffix(".md").write_text(report, encoding="utf-8", errors="backslashreplace")
            result.bug_report = f"repro/{file.stem}.md"


def make_way(path: Path) -> str | None:
    """Put the run before away as a run starts, so that one which dies early leaves no verdict that is not its own.

    Returns a sentence that says what went where. A folder that another run is writing to is left alone.
    """
    with writing(path), contextlib.suppress(Timeout):
        if any(_is_ours(path / name) for name in _OURS):
            _require_ours(path, *_OURS)
            with FileLock(path / _LOCK, blocking=False):
                return _put_away(path)
    return None


def prepare(path: Path) -> None:
    """Make sure that a report can go into the folder, and would replace no page but an earlier report."""
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        _require_ours(path, REPORT_NAME)


def is_export(file: Path) -> bool:
    """Whether it is JUnit, Markdown or CSV that inferdiff wrote."""
    return _starts_like(file, _EXPORT)


def _put_away(path: Path) -> str | None:
    """Only what inferdiff wrote. The results go last: after a kill, the next run finds the rest by them."""
    _require_ours(path, *_OURS)
    (path / EMPTY_NAME).unlink(missing_ok=True)
    own = [name for name in (REPORT_NAME, FILE_NAME) if (path / name).exists()]
    if not own:
        return None
    ended = datetime.fromtimestamp((path / own[-1]).stat().st_mtime, UTC)
    exports = sorted(file.name for file in path.iterdir() if is_export(file))
    scripts = _scripts(path)
    archive = _unused(path / EARLIER, f"{ended:%Y%m%dT%H%M%SZ}")
    for name in (*exports, *own[:-1], *scripts, own[-1]):
        (archive / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).rename(archive / name)
    if scripts:
        with contextlib.suppress(OSError):  # it holds files of the user's
            (path / _REPRO).rmdir()
    return f"The run before has moved to {archive}{', with ' * bool(exports)}{', '.join(exports)}."


def _scripts(path: Path) -> list[str]:
    """Those files in ``repro/`` that the folder's results name."""
    if (path / _REPRO).is_dir():
        with contextlib.suppress(UsageError):
            named = {name for result in read_results(path)[0] for name in (result.repro, result.bug_report)}
            return [name for file in (path / _REPRO).iterdir() if (name := f"{_REPRO}/{file.name}") in named]
    return []


def _require_ours(path: Path, *names: str) -> None:
    for name in names:
        if os.path.lexists(file := path / name) and not _is_ours(file):
            raise UsageError(f"{file} is not {_OURS[name][1]}. Choose another folder with --out.")


def _is_ours(file: Path) -> bool:
    return _starts_like(file, _OURS[file.name][0])


def _starts_like(file: Path, pattern: str) -> bool:
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open(encoding="utf-8-sig", errors="replace") as text:
                return bool(re.search(pattern, text.read(1000)))
    return False


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is a file" if os.path.isfile(path) else error.strerror  # noqa: PTH113 (never raises)
        raise UsageError(f"Cannot write results to {path}: {cause}.") from error


def _unused(folder: Path, stem: str, suffix: str = "", *beside: str) -> Path:
    """The name is free with each of the suffixes."""
    folder.mkdir(exist_ok=True)
    stems = (f"{stem}{'' if count == 1 else f'-{count}'}" for count in itertools.count(1))
    free = (each for each in stems if not any(os.path.lexists(folder / f"{each}{end}") for end in (suffix, *beside)))
    return folder / f"{next(free)}{suffix}"
