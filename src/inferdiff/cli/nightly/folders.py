"""Tonight's folder, and what the nightly job keeps between nights."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.results import FILE_NAME, Result, read_results
from inferdiff.report.folder import REPORT_NAME, writing
from inferdiff.runner.earlier import DATABASE

PARTS = "parts"
JUNIT = "junit.xml"
SUMMARY = "summary.md"
NIGHTS = 7
"""How many earlier nights are kept."""
_LOCK = ".nightly"


@dataclass(frozen=True)
class Folders:
    out: Path
    state: Path
    locks: Sequence[int]

    @property
    def examples(self) -> Path:
        return self.state / DATABASE

    @property
    def history(self) -> Path:
        return self.state / "history.jsonl"

    def earlier_results(self) -> list[Result]:
        if not self.history.exists():
            return []
        try:
            results, warnings = read_results(self.history)
            if warnings:
                raise UsageError(f"{self.history} is cut off.")
        except UsageError as error:  # to go on without it would forget which checks must run
            raise UsageError(f"{error} Restore that file, or delete it to start from tonight.") from error
        return results

    def store(self, results: Sequence[Result]) -> None:
        """Replace the history in one step, so that a killed job leaves the nights before it."""
        draft = self.history.with_suffix(".draft")
        with writing(self.state):
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(result.to_line() for result in results)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.history)

    def put_away_last_report(self) -> None:
        paths = [self.out / name for name in (REPORT_NAME, FILE_NAME, JUNIT, SUMMARY, PARTS)]
        files = [path for path in paths if path.exists()]
        if not files:
            return
        with writing(self.state):
            ended = datetime.fromtimestamp(max(path.stat().st_mtime for path in files), UTC)
            archive = self.state / "reports" / f"{ended:%Y%m%dT%H%M%S.%fZ}"
            archive.mkdir(parents=True, exist_ok=True)
            for path in files:
                shutil.move(path, archive / path.name)
            for old in sorted(archive.parent.glob("*T*Z"))[:-NIGHTS]:
                shutil.rmtree(old)


def withdraw_report(out: Path, state: Path | None) -> None:
    """Put the last report away, so that it does not pass for that of a night which did not start."""
    if os.path.exists(out / _LOCK) and os.path.exists(out / FILE_NAME):  # noqa: PTH110 (never raises)
        with contextlib.suppress(UsageError), locked_folders(out, state) as folders:  # another job may be using it
            folders.put_away_last_report()


@contextlib.contextmanager
def locked_folders(out: Path, state: Path | None) -> Iterator[Folders]:
    """Both folders, locked against other nightly jobs."""
    state = state or out / "state"
    with contextlib.ExitStack() as stack:
        # Outer folders first: one that holds only the other would otherwise look like somebody else's.
        places = sorted({folder.resolve(): folder for folder in (out, state)}.items())
        folders = Folders(out, state, [stack.enter_context(_locked(folder)) for _, folder in places])
        with writing(state):
            folders.examples.mkdir(exist_ok=True)
        yield folders


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir() if not (path / _LOCK).exists()} - {"lost+found"}
        if names and _LOCK not in names:
            raise UsageError(f"{folder} holds other files, which the job might delete. Name a new folder.")
        lock = (folder / _LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another nightly job is using {folder}. Wait for it, or name other folders.") from error
        yield lock.fileno()
