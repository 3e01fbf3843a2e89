"""Install the bundle, run inferdiff's checks and measurements within a time limit, and leave one archive of them."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acceptance import Refusal, manifest
from acceptance.archive import write_archive
from acceptance.clock import Clock
from acceptance.parts import ENVIRONMENT, PARTS, PROJECT, doctor_job, plan

if TYPE_CHECKING:
    from acceptance.outcomes import Outcome

_VERDICTS = {
    0: "Accepted: every part finished green.",
    1: "Not accepted: there is a finding, or a planted fault was missed.",
    2: "No verdict: not every part finished green.",
}


def main(arguments: Sequence[str]) -> int:
    given = _parser().parse_args(arguments)
    try:
        if given.install_to:
            return _only_install(given.install_to.absolute(), pinned=given.pinned_transformers)
        clock = Clock(given.minutes * 60)
        clock.catch_signals()
        _require_writable(given.out)
        with tempfile.TemporaryDirectory(prefix="inferdiff-", ignore_cleanup_errors=True) as scratch:
            return _accept(given, clock, Path(scratch))
    except (Refusal, OSError) as error:
        print(f"accept: {error}", file=sys.stderr)
        return 2


def _accept(given: argparse.Namespace, clock: Clock, scratch: Path) -> int:
    started = datetime.now(UTC)
    bundle = manifest.read_manifest(PROJECT.parent)
    commit, dirty = (bundle.commit, bundle.dirty) if bundle else manifest.state_of(PROJECT)
    wheels = _install(scratch / "site", pinned=given.pinned_transformers)
    sys.path[1:1] = [str(PROJECT / "src"), str(scratch / "site")]
    try:
        from acceptance.outcomes import exit_code
        from inferdiff.runner.machine import cores
    except ImportError as error:
        raise _lacks_a_package(error) from error
    work = scratch / f"acceptance-{started:%Y%m%dT%H%M%SZ}"
    work.mkdir()
    outcomes = _run_parts(given, clock, cores(), work, _variables(scratch))
    summary = {
        "exit_code": exit_code(outcomes),
        "commit": commit,
        "dirty": dirty,
        "started": started.isoformat(timespec="seconds"),
        "seconds": round(clock.elapsed, 1),
        "minutes": given.minutes,
        "device": given.device,
        "cores": cores(),
        "workers": given.workers,
        "installed": [wheel.name for wheel in wheels],
        "environment": _environment(work / ENVIRONMENT),
        "parts": [vars(outcome) for outcome in outcomes],
    }
    text = _summary_text(summary, outcomes)
    _print(f"\n{text}")
    _print(f"Archive: {write_archive(work, summary, text, given.out)}")
    return exit_code(outcomes)


def _run_parts(
    given: argparse.Namespace, clock: Clock, cores: int, work: Path, variables: Mapping[str, str]
) -> list[Outcome]:
    """The doctor runs first and alone, so that a missing device or a broken package is reported once."""
    from acceptance.outcomes import outcome_of
    from acceptance.running import JobRun, Scheduler

    def print_change(run: JobRun) -> None:
        if run.exit is None:
            change = "starts"
        elif run.stopped:
            change = "is stopped"
        else:
            change = str(run.exit)
        _print(f"[{clock.elapsed:4.0f} s] {run.job.folder.relative_to(work)} {change}.")

    scheduler = Scheduler(clock, cores, PROJECT, variables, print_change)
    [doctor] = scheduler.run([doctor_job(given.device, work)])
    jobs = plan(given.part or PARTS, given.device, given.workers, cores, work)
    if doctor.exit and doctor.exit.code and not doctor.stopped:
        runs = [JobRun(job) for job in jobs]
        why_stopped = doctor.last_line
    else:
        runs = scheduler.run(jobs)
        why_stopped = f"The run was stopped by {clock.stopped_by}."
    return [
        outcome_of(part, [run for run in runs if run.job.part == part], why_stopped, work)
        for part in dict.fromkeys(job.part for job in jobs)
    ]


def _summary_text(summary: dict[str, Any], outcomes: Sequence[Outcome]) -> str:
    commit = f"Commit {summary['commit'][:12]}"
    if summary["dirty"]:
        commit += " with uncommitted changes"
    lines = [f"{commit}, on {summary['device']} with {summary['cores']} cores, in {summary['seconds']:.0f} s."]
    if environment := summary["environment"]:
        shown = [name for name in ("python", "torch", "transformers", "gpu") if name in environment]
        lines.append(", ".join(f"{name} {environment[name]}" for name in shown))
    return "\n".join([*lines, "", *(outcome.as_text() for outcome in outcomes), "", _VERDICTS[summary["exit_code"]]])


def _lacks_a_package(error: ImportError) -> Refusal:
    return Refusal(f"{sys.executable} lacks {error.name}. Name the interpreter that has torch in PYTHON.")


def _install(target: Path, *, pinned: bool) -> list[Path]:
    """Install and return the wheels that the host lacks. A checkout has none, and uses what its interpreter has."""
    if (bundle := manifest.read_manifest(PROJECT.parent)) is None:
        if pinned:
            raise Refusal("Only a bundle carries the pinned transformers. scripts/bundle makes one.")
        return []
    try:
        from acceptance.installing import choose, install
    except ImportError as error:
        raise _lacks_a_package(error) from error
    wanted = [manifest.REQUIREMENT]
    if pinned:
        wanted.insert(0, f"transformers=={bundle.transformers}")
    wheels = choose(PROJECT.parent / manifest.WHEELS, wanted)
    releases = [" ".join(wheel.name.split("-")[:2]) for wheel in wheels]
    _print(f"Installing, apart from the host's packages: {', '.join(releases)}")
    install(wheels, target)
    return wheels


def _only_install(target: Path, *, pinned: bool) -> int:
    if manifest.read_manifest(PROJECT.parent) is None:
        raise Refusal("Only a bundle has wheels to install. scripts/bundle makes one.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Refusal(f"{target} is in use. --install-to needs a new or empty folder.")
    with contextlib.redirect_stdout(sys.stderr):
        _install(target, pinned=pinned)
    print(f"export PYTHONPATH={shlex.quote(_python_path(target))}")
    return 0


def _python_path(site: Path) -> str:
    """PYTHONPATH with the sources first, as in a checkout. The project's wheel only registers the pytest plugin."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join(map(str, (PROJECT / "src", site, *(Path(path).absolute() for path in inherited))))


def _variables(scratch: Path) -> dict[str, str]:
    """The jobs' environment. Caches and temporary files go into ``scratch``, unless the user has named a place."""
    (scratch / "t").mkdir()  # a short name, since the path of a socket in it may have only 107 bytes
    caches = ("XDG_CACHE_HOME", "MPLCONFIGDIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "HYPOTHESIS_STORAGE_DIRECTORY")
    usual = {name: str(scratch / name.lower()) for name in caches} | {"HF_HUB_OFFLINE": "1"}
    return usual | dict(os.environ) | {"PYTHONPATH": _python_path(scratch / "site"), "TMPDIR": str(scratch / "t")}


def _environment(described: Path) -> dict[str, Any]:
    """The doctor's description of the host, without its packages. Empty if the run was stopped before that."""
    try:
        return {name: value for name, value in json.loads(described.read_bytes()).items() if name != "packages"}
    except (OSError, ValueError):
        return {}


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file, and --out names a folder" if folder.is_file() else error.strerror
        raise Refusal(f"Cannot write the archive into {folder}: {cause}.") from error


def _print(text: str) -> None:
    """A terminal that is gone, or that knows only ASCII, must not cost the archive."""
    with contextlib.suppress(OSError):
        print(text.encode("ascii", "backslashreplace").decode(), flush=True)


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a time: use a number of minutes above 0")


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device: use cpu, cuda or cuda:N")
    return text


def _workers(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count: use a whole number, 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="accept",
        description=__doc__,
        epilog="Exit code 0: every part finished green. 1: a finding, or a missed fault. 2: anything else.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--minutes", type=_minutes, default=8.0, metavar="M", help="the limit for the whole command (default: 8)")
    add("--device", type=_device, default="cuda", help="cpu, cuda or cuda:N (default: cuda)")
    add("--workers", type=_workers, metavar="N", help="processes of pytest, of the faults and of the sweep")
    add("--part", action="append", choices=PARTS, help="run only this part; repeatable")
    add("--out", type=Path, default=Path("reports"), metavar="DIR", help="where the archive goes (default: reports)")
    add("--pinned-transformers", action="store_true", help="take the bundle's transformers, and not the host's")
    add("--install-to", type=Path, metavar="DIR", help="only install, and print the PYTHONPATH for your own commands")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
