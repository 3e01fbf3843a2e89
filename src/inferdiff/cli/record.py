"""``inferdiff record``: keep a server's scores, to judge them later or on another machine."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.core.trace import Greedy, Precision
from inferdiff.core.words import plural
from inferdiff.settings.flags import count, path_name, seconds

if TYPE_CHECKING:
    from inferdiff.engines.server.describing import Served

HELP = "write a server's scores to a file, for `inferdiff compare MODEL FILE`"
_LENGTH = 64
"""Tokens of a packaged prompt, and of each output."""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="an OpenAI-compatible server")
    parser.add_argument("--to", metavar="FILE", type=path_name, required=True, help="a new file that ends in .jsonl")
    parser.add_argument("--sequences", metavar="N", type=count, default=32, help="how many to ask for (default: 32)")
    parser.add_argument("--served-model", metavar="NAME", help="which of the server's models to ask for")
    parser.add_argument("--timeout", metavar="S", type=seconds, default=Options.timeout, help="seconds for one request")


def run(parsed: argparse.Namespace) -> int:
    from inferdiff.engines.server.describing import describe
    from inferdiff.models.urls import is_url

    if not is_url(parsed.url):
        raise UsageError("A server's URL starts with http:// or https://.")
    if parsed.to.suffix.lower() != ".jsonl" or parsed.to.exists():
        raise UsageError(f"{parsed.to} {'exists' if parsed.to.exists() else 'does not end in .jsonl'}. Name another.")
    served = describe(f"{parsed.url}#{parsed.served_model}" if parsed.served_model else parsed.url, parsed.timeout)
    lines: list[str] = []
    try:
        lines.extend(json.dumps(each) + "\n" for each in _entries(served, parsed.sequences, parsed.timeout))
        with parsed.to.open("x", encoding="utf-8") as file:
            file.writelines(lines)
    except (Crash, NotRun) as error:
        raise UsageError(f"Nothing was recorded, since request {len(lines) + 1} failed: {error}") from error
    except OSError as error:
        raise UsageError(f"Cannot write {parsed.to}: {error.strerror}.") from error
    print(f"Recorded {plural(len(lines), 'sequence')}. To judge them: inferdiff compare MODEL {parsed.to}")
    return 0


def _entries(served: Served, sequences: int, timeout: float) -> Iterator[dict[str, Any]]:
    from inferdiff.engines.recorded.plugin import DESCRIBED
    from inferdiff.engines.recorded.reading import FORMAT
    from inferdiff.engines.server.engine import ServerEngine
    from inferdiff.engines.server.text import text_of_server
    from inferdiff.inputs.corpus import sequences_for

    engine = ServerEngine(served, timeout, Precision.plain("float32"), None, None)  # no floor is measured here
    length, text = min(_LENGTH, (served.context or 1 << 20) // 2), text_of_server(served, timeout)
    prompts = sequences_for(text, served.vocabulary or (1 << 31 if text.reads_prose else 100), length, 0)
    for _, prompt in zip(range(sequences), prompts, strict=False):
        [reply] = engine.generate([prompt], Greedy(length))
        assert reply.logprobs is not None
        rows = () if reply.top is None else zip(*(each.tolist() for each in reply.top), strict=True)
        yield {
            "format": FORMAT,
            "server": {name: getattr(served, name) for name in DESCRIBED},
            "prompt_token_ids": prompt,
            "token_ids": reply.tokens,
            "logprobs": reply.logprobs.tolist(),
            "top_logprobs": [dict(zip(*row, strict=True)) for row in rows],
        }
