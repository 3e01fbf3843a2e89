"""Run the jobs of a sweep, some at a time, into one folder."""

from __future__ import annotations

import contextlib
import difflib
import os
import platform
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from inferdiff import __version__
from inferdiff.cli.sweep.job import Job
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.processes.channel import wait_for_any
from inferdiff.core.questions import Question
from inferdiff.core.results import INTERRUPTED, Result
from inferdiff.environment import environment, missing_device
from inferdiff.models.tiny_config import CAUSAL, MODEL_TYPES
from inferdiff.plugin.run import STOPPED, Progress
from inferdiff.report import shards
from inferdiff.runner import machine
from inferdiff.runner.questions import Readers, of_the_run
from inferdiff.runner.writer import ResultWriter

_MOST_WORKERS = 8
"""The limit without ``--workers``. Each worker holds about half a gigabyte."""


def model_types(named: Sequence[str]) -> list[str]:
    """The model types that the user named, or all."""
    names = [name.removeprefix("tiny:") for name in named]
    for name in names:
        if name not in MODEL_TYPES:
            similar = difflib.get_close_matches(name.lower(), MODEL_TYPES, 1)
            hint = f" Did you mean {similar[0]}?" if similar else ""
            raise UsageError(f"{name} is no text-generating model type of transformers.{hint}")
    return list(dict.fromkeys(names or MODEL_TYPES))


class Sweep:
    def __init__(self, types: Sequence[str], options: Options, workers: int | None) -> None:
        if reason := missing_device(options.device or "cpu"):
            raise UsageError(f"{reason}, so no check ran.")
        self._options = options
        self._workers = workers or min(machine.cores(), _MOST_WORKERS)
        self._gpus = machine.visible_gpus(os.environ) if options.device == "cuda" else []
        self._types = types
        self._shard = {}
        if options.shard:
            index, count = options.shard
            self._types = sorted(types)[index - 1 :: count]
            job = [__version__, sorted(types), sorted(options.checks), options.device, options.seed]
            self._shard = {"shard": shards.stored(options.shard, min(count, len(types)), job)}
        self._writer = ResultWriter(options, datetime.now(UTC))
        self._run = {
            "profile": options.profile,
            "seed": options.seed,
            "host": platform.node(),
            "environment": environment(),
        }
        questions = [*of_the_run(Options(checks=options.checks), (), Readers())]
        # A type that does not run is a gap in a sweep of all, and an open question if the user named it.
        if len(types) < len(MODEL_TYPES):
            questions += [Question(model, {"model": model}) for model in map(self._model, types)]
        self._asked = {"asked": [question.stored() for question in questions]}
        self._models_with_a_verdict: set[str] = set()
        self._recorded = 0

    def run(self, progress: Progress) -> tuple[int, str]:
        """Run every job. Returns the exit code, and the summary for the terminal."""
        with contextlib.closing(self._writer):
            if not self._types and self._options.shard:
                why = "Shard {}/{} has no check: there are fewer model types than shards.".format(*self._options.shard)
                self._writer.leave_empty(why)
                return 0, why
            jobs: dict[int, Job] = {}
            try:
                self._run_jobs(jobs, progress)
            except KeyboardInterrupt:
                if not self._recorded:
                    raise
                for job in jobs.values():
                    self._record(job, job.abandon(STOPPED, INTERRUPTED))
            finally:
                for job in jobs.values():
                    job.close()
            summary, text = self._writer.finish()
        return summary.exit_code, f"{text}\n{self._coverage()}"

    def _run_jobs(self, jobs: dict[int, Job], progress: Progress) -> None:
        """Keeps the running ones in ``jobs``, by their place among the workers, which decides their GPU."""
        waiting = deque(self._types)
        total = len(waiting)
        start = time.monotonic()

        def seconds_left() -> float | None:
            started = total - len(waiting)
            return (time.monotonic() - start) / started * len(waiting) if started > 2 * self._workers else None

        while waiting or jobs:
            for place in range(self._workers):
                if waiting and place not in jobs:
                    progress.starts(waiting[0], total - len(waiting), total, seconds_left)
                    jobs[place] = self._start(waiting.popleft(), place)
            deadline = min(job.deadline for job in jobs.values())
            wait_for_any([job.channel for job in jobs.values()], deadline)
            for place, job in list(jobs.items()):
                results = job.step()
                self._record(job, results)
                for result in results:
                    progress.ends(result)
                if job.finished:
                    del jobs[place]

    def _start(self, model_type: str, place: int) -> Job:
        options = replace(self._options, models=[self._model(model_type)], shard=None)
        return Job(options, machine.share(place, self._workers, self._gpus, self._workers, os.environ))

    def _model(self, model_type: str) -> str:
        return f"tiny:{model_type}" + (f"@{self._options.seed}" if self._options.seed else "")

    def _record(self, job: Job, results: list[Result]) -> None:
        if job.finished and not job.planned and job.refusal:  # it is about the options, so every job would say it
            raise UsageError(job.refusal)
        planned = {"planned": len(job.planned) * len(self._types)}
        for result in results:
            result.run = (result.run or self._run) | self._shard | self._asked | planned
            self._writer.add(result)
            self._recorded += 1
            if result.verdict != "not-run":
                self._models_with_a_verdict.add(result.model)

    def _coverage(self) -> str:
        checked = {name for name in self._types if self._model(name) in self._models_with_a_verdict}
        causal = {name for name in self._types if name in CAUSAL}
        return (
            f"Checked {len(checked)} of {len(self._types)} model types, "
            f"and {len(checked & causal)} of the {len(causal)} causal ones."
        )
