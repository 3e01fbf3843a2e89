"""``inferdiff record``: keep a server's scores, to judge them later or on another machine."""

from __future__ import annotations

import argparse
import contextlib
import json
import os

from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.core.words import plural
from inferdiff.settings.flags import count, path_name, seconds

HELP = "write a server's scores to a file, for `inferdiff compare MODEL FILE`"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="an OpenAI-compatible server")
    parser.add_argument("--to", metavar="FILE", type=path_name, required=True, help="a new file that ends in .jsonl")
    parser.add_argument("--sequences", metavar="N", type=count, default=32, help="how many to ask for (default: 32)")
    parser.add_argument("--served-model", metavar="NAME", help="which of the server's models to ask for")
    parser.add_argument("--timeout", metavar="S", type=seconds, default=Options.timeout, help="seconds for one request")


def run(parsed: argparse.Namespace) -> int:
    from inferdiff.engines.recorded.recording import entries_of
    from inferdiff.engines.server.describing import with_ids
    from inferdiff.models.urls import is_url

    if not is_url(parsed.url):
        raise UsageError("A server's URL starts with http:// or https://.")
    if parsed.to.exists():
        raise UsageError(f"{parsed.to} exists. Name another.")
    if parsed.to.suffix.lower() != ".jsonl":
        raise UsageError(f"{parsed.to} does not end in .jsonl. Name another.")
    served = with_ids(f"{parsed.url}#{parsed.served_model}" if parsed.served_model else parsed.url, parsed.timeout)
    # The file gets its name only once it is whole.
    draft = parsed.to.with_name(f".inferdiff-record-{os.getpid()}")
    written = 0
    try:
        with draft.open("w", encoding="utf-8") as file:
            for entry in entries_of(served, parsed.sequences, parsed.timeout):
                file.write(json.dumps(entry) + "\n")
                written += 1
        if parsed.to.exists():
            raise UsageError(f"{parsed.to} was made while this command ran. Name another.")
        draft.rename(parsed.to)
    except (Finding, NotRun) as error:
        raise UsageError(f"Nothing was recorded, since sequence {written + 1} failed: {error}") from error
    except OSError as error:
        raise UsageError(f"Cannot write {parsed.to}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    print(f"Recorded {plural(written, 'sequence')}. To judge them: inferdiff compare MODEL {parsed.to}")
    return 0
