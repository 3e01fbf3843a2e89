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
from multiprocessing.connection import wait

from inferdiff import __version__
from inferdiff.cli.sweep.job import Job
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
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
"""By default. Each holds about half a gigabyte."""


def model_types(named: Sequence[str]) -> list[str]:
    names = [name.removeprefix("tiny:") for name in named]
    for name in names:
        if name not in MODEL_TYPES:
            close = "".join(
                f" Did you mean {each}?" for each in difflib.get_close_matches(name.lower(), MODEL_TYPES, 1)
            )
            raise UsageError(f"{name} is no text-generating model type of transformers.{close}")
    return list(dict.fromkeys(names or MODEL_TYPES))


class Sweep:
    def __init__(self, types: Sequence[str], options: Options, workers: int | None) -> None:
        if reason := missing_device(options.device or "cpu"):
            raise UsageError(f"{reason}, so no check ran.")
        self._workers = workers or min(machine.cores(), _MOST_WORKERS)
        self._gpus = machine.visible_gpus(os.environ) if options.device == "cuda" else []
        index, count = options.shard or (1, 1)
        self._types, self._options = sorted(types)[index - 1 :: count] if options.shard else types, options
        self._shard = {}
        if options.shard:
            job = [__version__, sorted(types), sorted(options.checks), options.device, options.seed]
            self._shard = {"shard": shards.stored(options.shard, min(count, len(types)), job)}
        self._writer = ResultWriter(options, datetime.now(UTC))
        self._run = {
            "profile": options.profile,
            "seed": options.seed,
            "host": platform.node(),
            "environment": environment(),
        }
        # A type that does not run is a gap in a sweep of all, and an open question if the user named it.
        named = [
            Question(model, {"model": model}) for model in map(self._model, types) if len(types) < len(MODEL_TYPES)
        ]
        self._asked = {
            "asked": [each.stored() for each in (*of_the_run(Options(checks=options.checks), (), Readers()), *named)]
        }
        self._ran: set[str] = set()
        self._recorded = 0

    def run(self, progress: Progress) -> tuple[int, str]:
        """Returns the exit code, and the summary for the terminal."""
        waiting, jobs = deque(self._types), dict[int, Job]()
        start = time.monotonic()

        def seconds_left() -> float | None:
            done = len(self._types) - len(waiting)
            return (time.monotonic() - start) / done * len(waiting) if done > 2 * self._workers else None

        with contextlib.closing(self._writer):
            if not waiting and self._options.shard:
                why = "Shard {}/{} has no check: there are fewer model types than shards.".format(*self._options.shard)
                self._writer.leave_empty(why)
                return 0, why
            try:
                while waiting or jobs:
                    for place in [place for place in range(self._workers) if place not in jobs][: len(waiting)]:
                        progress.starts(waiting[0], len(self._types) - len(waiting), len(self._types), seconds_left)
                        jobs[place] = self._start(waiting.popleft(), place)
                    deadline = min(job.deadline for job in jobs.values())
                    wait([job.connection for job in jobs.values()], max(0, deadline - time.monotonic()))
                    for job in jobs.values():
                        self._record(job, results := job.step())
                        for result in results:
                            progress.ends(result)
                    jobs = {place: job for place, job in jobs.items() if not job.finished}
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

    def _start(self, model_type: str, place: int) -> Job:
        options = replace(self._options, models=[self._model(model_type)], shard=None)
        return Job(options, machine.share(place, self._workers, self._gpus, self._workers, os.environ))

    def _model(self, model_type: str) -> str:
        return f"tiny:{model_type}" + (f"@{self._options.seed}" if self._options.seed else "")

    def _record(self, job: Job, results: list[Result]) -> None:
        if job.finished and not job.planned and job.refusal:  # it is about the options, so every job would say it
            raise UsageError(job.refusal)
        for result in results:
            result.run = (
                (result.run or self._run) | self._shard | self._asked | {"planned": len(job.planned) * len(self._types)}
            )
            self._writer.add(result)
            self._recorded += 1
            if result.verdict != "not-run":
                self._ran.add(result.model)

    def _coverage(self) -> str:
        ran = [name for name in self._types if self._model(name) in self._ran]
        causal = [sum(name in CAUSAL for name in names) for names in (ran, self._types)]
        return f"Checked {len(ran)} of {len(self._types)} model types, and {causal[0]} of the {causal[1]} causal ones."
