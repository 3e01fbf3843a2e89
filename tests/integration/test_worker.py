"""A worker's death or hang costs one result, and no worker outlives its run. The faults are in the real engine."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from helpers import results_of, session_of, verdicts
from inferdiff import replay
from inferdiff.cli import doctor, main
from records import python, refusal, stored

ON_A_STATIC_PROMPT = """
import ctypes, os, pathlib, sys, ctranslate2
generate = ctranslate2.Generator.generate_batch

def faulty(*arguments, **options):
    if options.get("static_prompt"):
        print("last words", file=sys.stderr, flush=True)
        {}
    return generate(*arguments, **options)

ctranslate2.Generator.generate_batch = faulty
"""
HANG = "ctypes.PyDLL(None).sleep(600)"  # with the GIL held, so that no thread of the worker can end it


@pytest.fixture
def workers():
    """Lists those that this test started. The pytest run around it may hold one for its own checks."""
    me = psutil.Process()
    others = set(me.children(recursive=True))
    return lambda: [
        child for child in set(me.children(recursive=True)) - others if "worker.serve" in " ".join(child.cmdline())
    ]


@pytest.mark.parametrize(
    ("fault", "kind", "said"),
    [
        ("ctypes.string_at(0)", "crash:SIGSEGV", "died of SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "crash:SIGKILL", "memory runs out"),
        ("os._exit(3)", "crash:exit", "exited with code 3"),
        (HANG, "crash:timeout", "no answer for 5 s"),
    ],
)
def test_a_death_is_one_result_and_the_run_goes_on(fault, kind, said, python_with, workers):
    faulty = python_with(ON_A_STATIC_PROMPT.format(fault))
    options = {"engines": ["ctranslate2"], "python": faulty, "timeout": 5, "suites": ["decoding", "attention"]}
    results = results_of("tiny:llama", "[dynamic]", "reused_prefix", "one_beam", **options)
    crashed = results["reused_prefix_equals_fresh"]
    assert [result.verdict for result in results.values()] == ["pass", "crashed", "not-run"]
    assert "greedy search" in results["one_beam_equals_greedy"].reason  # which only a new worker can have said
    assert (crashed.kind, said in crashed.reason) == (kind, True)
    assert "last words" in crashed.details["stderr"]
    assert crashed.input["shared"]
    assert not workers()


def test_a_crash_replays_under_the_same_interpreter(python_with, tmp_path):
    faulty = python_with(ON_A_STATIC_PROMPT.format("os.kill(os.getpid(), 9)"))
    chosen = ["--engine", "ct2", "--dtype", "float32", "--check", "reused", "--python", faulty]
    assert main(["check", "tiny:llama", *chosen, "--out", str(tmp_path / "out")]) == 1
    assert "last words" in (tmp_path / "out/index.html").read_text()
    [finding] = stored(tmp_path / "out")
    assert replay(finding) == 1
    assert replay(finding | {"run": {}}) == 0


def test_a_death_while_loading_is_one_result(python_with):
    faulty = python_with("import os, ctranslate2\nctranslate2.Generator = lambda *a, **k: os.abort()")
    results = results_of("tiny:llama", engines=["ctranslate2"], python=faulty, suites=["decoding"])
    first, *rest = results.values()
    assert (first.verdict, first.reason.endswith("while loading.")) == ("crashed", True)
    assert {result.reason for result in rest} == {"the engine crashed while loading the model"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_hung_worker_ends_with_its_run(stop, python_with, tmp_path, workers):
    mark = tmp_path / "hanging"
    faulty = python_with(ON_A_STATIC_PROMPT.format(f"pathlib.Path({str(mark)!r}).touch(); {HANG}"))
    chosen = [
        "--engine",
        "ct2",
        "--dtype",
        "float32",
        "--check",
        "reused",
        "--python",
        faulty,
        "--out",
        tmp_path / "out",
    ]
    with subprocess.Popen([sys.executable, "-m", "inferdiff", "check", "tiny:llama", *chosen]) as run:
        while run.poll() is None and not mark.exists():
            time.sleep(0.05)
        found = workers()
        run.send_signal(stop)
    [worker] = found
    psutil.wait_procs([worker], timeout=5)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_transformers_and_its_reference_run_in_a_worker(python_with):
    code = "import transformers\ntransformers.__version__ += '+worker'"
    results = results_of("tiny:mamba", "[dynamic]", "one_beam", python=python_with(code))
    assert results["one_beam_equals_greedy"].verdict == "pass"
    assert results["one_beam_equals_greedy"].run["environment"]["transformers"].endswith("+worker")


@pytest.mark.parametrize(
    ("engine", "module", "command"),
    [
        ("ctranslate2", "ctranslate2", "pip install ctranslate2"),
        ("llamacpp", "llama_cpp", "inferdiff worker llamacpp"),
    ],
)
def test_a_missing_engine_is_not_run_and_says_how_to_get_it(engine, module, command, python_with):
    without = python_with(f"import sys\nsys.modules[{module!r}] = None")
    summary = session_of("tiny:llama", engines=[engine], python=without).summary
    assert summary.exit_code == 2
    assert all(result.verdict == "not-run" and command in result.reason for result in summary.results)


def test_doctor_says_how_to_get_a_missing_engine(python_with, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "executable", python_with("import sys\nsys.modules['ctransformers'] = None"))
    monkeypatch.setattr(doctor, "_try_builds", lambda *_: None)
    assert main(["doctor"]) == 0
    assert "pip install ctransformers" in capsys.readouterr().out


def test_an_interpreter_that_cannot_be_a_worker(python_with, capsys):
    results = results_of("tiny:llama", "[dynamic]", python=python_with("import os\nos._exit(1)"))
    assert verdicts(results) == {"cache_equals_no_cache[dynamic]": "not-run"}
    assert "cannot be a worker" in results["cache_equals_no_cache[dynamic]"].reason
    assert "neither an interpreter" in python("-m", "inferdiff", "check", "x", "--python", "./missing").stderr
    assert "does not run as int8" in refusal(capsys, "check", "tiny:llama", "--dtype", "int8")
