"""The output folder of one run."""

from __future__ import annotations

import contextlib
import os
import re
import sys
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
_REPRO = "repro"
_LOCK = ".inferdiff.lock"
_OURS = {
    REPORT_NAME: (re.escape(REPORT_MARK), "an inferdiff report"),
    FILE_NAME: (r'\A(\s*\{\s*"format":\s*\d+,\s*"suite":|\Z)', "a file of inferdiff's results"),
    EMPTY_NAME: (r"\A(Shard \d|\Z)", "inferdiff's note of an empty shard"),
}
"""The files that a run writes: what shows near the start of each that it is one, and what it is called."""
_EXPORT = r'\A(<\?xml[^>]*>\s*<testsuites name="inferdiff"|## inferdiff: |"suite","check","model","reference",)'

Reproduce = Callable[[Result, Path], repro.Reproducer]
"""Gives what to write for a finding, whose script is to be this file."""


def _replay(result: Result, script: Path) -> repro.Reproducer:
    return repro.replaying(result, stem=script.stem)


class OutputFolder:
    """Takes results as they come. Whatever is left of the run before moves to ``earlier/`` when the first arrives."""

    def __init__(self, path: Path, reproduce: Reproduce = _replay) -> None:
        self.path = path
        self._reproduce = reproduce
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
                write_reproducer(result, self.path, self._reproduce)
            with (self.path / FILE_NAME).open("a", encoding="utf-8") as file:
                file.write(result.to_line())
        self.results.append(result)

    def leave_empty(self, why: str) -> None:
        """Note that this shard has no check. An earlier run's results must not pass for its own."""
        with writing(self.path):
            _put_away(self.path)
            (self.path / EMPTY_NAME).write_text(f"{why}\n", encoding="utf-8")

    def close(self) -> None:
        self._lock.release()


def write_reproducer(result: Result, path: Path, reproduce: Reproduce) -> None:
    """Write a finding's script, data files and bug report into the output folder, and name them in the result."""
    script = _unused(path / _REPRO, repro.script_name(result), ".py")
    written = reproduce(result, script)
    texts = {script.name: written.script, **written.data_files}
    result.repro = f"{_REPRO}/{script.name}"
    result.bug_report = None
    if written.bug_report is not None:
        texts[f"{script.stem}.md"] = written.bug_report
        result.bug_report = f"{_REPRO}/{script.stem}.md"
    for name, text in texts.items():
        script.with_name(name).write_text(text, encoding="utf-8", errors="backslashreplace")
    result.details = result.details | {repro.PYTHON: written.python or sys.executable, repro.FILES: written.files}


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
    """Whether the file is JUnit, Markdown or CSV that inferdiff wrote."""
    return _starts_like(file, _EXPORT)


def _put_away(path: Path) -> str | None:
    """Move what inferdiff wrote to ``earlier/``, and say so.

    The results go last: after a kill, the next run finds the rest by them.
    """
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
        for folder in (path / _REPRO / repro.MODELS, path / _REPRO):
            with contextlib.suppress(OSError):  # it holds files of the user's
                folder.rmdir()
    with_exports = f", with {', '.join(exports)}" if exports else ""
    return f"The run before has moved to {archive}{with_exports}."


def _scripts(path: Path) -> list[str]:
    """Those files and tiny models in ``repro/`` that the folder's results name."""
    if not (path / _REPRO).is_dir():
        return []
    named: set[str | None] = set()
    with contextlib.suppress(UsageError):
        for result in read_results(path)[0]:
            named |= {result.repro, result.bug_report}
            named |= {f"{_REPRO}/{name}" for name in repro.files_of(result)}
    present = [*path.glob(f"{_REPRO}/*.*"), *path.glob(f"{_REPRO}/{repro.MODELS}/*")]
    names = [file.relative_to(path).as_posix() for file in present]
    return [name for name in names if name in named]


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


def _unused(folder: Path, stem: str, suffix: str = "") -> Path:
    """A path in the folder whose stem no file has, with any suffix. A number is added to ``stem`` if need be."""
    folder.mkdir(exist_ok=True)
    taken = {name.partition(".")[0] for name in os.listdir(folder)}  # noqa: PTH208 (only the names)
    free = stem
    count = 1
    while free in taken:
        count += 1
        free = f"{stem}-{count}"
    return folder / f"{free}{suffix}"
