"""The acceptance on a host: its plan, its time limit, and real runs of its parts."""

import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

import accept
import calibrate
from acceptance import parts
from inferdiff.models.tiny_config import MODEL_TYPES
from records import python, stored

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the acceptance is for Linux")


def contents(folder):
    [archive] = folder.iterdir()
    with tarfile.open(archive) as files:
        return {each.name.partition("/")[2]: files.extractfile(each).read() for each in files}


def test_the_most_valuable_part_is_first_however_they_are_named():
    jobs = parts.plan(parts.PARTS[::-1], "cuda", None, 16, Path("out"))
    assert list(dict.fromkeys(job.part for job in jobs)) == list(parts.PARTS)
    assert jobs[0].arguments[:4] == ["-m", "pytest", "-m", "gpu"]
    assert "-n" not in jobs[0].arguments
    assert len({job.folder for job in jobs}) == len(jobs)
    assert set(parts.SWEPT) <= set(MODEL_TYPES)


@on_linux
@pytest.mark.slow
def test_a_terminated_run_leaves_the_calibrations_figures_so_far(tmp_path):
    (scratch := tmp_path / "t").mkdir()
    command = [sys.executable, accept.__file__, "--device=cpu", "--part=calibration", "--part=billion"]
    one_core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen(
        [*command, f"--out={tmp_path / 'out'}"],
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: os.sched_setaffinity(0, one_core),
    ) as run:
        while run.poll() is None and not any(map(Path.read_bytes, scratch.glob(f"*/acc*/*/*/{parts.RESULTS}"))):
            time.sleep(0.1)
        run.send_signal(signal.SIGTERM)
    assert run.returncode == 2
    files = contents(tmp_path / "out")
    calibration, billion = json.loads(files["summary.json"])["parts"]
    assert (calibration["outcome"], billion["outcome"]) == ("cut-short", "not-started")
    assert "SIGTERM" in billion["reason"]
    table = io.BytesIO(files[f"calibration/llama/{parts.COMPARISONS}"])
    figures = calibrate.largest_multiples(table).reset_index().to_dict("records")
    assert {"logits/worst", "top-k/worst", "token/worst"} <= {row["evidence"] for row in figures}
    assert all(0 < row["largest"] < row["limit"] for row in figures if "/" in row["evidence"])
    assert b"logits/worst" in files["calibration/llama/log.txt"]
    assert b"The run was stopped." in files["calibration/llama/log.txt"]
    assert not any(scratch.iterdir())


@pytest.mark.slow
def test_without_its_device_no_part_starts_and_the_archive_says_why(tmp_path):
    ran = python(accept.__file__, "--device=cuda:99", f"--out={tmp_path}")
    assert ran.returncode == 2, ran.stdout + ran.stderr
    summary = json.loads(contents(tmp_path)["summary.json"])
    assert {(part["outcome"], part["reason"][:6]) for part in summary["parts"]} == {("not-started", "No GPU")}
    assert "torch" in summary["environment"]


@pytest.mark.slow
def test_one_layer_of_the_large_llama_gets_a_verdict(tmp_path):
    [job] = parts.plan([parts.BILLION], "cpu", None, 1, tmp_path)
    ran = python(*job.arguments, "--layers=1", "--check=cache_equals_no_cache[dynamic]")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert [(each["dtype"], each["verdict"]) for each in stored(job.folder)] == [("bfloat16", "pass")]
