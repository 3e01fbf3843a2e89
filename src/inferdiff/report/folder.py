"""The output folder of one run."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from inferdiff.core.errors import UsageError
from inferdiff.core.results import EMPTY_NAME, FILE_NAME, Result
from inferdiff.report import repro

REPORT_NAME = "index.html"
REPORT_MARK = '<meta name="generator" content="inferdiff">'

Texts = Callable[[Result], tuple[str, str | None]]
"""Gives a finding's script, and its bug report if it has one."""


class OutputFolder:
    """Takes results as they come. The files of the run before move to ``earlier/`` when the first one arrives."""

    def __init__(self, path: Path, texts: Texts = lambda result: (repro.script(result), None)) -> None:
        self.path = path
        self._texts = texts
        self.results: list[Result] = []
        prepare(path)
        self._lock = FileLock(path / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout as error:
            raise UsageError(f"Another run is writing to {path}. Choose another folder with --out.") from error

    def add(self, result: Result) -> None:
        with writing(self.path):
            if not self.results:
                self._put_away_earlier_run()
            if result.is_finding:
                self._write_texts(result)
            with (self.path / FILE_NAME).open("a", encoding="utf-8") as file:
                file.write(result.to_line())
        self.results.append(result)

    def leave_empty(self, why: str) -> None:
        """For a shard without checks. An earlier run's results must not pass for this one's."""
        with writing(self.path):
            self._put_away_earlier_run()
            (self.path / EMPTY_NAME).write_text(f"{why}\n", encoding="utf-8")

    def close(self) -> None:
        self._lock.release()

    def _write_texts(self, result: Result) -> None:
        script, report = self._texts(result)
        file = _unused(self.path / "repro", repro.script_name(result), ".py")
        file.write_text(script, encoding="utf-8", errors="backslashreplace")
        result.repro, result.bug_report = f"repro/{file.name}", None
        if report is not None:
            file.with_suffix(".md").write_text(report, encoding="utf-8", errors="backslashreplace")
            result.bug_report = f"repro/{file.stem}.md"

    def _put_away_earlier_run(self) -> None:
        (self.path / EMPTY_NAME).unlink(missing_ok=True)
        results = self.path / FILE_NAME
        if not results.exists():
            return
        ended = datetime.fromtimestamp(results.stat().st_mtime, UTC)
        archive = _unused(self.path / "earlier", f"{ended:%Y%m%dT%H%M%SZ}")
        archive.mkdir()
        for name in (REPORT_NAME, "repro", FILE_NAME):
            if (self.path / name).exists():
                (self.path / name).rename(archive / name)


def prepare(path: Path) -> None:
    """Make sure that a report can go into the folder, and would replace no page but an earlier report."""
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        page = path / REPORT_NAME
        if page.exists() and REPORT_MARK.encode() not in page.read_bytes()[:1000]:
            raise UsageError(f"{page} is not an inferdiff report. Choose another folder with --out.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is a file" if path.is_file() else error.strerror
        raise UsageError(f"Cannot write results to {path}: {cause}.") from error


def _unused(folder: Path, stem: str, suffix: str = "") -> Path:
    folder.mkdir(exist_ok=True)
    names = (f"{stem}{'' if count == 1 else f'-{count}'}{suffix}" for count in itertools.count(1))
    return next(folder / name for name in names if not (folder / name).exists())
