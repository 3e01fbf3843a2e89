"""A server is checked without torch and transformers, and all else says how to get them."""

import pytest

from inferdiff.core.results import read_results
from toy_server import faults, shared_url
from without_torch import ATTEMPT, without_torch

CHECK = "streamed_reply_equals_whole[text]"
ADVICE = "This needs torch, which is not installed. To get it, run `scripts/setup check` or `pip install .`"


@pytest.fixture(scope="module")
def url():
    return shared_url()


@pytest.fixture
def exit_code(tmp_path):
    def run(*command):
        ended = without_torch(*command, cwd=tmp_path)
        print(ended.stdout)
        assert ATTEMPT not in ended.stdout
        assert "Traceback" not in ended.stdout
        return ended.returncode

    return run


def test_a_finding_gets_its_diagnosis_its_script_and_its_report(url, exit_code, tmp_path):
    faulty = f"{url}#{faults.STREAM_LOSES_A_CHARACTER}"
    assert exit_code("inferdiff", "check", faulty, "--check", CHECK, "--diagnose", 600, "--out", "out") == 1
    [finding], _ = read_results(tmp_path / "out")
    assert finding.diagnosis["needs"] == "The fault needs streaming."
    assert finding.device == "cpu"
    assert "torch" not in finding.run["environment"]
    assert list(tmp_path.glob("out/repro/*.py"))
    assert exit_code("inferdiff", "report", "out", "--out", "again") == 1
    for folder in ("out", "again"):
        assert "The fault needs streaming." in (tmp_path / folder / "index.html").read_text()


def test_recorded_scores_are_a_reference(url, exit_code):
    healthy = f"{url}#{faults.HEALTHY}"
    assert exit_code("inferdiff", "record", healthy, "--sequences", 2, "--to", "before.jsonl") == 0
    assert exit_code("inferdiff", "compare", "before.jsonl", healthy) == 0


def test_pytest_checks_a_url_once_and_on_no_gpu(url, exit_code, tmp_path):
    options = f"--inferdiff-model={url}#{faults.HEALTHY}", f"--inferdiff-check={CHECK}", "--inferdiff-out=out"
    assert exit_code("pytest", "--disable-plugin-autoload", "-p", "inferdiff.plugin", "--inferdiff", *options) == 0
    [result], _ = read_results(tmp_path / "out")
    assert (result.verdict, result.device) == ("pass", "cpu")


@pytest.mark.parametrize("command", [["check", "tiny:llama"], ["nightly", "--device", "cpu"]])
def test_what_needs_torch_says_so_in_one_line(command, tmp_path):
    ended = without_torch("inferdiff", *command, cwd=tmp_path)
    [line] = [line for line in ended.stdout.splitlines() if not line.startswith(ATTEMPT)]
    assert ADVICE in line
    assert ended.returncode == 2
