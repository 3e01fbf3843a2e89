"""inferdiff as other projects get it: installed from a wheel or a git URL, and run among their own pytest settings."""

import os
import shutil
import site
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from records import ROOT, stored

pytestmark = pytest.mark.slow

THEIR_SETTINGS = """
[tool.pytest.ini_options]
addopts = "--strict-markers --strict-config -m 'not integration'"
testpaths = ["tests"]
python_files = ["check_*.py", "test_state.py"]
python_functions = ["check_*"]
filterwarnings = ["error"]
markers = ["integration"]
xfail_strict = true

[tool.inferdiff]
model = "tiny:mamba"
dtype = "float32"
device = "cpu"
check = ["golden", "chunked_prefill", "[dynamic]"]
diagnose = 0
"""


def run(*command, **how):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=outside, **how)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files of this checkout that git does not ignore, as one commit."""
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    if listed.returncode:
        pytest.skip("this is not a git checkout")
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-verify", "-m", "copy")):
        run("git", *command, cwd=copy, check=True)
    return copy


def install(requirement, folder):
    """A new environment with its own inferdiff, which borrows all else from this one."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, check=True)
    installed = run(sys.executable, "-m", "pip", "--python", folder, "install", "--no-deps", requirement)
    assert installed.returncode == 0, installed.stderr
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    located = run(folder / "bin/python", "-c", "from inferdiff.resources import SUITES; print(SUITES)", cwd=folder)
    assert located.stdout.startswith(str(folder))
    return folder / "bin"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/pyproject.toml").write_text(THEIR_SETTINGS)
    return tmp_path / "project"


def test_from_a_git_url_the_command_ignores_the_pytest_settings_around_it(repository, project, tmp_path):
    programs = install(f"git+{repository.as_uri()}", tmp_path / "env")
    (project / "conftest.py").write_text("raise SystemExit('their conftest was loaded')")
    (project / "pytest.ini").write_text("[pytest]\naddopts = --an-option-of-their-own-plugin")
    checked = run(programs / "inferdiff", "check", "tiny:llama", cwd=project)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert [result["verdict"] for result in stored(project / "reports/latest")] == ["pass"] * 3
    assert {path.name for path in project.iterdir()} == {"conftest.py", "pyproject.toml", "pytest.ini", "reports"}


def test_from_a_wheel_the_suites_run_in_their_pytest(repository, project, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository, check=True)
    programs = install(next(tmp_path.glob("*.whl")), tmp_path / "env")
    (project / "tests").mkdir()
    (project / "tests/conftest.py").write_text("import pytest\n\n@pytest.fixture\ndef engine():\n    return 'theirs'")
    (project / "tests/test_state.py").write_text("def check_their_own(engine):\n    assert engine == 'theirs'")
    checked = run(programs / "python", "-m", "pytest", "--inferdiff", "-n", "1", cwd=project)
    assert checked.returncode == 1, checked.stdout + checked.stderr
    assert "1 failed, 3 passed" in checked.stdout
    results = {result["check"]: result for result in stored(project / "reports/latest")}
    assert results["cache_equals_no_cache[dynamic]"]["verdict"] == "pass"
    assert results["chunked_prefill_equals_whole"]["known"]["id"] == "mamba-scan-restarts"
    assert (project / "reports/latest/index.html").is_file()


def oldest(package):
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [floor] = (
        each.version for need in needs if need.name == package for each in need.specifier if each.operator == ">="
    )
    return floor


def test_beside_the_oldest_transformers_it_replaces_nothing_and_its_main_job_is_green(repository, tmp_path):
    folder = tmp_path / "env"
    run(sys.executable, "-m", "venv", "--without-pip", folder, check=True)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    releases = "from importlib.metadata import version; print(version('transformers'), version('torch'))"
    seen = []
    for requirement in (f"transformers=={oldest('transformers')}", repository):
        installed = run(folder / "bin/python", "-m", "pip", "install", "--no-compile", requirement)
        assert installed.returncode == 0, installed.stderr
        seen.append(run(folder / "bin/python", "-c", releases, check=True).stdout.split())
    assert seen[0] == seen[1]
    assert seen[0][0].startswith(oldest("transformers"))
    # The sweep gives a window, experts and an encoder each check once.
    main_job = "check", "tiny:llama", "--accept=penalty-counts-padding"  # a real fault of that release
    for command in (main_job, ("sweep", "mistral", "mixtral", "t5", "--accept=packaged")):
        checked = run(folder / "bin/inferdiff", *command, "--device=cpu", cwd=tmp_path)
        assert checked.returncode == 0, checked.stdout + checked.stderr
        results = stored(tmp_path / "reports/latest")
        assert {result["run"]["environment"]["transformers"] for result in results} == {seen[0][0]}
        assert sum(result["verdict"] == "pass" for result in results) >= 25
    # Older releases word this refusal in another way. It is no crash.
    run(folder / "bin/inferdiff", "sweep", "minimax", "--check=[lookup]", "--device=cpu", cwd=tmp_path)
    [refused] = stored(tmp_path / "reports/latest")
    assert (refused["verdict"], refused["reason"].startswith("the engine refuses")) == ("not-run", True)


def test_from_a_wheel_the_nightly_job_runs_and_accepts_only_what_they_accept(repository, project, tmp_path):
    programs = install(repository, tmp_path / "env")
    night = [programs / "inferdiff", "nightly", "--device=cpu", "--profile=sweep", "--engine=transformers"]
    red, green = (run(*night, *more, cwd=project) for more in ([], ["--accept=mamba-scan-restarts"]))
    assert (red.returncode, green.returncode) == (1, 0), red.stdout + red.stderr + green.stdout + green.stderr
    results = stored(project / "reports/nightly")
    assert sorted(result["verdict"] for result in results) == ["diverged", "pass", "pass"]
