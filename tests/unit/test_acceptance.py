"""The acceptance on a host: in which order it runs what, how it stops, and what it then says."""

import contextlib
import json
import os
import sys
import tarfile
from collections import namedtuple
from pathlib import Path

import psutil
import pytest

import accept
from acceptance import parts
from acceptance.archive import write_archive
from acceptance.outcomes import exit_code, outcome_of
from acceptance.parts import Job
from acceptance.running import JobRun
from inferdiff.core.processes.child import Exit
from records import ROOT, a_result, python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the acceptance is for Linux")

RUN_JOBS = """
import json, sys
from pathlib import Path
from acceptance.clock import Clock
from acceptance.parts import Job
from acceptance.running import Scheduler

clock = Clock(float(sys.argv[1]))
clock.catch_signals()
jobs = [Job("a", Path(str(place)), ["-c", code], cores) for place, (cores, code) in enumerate(json.loads(sys.argv[2]))]
runs = Scheduler(clock, 2, Path(), {}, lambda run: None).run(jobs)
rows = [[run.started, run.ended, run.exit and run.exit.code, run.stopped] for run in runs]
print(json.dumps([clock.stopped_by, *rows]))
"""
Ran = namedtuple("Ran", "started ended code stopped")


def run_jobs(folder, *jobs, seconds=600):
    """Runs them on two cores, in a process of its own, since the clock takes over the signals."""
    path = os.pathsep.join(str(ROOT / name) for name in ("scripts", "src"))
    ran = python("-c", RUN_JOBS, seconds, json.dumps(jobs), cwd=folder, env={"PYTHONPATH": path})
    assert ran.returncode == 0, ran.stderr
    stop, *rows = json.loads(ran.stdout)
    return stop, [Ran(*row) for row in rows]


def contents(folder):
    [archive] = folder.iterdir()
    with tarfile.open(archive) as files:
        return {each.name.partition("/")[2]: files.extractfile(each).read() for each in files}


def test_each_job_gets_the_device_and_the_workers_that_were_named():
    jobs = parts.plan(parts.PARTS, "cuda:1", 5, 16, Path("out"))
    assert all(any(each.endswith("device=cuda:1") for each in job.arguments) for job in jobs)
    assert jobs[0].arguments[-2:] == ["-n", "5"]
    assert [job.arguments[-2] for job in jobs if job.part == "faults"] == [f"--shard={n}/5" for n in range(1, 6)]


@on_linux
def test_jobs_run_side_by_side_as_the_cores_allow(tmp_path):
    meet = "import os\nopen({!r}, 'w')\nwhile not os.path.exists({!r}): pass"
    stop, endings = run_jobs(tmp_path, (2, "exit(3)"), (1, meet.format("a", "b")), (1, meet.format("b", "a")))
    assert (stop, [each.code for each in endings]) == (None, [3, 0, 0])
    assert endings[1].started >= endings[0].ended


@on_linux
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_after_a_signal_a_job_can_report_and_no_worker_is_left(tmp_path, name):
    job = f"""
import os, pathlib, signal, subprocess, time
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
try:
    os.kill(os.getppid(), signal.{name})
    time.sleep(600)
except KeyboardInterrupt:
    pathlib.Path("report").write_text(str(worker.pid))
"""
    stop, [ending] = run_jobs(tmp_path, (1, job))
    assert (stop, ending.stopped) == (name, True)
    worker = int((tmp_path / "report").read_text())
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


@on_linux
def test_the_limit_ends_even_a_job_that_ignores_it_and_starts_no_other(tmp_path):
    deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    stop, (first, second) = run_jobs(tmp_path, (2, deaf), (1, ""), seconds=3)
    assert (stop, first.stopped, second.started) == ("the time limit", True, None)


PASSED, DIVERGED = a_result().to_line(), a_result(verdict="diverged").to_line()
ACCEPTED = a_result(verdict="diverged", accepted=True).to_line()
CAUGHT, MISSED, NOT_RUN = (
    json.dumps({"fault": "f", "outcome": outcome, "reason": ""}) + "\n" for outcome in ("caught", "missed", "not-run")
)


@pytest.mark.parametrize(
    ("file", "text", "code", "stopped", "expected"),
    [
        (parts.RESULTS, PASSED + ACCEPTED, 0, False, ("green", 0)),
        (parts.RESULTS, PASSED + DIVERGED, 1, False, ("red", 1)),
        (parts.RESULTS, DIVERGED + PASSED[:30], -9, True, ("red", 1)),
        (parts.RESULTS, PASSED, 0, True, ("cut-short", 2)),
        (parts.RESULTS, PASSED, 1, False, ("no-verdict", 2)),
        (parts.RESULTS, PASSED, -11, False, ("no-verdict", 2)),
        (parts.RESULTS, "", 0, False, ("no-verdict", 2)),
        (parts.TRIALS, CAUGHT, 0, False, ("green", 0)),
        (parts.TRIALS, CAUGHT + MISSED, 1, False, ("red", 1)),
        (parts.TRIALS, CAUGHT + NOT_RUN, 2, False, ("no-verdict", 2)),
    ],
    ids=lambda value: None if isinstance(value, int) else "",
)
def test_a_part_is_green_only_if_it_ended_by_itself_with_a_verdict(tmp_path, file, text, code, stopped, expected):
    job = Job("a", tmp_path, [])
    (tmp_path / file).write_text(text)
    ended = JobRun(job, 1.0, 3.0, Exit(code), stopped, "Its last words.")
    outcome = outcome_of("a", [ended], "It was stopped.", tmp_path)
    assert (outcome.outcome, exit_code([outcome]), outcome.seconds) == (*expected, 2.0)
    assert ("Its last words." in outcome.reason) == (expected[0] == "no-verdict")
    # One more job, or one more part, that did not start.
    assert outcome_of("a", [ended, JobRun(job)], "", tmp_path).outcome != "green"
    assert exit_code([outcome, outcome_of("b", [JobRun(job)], "", tmp_path)]) == (expected[1] or 2)


def test_an_archive_stays_small_and_says_what_it_leaves_out(tmp_path):
    (work := tmp_path / "work").mkdir()
    (out := tmp_path / "out").mkdir()
    (work / "index.html").write_bytes(os.urandom(50_000))
    (work / parts.RESULTS).write_bytes(os.urandom(60_000))
    (work / "log.txt").write_text("first" + "." * 3_000_000 + "last")
    archive = write_archive(work, {}, "", out, largest=100_000)
    assert archive.stat().st_size < 100_000
    files = contents(out)
    assert json.loads(files["summary.json"]) == {"format": 1, "left_out": ["index.html"]}
    assert len(files[parts.RESULTS]) == 60_000
    assert (files["log.txt"][:5], files["log.txt"][-4:]) == (b"first", b"last")
    assert write_archive(work, {}, "", out) != archive


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--minutes", "0"], "is not a time"),
        (["--minutes", "nan"], "is not a time"),
        (["--device", "tpu"], "is not a device"),
        (["--workers", "0"], "is not a count"),
        (["--part", "everything"], "invalid choice"),
        (["--out", ROOT / "README.md"], "it is a file"),
        (["--pinned-transformers"], "Only a bundle"),
        (["--install-to", "site"], "Only a bundle"),
    ],
)
def test_bad_input_is_refused_in_a_sentence(tmp_path, arguments, said):
    refused = python(accept.__file__, *arguments, cwd=tmp_path)
    assert refused.returncode == 2
    assert said in refused.stderr
    assert "Traceback" not in refused.stderr
