"""scripts/nightly as its users run it, and the workflows that call it."""

import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch
import yaml

import converted
from inferdiff.worker.environments import Recipe
from records import ROOT, stored

CHECK = "cache_equals_no_cache[dynamic]"
NARROW = ["--model=tiny:llama", "--engine=transformers", "--dtype=float32", f"--check={CHECK}"]
SPOILED_CACHE = """
from transformers.cache_utils import DynamicLayer
update = DynamicLayer.update
def faulty(self, keys, values, *rest, **more):
    return update(self, keys, values * 1.01 if self.get_seq_length() > 30 else values, *rest, **more)
DynamicLayer.update = faulty
"""


class Job:
    def __init__(self, folder):
        self.folder, self.out, self.summary = folder, folder / "out", folder / "summary.md"

    def start(self, *arguments, planted="", device="cpu", **environment):
        """``planted`` is code that each pytest runs first."""
        (self.folder / "sitecustomize.py").write_text(f"import sys\nif 'pytest' in sys.orig_argv:\n exec({planted!r})")
        self.summary.unlink(missing_ok=True)
        path = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))
        given = {"INFERDIFF_PYTHON": sys.executable, "GITHUB_STEP_SUMMARY": str(self.summary), "PYTHONPATH": path}
        return subprocess.Popen(
            [ROOT / "scripts/nightly", "--out=out", *[f"--device={device}"] * bool(device), *arguments],
            cwd=self.folder,
            env=os.environ | given | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process):
        printed = process.communicate()[0]
        assert "Traceback" not in printed
        return process.returncode, self.summary.read_text()

    def run(self, *arguments, **keywords):
        return self.finish(self.start(*arguments, **keywords))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_four_nights_are_green_red_still_red_and_fixed(job):
    nights = []
    for planted in ("", SPOILED_CACHE, SPOILED_CACHE, ""):
        code, summary = job.run(*NARROW, "--diagnose=0", planted=planted)
        [result] = stored(job.out)
        assert f"--seed {result['run']['seed']}" in summary
        assert ElementTree.parse(job.out / "junit.xml").getroot().get("failures") == str(code)
        assert not result["repro"] or (job.out / result["repro"]).is_file()
        nights.append((code, summary, result))
    codes, summaries, results = zip(*nights, strict=True)
    assert codes == (0, 1, 1, 0)
    assert len({result["run"]["seed"] for result in results}) == 4
    assert {result["run"]["profile"] for result in results} == {"nightly"}
    assert f"| diverged, new | ` decoding/{CHECK} `" in summaries[1]
    assert "0 new, 0 fixed, 1 still failing" in summaries[2]
    assert f"Fixed: decoding/{CHECK}  tiny:llama  (its input was replayed, and passed)" in summaries[3]
    assert results[3]["details"]["replayed"] == [results[1]["input"]]
    assert (job.out / f"parts/transformers-seed-{results[2]['run']['seed']}/results.jsonl").is_file()
    assert "1 fixed" in (job.out / "index.html").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_red_and_keeps_the_state(job):
    before = (ROOT / "tests/stored/format-1/results.jsonl").read_bytes()
    (job.out / "state").mkdir(parents=True)
    for name in (".nightly", "state/.nightly"):
        (job.out / name).touch()
    (job.out / "state/history.jsonl").write_bytes(before)
    code, summary = job.run(device=None)
    assert (code, "No GPU: " in summary, "Lost" in summary) == (2, True, False)
    assert (job.out / "state/history.jsonl").read_bytes() == before
    assert "No GPU: " in (job.out / "index.html").read_text()


def test_a_worker_that_cannot_be_set_up_is_red(job, tmp_path):
    """pip is cut off from its index. Otherwise the job would compile llama.cpp."""
    code, summary = job.run("--engine=llamacpp", INFERDIFF_CACHE=str(tmp_path / "cache"), PIP_NO_INDEX="1")
    assert (code, "the worker llamacpp cannot be set up" in summary, "No matching" in summary) == (2, True, True)


def test_a_pytest_that_dies_is_red(job):
    code, summary = job.run(*NARROW, planted="import os; os.kill(os.getpid(), 9)")
    assert (code, "pytest died of SIGKILL" in summary) == (2, True)


def test_a_second_job_is_refused_and_a_cancelled_one_reports(job):
    first = job.start(*NARROW, planted="import time; open('started', 'w'); time.sleep(600)")
    try:
        while not (job.folder / "started").exists() and first.poll() is None:
            time.sleep(0.05)
        code, summary = job.run(*NARROW)
        assert (code, "Another nightly job is using out." in summary) == (2, True)
    finally:
        first.send_signal(signal.SIGTERM)
    code, summary = job.finish(first)
    assert (code, "the job was stopped" in summary) == (2, True)
    assert not (job.out / "state/history.jsonl").exists()


def test_an_interpreter_without_inferdiff_is_refused(job):
    code, summary = job.run(INFERDIFF_PYTHON="false")
    assert (code, "INFERDIFF_PYTHON must name" in summary) == (2, True)


def test_only_the_default_branch_reaches_the_gpu_runner():
    workflows = {file.name: yaml.safe_load(file.read_text()) for file in (ROOT / ".github/workflows").iterdir()}
    for workflow in workflows.values():
        for each in workflow["jobs"].values():
            if "self-hosted" in each["runs-on"]:
                assert workflow[True].keys() == {"schedule", "workflow_dispatch"}  # YAML reads "on" as true
                assert all(guard in each["if"] for guard in ("!github.event.repository.fork", "default_branch"))
            for step in each["steps"]:
                assert "${{" not in step.get("run", "")
                assert "checkout" not in step.get("uses", "") or step["with"]["persist-credentials"] is False
    assert "self-hosted" in workflows["nightly.yml"]["jobs"]["nightly"]["runs-on"]


@pytest.mark.slow
def test_the_workflows_pass_actionlint():
    tools = converted.worker("actionlint", Recipe(None, conda=("actionlint=1.7", "shellcheck"))).parent
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    lint = ["actionlint", "-config-file", ".github/actionlint.yaml", f"-shellcheck={tools / 'shellcheck'}", *workflows]
    for tool, *arguments in (lint, ["shellcheck", "scripts/nightly"]):
        run = subprocess.run([tools / tool, *arguments], cwd=ROOT, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
