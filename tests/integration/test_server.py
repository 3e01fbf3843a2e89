"""The real llama-server, against transformers. Faults come from its own flags, or from a proxy before it."""

import functools
import os
import re
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
import urllib3

import converted
import inferdiff
from helpers import result_of, results_of, session_of, verdicts
from inferdiff.core.errors import NotRun
from inferdiff.core.options import Options
from inferdiff.core.trace import Greedy, Precision
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.plugin.launch import run_suites
from records import python, stored
from reproducing import command_of, replay_command_of, replay_exits, require_readable, shell_exits
from serving import llama_server, proxy, tiny_file

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
PROMPTS, LONG, LOAD = "prompts_match_the_reference", "long_prompt_matches_the_reference", "load_equals_alone"
STREAMED, CACHED = "streamed_equals_whole", "cached_prefix_equals_cold"
COMPARED = {"reference": "tiny:llama", "dtype": None, "diagnose": 0}
WITH_BPE = COMPARED | {"reference": "tiny:bpe"}
ALONE = COMPARED | {"reference": None}
FAILURE = 500, '{"error": {"message": "no room"}}', {}


@pytest.fixture(scope="module")
def served_file(tmp_path_factory):
    return tiny_file("llama", tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(served_file):
    with llama_server(served_file) as running:
        yield running


def test_a_healthy_server_passes(bpe_server):
    results = results_of(f"{bpe_server.url}/v1/", suites=("decoding", "serving"), **WITH_BPE)
    assert set(verdicts(results).values()) == {"pass"}
    assert results.keys() > {PROMPTS, LONG, LOAD, STREAMED, CACHED, "reused_prefix_equals_fresh"}
    assert all(path.startswith("overlapping requests") for path in results[LOAD].paths)
    assert all(path.startswith("prefix from the cache") for path in results[CACHED].paths)
    assert (results[LONG].dtype, results[LONG].sensitivity < 0.05) == ("float32", True)
    assert "a cache that is not quantized" in results[LONG].details["caveat"]


def test_sampling_defaults_and_flash_attention_raise_no_alarm(served_file):
    sampling = ("--temp", 1.5, "--repeat-penalty", 1.8, "--dry-multiplier", 2, "--mirostat", 2, "--ignore-eos")
    with llama_server(served_file, "--flash-attn", "on", "--kv-unified", *sampling) as server:
        assert set(verdicts(results_of(server.url, PROMPTS, LOAD, **COMPARED)).values()) == {"pass"}


def test_a_wrong_rope_base_diverges(bpe_file):
    with llama_server(bpe_file, "--rope-freq-base", 9000) as wrong:
        assert set(verdicts(results_of(wrong.url, PROMPTS, LONG, **WITH_BPE)).values()) == {"diverged"}


def reply_to_the_curl_line(script):
    [line] = re.findall("# Request: (.*)", script.read_text())
    variables = os.environ | {"no_proxy": "127.0.0.1"}
    return subprocess.run(line, shell=True, cwd=script.parent, env=variables, capture_output=True, text=True).stdout


def test_a_finding_is_shrunk_and_its_script_tells_two_servers_apart(server, served_file, tmp_path):
    with llama_server(served_file, "--rope-freq-base", 9000) as wrong:
        result = result_of(wrong.url, LONG, **COMPARED | {"diagnose": 600, "out": tmp_path})
        assert (result.verdict, result.kind) == ("diverged", "scores")
        assert len(result.input["prompt"]) < 275
        script, [finding] = tmp_path / result.repro, stored(tmp_path)
        require_readable(script)
        assert [python("-I", script, *url).returncode for url in ([], [server.url])] == [1, 0]
        assert '"logprobs"' in reply_to_the_curl_line(script)
        assert [inferdiff.replay(finding | {"model": each.url}) for each in (wrong, server)] == [1, 0]
    assert (python("-I", script).returncode, inferdiff.replay(finding)) == (2, 2)


def test_a_quantized_file_is_judged_against_its_own_weights(bpe_file, quantize):
    small = quantize(bpe_file)
    with llama_server(small) as server:
        results = results_of(server.url, PROMPTS, LONG, **COMPARED | {"reference": str(small)})
        assert {(each.verdict, each.dtype) for each in results.values()} == {("pass", "q4_0")}
        assert "Name that file as the reference" in session_of(server.url, **COMPARED).error
        assert "32.00 bits a weight against 4." in session_of(server.url, reference=str(bpe_file), dtype=None).error
    with llama_server(small, "--rope-freq-base", 5000) as server:
        assert result_of(server.url, LONG, **COMPARED | {"reference": str(small)}).verdict == "diverged"


def test_what_the_server_does_not_say_can_be_told(tiny_folder, tmp_path):
    half = converted.gguf_of(original := tiny_folder(head_dim=32), tmp_path / "half.gguf", "float16")
    compared = COMPARED | {"reference": str(original)}
    with llama_server(half) as server:
        assumed, told = (result_of(server.url, PROMPTS, **compared | {"dtype": each}) for each in (None, "float16"))
        assert "runs 16-bit weights" in session_of(server.url, **COMPARED | {"dtype": "float32"}).error
    assert [(each.verdict, "bfloat16" in each.details["caveat"]) for each in (assumed, told)] == [
        ("pass", True),
        ("pass", False),
    ]
    assert told.sensitivity < assumed.sensitivity
    with llama_server(half, "--flash-attn", "on", "-ctk", "q8_0", "-ctv", "q8_0") as server:
        result = result_of(server.url, LONG, **compared | {"dtype": "int8_float16"})
    assert (result.verdict, "not quantized" in result.details["caveat"]) == ("pass", False)


def with_another_token(exchange):
    first, *rest = exchange.body["prompt"]
    return exchange.forward(prompt=[first + 1, *rest])


def leaks_between_requests():
    active = []

    def tamper(exchange):
        active.append(exchange)
        try:
            time.sleep(0.02 * (exchange.body.get("max_tokens", 0) > 4))
            return with_another_token(exchange) if exchange.body and len(active) > 1 else exchange.forward()
        finally:
            active.remove(exchange)

    return tamper


def keeps_a_stale_prefix(exchange):
    if exchange.body.get("cache_prompt"):
        prompt = exchange.body["prompt"]
        return exchange.forward(prompt=[*prompt[:-2], prompt[-2] + 1, prompt[-1]])
    return None


def reads_a_stream_wrongly(exchange):
    return with_another_token(exchange) if exchange.body.get("stream") else None


def miscounted(text):
    return text.replace('"total_tokens":', '"total_tokens":1')


def in_streams(edit):
    return lambda exchange: exchange.forward(edit) if exchange.body.get("stream") else None


def without_event(index):
    def edit(text):
        events = text.split("\n\n")
        del events[index]
        return "\n\n".join(events)

    return in_streams(edit)


@pytest.mark.parametrize(
    ("check", "tamper", "kinds", "hint"),
    [
        (LOAD, leaks_between_requests(), {"scores"}, "concurrent requests probably leak"),
        (CACHED, keeps_a_stale_prefix, {"scores"}, "cached prefix is probably stale"),
        (STREAMED, reads_a_stream_wrongly, {"scores"}, "probably in streaming"),
        (STREAMED, without_event(1), {"reply"}, ""),
        (STREAMED, without_event(-4), {"reply"}, ""),
        (STREAMED, in_streams(lambda text: text.replace('"text":"[', '"text":"')), {"reply"}, ""),
    ],
)
def test_a_fault_on_one_path(check, tamper, kinds, hint, server):
    with proxy(server.url, tamper) as url:
        results = results_of(url, PROMPTS, check, **COMPARED)
    assert verdicts(results) == {PROMPTS: "pass", check: "diverged"}
    assert results[check].kind in kinds
    assert hint in (results[check].hint or "")


@pytest.mark.parametrize(
    ("check", "tamper", "kind"),
    [
        (LOAD, leaks_between_requests(), "scores"),
        (STREAMED, reads_a_stream_wrongly, "scores"),
        (STREAMED, lambda exchange: FAILURE if exchange.body.get("stream") else None, "crash:HTTP500"),
        (PROMPTS, lambda exchange: exchange.forward(miscounted), "reply"),
    ],
    ids=["at once", "streamed", "crash of a stream", "reply"],
)
def test_the_printed_command_of_a_fault_on_one_path(check, tamper, kind, server, tmp_path):
    with proxy(server.url, tamper) as url:
        result = result_of(url, check, **COMPARED)
        assert result.kind == kind, result.reason
        command = command_of(result, tmp_path)
        assert "Traceback" not in shell_exits(1, command)
        shell_exits(0, command, server.url)


def test_a_crash_under_the_status_200_gets_a_script_that_sees_it(server, tmp_path):
    def empty_for_long_prompts(exchange):
        return (200, "null", {}) if is_faulty and len(exchange.body.get("prompt", ())) > 40 else None

    is_faulty = True
    with proxy(server.url, empty_for_long_prompts) as url:
        result = result_of(url, LONG, **COMPARED)
        assert result.kind == "crash:empty"
        command = replay_command_of(result, tmp_path)
        replay_exits(1, command)
        is_faulty = False
        replay_exits(0, command)


def test_the_diagnosis_and_script_of_a_stale_prefix(server, tmp_path):
    with proxy(server.url, keeps_a_stale_prefix) as url:
        result = result_of(url, CACHED, **COMPARED | {"diagnose": 600, "out": tmp_path})
        assert "needs a reused prefix" in result.diagnosis["needs"]
        assert reply_to_the_curl_line(tmp_path / result.repro).count('"choices"') == 2
        command = command_of(result, tmp_path)
        shell_exits(1, command)
        shell_exits(0, command, server.url)


def test_a_path_that_was_not_seen_is_not_run(server):
    turn = threading.Lock()

    def one_by_one_and_cold(exchange):
        with turn:
            return exchange.forward(cache_prompt=False)

    with proxy(server.url, one_by_one_and_cold) as url:
        results = results_of(url, LOAD, CACHED, **COMPARED)
    assert set(verdicts(results).values()) == {"not-run"}
    assert "not seen to overlap" in results[LOAD].reason
    assert "use of its cache" in results[CACHED].reason


def test_one_slot_takes_no_load(served_file):
    with llama_server(served_file, "-np", 1) as server, pytest.raises(NotRun, match="--parallel 2"):
        engine_of(server.url).crowd([[5], [6]], Greedy(4))


def engine_of(url):
    return ServerEngine(describe(url, 30), 30, Precision.plain("float32"), None, None)


def test_tokens_that_a_reply_leaves_out_are_found(bpe_server):
    """A random model often stops within a character. The server's own endpoint gives the ids of all tokens."""
    engine, apart = engine_of(bpe_server.url), 0
    for start in range(5, 25):
        prompt = [start, start + 100, start + 200]
        body = {"prompt": prompt, "n_predict": 16, "temperature": 0, "return_tokens": True, "cache_prompt": False}
        actual = urllib3.request("POST", f"{bpe_server.url}/completion", json=body).json()["tokens"]
        [whole], [streamed] = engine.generate([prompt], Greedy(16)), engine.stream([prompt], Greedy(16))
        assert list(whole.tokens) == list(streamed.tokens) == actual
        apart += len(whole.asked_apart)
    assert apart > 20


def test_without_a_reference_a_server_is_compared_with_itself(server):
    def shifted(by, text):
        return re.sub(r'"logprob":(-[\d.]+)', lambda found: f'"logprob":{float(found[1]) - by}', text)

    # This file's stand-in vocabulary cannot encode text, so it takes no chat.
    results = results_of(server.url, suites=("decoding", "serving", "sense"), **ALONE)
    assert {results[check].verdict for check in (LOAD, STREAMED, CACHED, "drawn_schedule_equals_alone")} == {"pass"}
    assert [(each.check, each.reason) for each in results.values() if each.is_finding] == []
    assert results[PROMPTS].verdict == "not-run"
    assert f"inferdiff compare FILE.gguf {server.url}" in results[PROMPTS].reason
    for by, verdict in ((0.01, "pass"), (1, "diverged")):
        with proxy(server.url, in_streams(functools.partial(shifted, by))) as url:
            assert result_of(url, STREAMED, **ALONE).verdict == verdict
    with proxy(server.url, in_streams(lambda text: text.replace('"text":"[', '"text":"'))) as url:
        assert result_of(url, STREAMED, **ALONE).details["signs"] == ["wrong-text"]
    with proxy(server.url, lambda exchange: exchange.forward(temperature=2)) as url:
        sampled = result_of(url, STREAMED, **ALONE)
    assert ("its scores prefer" in sampled.reason, "not-greedy" in sampled.tags) == (True, True)


def test_a_server_that_dies_loses_no_earlier_result(served_file, tmp_path):
    def kill_before(check, *_):
        if CACHED in check:
            server.kill()
            server.wait()
        started.append(check)

    started = []
    with llama_server(served_file) as server:
        progress = SimpleNamespace(starts=kill_before, ends=lambda _: None)
        session = run_suites(Options([server.url], "tiny:llama", device="cpu", out=tmp_path), progress)
    assert f"Cannot reach {server.url}" in session.error
    assert CACHED in started[-1]
    found, done = [each["verdict"] for each in stored(tmp_path)], len(started) - 1
    assert (found[:done].count("pass") >= 7, set(found[done:])) == (True, {"not-run"})
    assert (session.summary.exit_code, (tmp_path / "index.html").is_file()) == (2, True)


def test_an_error_on_a_valid_request_is_a_crash(server, tmp_path):
    def fails_on_long_prompts(exchange):
        return FAILURE if len(exchange.body.get("prompt", ())) > 40 else None

    with proxy(server.url, fails_on_long_prompts) as url:
        result = result_of(url, LONG, **COMPARED | {"out": tmp_path})
        assert (result.verdict, result.kind, "no room" in result.reason) == ("crashed", "crash:HTTP500", True)
        command = command_of(result, tmp_path)
        shell_exits(1, command)
        shell_exits(0, command, server.url)
