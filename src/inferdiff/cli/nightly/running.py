"""Run one part of the nightly job, and say in a result of its own why it did not run to its end."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from inferdiff.cli.nightly.folders import PARTS, Folders
from inferdiff.cli.nightly.parts import Part
from inferdiff.core.errors import UsageError
from inferdiff.core.processes.child import Child, Exit
from inferdiff.core.results import FILE_NAME, INTERRUPTED, Result, read_results
from inferdiff.core.scratch import Scratch
from inferdiff.engines.registry import PINNED, RECIPES
from inferdiff.importing import not_installed
from inferdiff.plugin import declarations
from inferdiff.plugin.arguments import without_configuration
from inferdiff.report.summary import BLOCKED, Summary
from inferdiff.resources import SUITES
from inferdiff.runner.earlier import DATABASE
from inferdiff.worker import environments

STOPPED = "the job was stopped"
_GRACE = 4.0
"""Seconds for pytest to end after a signal. GitHub kills a cancelled step ten seconds after its first one."""
_NOTHING_SELECTED = ("No check of ", "The translation suite needs")


def blocked(part: Part, reason: str) -> Result:
    """The result that stands for a part which could not run to its end."""
    models = ", ".join(part.models)
    return Result("nightly", "part", models, part.engine, part.device, "any", "not-run", reason, kind=BLOCKED)


class Runner:
    def __init__(self, folders: Folders, arguments: Sequence[str]) -> None:
        """``arguments`` go to each run of pytest."""
        self.stopped = False
        self._folders = folders
        self._arguments = arguments

    def stop(self, *_: object) -> None:
        self.stopped = True

    def run(self, part: Part, seed: int, name: str) -> list[Result]:
        """The part's results, with paths that start at the report's folder. Empty if no selected check applies."""
        results, reason = self._run(part, seed, name)
        if not results and reason and reason.startswith(_NOTHING_SELECTED):
            return []
        pinned_part = None if reason else part.for_a_pinned_kernel(results)
        if pinned_part:
            pinned_results, reason = self._run(pinned_part, seed, name.replace(part.name, pinned_part.name, 1))
            by_key = {result.key: result for result in pinned_results}
            results = [by_key.get(result.key, result) if result.verdict == "not-run" else result for result in results]
        main_checks = declarations.readers().meant["prompts"]  # they compare the output for the user's prompts
        reason = reason or _idleness(part.purposes(main_checks), results)
        return [*results, blocked(part, reason)] if reason else results

    def _run(self, part: Part, seed: int, name: str) -> tuple[list[Result], str | None]:
        """One run of pytest: its results, and why it did not get to its end."""
        if self.stopped:
            return [], STOPPED
        if not importlib.util.find_spec("torch"):  # before an engine is set up in vain
            raise not_installed("torch")
        folder = self._folders.out / PARTS / name
        folder.mkdir(parents=True)
        for worker in part.workers:
            if environments.existing(worker, RECIPES[worker]):
                continue
            log = folder / f"{worker}.log"
            if self._run_python(["-m", "inferdiff", "worker", worker], log).code:
                return [], STOPPED if self.stopped else f"the worker {worker} cannot be set up: {_last_line(log)}"
        log = folder / "pytest.log"
        examples = folder / DATABASE
        print(f"nightly: {part.name} on {part.device} with seed {seed}; see {log}", file=sys.stderr, flush=True)
        examples.symlink_to(self._folders.examples.absolute())
        try:
            ended = self._run_python(self._command(part, seed, folder), log, _variables(part))
        finally:
            examples.unlink()
        results = []
        with contextlib.suppress(UsageError):
            results = read_results(folder / FILE_NAME)[0]
        for result in results:
            result.repro = result.repro and f"{PARTS}/{name}/{result.repro}"
            result.bug_report = result.bug_report and f"{PARTS}/{name}/{result.bug_report}"
        return results, STOPPED if self.stopped else _early_end(results, ended, log)

    def _command(self, part: Part, seed: int, folder: Path) -> list[str]:
        python = _python(part)
        flags: dict[str, Sequence[object]] = {
            "model": part.models,
            "dtype": part.dtypes,
            "check": part.checks,
            "engine": [part.engine],
            "device": [part.device],
            "seed": [seed],
            "out": [folder.absolute()],
            "python": [python] if python else [],
        }
        return [
            *("-m", "pytest", str(SUITES), "-m", "cpu" if part.device == "cpu" else "gpu"),
            *without_configuration(str(SUITES)),
            *("--verbose", "--show-capture=no", "--color=no", "-p", "no:cacheprovider"),
            *self._arguments,
            *(f"--inferdiff-{flag}={value}" for flag, values in flags.items() for value in values),
        ]

    def _run_python(self, arguments: Sequence[str], log: Path, defaults: Mapping[str, str] | None = None) -> Exit:
        """Run Python until it ends or the job is stopped. ``defaults`` are variables that the user's own override.

        The child holds the folders' locks too, so that no second job starts while that of a killed one is ending.
        """
        command = [sys.executable, "-P", "-u", *arguments]
        with Scratch() as scratch:
            environment = {**(defaults or {}), **os.environ, "HYPOTHESIS_STORAGE_DIRECTORY": str(scratch)}
            locks = self._folders.locks
            with Child.start(command, environment=environment, log=log, pass_fds=locks, grace=_GRACE) as child:
                while not self.stopped and child.wait(0.2) is None:
                    pass
                return child.stop()


def _python(part: Part) -> str | Path | None:
    return environments.existing(part.worker, RECIPES[part.worker]) if part.worker else part.python


def _variables(part: Part) -> dict[str, str]:
    plugin = PINNED.get(part.engine)
    return plugin.nightly_variables(str(_python(part) or sys.executable), part.device) if plugin else {}


def _early_end(results: Sequence[Result], ended: Exit, log: Path) -> str | None:
    """Why pytest did not run all its checks, or failed in a way that its results do not show."""
    planned = max((result.run.get("planned", 0) for result in results), default=1)
    finished = sum(result.kind != INTERRUPTED for result in results)
    if finished >= planned and (ended.code == 0 or (ended.code > 0 and Summary(results).exit_code)):
        return None
    if refusal := re.search(r"^(?:!+ \S+Exit|Exit|ERROR): (.+?)(?: !+)?$", _text(log), re.MULTILINE):
        return refusal[1]
    progress = f" after {finished:,} of {planned:,} checks" if results else ""
    if ended.signal_name:
        return f"pytest {ended}{progress}"
    return f"pytest {ended}{progress}: {_last_line(log)}"


def _idleness(purposes: Sequence[str], results: Sequence[Result]) -> str | None:
    """Why the part only seemed to test its engine, if none of the checks that it is there for ran."""
    for purpose in purposes:
        selected = [result for result in results if purpose in result.check]
        if selected and all(result.verdict == "not-run" for result in selected):
            reasons = dict.fromkeys(result.reason for result in selected)
            return f"no check named {purpose} ran: {'; '.join(reasons)}"
    return None


def _text(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace")


def _last_line(log: Path) -> str:
    return _text(log).strip().rpartition("\n")[2].removeprefix("inferdiff: ").strip("= ")[:500]
