"""What goes wrong around a server, and where its key may go. The server is the real llama-server."""

import base64
import itertools
import json
import re
import signal
import time
from unittest import mock

import pytest
import urllib3

from helpers import result_of, session_of
from inferdiff.cli import main
from inferdiff.core.errors import Crash, UsageError
from inferdiff.engines.server import proxies, retries
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.token_replies import complete
from records import python, refusal, stored
from serving import free_port, llama_server, proxy, tiny_file

pytestmark = pytest.mark.slow
KEY = "sk-only/for+this-test"
LONG = "long_prompt_matches_the_reference"
COMPARED = {"reference": "tiny:llama", "dtype": None, "diagnose": 0}


@pytest.fixture(scope="module")
def served_file(tmp_path_factory):
    return tiny_file("llama", tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def url(served_file):
    with llama_server(served_file, "--api-key", KEY, "--alias", "first") as server:
        yield server.url


@pytest.fixture(autouse=True)
def _key_and_short_pauses(monkeypatch):
    monkeypatch.setenv("INFERDIFF_API_KEY", KEY)
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.002)


def dying(server, past):
    """Kills the server as it gets a prompt of more tokens than this."""
    connection = urllib3.connection.HTTPConnection
    send = connection.request

    def request(self, method, url, body=None, **more):
        fatal = body and server.poll() is None and len(json.loads(body).get("prompt", ())) > past
        if fatal:
            server.send_signal(signal.SIGSTOP)  # or it might answer first
        send(self, method, url, body, **more)
        if fatal:
            server.kill()
            server.wait()

    return mock.patch.object(connection, "request", request)


def completions(answer):
    return lambda exchange: answer(exchange) if exchange.body else None


def test_the_key_reaches_no_file_and_no_terminal(url, tmp_path, capsys, monkeypatch):
    def echoes(exchange):
        said, prompt = f"Bearer {KEY[:-2]} or {KEY[:12]}***{KEY[-4:]}", exchange.body["prompt"]
        said += f" or {base64.b64encode(f'Bearer {KEY}'.encode()).decode()}"
        if exchange.body.get("stream"):
            return exchange.forward(lambda text: text.replace('"text":"', f'"text":"{said}'))
        if exchange.body.get("cache_prompt"):
            return 400, json.dumps({"detail": [{"input": said}]}), {}
        if len(prompt) > 200 and "id_slot" not in exchange.body:
            return 500, json.dumps({"error": {"message": f"{'x' * 180} {said}"}}), {}
        return exchange.forward(lambda text: text.replace('"system_fingerprint":"', f'"system_fingerprint":"{said} '))

    with proxy(url, completions(echoes)) as echoing:
        checks = [f"--check={each}" for each in (LONG, "streamed_equals", "reused")]
        assert (
            main(["compare", "tiny:llama", echoing, *checks, "--device=cpu", "--diagnose=0", f"--out={tmp_path}"]) == 1
        )
        assert [each["verdict"] for each in stored(tmp_path)] == ["not-run", "crashed", "diverged"]
        script = tmp_path / stored(tmp_path)[1]["repro"]
        with_key = python("-I", script)
        monkeypatch.delenv("INFERDIFF_API_KEY")
        assert (with_key.returncode, python("-I", script, url).returncode) == (1, 2)
    files = [path.read_text(errors="replace") for path in tmp_path.rglob("*") if path.is_file()]
    everything = "".join([*files, *capsys.readouterr(), with_key.stdout, with_key.stderr])
    assert "Bearer [key]" in everything
    assert KEY[:7] not in everything
    assert base64.b64encode(f"Bearer {KEY}".encode()).decode()[12:24] not in everything


@pytest.mark.parametrize(
    ("key", "said"),
    [("", "Put its API key in INFERDIFF_API_KEY"), ("wrong-key", "refuses the key"), ("wrong\nkey", "line break")],
)
def test_a_missing_or_wrong_key(key, said, url, monkeypatch, capsys):
    monkeypatch.setenv("INFERDIFF_API_KEY", key)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # it would open this server, if it were sent
    errors = refusal(capsys, "check", url)
    assert (said in errors, "wrong" in errors) == (True, False)


@pytest.mark.parametrize(
    "shape",
    [
        "http://me:secret@{}",
        "me:secret@{}",
        "http://{}/v1?key=secret",
        "http://me:secret#1@{}",
        f"http://{{}}/{KEY}/secret",
    ],
)
def test_a_url_with_a_secret_is_refused_unseen(shape, url, capsys):
    named = shape.format(url.removeprefix("http://"))
    for arguments in (["check", named], ["compare", named, "tiny:llama"]):
        assert "secret" not in refusal(capsys, *arguments)


def test_no_redirect_is_followed(url):
    seen = []
    with (
        proxy(url, seen.append) as other,
        proxy(url, lambda _: (307, "", {"Location": f"{other}/v1/models?token=secret"})) as first,
        pytest.raises(UsageError, match=r"redirects to http://127\.0\.0\.1:\d+/v1/models\. No"),
    ):
        describe(first, 30)
    assert not seen


def test_a_proxy_is_used_but_not_for_loopback(url, monkeypatch):
    seen = []
    with proxy(url, seen.append) as between:
        monkeypatch.setenv("http_proxy", between.replace("//", "//me:pw@"))
        monkeypatch.setenv("no_proxy", "")
        assert (describe(url, 30).model, seen) == ("first", [])
        monkeypatch.setattr(proxies, "_is_loopback", lambda host: False)
        assert describe(url, 30).model == "first"
    assert (seen[0].path, seen[0].headers["Proxy-Authorization"]) == (f"{url}/v1/models", "Basic bWU6cHc=")


def test_a_busy_server_is_asked_again(url):
    def dropped():
        raise ConnectionError

    def busy(exchange):
        times.append(time.monotonic())
        return answers.pop(0)() if answers else None

    times, answers = [], [dropped, lambda: (503, "Loading model", {}), lambda: (429, "", {"Retry-After": "1"})]
    with proxy(url, completions(busy)) as limited:
        assert describe(limited, 30).slots == 4
    assert times[3] - times[2] >= 1


@pytest.mark.parametrize(("headers", "tries"), [({}, 9), ({"Retry-After": "3600"}, 1)])
def test_a_rate_limit_that_stays_ends_the_run_and_is_no_finding(headers, tries, url):
    def limited(exchange):
        if len(exchange.body["prompt"]) < 200:
            return None
        refused.append(exchange)
        return 429, '{"error": {"message": "slow down"}}', headers

    refused = []
    with proxy(url, completions(limited)) as limiting:
        session = session_of(limiting, "reused", LONG, "cached", **COMPARED)
    assert ("still answers 429" in session.error, "slow down" in session.error, len(refused)) == (True, True, tries)
    assert [each.verdict for each in session.summary.results] == ["pass", "not-run", "not-run"]


def test_a_server_that_hangs_costs_one_timeout(url):
    asked = []
    with proxy(url, completions(lambda exchange: asked.append(time.sleep(1)))) as slow:
        waiting = Client(slow, 0.2)
        for _ in range(2):
            with pytest.raises(UsageError, match=r"within 0\.2 s\. See --timeout"):
                complete(waiting, {"prompt": [5], "max_tokens": 1})
        time.sleep(1.2)
    assert len(asked) == 1


def test_a_server_that_dies_in_a_request_has_crashed(served_file):
    with llama_server(served_file) as server, dying(server, past=0):
        talking = Client(server.url, 30)
        with pytest.raises(Crash, match="broke off during this request"):
            complete(talking, {"prompt": [5], "max_tokens": 1000, "ignore_eos": True})
    with pytest.raises(UsageError, match="has stopped"):
        complete(talking, {"prompt": [5]})


def test_a_stored_input_that_kills_the_server_again_ends_its_check_and_not_the_run(served_file, tmp_path):
    port = free_port()
    for _ in range(2):
        with llama_server(served_file, port=port) as server, dying(server, past=200):
            session = session_of(server.url, LONG, out=tmp_path, **COMPARED)
        assert [(each.verdict, each.kind) for each in session.summary.results] == [("crashed", "crash:died")]
        assert session.error is None
    assert session.summary.results[0].details["replayed"]


def test_a_stream_that_is_cut_off_is_a_crash(url):
    with (
        proxy(url, lambda exchange: exchange.forward(lambda text: text[: len(text) // 2])) as cutting,
        pytest.raises(Crash, match="cut off"),
    ):
        complete(Client(cutting, 30), {"prompt": [5], "max_tokens": 9, "ignore_eos": True, "stream": True})


OUT_OF_MEMORY = 500, '{"error": {"message": "CUDA out of memory"}}', {}


def without(field, value):
    return lambda exchange: exchange.forward(
        lambda text: re.sub(rf'"{field}":(?:"[^"]*"|\{{"content":.*\}}\]\}}\]\}})', f'"{field}":{value}', text)
    )


@pytest.mark.parametrize(
    ("fault", "fails", "kind"),
    [
        (lambda _: OUT_OF_MEMORY, lambda count: count % 10, "crash:HTTP500"),
        (lambda _: OUT_OF_MEMORY, lambda count: count == 0, "crash:HTTP500"),
        (lambda _: (200, "null", {}), lambda count: count == 2, "crash:empty"),
        (without("text", '""'), lambda count: count == 2, "crash:empty"),
        (without("logprobs", "null"), lambda count: count == 2, "crash:empty"),
    ],
    ids=["nine of ten", "only the first", "null", "no text", "no scores"],
)
def test_a_server_that_fails_on_some_requests_is_red(fault, fails, kind, url):
    counts = itertools.count()
    with proxy(url, completions(lambda exchange: fault(exchange) if fails(next(counts)) else None)) as failing:
        summary = session_of(failing, "prompts_match", **COMPARED).summary
    assert (summary.exit_code, [(each.verdict, each.kind) for each in summary.results]) == (1, [("crashed", kind)])


@pytest.mark.parametrize(
    ("tamper", "said"),
    [
        (lambda _: (200, "<html>It works!</html>", {}), "no OpenAI-compatible server: /v1/models gives no list"),
        (lambda _: (404, "", {}), "/v1/models gives status 404"),
        (completions(lambda exchange: exchange.forward(logprobs=0)), "gives no log-probabilities"),
        (completions(lambda exchange: exchange.forward(grammar="(")), "cannot be checked"),
        (completions(lambda _: (200, "[1]", {})), "not a completion"),
    ],
)
def test_what_cannot_be_checked_is_named(tamper, said, url, capsys):
    with proxy(url, tamper) as other:
        assert said in refusal(capsys, "compare", "tiny:llama", other)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("check NOWHERE", "Connection refused"),
        ("check 127.0.0.1:PORT", "starts with http://"),
        ("check ftp://127.0.0.1:PORT", "no URL of a server"),
        ("compare tiny:bpe URL", "tiny:bpe is not the model that"),
        ("compare tiny:t5 URL", "encoder-decoder"),
        ("compare URL tiny:llama", "Name the original first"),
        ("check tiny:llama --engine server", "--engine server needs the URL"),
        ("check tiny:llama --served-model first", "--served-model needs the URL"),
        ("check URL --engine llamacpp", "is a model for --engine server"),
        ("check URL --served-model second", "does not serve second. Choose with --served-model: first"),
        ("check URL --dtype float16", "runs float32 weights"),
        ("check URL --dtype float16 --dtype float32", "one --dtype"),
    ],
)
def test_bad_usage(arguments, said, url, capsys):
    named = arguments.replace("NOWHERE", f"http://127.0.0.1:{free_port()}").replace("URL", url)
    assert said in refusal(capsys, *named.replace("PORT", url.rpartition(":")[2]).split())


def test_one_of_several_models_is_a_part_of_the_name(url):
    def with_a_second(exchange):
        asked.add(exchange.body.get("model"))
        return exchange.forward(lambda text: text.replace('"data":[', '"data":[{"id":"org/second::x"},'))

    asked = set()
    with proxy(url, with_a_second) as both:
        assert "serves several models" in session_of(both, **COMPARED).error
        result = result_of(both, "reused", served_model="org/second::x", **COMPARED)
    assert (result.verdict, result.model, asked) == ("pass", f"{both}#org/second::x", {None, "org/second::x"})
