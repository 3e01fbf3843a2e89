"""Run the jobs of a sweep, some at a time, into one folder."""

from __future__ import annotations

import contextlib
import difflib
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from multiprocessing.connection import wait

from inferdiff.errors import UsageError
from inferdiff.harness.environment import environment, missing_device
from inferdiff.harness.recorder import Recorder
from inferdiff.models.tiny_config import CAUSAL, MODEL_TYPES
from inferdiff.options import Options
from inferdiff.report.results import INTERRUPTED, Result
from inferdiff.report.summary import Summary
from inferdiff.sweep.job import Job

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
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._workers = workers or min(cores, _MOST_WORKERS)
        self._types, self._options = types, options
        self._recorder = Recorder(options, datetime.now(UTC))
        self._run = {"profile": options.profile, "seed": options.seed, "environment": environment()}
        self._ran: set[str] = set()
        self._recorded = 0

    def run(self, on_progress: Callable[[int, int, str], None]) -> tuple[Summary, str]:
        waiting, jobs = deque(self._types), list[Job]()
        with contextlib.closing(self._recorder):
            try:
                while waiting or jobs:
                    while waiting and len(jobs) < self._workers:
                        on_progress(len(self._types) - len(waiting), len(self._types), waiting[0])
                        jobs.append(Job(replace(self._options, models=[self._model(waiting.popleft())])))
                    wait([job.connection for job in jobs], max(0, min(job.deadline for job in jobs) - time.monotonic()))
                    for job in jobs:
                        self._record(job, job.step())
                    jobs = [job for job in jobs if not job.finished]
            except KeyboardInterrupt:
                if not self._recorded:
                    raise
                for job in jobs:
                    self._record(job, job.abandon("the run stopped before this check", INTERRUPTED))
            finally:
                for job in jobs:
                    job.close()
            summary, text = self._recorder.finish()
        return summary, f"{text}\n{self._coverage()}"

    def _model(self, model_type: str) -> str:
        return f"tiny:{model_type}" + (f"@{self._options.seed}" if self._options.seed else "")

    def _record(self, job: Job, results: list[Result]) -> None:
        if job.finished and not job.planned and job.refusal:  # it is about the options, so every job would say it
            raise UsageError(job.refusal)
        for result in results:
            result.run = (result.run or self._run) | {"planned": len(job.planned) * len(self._types)}
            self._recorder.add(result)
            self._recorded += 1
            if result.verdict != "not-run":
                self._ran.add(result.model)

    def _coverage(self) -> str:
        ran = [name for name in self._types if self._model(name) in self._ran]
        causal = [sum(name in CAUSAL for name in names) for names in (ran, self._types)]
        return f"Checked {len(ran)} of {len(self._types)} model types, and {causal[0]} of the {causal[1]} causal ones."
