"""The real vLLM and Ollama, which inferdiff starts and stops itself."""

import contextlib
import itertools
import re
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest

import converted
from helpers import in_the_order_of, result_of, results_of, session_of, verdicts
from inferdiff.core.errors import NotRun
from inferdiff.core.options import SUITES
from inferdiff.core.serving import PromptScores
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.process import Process, free_port
from reproducing import command_of, shell_exits
from serving import AS_THE_MODEL_IN_OLLAMA, chat_file, ollama_server, proxy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
RUN = {"dtype": None, "diagnose": 0, "timeout": 200}


def listening():
    return {
        (own.laddr.ip, own.laddr.port)
        for child in psutil.Process().children(recursive=True)
        for own in child.net_connections()
        if own.status == psutil.CONN_LISTEN
    }


@contextlib.contextmanager
def stopping_late():
    """A run's call to stop its server takes effect only at the end of this block, so the server can be used again."""
    stop = Process.stop
    with contextlib.ExitStack() as stops:

        def late(process):
            return stops.callback(stop, process) if listening() else stop(process)

        with mock.patch.object(Process, "stop", late):
            yield


def assert_scripts_read_its_scores(url, folder):
    """Behind a proxy that stretches each log-probability, in whole replies and then in streams."""

    def stretched(text):
        return re.sub(r"(?<=[:,\[])-\d+\.\d+(?:e-?\d+)?", lambda score: str(1.1 * float(score[0])), text)

    for check, in_streams in (("prompts_match", False), ("streamed_equals_whole", True)):

        def tamper(exchange, in_streams=in_streams):
            return exchange.forward(stretched) if bool(exchange.body.get("stream")) == in_streams else None

        with proxy(url, tamper) as wrong:
            result = result_of(wrong, check, reference="tiny:chat", **RUN | {"dtype": "float32"})
            assert result.kind == "scores", result.reason
            command = command_of(result, folder)
            assert "Traceback" not in shell_exits(1, command)
            shell_exits(0, command, url)


def test_vllm_passes_on_loopback_and_is_stopped(tmp_path):
    """A start takes half a minute, so one run also has wrong ranks from the second case on, and scripts use it too."""
    converted.worker("vllm")
    real, calls, addresses = ServerEngine.prompt_scores, itertools.count(), set()
    urls = set()
    of_other_tests = listening()

    def ranked_from_zero(engine, tokens):
        addresses.update(listening() - of_other_tests)
        urls.add(engine.served.root)
        shift = bool(next(calls))
        rows = real(engine, tokens).rows
        return PromptScores([[(token, score, rank - shift) for token, score, rank in row] for row in rows])

    options = {"engines": ["vllm"], "server_args": "--enable-auto-tool-choice --tool-call-parser hermes"}
    suites = [each for each in SUITES if each in ("decoding", "serving", "chat", "sampling", "lora")]
    with stopping_late():
        with mock.patch.object(ServerEngine, "prompt_scores", ranked_from_zero):
            results = results_of("tiny:chat", suites=suites, **options, **RUN)
        [url] = urls
        assert_scripts_read_its_scores(url, tmp_path)
    ranks = results.pop("prompt_logprobs_are_right")
    assert (ranks.kind, ranks.cases) == ("logprobs", 2)
    left = {name: each.reason for name, each in results.items() if each.verdict != "pass" and not each.kind}
    assert (left, [name for name, each in results.items() if each.is_finding]) == ({}, [])
    assert results.keys() > {"adapter_stays_in_its_rows", "drawn_schedule_equals_alone", "tool_call_is_parsed[auto]"}
    for name, most in ranks.run["traffic"].items():
        assert sum(each.details["sent"][name] for each in results.values()) <= most
    assert ({address for address, _ in addresses}, listening() & addresses) == ({"127.0.0.1"}, set())


def test_ollamas_own_faults_are_found_and_known():
    converted.worker("ollama")
    checks = "reply_is_right", "temperature_zero", "truncated[message]"
    results = results_of("tiny:chat", *checks, engines=["ollama"], **RUN)
    known = ["ollama-replaces-template", "ollama-default-penalty", "ollama-truncates-silently"]
    assert [each.get("id") for each in in_the_order_of(checks, results, "known")] == known
    assert all(each.is_red for each in results.values())


def test_an_ollama_that_is_set_up_as_the_model_passes_by_its_url(tmp_path):
    with ollama_server(chat_file(tmp_path), AS_THE_MODEL_IN_OLLAMA) as url:
        results = results_of(url, reference="tiny:chat", accept=["ollama-truncates-silently"], **RUN)
        as_its_file = result_of(url, "reply_is_right", reference=str(tmp_path / "chat.gguf"), **RUN)
    assert [name for name, each in results.items() if each.is_red] == ["tools_and_results_reach_the_model"]
    passed = {name for name, verdict in verdicts(results).items() if verdict == "pass"}
    assert passed > {"pooled_scores_have_no_bias", "tool_call_is_parsed[auto]", "tokens_follow_the_setting[top_p]"}
    assert results["prompt_is_never_truncated[message]"].accepted
    assert as_its_file.verdict == "pass"


def test_a_finding_says_which_features_it_needs(tmp_path):
    converted.worker("ollama")
    chat_file(tmp_path)
    wrong = converted.gguf_of(tmp_path / "chat", tmp_path / "wrong.gguf", metadata={"llama.rope.freq_base": 100.0})
    options = {"reference": str(tmp_path / "chat"), "engines": ["ollama"], "dtype": None}
    result = result_of(wrong, "prompts_match", **options)
    assert result.diagnosis["flags"] == []
    assert "also shows with the optimisations off, in OLLAMA_NUM_PARALLEL=1" in result.diagnosis["needs"]


def test_a_wrong_norm_of_a_quantized_file_shows_in_ollama(tmp_path, quantize):
    converted.worker("ollama")
    chat_file(tmp_path)
    norm = "blk.0.ffn_norm.weight"
    wrong = converted.gguf_of(tmp_path / "chat", tmp_path / "wrong.gguf", tensor=(norm, lambda values: values + 1))
    results = results_of(
        quantize(wrong), "match_the_original", reference=str(tmp_path / "chat"), engines=["ollama"], **RUN
    )
    assert verdicts(results) == {"metadata_match_the_original": "pass", "tensors_match_the_original": "diverged"}
    assert results["tensors_match_the_original"].diagnosis["tensor"] == norm


@pytest.mark.parametrize(
    ("engine", "arguments", "says"),
    [
        ("vllm", "--ho=0.0.0.0", "cannot have --host"),
        ("vllm", "--tool-call-parser 'hermes", "No closing quotation"),
        ("ollama", "OLLAMA_HOST=0.0.0.0", "is none"),
        ("transformers", "--enforce-eager", "add --engine vllm or ollama"),
    ],
)
def test_arguments_that_would_open_the_server_are_refused(engine, arguments, says):
    assert says in session_of("tiny:chat", engines=[engine], server_args=arguments, **RUN).error


def test_a_server_ends_with_a_run_that_is_killed(tmp_path):
    code = f"""
import pathlib, time
from inferdiff.engines.server.process import Process, free_port
Process("It", free_port(), pathlib.Path({str(tmp_path / "log")!r}), 60).start(["sleep", "600"], {{}})
"""
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        while not (sleeping := [each for each in psutil.Process(run.pid).children(True) if each.name() == "sleep"]):
            time.sleep(0.05)
        run.kill()
    psutil.wait_procs(sleeping, timeout=10)
    assert not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in sleeping)


def test_a_server_that_does_not_start_says_why(tmp_path):
    code = "print('WARNING This can cause OSError: Too many open files', flush=True); raise ValueError('no such head')"
    with pytest.raises(NotRun, match="It did not start: ValueError: no such head"):
        Process("It", free_port(), tmp_path / "log", 60).start([sys.executable, "-c", code], {})
