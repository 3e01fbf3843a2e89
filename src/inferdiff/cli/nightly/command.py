"""``inferdiff nightly``: its flags, and those that it passes on to pytest."""

from __future__ import annotations

import argparse
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.settings.flags import add_flags, count, from_flags

HELP = "check every engine under a fresh seed, and compare the results with the nights before"

_EXIT_CODES = "Exit code 0: green. 1: a finding that is not accepted. 2: a lost check, no GPU, or another gap."
_LEFT_OUT = ("quantize", "budget", "served_model", "update_goldens", "shard", "minutes", "resume")
"""These flags would not suit every part."""
_OUT = Path("reports/nightly")
_BY_PART = ("device", "seed", "out", "engines", "dtypes", "checks", "python")
"""The job sets these flags for each part itself."""
_HELP = {
    "--device": "cpu, cuda or cuda:N (default: cuda)",
    "--seed": "repeat the night that had this seed (default: a fresh one)",
    "--out": "where tonight's report goes (default: reports/nightly)",
    "--profile": "how hard to search (default: nightly)",
    "--engine": "run only this engine's part; repeatable",
}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXIT_CODES
    add = parser.add_argument

    def add_with_own_help(flag: str, **settings: Any) -> None:
        settings["help"] = _HELP.get(flag, settings["help"])
        add(flag, **settings)

    add("--model", dest="inferdiff_models", action="append", metavar="MODEL", help="check only this one; repeatable")
    add("--reference", dest="inferdiff_reference", metavar="MODEL", help="the original that they were converted from")
    add_flags(add_with_own_help, without=_LEFT_OUT)
    add("-n", type=count, metavar="N", help="processes of pytest-xdist")
    add("--state", type=Path, metavar="DIR", help="what is kept between nights (default: state, within --out)")
    let_go = "stop expecting the lost checks whose line has all these words, or all; repeatable"
    add("--let-go", action="append", default=[], metavar="WORDS", help=let_go)
    parser.set_defaults(inferdiff_device="cuda", inferdiff_profile="nightly", inferdiff_out=_OUT)
    parser.set_defaults(inferdiff_seed=secrets.randbelow(10**9))


def run(parsed: argparse.Namespace) -> int:
    from inferdiff.cli.nightly import job
    from inferdiff.cli.nightly.folders import withdraw_report

    try:
        if parsed.inferdiff_command is not None:
            raise UsageError(
                "The nightly job starts its own servers, and takes no launch command. For yours, schedule: "
                "inferdiff check --profile nightly -- COMMAND"
            )
        options = from_flags(parsed)
        return job.run(options, _passed_on(parsed, options), parsed.state, parsed.let_go)
    except UsageError as error:
        withdraw_report(parsed.inferdiff_out, parsed.state)
        return job.refuse(error)


def withdraw(arguments: Sequence[str]) -> None:
    """Put the last report away, after a command line that could not be parsed."""
    from inferdiff.cli.nightly.folders import withdraw_report
    from inferdiff.runner.start import path_given

    withdraw_report(path_given(arguments, "--out") or _OUT, path_given(arguments, "--state"))


def _passed_on(parsed: argparse.Namespace, options: Options) -> list[str]:
    """The flags that every part gets. Pytest reads the settings itself, whose minutes must not cut a night short."""
    arguments = ["--inferdiff-minutes=none"]
    if parsed.n:
        arguments.append(f"--numprocesses={parsed.n}")
    if options.reference:
        arguments.append(f"--inferdiff-reference={options.reference}")

    def add(flag: str, dest: str, **settings: Any) -> None:
        value = getattr(parsed, dest)
        if value is None:
            return
        if value is True:
            arguments.append(flag)
        elif "nargs" in settings:
            arguments.extend([flag, *(str(path.absolute()) for path in value)])
        else:
            for given in value if isinstance(value, list) else [value]:
                arguments.append(f"{flag}={given:f}" if isinstance(given, float) else f"{flag}={given}")

    add_flags(add, prefix="inferdiff-", without=(*_LEFT_OUT, *_BY_PART))
    return arguments
