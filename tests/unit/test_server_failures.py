"""A failure is a crash and a refusal is none, down to the bytes on the wire."""

import contextlib
import json
import socketserver
import threading
import time
from types import SimpleNamespace

import pytest

from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.engines.server import chatting, retries
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.token_replies import complete

SCORES = {"tokens": ["token_id:7"], "token_logprobs": [-0.5]}
CHOICE = {"text": "a", "logprobs": SCORES, "finish_reason": "length"}
OOM = "CUDA out of memory. Tried to allocate 2.00 GiB. Lower the context length."


def reply(body, status=200, *headers):
    text = body if isinstance(body, str) else json.dumps(body)
    return "\r\n".join([f"HTTP/1.1 {status} X", *headers, "", text]).encode()


def error(status, words, *headers):
    return reply({"error": {"message": words}}, status, *headers)


def stream(*events):
    return reply("".join(f"data: {json.dumps(each)}\n\n" for each in events), 200, "Content-Type: text/event-stream")


def choosing(**changes):
    return {"choices": [CHOICE | changes]}


GOOD = reply(choosing())
MODELS = reply({"data": [{"id": "tiny", "owned_by": "vllm"}]})


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.0002)


@contextlib.contextmanager
def answering(*answers, models=MODELS, pause=0.0):
    """Yields its URL. The last answer is repeated. With a pause, each is sent byte by byte."""
    left = list(answers)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            first, *headers = (line.decode().lower() for line in iter(self.rfile.readline, b"\r\n"))
            self.rfile.read(sum(int(each.split(":")[1]) for each in headers if each.startswith("content-length")))
            answer = models if first.startswith("get") else left.pop(0) if left[1:] else left[0]
            with contextlib.suppress(OSError):
                for piece in [bytes([byte]) for byte in answer] if pause else [answer]:
                    self.wfile.write(piece)
                    time.sleep(pause)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def asked(*answers, streamed=False, **how):
    with answering(*answers, **how) as url:
        return complete(Client(url, 30), {"prompt": [5], "stream": streamed})


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        *((error(status, OOM), f"HTTP{status}") for status in (400, 500, 503)),
        (error(500, "no good"), "HTTP500"),
        (error(400, "RuntimeError: shape '[4, 0]' is invalid"), "HTTP400"),
        (error(424, "Request failed during generation: Server error"), "HTTP424"),
        (error(200, OOM), "HTTP500"),
        (reply("Internal Server Error", 500), "HTTP500"),
        *((reply(body), "empty") for body in ("", "null", {}, {"choices": None}, {"choices": []}, {"choices": [None]})),
        (reply("", 204), "empty"),
        (reply(choosing(text=None)), "empty"),
        (reply(choosing(text="", logprobs=None)), "empty"),
        (reply(choosing(finish_reason="abort")), "cut"),
        (GOOD[:-20], "cut"),
        (reply(choosing(), 200, "Content-Length: 9999"), "cut"),
        (reply("<html>Sorry</html>"), "unreadable"),
        (reply("[" * 1000 + "]" * 1000), "unreadable"),
        (reply("[" * 900 + "]" * 900, 500), "HTTP500"),
        *((GOOD.replace(b"-0.5", b"9" * digits), "unreadable") for digits in (400, 5000)),
        (reply(choosing() | {"usage": {"prompt_tokens": float("inf"), "completion_tokens": 1}}), "unreadable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_failure_is_a_crash_though_the_next_try_would_succeed(answer, kind):
    with pytest.raises(Crash) as crash:
        asked(answer, GOOD)
    assert crash.value.kind == f"crash:{kind}"


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (stream(), "empty"),
        (stream(None), "empty"),
        (reply("null"), "empty"),
        (stream(choosing(finish_reason=None)), "cut"),
        (reply("5\r\ndata:\r\n", 200, "Content-Type: text/event-stream", "Transfer-Encoding: chunked"), "cut"),
        (stream(choosing(finish_reason=None), {"error": {"message": OOM, "code": 400}}), "HTTP400"),
        (stream("deep").replace(b'"deep"', b"[" * 1000 + b"]" * 1000), "unreadable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stream_that_fails_is_a_crash(answer, kind):
    with pytest.raises(Crash) as crash:
        asked(answer, stream(choosing()), streamed=True)
    assert crash.value.kind == f"crash:{kind}"


@pytest.mark.parametrize("answer", [reply("Bad Gateway", 502), reply("", 503), reply("", 504), b""])
def test_what_may_pass_is_a_crash_only_if_it_stays_while_the_server_is_up(answer):
    assert asked(answer, GOOD).choice.content == "a"
    with pytest.raises(Crash):
        asked(answer)
    with pytest.raises(UsageError, match=r"still answers 50|Cannot reach"):
        asked(answer, models=answer)


@pytest.mark.parametrize(
    ("answer", "ending"),
    [
        (error(400, "Unknown field: cache_salt"), NotRun),
        (error(400, "This model's maximum context length is 512 tokens"), NotRun),
        (error(500, "the request exceeds the available context size"), NotRun),
        (error(500, "Unsupported param: suffix"), NotRun),
        (error(501, "no logprobs here"), NotRun),
        (reply(choosing(finish_reason="content_filter")), NotRun),
        (error(401, "Invalid API Key"), UsageError),
        (error(402, "Insufficient credits"), UsageError),
        *((reply("<html>The origin is unreachable</html>", status), UsageError) for status in (520, 524, 529)),
        (error(429, "slow down"), UsageError),
        (error(503, "The request queue is full."), UsageError),
        (error(503, "", "Retry-After: 3600"), UsageError),
    ],
)
def test_a_refusal_is_no_crash(answer, ending):
    with pytest.raises(ending):
        asked(answer)


@pytest.mark.parametrize("start", ["id: 1\n", "retry: 3000\n\n", "\ufeff", ": ping\n\n", "event: message\n"])
def test_a_stream_may_start_with_any_field(start):
    answer = stream(choosing()).replace(b"data:", f"{start}data:".encode(), 1)
    assert asked(answer, streamed=True).choice.content == "a"


def test_a_first_request_that_fails_is_a_finding_if_it_is_sure_to_be_valid():
    unknown = reply({"data": [{"id": "tiny"}]})
    for answer, models in ((error(500, "no good"), MODELS), (reply("null"), MODELS), (error(500, OOM), unknown)):
        with answering(answer, models=models) as url:
            assert "first-request" in describe(url, 30).first_failure.tags
    with answering(error(500, "a prompt is text"), models=unknown) as url, pytest.raises(UsageError, match="cannot be"):
        describe(url, 30)


def test_a_model_that_is_named_after_the_key_is_refused(monkeypatch):
    monkeypatch.setenv("INFERDIFF_API_KEY", "Qz7wXv9KpJ4mRt8NbH2c")
    with answering(GOOD, models=MODELS.replace(b"tiny", b"for-Qz7wXv9KpJ4mRt8Nb")) as url:
        with pytest.raises(UsageError, match="holds the API key") as refusal:
            describe(url, 30)
        assert "Qz7w" not in str(refusal.value)


@pytest.mark.parametrize(
    "answer", [reply(choosing(), 200, f"Slow: {'z' * 500}"), reply(" " * 500)], ids=["head", "body"]
)
def test_a_reply_that_trickles_obeys_the_timeout(answer):
    with answering(answer, pause=0.01) as url:
        start = time.monotonic()
        with pytest.raises(UsageError, match=r"within 0\.6 s\. See --timeout"):
            complete(Client(url, 0.6), {"prompt": [5]})
        assert time.monotonic() - start < 4


A_KEY = "sk-Qz7wXv9KpJ4mRw8NbH2c"


def test_an_adapter_that_is_named_after_the_key_is_refused(monkeypatch):
    monkeypatch.setenv("INFERDIFF_API_KEY", A_KEY)
    cards = [{"id": "tiny", "owned_by": "vllm"}, {"id": f"sql-{A_KEY}", "parent": "tiny"}]
    with answering(GOOD, models=reply({"data": cards})) as url, pytest.raises(UsageError, match="adapter") as refusal:
        describe(url, 30)
    assert A_KEY not in str(refusal.value)


@pytest.mark.parametrize(("served_prompt", "is_kept"), [("Hello", True), (f"Bearer {A_KEY} Hello", False)])
def test_ids_of_a_prompt_that_spell_the_key_reach_no_check(served_prompt, is_kept, monkeypatch):
    monkeypatch.setenv("INFERDIFF_API_KEY", A_KEY)
    spec = SimpleNamespace(encode=lambda text: list(text.encode()), decode=lambda ids: bytes(ids).decode())
    ids = spec.encode(served_prompt)
    with answering(reply(choosing() | {"prompt_token_ids": ids})) as url:
        connection = Connection.open(Served(url, url, "tiny", "vLLM"), 30)
        exchange = chatting.chat(connection, spec, Chat.of("Hello", ChatSettings(1)))
    assert exchange.response.prompt_ids == (ids if is_kept else None)
