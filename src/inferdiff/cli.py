"""The ``inferdiff`` command. Heavy imports wait until a subcommand needs them, so that ``--help`` is instant."""

from __future__ import annotations

import argparse
import gc
import io
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferdiff import __version__
from inferdiff.commands import report, sweep
from inferdiff.errors import UsageError
from inferdiff.options import DTYPES, INTEGER_DTYPES, WORKERS, Options, add_flags, from_flags
from inferdiff.report.results import FORMAT
from inferdiff.report.terminal import format_finding

_COMMANDS = (sweep, report)
_EXIT_CODES = "Exit code 0: no finding. 1: something diverged or crashed. 2: bad input, or the run gave no verdict."


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not cost the summary
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job reports as Ctrl-C does
    try:
        code: int = parsed.command(parsed)
    except UsageError as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return _refuse("Interrupted.")
    finally:
        signal.signal(signal.SIGTERM, terminate)
    return code


def replay(finding: Mapping[str, Any]) -> int:
    from inferdiff.harness.launch import run_suites

    if finding.get("format", FORMAT) > FORMAT:
        return _refuse(f"This finding has format {finding['format']}; this inferdiff reads up to {FORMAT}. Upgrade it.")
    if missing := {"suite", "check", "model", "engine", "device", "dtype"} - finding.keys():
        return _refuse(f"This finding lacks its {' and '.join(sorted(missing))}.")
    run = finding.get("run", {})
    with tempfile.TemporaryDirectory(prefix="inferdiff-") as scratch:
        options = Options(
            models=[finding["model"]],
            suites=[finding["suite"]],
            checks=[finding["check"]],
            engines=[finding["engine"]],
            device=finding["device"],
            reference=finding.get("reference"),
            python=run.get("python"),
            timeout=run.get("timeout", Options.timeout),
            dtypes=[finding["dtype"]] if finding["dtype"] in DTYPES + INTEGER_DTYPES else (),
            profile=run.get("profile", "quick"),
            seed=run.get("seed", 0),
            goldens=Path(run["goldens"]) if finding["suite"] == "golden" and run.get("goldens") else None,
            out=Path(scratch),
            diagnose=0,
            replay=finding.get("input") or {},
        )
        session = run_suites(options)
    if session.error or session.summary is None:
        return _refuse(session.error or "No check ran.")
    for result in session.summary.results:
        print(format_finding(result))
    return session.summary.exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inferdiff",
        description="Tells whether two ways of running a language model differ by rounding or by a bug.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"inferdiff {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Any, what: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=what, description=what, epilog=_EXIT_CODES, allow_abbrev=False)
        sub.set_defaults(command=run)
        return sub

    check = command("check", _check, "check a model in one or more engines, and write a report")
    check.add_argument("models", nargs=1, metavar="MODEL", help="hub id, model folder, GGUF file or tiny:<model_type>")
    add_flags(check.add_argument)
    compare = command("compare", _check, "check that a converted model is still its original, and write a report")
    compare.add_argument("inferdiff_reference", metavar="REFERENCE", help="the original: hub id or transformers folder")
    compare.add_argument("models", nargs="+", metavar="CANDIDATE", help="a converted or quantized file or folder")
    add_flags(compare.add_argument, without=("quantize", "goldens", "update_goldens"))
    for module in _COMMANDS:
        module.declare(command(module.__name__.rpartition(".")[2], module.run, module.HELP))
    command("doctor", _doctor, "show what can run on this machine, and how to get the rest")
    worker = command("worker", _worker, "set up a pinned build of an engine, and print its interpreter for --python")
    worker.add_argument("name", choices=WORKERS)
    return parser


def _check(parsed: argparse.Namespace) -> int:
    from inferdiff.harness.environment import missing_device
    from inferdiff.harness.launch import progress_bar, run_suites

    gc.freeze()  # the collector would otherwise walk all of torch and transformers again and again
    options = from_flags(parsed)
    device = options.device or ("cpu" if missing_device("cuda") else "cuda")
    with progress_bar() as show:
        session = run_suites(replace(options, models=[*dict.fromkeys(parsed.models)], device=device), show)
    if session.text:
        print(f"\n{session.text}")
    if session.error or session.summary is None:
        return _refuse(session.error or "Stopped before any check had finished.")
    return session.summary.exit_code


def _doctor(parsed: argparse.Namespace) -> int:
    from inferdiff.doctor import examine

    return examine()


def _worker(parsed: argparse.Namespace) -> int:
    from inferdiff.environments import set_up

    print(set_up(parsed.name))
    return 0


def _refuse(message: str) -> int:
    print(f"inferdiff: {message}", file=sys.stderr)
    return 2
