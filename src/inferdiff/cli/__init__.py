"""The ``inferdiff`` command. Heavy imports wait until a subcommand needs them, so that ``--help`` is instant."""

from __future__ import annotations

import argparse
import difflib
import io
import os
import signal
import sys
import textwrap
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferdiff import __version__
from inferdiff.cli import record, report
from inferdiff.cli.examples import EXAMPLES
from inferdiff.cli.nightly import command as nightly
from inferdiff.cli.releases import command as bisect
from inferdiff.cli.sweep import command as sweep
from inferdiff.core.documents import BeyondLimits, require_within_limits
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.results import FORMAT
from inferdiff.importing import explaining_what_is_missing, uncollected
from inferdiff.report.terminal import format_finding
from inferdiff.settings.flags import FLAG_NAMES, add_flags, chosen_by_the_user, count, path_name

_COMMANDS = {"sweep": sweep, "bisect": bisect, "report": report, "nightly": nightly, "record": record}
_EXIT_CODES = "Exit code 0: no finding. 1: something diverged or crashed. 2: bad input, or no verdict."


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    arguments, launch_command = _split_off_the_command(arguments)
    refusal_code = bisect.refusal_code(arguments)
    try:
        parsed = _parser().parse_args(arguments, argparse.Namespace(inferdiff_command=launch_command))
    except SystemExit as stop:
        if stop.code:
            _withdraw_the_last_verdict(arguments)
        raise SystemExit(stop.code and refusal_code) from None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not cost the summary
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job reports as Ctrl-C does
    try:
        with explaining_what_is_missing():
            code: int = parsed.command(parsed)
    except UsageError as error:
        return _refuse(str(error), refusal_code)
    except KeyboardInterrupt:
        return _refuse("Interrupted.", refusal_code)
    except Exception:  # left alone, Python would exit with 1, which says that a check found something
        traceback.print_exc()
        return _refuse("No verdict: inferdiff itself has failed.", refusal_code)
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    return code


def _split_off_the_command(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str] | None]:
    """inferdiff's own arguments, and the launch command after ``--``. argparse would print its keys in an error."""
    if "--" not in arguments or arguments[0] not in ("check", "compare", "nightly", "record"):
        return arguments, None
    at = arguments.index("--")
    return arguments[:at], arguments[at + 1 :]


def _withdraw_the_last_verdict(arguments: Sequence[str]) -> None:
    """Keep the last report from passing for that of a refused command line, whose first word may be mistyped."""
    from inferdiff.runner.start import after_a_refused_command

    meant = difflib.get_close_matches(arguments[0], EXAMPLES, n=1) if arguments else []
    if meant == ["nightly"]:
        nightly.withdraw(arguments)
    elif meant in (["check"], ["compare"], ["sweep"]):
        after_a_refused_command(arguments)


def replay(finding: Mapping[str, Any], command: Sequence[str] = ()) -> int:
    from inferdiff.cli.releases.findings import replayed

    try:
        require_within_limits(dict(finding))
    except BeyondLimits as error:
        return _refuse(f"This finding {error}.")
    if type(finding.get("format", FORMAT)) is not int:
        return _refuse("This finding has no format version.")
    if finding.get("format", FORMAT) > FORMAT:
        return _refuse(f"This finding has format {finding['format']}; this inferdiff reads up to {FORMAT}. Upgrade it.")
    if missing := {"suite", "check", "model", "engine", "device", "dtype"} - finding.keys():
        return _refuse(f"This finding lacks its {' and '.join(sorted(missing))}.")
    try:
        summary = replayed(finding, command)
    except UsageError as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return _refuse("Interrupted.")
    if summary is None:
        print("This command has no lossy flag, so it has no such loss.")
        return 0
    for result in summary.results:
        print(format_finding(result))
    return summary.exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inferdiff",
        description="Tells whether two ways of running a language model differ by rounding or by a bug.",
        epilog=_epilog([lines[0] for lines in EXAMPLES.values()], _EXIT_CODES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"inferdiff {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Any, what: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=what, description=what, allow_abbrev=False)
        subparser.epilog = _EXIT_CODES
        subparser.formatter_class = argparse.RawDescriptionHelpFormatter
        subparser.set_defaults(command=run)
        return subparser

    check = command("check", _check, "check a model in one or more engines, and write a report")
    check.usage = "inferdiff check MODEL [options]\n       inferdiff check [MODEL] [options] -- COMMAND..."
    check.add_argument("models", nargs="?", metavar="MODEL", help="hub id, folder, GGUF file, URL or tiny:<model_type>")
    add_flags(check.add_argument)
    compare = command("compare", _check, "check that a converted model is still its original, and write a report")
    compare.add_argument("inferdiff_reference", metavar="REFERENCE", help="the original: hub id or transformers folder")
    compare.add_argument("models", nargs="+", metavar="CANDIDATE", help="a converted model, a URL, or recorded scores")
    add_flags(compare.add_argument, without=("quantize", "goldens", "update_goldens"))
    for subparser in (check, compare):
        subparser.add_argument(
            "--workers", type=count, default=1, metavar="N", help="processes, each with a GPU (default: 1)"
        )
    for name, module in _COMMANDS.items():
        module.declare(command(name, _sweep if module is sweep else module.run, module.HELP))
    doctor = command("doctor", _doctor, "show what can run on this machine, and how to get the rest")
    add_flags(doctor.add_argument, without=[name for name in FLAG_NAMES if name != "device"])
    doctor.add_argument("--json", metavar="FILE", type=path_name, help="only write the releases and hardware to FILE")
    worker = command("worker", _worker, "set up a pinned build of an engine, and print its interpreter for --python")
    worker.add_argument("name", metavar="NAME", help="such as llamacpp, llamacpp-cuda or gptqmodel")
    for name, subparser in commands.choices.items():
        subparser.epilog = _epilog(EXAMPLES[name], subparser.epilog or "")
    return parser


def _epilog(examples: Sequence[str], exit_codes: str) -> str:
    commands = [f"  inferdiff {example}" for example in examples]
    return "\n".join(["examples:", *commands, "", textwrap.fill(exit_codes, 79)])


def _check(parsed: argparse.Namespace) -> int:
    from inferdiff.runner.start import options_at_start, with_the_base

    options = replace(options_at_start(parsed), started=time.time())
    # torch then holds weights in huge pages, which is a fifth faster on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with uncollected():
        from inferdiff.engines.registry import LAUNCHES, REPLAYS
        from inferdiff.environment import default_device
        from inferdiff.plugin import progress
        from inferdiff.plugin.launch import run_on_workers, run_suites
        from inferdiff.runner import libraries

        options = LAUNCHES.completed(_with_the_models(options, parsed))
        options = REPLAYS.completed(options, chosen_by_the_user(parsed, options))
        loads_a_model = libraries.loads_a_model(options)
        if loads_a_model:
            libraries.import_model_libraries()
    if not options.device:  # a server that is started may well fill the GPU
        options = replace(options, device=default_device() if loads_a_model and not options.command else "cpu")
    options = with_the_base(options)
    with progress.shown() as show:
        run = run_on_workers(options, parsed.workers, show) if parsed.workers > 1 else run_suites(options, show)
    if run.text:
        print(f"\n{run.text}")
    if run.error or not (run.summary or run.plan.empty_shard):
        return _refuse(run.error or "Stopped before any check had finished.")
    return run.summary.exit_code if run.summary else 0


def _with_the_models(options: Options, parsed: argparse.Namespace) -> Options:
    """The options with the models of the arguments. A launch command can name its model itself."""
    if parsed.inferdiff_command is not None:
        if not parsed.inferdiff_command:
            raise UsageError("Type the server's command after --, as in: inferdiff check -- llama-server -m FILE")
        if parsed.workers > 1:
            raise UsageError("A launch command starts one server, so leave out --workers.")
    elif parsed.models is None:
        raise UsageError("Name a MODEL or a URL, or type a server's command after --. See inferdiff check --help.")
    if parsed.models is None:
        return options
    models = [parsed.models] if isinstance(parsed.models, str) else parsed.models
    return replace(options, models=[*dict.fromkeys(models)])


def _sweep(parsed: argparse.Namespace) -> int:
    from inferdiff.runner.start import options_at_start

    options_at_start(parsed)
    return sweep.run(parsed)


def _doctor(parsed: argparse.Namespace) -> int:
    from inferdiff.cli.doctor import examine

    return examine(parsed.inferdiff_device, parsed.json)


def _worker(parsed: argparse.Namespace) -> int:
    from inferdiff.engines.registry import RECIPES
    from inferdiff.worker.environments import set_up

    if parsed.name not in RECIPES:
        raise UsageError(f"There is no worker {parsed.name!r}. The workers are {', '.join(sorted(RECIPES))}.")
    print(set_up(parsed.name, RECIPES[parsed.name]))
    return 0


def _refuse(message: str, code: int = 2) -> int:
    print(f"inferdiff: {message}", file=sys.stderr)
    return code
