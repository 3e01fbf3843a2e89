"""``inferdiff record``: keep a server's answers or its scores, to judge them later or on another machine."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.core.words import plural
from inferdiff.settings.flags import FLAG_NAMES, add_flags, count, flag_of, path_name

HELP = "keep a server's answers in a file, for `inferdiff compare MODEL FILE`"

_FOR_BOTH = ("served_model", "timeout")
_WITH_A_MODEL = ("suites", "checks", "prompts", "profile", "seed", "dtypes", "device", "trust_remote_code")
_SEQUENCES = 32


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inferdiff_reference",
        nargs="?",
        metavar="MODEL",
        help="the model that it serves, which needs no weights here; without one, only greedy scores are kept",
    )
    parser.add_argument("url", metavar="URL", help="an OpenAI-compatible server")
    parser.add_argument("--to", metavar="FILE", type=path_name, required=True, help="a new file that ends in .jsonl")
    parser.add_argument("--sequences", metavar="N", type=count, help="how many, without a MODEL (default: 32)")
    add_flags(parser.add_argument, without=[name for name in FLAG_NAMES if name not in (*_FOR_BOTH, *_WITH_A_MODEL)])


def run(parsed: argparse.Namespace) -> int:
    from inferdiff.models.urls import is_url

    if parsed.inferdiff_command is not None:
        raise UsageError("`inferdiff record` takes no launch command. Start the server, and give its URL.")
    if not is_url(parsed.url):
        raise UsageError("A server's URL starts with http:// or https://.")
    if parsed.to.exists():
        raise UsageError(f"{parsed.to} exists. Name another.")
    if parsed.to.suffix.lower() != ".jsonl":
        raise UsageError(f"{parsed.to} does not end in .jsonl. Name another.")
    if parsed.inferdiff_reference is None:
        return _record_scores(parsed)
    if parsed.sequences:
        raise UsageError("With a MODEL, the checks decide what is asked, so leave out --sequences.")
    from inferdiff.cli.recording import record_the_checks

    with _new_file(parsed.to) as file:
        summary = record_the_checks(parsed, file)
    print(summary)
    return 0


def _record_scores(parsed: argparse.Namespace) -> int:
    from inferdiff.engines.recorded.recording import entries_of
    from inferdiff.engines.server.describing import with_ids

    for name in _WITH_A_MODEL:
        if getattr(parsed, f"inferdiff_{name}") is not None:
            raise UsageError(f"--{flag_of(name)} needs the model: inferdiff record MODEL URL --to FILE")
    timeout = parsed.inferdiff_timeout or Options.timeout
    served_model = parsed.inferdiff_served_model
    served = with_ids(f"{parsed.url}#{served_model}" if served_model else parsed.url, timeout)
    written = 0
    try:
        with _new_file(parsed.to) as file:
            for entry in entries_of(served, parsed.sequences or _SEQUENCES, timeout):
                file.write(json.dumps(entry).encode() + b"\n")
                written += 1
    except (Finding, NotRun) as error:
        raise UsageError(f"Nothing was recorded, since sequence {written + 1} failed: {error}") from error
    print(f"Recorded {plural(written, 'sequence')}. To judge them: inferdiff compare MODEL {parsed.to}")
    return 0


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once it is whole."""
    draft = path.with_name(f".inferdiff-record-{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        if path.exists():
            raise UsageError(f"{path} was made while this command ran. Name another.")
        draft.rename(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
