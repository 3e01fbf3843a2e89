"""action.yml: its check, run as GitHub runs a step, and actionlint on the manual's workflow."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import converted
from inferdiff.worker.environments import Recipe
from records import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
NARROW = "--check chunked_prefill --dtype float32 --device cpu --diagnose 0"


def check_step(folder, **given):
    """Its exit code, and what it wrote to the job's summary."""
    inputs = {name: each.get("default") for name, each in ACTION["inputs"].items()} | {"python": sys.executable} | given
    [step] = (each for each in ACTION["runs"]["steps"] if each.get("id") == "check")
    variables = {name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\w+) }}", each)[1]] for name, each in step["env"].items()}
    summary, output = folder / "step-summary", folder / "step-output"
    summary.write_text(""), output.write_text("")
    variables |= {"GITHUB_ACTION_PATH": ROOT, "GITHUB_STEP_SUMMARY": summary, "GITHUB_OUTPUT": output}
    code = subprocess.run(["bash", "-ec", step["run"]], cwd=folder, env=os.environ | variables).returncode
    assert output.read_text() == f"exit-code={code}\n"
    return code, summary.read_text()


def test_the_step_posts_its_own_verdict_and_never_an_earlier_one(tiny_folder, tmp_path):
    code, summary = check_step(tmp_path, model="tiny:mamba", arguments=NARROW)
    assert (code, "mamba-scan-restarts" in summary) == (1, True)
    code, summary = check_step(tmp_path, model="--a $(touch ran)", arguments=NARROW)
    assert (code, "No verdict" in summary, (tmp_path / "ran").exists()) == (2, True, False)
    original, same = (str(tiny_folder(name=name)) for name in ("the original", "the same"))
    code, summary = check_step(tmp_path, reference=original, model=same, arguments=NARROW, out="other report")
    assert (code, "1 passed" in summary) == (0, True)


def test_no_input_is_pasted_into_a_script():
    assert [step for step in ACTION["runs"]["steps"] if "${{" in step["run"]] == []


@pytest.mark.slow
def test_the_manuals_workflow_passes_actionlint_against_the_action(tmp_path):
    tools = converted.worker("actionlint", Recipe(None, conda=("actionlint=1.7", "shellcheck"))).parent
    [workflow] = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/how-to/check-in-ci.md").read_text())
    shutil.copy(ROOT / "action.yml", tmp_path)
    for folder in (".git", ".github/workflows"):
        (tmp_path / folder).mkdir(parents=True)

    def lint(text):
        (tmp_path / ".github/workflows/model.yml").write_text(text.replace("OWNER/inferdiff@COMMIT", "./"))
        return subprocess.run([tools / "actionlint"], cwd=tmp_path, capture_output=True, text=True)

    assert (run := lint(workflow)).returncode == 0, run.stdout + run.stderr
    assert "referee" in lint(workflow.replace("reference:", "referee:")).stdout
    for step in ACTION["runs"]["steps"]:
        subprocess.run([tools / "shellcheck", "--shell=bash", "-"], input=step["run"], text=True, check=True)
