"""Run inferdiff's acceptance on this host within a time limit, and leave one archive of what it found."""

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
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from acceptance import Refusal, manifest
from acceptance.archive import write_archive
from acceptance.outcomes import exit_code, last_line, outcome_of
from acceptance.parts import PARTS, SCRIPTS, Job, plan
from acceptance.running import Clock, Ending, Runner
from acceptance.terminal import format_summary

PROJECT = SCRIPTS.parent


def main(arguments: Sequence[str]) -> int:
    given = _parser().parse_args(arguments)
    try:
        if given.install_to:
            return _only_install(given.install_to.absolute(), pinned=given.pinned_transformers)
        clock = Clock(given.minutes * 60)
        clock.listen()
        _require_writable(given.out)
        with tempfile.TemporaryDirectory(prefix="inferdiff-", ignore_cleanup_errors=True) as scratch:
            return _accept(given, clock, Path(scratch))
    except (Refusal, OSError) as error:
        print(f"accept: {error}", file=sys.stderr)
        return 2


def _accept(given: argparse.Namespace, clock: Clock, scratch: Path) -> int:
    started, cores = datetime.now(UTC), _cores()
    bundle = manifest.read_manifest(PROJECT.parent)
    commit, dirty = (bundle.commit, bundle.dirty) if bundle else manifest.state_of(PROJECT)
    wheels = _install(scratch / "site", pinned=given.pinned_transformers)
    sys.path.insert(1, str(scratch / "site"))
    work = scratch / f"acceptance-{started:%Y%m%dT%H%M%SZ}"
    work.mkdir()

    def tell(ending: Ending) -> None:
        what = "starts" if ending.code is None else "is stopped" if ending.stopped else f"exits {ending.code}"
        _say(f"[{clock.now:4.0f} s] {ending.job.folder.relative_to(work)} {what}.")

    runner = Runner(clock, cores, PROJECT, _variables(scratch), tell)
    described = work / "environment.json"
    [host] = runner.run([Job("host", work / "host", [str(SCRIPTS / "describe_host.py"), given.device, str(described)])])
    jobs = plan(given.part or PARTS, given.device, given.workers, cores, work)
    endings = runner.run(jobs) if host.code == 0 else list(map(Ending, jobs))
    stop = last_line(host.job.log) if host.code and not host.stopped else f"The run was stopped by {clock.stop}."
    outcomes = [
        outcome_of(part, [each for each in endings if each.job.part == part], stop, work)
        for part in dict.fromkeys(job.part for job in jobs)
    ]
    summary = {
        "exit_code": exit_code(outcomes),
        "commit": commit,
        "dirty": dirty,
        "started": started.isoformat(timespec="seconds"),
        "seconds": round(clock.now, 1),
        "minutes": given.minutes,
        "device": given.device,
        "cores": cores,
        "workers": given.workers,
        "installed": [wheel.name for wheel in wheels],
        "environment": _environment(described),
        "parts": [each.stored() for each in outcomes],
    }
    text = format_summary(summary, outcomes)
    _say(f"\n{text}")
    _say(f"Archive: {write_archive(work, summary, text, given.out)}")
    return exit_code(outcomes)


def _install(target: Path, *, pinned: bool) -> list[Path]:
    """Returns the wheels. A checkout has none, and runs with what its interpreter has."""
    if (bundle := manifest.read_manifest(PROJECT.parent)) is None:
        if pinned:
            raise Refusal("Only a bundle carries the pinned transformers. scripts/bundle makes one.")
        return []
    try:
        from acceptance.installing import choose, install
    except ImportError as error:
        raise Refusal(f"{sys.executable} lacks {error.name}. Name the interpreter that has torch in PYTHON.") from error
    wanted = [f"transformers=={bundle.transformers}"] * pinned + [manifest.REQUIREMENT]
    wheels = choose(PROJECT.parent / manifest.WHEELS, wanted)
    _say("Installing, apart from the host's packages: " + ", ".join(" ".join(w.name.split("-")[:2]) for w in wheels))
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
    """The project's sources come first, as in a checkout. Its wheel only registers the plugin with pytest."""
    theirs = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join(map(str, (PROJECT / "src", site, *(Path(path).absolute() for path in theirs))))


def _variables(scratch: Path) -> dict[str, str]:
    """Caches and temporary files go where they are removed, unless the user has named a place for one."""
    (scratch / "t").mkdir()  # a short name, since the path of a socket in it may have only 107 bytes
    caches = ("XDG_CACHE_HOME", "MPLCONFIGDIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "HYPOTHESIS_STORAGE_DIRECTORY")
    usual = {name: str(scratch / name.lower()) for name in caches} | {"HF_HUB_OFFLINE": "1"}
    return usual | dict(os.environ) | {"PYTHONPATH": _python_path(scratch / "site"), "TMPDIR": str(scratch / "t")}


def _environment(described: Path) -> dict[str, Any]:
    """Without the list of all packages. Empty if the run was stopped before the host was described."""
    try:
        return {name: value for name, value in json.loads(described.read_bytes()).items() if name != "packages"}
    except (OSError, ValueError):
        return {}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file, and --out names a folder" if folder.is_file() else error.strerror
        raise Refusal(f"Cannot write the archive into {folder}: {cause}.") from error


def _say(text: str) -> None:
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
