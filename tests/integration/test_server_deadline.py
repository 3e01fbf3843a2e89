"""A run's deadline ends what is sent to a real llama-server. It is never the server's fault."""

import threading
import time
from dataclasses import replace
from unittest import mock

import pytest

from inferdiff.core.calls import ScheduledRequest
from inferdiff.core.errors import NoTime, Undecided, UsageError
from inferdiff.core.server_traits import ServerTraits
from inferdiff.core.trace import Greedy, Precision
from inferdiff.core.traffic import Traffic
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.engine import ServerEngine
from serving import llama_server, proxy, tiny_file

pytestmark = pytest.mark.slow
PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with llama_server(tiny_file("llama", tmp_path_factory.mktemp("served"))) as running:
        yield running


def engine_of(url):
    return ServerEngine(describe(url, 60), 60, Precision.plain("float32"), None, None)


def test_nothing_is_sent_after_the_deadline_until_it_is_lifted(server):
    seen = []
    with proxy(server.url, seen.append) as url:
        engine = engine_of(url)
        seen.clear()
        engine.stop_at(time.time())
        with pytest.raises(NoTime):
            engine.generate([PROMPT], Greedy(2))
        with pytest.raises(NoTime):
            engine.schedule([ScheduledRequest(PROMPT, 2), ScheduledRequest(PROMPT, 2, hang_up=1)])
        assert (seen, engine.client.sent) == ([], [])
        engine.stop_at(None)
        assert len(engine.generate([PROMPT], Greedy(2))[0].tokens) == 2


def test_a_request_in_flight_is_given_up_and_counted(server):
    held, release = [], threading.Event()

    def holds_the_prompt(exchange):
        if exchange.body.get("prompt") == PROMPT:
            held.append(exchange)
            release.wait()

    with proxy(server.url, holds_the_prompt) as url:
        engine = engine_of(url)
        engine.stop_at(time.time() + 1)
        with pytest.raises(NoTime):
            engine.generate([PROMPT], Greedy(2))
        release.set()
        assert (len(held), engine.client.sent) == (1, [Traffic(1, 5)])
        engine.stop_at(None)
        assert engine.generate([PROMPT], Greedy(2))


def test_a_server_that_does_not_survive_hanging_up_is_awaited(server):
    def answers_after_the_deadline(exchange):
        if exchange.body.get("prompt") == PROMPT:
            time.sleep(max(0, deadline + 0.2 - time.time()))

    with proxy(server.url, answers_after_the_deadline) as url:
        engine = engine_of(url)
        deadline = time.time() + 1
        with mock.patch.object(engine, "info", replace(engine.info, traits=ServerTraits(survives_hanging_up=False))):
            engine.stop_at(deadline)
        assert len(engine.generate([PROMPT], Greedy(2))[0].tokens) == 2


@pytest.mark.parametrize(("retry_after", "ending"), [("6", NoTime), ("50", UsageError)])
def test_only_a_short_wait_for_a_busy_server_is_a_lack_of_time(retry_after, ending, server):
    def is_busy(exchange):
        if exchange.body.get("prompt") == PROMPT:
            return 429, "slow down", {"Retry-After": retry_after}
        return None

    with proxy(server.url, is_busy) as url:
        engine = engine_of(url)
        engine.stop_at(time.time() + 5)
        with pytest.raises(ending):
            engine.generate([PROMPT], Greedy(2))


def test_a_server_that_hangs_until_the_deadline_is_no_lack_of_time(server, monkeypatch):
    release = threading.Event()

    def holds_the_prompt(exchange):
        if exchange.body.get("prompt") == PROMPT:
            release.wait()

    with proxy(server.url, holds_the_prompt) as url:
        engine = engine_of(url)
        monkeypatch.setattr("inferdiff.engines.server.deadline.SHORT_WAIT", 0.5)
        engine.stop_at(time.time() + 1.5)
        with pytest.raises(Undecided, match="had not answered"):
            engine.generate([PROMPT], Greedy(2))
        release.set()
