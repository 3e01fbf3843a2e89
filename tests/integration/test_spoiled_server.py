"""A proxy before the real llama-server spoils one thing in a healthy run. No such run may exit 0.

The fields come from the server's own replies, so one that it gains is spoiled too.
INFERDIFF_SPOILING_SEED draws other places, values and requests.
"""

import copy
import itertools
import json
import os
import random
import threading
from dataclasses import replace

import pytest
import urllib3

from helpers import session_of
from inferdiff.checks import subject
from inferdiff.engines.server import retries
from records import python
from serving import proxy

pytestmark = pytest.mark.slow
SEED = os.environ.get("INFERDIFF_SPOILING_SEED", "0")
CHECK = "streamed_equals_whole"
OF_NO_CONSEQUENCE = ("id", "created", "object", "model", "system_fingerprint", "timings")
"""Fields at the top of a reply that say nothing of the model's output."""
OF_THE_CACHE = "prompt_tokens_details"
"""The count of cached tokens is optional, and repeats what ``timings`` says."""
REMOVED = object()


@pytest.fixture(autouse=True)
def _short_pauses_and_no_drawn_cases(monkeypatch):
    whole = subject.effort_for
    monkeypatch.setattr(subject, "effort_for", lambda *given: replace(whole(*given), draws=0))
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.0002)


def run(server, tamper, *checks):
    with proxy(server.url, tamper) as url:
        return session_of(url, *checks or [CHECK], reference="tiny:bpe", dtype=None, diagnose=0)


def places_in(value, path=()):
    """The path of each value within a reply. Tokens that are only a part of a character have no text to get wrong."""
    if isinstance(value, dict) and "\ufffd" in bytes(value.get("bytes", ())).decode(errors="replace"):
        value = {name: value[name] for name in value if name not in ("token", "bytes")}
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        if item not in (None, "", []) and key != OF_THE_CACHE and (path or key not in OF_NO_CONSEQUENCE):
            yield (*path, key)
            yield from places_in(item, (*path, key))


def field_of(path):
    """As in ``choices.*.text``."""
    return ".".join("*" if isinstance(key, int) else key for key in path)


def wrong_values(value):
    if value in ("stop", "length"):
        return [REMOVED, None, "stop" if value == "length" else "other"]
    if isinstance(value, str):
        return [REMOVED, None, value + "x", "x" + value]
    if isinstance(value, float):
        return [REMOVED, None, value - 3, value + 0.5]
    if isinstance(value, int):
        return [REMOVED, None, value ^ 1]
    return [REMOVED, None]


def spoiled(text, field, chance):
    """The reply with one value of this field changed, and what was done. Both are None if it has no such value."""
    parts = text.split("\n\n")
    replies = {at: json.loads(part.removeprefix("data: ")) for at, part in enumerate(parts) if "{" in part}
    places = [(at, path) for at in replies for path in places_in(replies[at]) if field_of(path) == field]
    if not places:
        return None, None
    at, path = chance.choice(places)
    reply = holder = copy.deepcopy(replies[at])
    for key in path[:-1]:
        holder = holder[key]
    right = holder[path[-1]]
    wrong = chance.choice(wrong_values(right))
    if wrong is REMOVED:
        del holder[path[-1]]
    else:
        holder[path[-1]] = wrong
    parts[at] = "data: " * parts[at].startswith("data: ") + json.dumps(reply)
    return "\n\n".join(parts), f"{path} of part {at}: {right!r} is {'removed' if wrong is REMOVED else repr(wrong)}"


def spoiling_once(field, chance, done):
    """Spoils the first reply to a check that has this field, among either the streamed or the whole ones."""
    streamed = chance.random() < 0.5

    def edit(text):
        wrong, what = spoiled(text, field, chance)
        if wrong is None:
            return text
        done.append(f"{what}, {'streamed' if streamed else 'whole'}")
        return wrong

    def tamper(exchange):
        is_a_case = exchange.body.get("max_tokens", 0) > 4 and bool(exchange.body.get("stream")) == streamed
        return exchange.forward(edit) if is_a_case and not done else None

    return tamper


def test_the_run_is_green_while_nothing_is_spoiled(bpe_server):
    assert run(bpe_server, lambda exchange: None).summary.exit_code == 0


def test_no_spoiled_field_of_a_reply_exits_0(bpe_server):
    body = {"prompt": [5, 105, 205], "max_tokens": 16, "logprobs": 5, "temperature": 0}
    healthy = urllib3.request("POST", f"{bpe_server.url}/v1/completions", json=body).json()
    fields = sorted({field_of(path) for path in places_in(healthy)})
    assert {"choices.*.text", "choices.*.logprobs.content.*.top_logprobs.*.logprob", "usage.prompt_tokens"} < {*fields}
    missed = []
    for field in fields:
        done = []
        session = run(bpe_server, spoiling_once(field, random.Random(f"{SEED}/{field}"), done))
        assert done, field
        if not any(result.is_red for result in session.summary.results):
            missed.append((*done, session.error or session.summary.results[0].reason))
    assert not missed, "\n".join(map(str, missed))


@pytest.mark.parametrize(
    ("status", "words", "exit_code"),
    [
        (400, "RuntimeError: shape '[4, 0]' is invalid", 1),
        (400, "Your account has no tokens left", 2),
        (402, "Insufficient credits", 2),
        (404, "The model does not exist", 2),
        (500, "Internal error", 1),
        (524, "A timeout occurred", 2),
        (200, "The model was unloaded", 1),
    ],
)
def test_no_status_from_some_request_on_exits_0(status, words, exit_code, bpe_server):
    """The first check passes before the server turns."""
    first_failing, counts, turn = random.Random(f"{SEED}/{status}/{words}").randrange(6), itertools.count(), []
    is_past_a_check = threading.Event()

    def tamper(exchange):
        if exchange.body.get("stream"):
            is_past_a_check.set()
        if exchange.body and is_past_a_check.is_set() and next(counts) >= first_failing:
            turn.append(exchange)
            return status, json.dumps({"error": {"message": words}}), {}
        return None

    session = run(bpe_server, tamper, "long_prompt", CHECK, "cached_prefix")
    assert (bool(turn), session.summary.results[0].verdict) == (True, "pass")
    assert session.summary.exit_code == exit_code
    reasons = "".join(result.reason for result in session.summary.results)
    assert words in (session.error if exit_code == 2 else reasons)


def test_a_default_run_ends_when_its_server_stops_serving(bpe_server):
    def tamper(exchange):
        return (404, '{"error": "no such model"}', {}) if exchange.body and next(counts) >= 8 else None

    counts = itertools.count()
    with proxy(bpe_server.url, tamper) as url:
        session = session_of(url, reference="tiny:bpe", dtype=None, diagnose=0)
    assert (session.summary.exit_code, "now refuses a request that it answered" in session.error) == (2, True)


def test_only_a_feature_may_be_refused(bpe_server):
    def refusing(is_refused):
        return lambda exchange: (400, '{"error": "not allowed"}', {}) if is_refused(exchange.body) else None

    without_streams = run(bpe_server, refusing(lambda body: body.get("stream")), "long_prompt", CHECK)
    assert without_streams.error is None
    assert [each.verdict for each in without_streams.summary.results] == ["pass", "not-run"]
    [result] = run(bpe_server, refusing(lambda body: len(body.get("prompt", ())) > 200), "long_prompt").summary.results
    assert result.kind == "crash:refused"


def test_a_field_that_is_always_wrong_is_one_finding(bpe_server):
    def miscounts(exchange):
        return exchange.forward(lambda text: text.replace('"total_tokens":', '"total_tokens":1'))

    results = run(bpe_server, miscounts, "long_prompt", CHECK, "cached_prefix").summary.results
    assert [(each.verdict, each.details.get("signs")) for each in results] == [
        ("diverged", ["wrong-usage"]),
        ("pass", None),
        ("pass", None),
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [
        ('"total_tokens":', '"total_tokens":1', "total_tokens"),
        ('"prompt_tokens":', '"prompt_tokens":1', "prompt_tokens"),
        ('"finish_reason":"length"', '"finish_reason":"other"', "finish"),
        ('"text":"', '"text":"x', "content"),
    ],
)
def test_the_script_of_a_wrong_field_looks_at_that_field(right, wrong, field, bpe_server, tmp_path):
    with proxy(bpe_server.url, lambda exchange: exchange.forward(lambda text: text.replace(right, wrong))) as url:
        session = session_of(url, CHECK, reference="tiny:bpe", dtype=None, out=tmp_path)
        [result] = session.summary.results
        exit_codes = [python("-I", tmp_path / result.repro, server).returncode for server in (url, bpe_server.url)]
    assert (result.details["probe"]["field"], exit_codes) == (field, [1, 0])
