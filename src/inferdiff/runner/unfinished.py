"""The file in which a run with a streamed reference keeps a server's answers, until it has finished.

The next run goes on from them only if they are what the server would answer again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import shlex
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import msgspec

from inferdiff import __version__
from inferdiff.checks.subject import Subject
from inferdiff.core import tape_files
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.secrets import without_secrets
from inferdiff.core.tape import Answer, Key, Tape
from inferdiff.core.tape_files import AnswersByCheck
from inferdiff.core.target import Target
from inferdiff.core.words import plural, printable
from inferdiff.engines.mixins import Serves
from inferdiff.runner import preflight

_PREFIX = ".inferdiff-answers-"
_KIND = "unfinished run"
_START = "the server's start"


class _Header(msgspec.Struct):
    started: datetime
    digests: dict[str, str | None]
    """Of all that the answers depend on, each under the words for it."""


class UnfinishedRun:
    """The answers of one subject's server. Each is written as it comes, so that even SIGKILL loses none."""

    def __init__(self, subject: Subject, server: Serves) -> None:
        self._subject = subject
        self._server = server
        self.path = _path_of(subject.options.out, subject.target)
        self._header = _Header(tape_files.now(), _digests(subject.options, server))
        self._kept: AnswersByCheck = {}
        self._is_writable = True
        self._open()

    def tape_of(self, check: str) -> Tape:
        origin = f"kept from a run that began at {tape_files.time_in_words(self._header.started)} and was stopped"
        return Tape(self._kept.pop(check, None), origin, functools.partial(self._add, check))

    def say_how_to_go_on(self) -> None:
        if not self._is_writable:
            return
        if self._header.digests[_START] is None:
            _show("The server's answers are kept. Unless it is restarted, go on with the same command and --resume.")
        else:
            _show("The server's answers are kept, and the same command goes on from them.")

    def _open(self) -> None:
        if self.path.is_file():
            try:
                self._go_on()
                return
            except (UsageError, OSError) as reason:
                _show(f"The server is asked again for what a stopped run has kept: {str(reason).rstrip('.')}.")
        remove(self._subject.options.out, self._subject.target)
        self._append(tape_files.header_line(_KIND, self._header))

    def _go_on(self) -> None:
        """Take the file's answers. Raises ``UsageError`` if they are damaged, or may not be the server's any more."""
        *lines, unfinished_line = self.path.read_bytes().split(b"\n")
        header = tape_files.header_of(self.path, lines[0] if lines else b"", _Header)
        self._require_the_same(header.digests)
        kept = tape_files.answers_of(self.path, lines[1:])
        with self.path.open("r+b") as file:
            file.truncate(self.path.stat().st_size - len(unfinished_line))
        self._header = header
        self._kept = kept
        _show(
            f"Going on from {plural(len(lines) - 1, 'answer')} of the server, which a stopped run has kept since "
            f"{tape_files.time_in_words(header.started)}. To ask again, delete {self.path}"
        )

    def _require_the_same(self, earlier: dict[str, str | None]) -> None:
        for what, digest in self._header.digests.items():
            if earlier.get(what) != digest:
                raise UsageError(f"{what} differs" if what != _START else self._server.after_another_start)
        if self._header.digests[_START] is None and not self._subject.options.resume:
            raise UsageError("this server does not show whether it has been restarted, and --resume was not given")

    def _add(self, check: str, key: Key, answer: Answer) -> None:
        if not self._server.spells_the_key(answer.result, self._subject.text):
            self._append(tape_files.answer_line(check, key, answer))

    def _append(self, line: bytes) -> None:
        """A full disk costs only the chance to go on later."""
        if not self._is_writable:
            return
        try:
            with self.path.open("ab") as file:
                file.write(line)
        except OSError as error:
            self._is_writable = False
            _show(f"The server's answers are not kept for a later run: cannot write {self.path}: {error.strerror}.")


def remove(folder: Path, target: Target) -> None:
    with contextlib.suppress(OSError):
        _path_of(folder, target).unlink()


def _path_of(folder: Path, target: Target) -> Path:
    return folder / f"{_PREFIX}{_digest(target)[:12]}.jsonl"


def _digests(options: Options, server: Serves) -> dict[str, str | None]:
    """A run that was killed for its memory may go on with less, so ``--memory`` is not among them."""
    deciding = replace(
        options,
        memory=None,
        started=None,
        resume=False,
        out=Options.out,
        against_because=None,
        command=(),
        server_args=None,
    )
    words = [*options.command, *shlex.split(options.server_args or "")]
    start = server.start_mark()
    return {
        "the release of inferdiff": __version__,
        "the command": _digest(without_secrets(words)),
        "an option": _digest(deciding),
        "an input file": _digest(preflight.input_digests(options)),
        "what the server says of itself": _digest(server.account()),
        _START: None if start is None else _digest(start),
    }


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _show(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
