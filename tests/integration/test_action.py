"""action.yml: its steps, run as GitHub runs them, and actionlint on the manual's workflow."""

import os
import re
import shutil
import subprocess
import sys
import venv

import pytest
import yaml

import converted
from inferdiff.worker.environments import Recipe
from records import ROOT
from wheels import pip_folder, wheel

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
[WORKFLOW] = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/how-to/check-in-ci.md").read_text())
BACKEND = """
import pathlib, shutil

def build_wheel(folder, *_, **__):
    return pathlib.Path(shutil.copy({wheel!r}, folder)).name
"""
NARROW = "--check chunked_prefill --dtype float32 --device cpu --diagnose 0"


def run_step(folder, step_id, action=ROOT, **given):
    inputs = {name: each.get("default") for name, each in ACTION["inputs"].items()} | {"python": sys.executable} | given
    [step] = (each for each in ACTION["runs"]["steps"] if each.get("id") == step_id)
    variables = {name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\w+) }}", each)[1]] for name, each in step["env"].items()}
    summary, output = folder / "step-summary", folder / "step-output"
    summary.write_text(""), output.write_text("")
    variables |= {"GITHUB_ACTION_PATH": action, "GITHUB_STEP_SUMMARY": summary, "GITHUB_OUTPUT": output}
    command = ["bash", "-ec", step["run"]]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def check_step(folder, **given):
    """Its exit code, and what it wrote to the job's summary."""
    code = run_step(folder, "check", **given).returncode
    assert (folder / "step-output").read_text() == f"exit-code={code}\n"
    return code, (folder / "step-summary").read_text()


def test_the_step_posts_its_own_verdict_and_never_an_earlier_one(tiny_folder, tmp_path):
    code, summary = check_step(tmp_path, model="tiny:mamba", arguments=NARROW)
    assert (code, "mamba-scan-restarts" in summary) == (1, True)
    code, summary = check_step(tmp_path, model="--a $(touch ran)", arguments=NARROW)
    assert (code, "No verdict" in summary, (tmp_path / "ran").exists()) == (2, True, False)
    original, same = (str(tiny_folder(name=name)) for name in ("the original", "the same"))
    code, summary = check_step(tmp_path, reference=original, model=same, arguments=NARROW, out="other report")
    assert (code, "1 passed" in summary) == (0, True)


def test_the_step_starts_a_launch_command_and_refuses_one_among_its_arguments(tmp_path):
    (program := tmp_path / "llama-server").write_text('#!/bin/sh\necho "$2" > started\n')
    program.chmod(0o755)
    assert check_step(tmp_path, model="model", arguments="-- ./llama-server")[0] == 2
    assert not (tmp_path / "started").exists()
    assert check_step(tmp_path, command="./llama-server -m 'a $(model)'", arguments="--against engine")[0] == 2
    assert (tmp_path / "started").read_text() == "a $(model)\n"


@pytest.fixture
def action(tmp_path, monkeypatch):
    """The action's scripts, beside an empty package that needs later releases than 1. pip sees only these wheels."""
    wheels, action = tmp_path / "wheels", tmp_path / "the action"
    for name in ("torch", "transformers", "numpy"):
        wheel(wheels, name, "1+own"), wheel(wheels, name, "2")
    needs = "torch", "transformers", "numpy>=2", "torch>=2; extra == 'new-torch'", "transformers>=2; extra == 'new'"
    package = wheel(action, "inferdiff", "1", *needs, extras=("new-torch", "new"))
    shutil.copytree(ROOT / "scripts", action / "scripts")
    (action / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    (action / "backend.py").write_text(BACKEND.format(wheel=package.name))
    for name, value in {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels}.items():
        monkeypatch.setenv(name, str(value))
    return action


@pytest.mark.slow
def test_installing_keeps_torch_and_transformers_and_names_what_else_it_replaces(action, tmp_path):
    venv.create(tmp_path / "env")
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "pip").symlink_to(pip_folder())
    for own in tmp_path.glob("wheels/*+own-*"):
        shutil.unpack_archive(own, packages, "zip")

    def install(extras):
        run = run_step(tmp_path, "install", action, python=tmp_path / "env/bin/python", extras=extras)
        return run, {folder.stem for folder in packages.glob("*.dist-info")}

    for extras in ("new-torch", "new"):
        refused, found = install(extras)
        assert found == {"torch-1+own", "transformers-1+own", "numpy-1+own"}
        assert "keeps your torch==1+own and transformers==1+own" in refused.stdout
        assert (refused.returncode, (tmp_path / "step-output").read_text()) == (2, "exit-code=2\n")
    done, found = install("")
    assert (done.returncode, found) == (0, {"torch-1+own", "transformers-1+own", "numpy-2", "inferdiff-1"})
    assert done.stdout == "::warning::Installing inferdiff replaced your numpy 1+own with 2.\n"


def test_the_manuals_workflow_checks_out_the_files_that_it_names():
    first, *_, last = yaml.safe_load(WORKFLOW)["jobs"]["model"]["steps"]
    assert (first["uses"].partition("@")[0], last["uses"]) == ("actions/checkout", "OWNER/inferdiff@COMMIT")


def test_no_input_is_pasted_into_a_script():
    assert [step for step in ACTION["runs"]["steps"] if "${{" in step["run"]] == []


@pytest.mark.slow
def test_the_manuals_workflow_passes_actionlint_against_the_action(tmp_path):
    tools = converted.worker("actionlint", Recipe(None, conda=("actionlint=1.7", "shellcheck"))).parent
    shutil.copy(ROOT / "action.yml", tmp_path)
    for folder in (".git", ".github/workflows"):
        (tmp_path / folder).mkdir(parents=True)

    def lint(text):
        (tmp_path / ".github/workflows/model.yml").write_text(text.replace("OWNER/inferdiff@COMMIT", "./"))
        return subprocess.run([tools / "actionlint"], cwd=tmp_path, capture_output=True, text=True)

    assert (run := lint(WORKFLOW)).returncode == 0, run.stdout + run.stderr
    assert "referee" in lint(WORKFLOW.replace("reference:", "referee:")).stdout
    for step in ACTION["runs"]["steps"]:
        subprocess.run([tools / "shellcheck", "--shell=bash", "-"], input=step["run"], text=True, check=True)
