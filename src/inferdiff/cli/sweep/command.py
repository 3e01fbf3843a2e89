"""``inferdiff sweep``: its flags, and the options that every architecture gets."""

from __future__ import annotations

import argparse
from dataclasses import replace

from inferdiff.importing import uncollected
from inferdiff.settings.flags import FLAG_NAMES, add_flags, count, from_flags

HELP = "check a tiny model of every architecture in transformers, and write a report"

_FLAGS = ("checks", "python", "timeout", "device", "seed", "diagnose", "known_issues", "accept", "shard", "out")
_TIMEOUT = 120.0


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="such as llama or t5 (default: all)")
    parser.add_argument("--workers", type=count, metavar="N", help="models at a time (default: one a core, up to 8)")
    add_flags(parser.add_argument, without=[name for name in FLAG_NAMES if name not in _FLAGS])


def run(parsed: argparse.Namespace) -> int:
    from inferdiff.core.processes.child import start_fork_server

    options = from_flags(parsed)
    start_fork_server("inferdiff.cli.sweep.child")  # it imports torch while this process does
    with uncollected():
        from inferdiff.cli.sweep.running import Sweep, model_types
        from inferdiff.environment import default_device
        from inferdiff.plugin import progress

    options = replace(
        options,
        suites=("decoding", "attention"),
        dtypes=("float32",),
        profile="sweep",
        device=options.device or default_device(),
        timeout=parsed.inferdiff_timeout or _TIMEOUT,
    )
    sweep = Sweep(model_types(parsed.types), options, parsed.workers)
    with progress.shown() as show:
        code, text = sweep.run(show)
    print(f"\n{text}")
    return code
