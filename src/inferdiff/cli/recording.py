"""``inferdiff record MODEL URL``: send all that the checks of a server could need, and judge nothing."""

from __future__ import annotations

import argparse
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO, cast

from inferdiff import __version__
from inferdiff.checks.subject import Subject
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.results import INTERNAL_ERROR, SENT, Result
from inferdiff.core.scratch import Scratch
from inferdiff.core.traffic import Traffic
from inferdiff.core.words import plural, printable, size_in_words
from inferdiff.engines.recorded import recordings
from inferdiff.engines.server.plugin import Server, is_a_baseline
from inferdiff.environment import default_device
from inferdiff.models.gguf.headers import with_blank_weights
from inferdiff.models.kinds import Name
from inferdiff.plugin.launch import launch
from inferdiff.plugin.recording import RecordedTapes, RecordingSession
from inferdiff.runner import libraries
from inferdiff.settings.flags import from_flags

_LOG_SECONDS = 15.0


def record_the_checks(parsed: argparse.Namespace, file: BinaryIO) -> str:
    """Write the recording into the open file, and return what to tell the user."""
    options = _options_of(parsed)
    headers = []

    def note_the_header(subject: Subject) -> None:
        served = cast(Server, subject.plugin).served
        why = subject.recorder.adviser().why_seeds_are_ignored()
        header = recordings.new_header(subject.options, subject.candidate, served, subject.effort, why)
        header.model = parsed.inferdiff_reference
        header.release = __version__
        headers.append(header)

    tapes = RecordedTapes(note_the_header)
    with Scratch() as scratch:
        name = Name(parsed.inferdiff_reference)
        if name.is_a_gguf_file and (padded := with_blank_weights(name.path, scratch)):
            options = replace(options, reference=str(padded))
        run = launch(RecordingSession(options, tapes, _Progress()))
    if run.error:
        raise UsageError(f"Nothing was recorded. {run.error}")
    if not tapes.results or len(tapes.results) < len(run.plan.checks):
        raise KeyboardInterrupt  # pytest has caught it
    _require_answers(tapes)
    drawn = {check: tape.cases for check, tape in tapes.by_check.items()}
    size = file.write(recordings.content_of(headers[0], drawn, tapes.lines))
    return _summary(parsed, options, tapes, size)


def _options_of(parsed: argparse.Namespace) -> Options:
    model = parsed.inferdiff_reference
    if is_a_baseline(model):
        raise UsageError("Name the model first, and then its server: inferdiff record MODEL URL --to FILE")
    options = from_flags(parsed)
    if options.names("soak"):
        raise UsageError("The soak suite keeps asking a running server, so it cannot be recorded.")
    libraries.import_model_libraries()
    return replace(options, models=[parsed.url], device=options.device or default_device(), diagnose=0, records=True)


def _require_answers(tapes: RecordedTapes) -> None:
    for result in tapes.results:
        if result.kind == INTERNAL_ERROR:
            print(result.details["traceback"], file=sys.stderr)
            raise UsageError(f"Nothing was recorded, since {result.name} met {result.reason}.")
    if tapes.withheld and not tapes.lines:
        raise UsageError("Nothing was recorded, since the tokens of all answers spell the API key.")
    if not tapes.lines:
        [(commonest, _)] = Counter(result.reason for result in tapes.results).most_common(1)
        raise UsageError(f"Nothing was recorded: {commonest.rstrip('.')}.")


def _summary(parsed: argparse.Namespace, options: Options, tapes: RecordedTapes, size: int) -> str:
    sent = sum((Traffic(**result.details[SENT]) for result in tapes.results if SENT in result.details), Traffic())
    command = ["inferdiff", "compare", parsed.inferdiff_reference, str(parsed.to)]
    if options.prompts:
        command += ["--prompts", str(options.prompts)]
    lines = [
        options.settings_note,
        f"Recorded {sent} for {plural(len(tapes.by_check), 'check')}, in {size_in_words(size)}.",
        tapes.withheld and f"It lacks {plural(tapes.withheld, 'answer')} whose tokens spell the API key.",
        f"Nothing is judged yet. Where the weights are, run: {shlex.join(command)}",
    ]
    return "\n".join(printable(line) for line in lines if line)


class _Progress:
    """A line now and then."""

    def __init__(self) -> None:
        self._logged = time.monotonic()

    def starts(self, what: str, done: int, total: int, seconds_left: Callable[[], float | None]) -> None:
        if time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            print(printable(f"{done:,} of {total:,} checks are recorded. Now: {what}"), file=sys.stderr, flush=True)

    def ends(self, result: Result) -> None:
        """No result of a recording is a verdict."""
