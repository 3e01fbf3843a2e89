"""A proxy before a real llama-server spoils one field of its chat replies at a time. Each spoiling must be a finding.

The fields are read from the healthy replies, so a field that nothing judges cannot be forgotten. A seed draws some of
the spoilings, and ``INFERDIFF_SPOIL_ALL=1`` runs them all.
"""

import contextlib
import json
import os
import random
from dataclasses import dataclass

import pytest

from helpers import session_of
from serving import chat_file, chat_server, proxy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
SEED, DRAWN = 0, 24
CHECKS = {
    "whole": ("reply_is_right", "is_parsed[auto]", "logprobs_equal", "streamed_reply"),
    "streamed": ("streamed_reply",),
}
NOT_OUTPUT = {("id",), ("created",), ("model",), ("object",), ("system_fingerprint",), ("timings",)}
"""These describe the response, and not what the model wrote."""
OF_THE_CACHE = ("usage", "prompt_tokens_details")
"""The count of cached tokens is optional, and repeats what ``timings`` says."""
EACH = "*"
GONE = object()
CHANGES = {
    str: {
        "loses its end": lambda text: text.rstrip()[:-1] if text.strip() else text,
        "loses its spaces": lambda text: text.replace(" ", ""),
        "gains a letter": lambda text: text + "x",
    },
    int: {"is one more": lambda number: number + 1},
    float: {"is one less": lambda number: number - 1, "is zero": lambda number: 0.0},
    list: {"loses its last item": lambda items: items[:-1], "repeats its last item": lambda items: items + items[-1:]},
    dict: {},
}
MISSING = {"is missing": lambda value: GONE}


@dataclass(frozen=True)
class Spoiling:
    reply: str
    path: tuple[str, ...]
    kind: type
    change: str

    def __str__(self):
        return f"in a {self.reply} reply, {'.'.join(self.path)} {self.change}"

    def apply(self, value, path=None):
        path = self.path if path is None else path
        if not path:
            return (CHANGES[self.kind] | MISSING)[self.change](value) if type(value) is self.kind else value
        if isinstance(value, list):
            return [self.apply(item, path[1:]) for item in value]
        if not isinstance(value, dict) or path[0] not in value:
            return value
        changed = value | {path[0]: self.apply(value[path[0]], path[1:])}
        return {name: item for name, item in changed.items() if item is not GONE}


def fields_of(value, path=()):
    if path in NOT_OUTPUT or path == OF_THE_CACHE or value is None:
        return
    if path and path[-1] != EACH:
        yield path, type(value)
    if isinstance(value, dict):
        for name, item in value.items():
            yield from fields_of(item, (*path, name))
    elif isinstance(value, list):
        for item in value:
            yield from fields_of(item, (*path, EACH))


def as_a_client_reads(parts):
    """The choices with their pieces joined, and the usage. A call's id need only be there, and be its own."""
    choices, usage = {}, None
    for part in parts:
        usage = part.get("usage") or usage
        for piece in part.get("choices", ()):
            choice = choices.setdefault(piece.get("index", 0), {"content": "", "reasoning_content": "", "calls": {}})
            message = piece.get("message") or piece.get("delta") or {}
            choice["role"] = message.get("role") or choice.get("role")
            choice["finish"] = piece.get("finish_reason") or choice.get("finish")
            choice["logprobs"] = choice.get("logprobs", []) + (piece.get("logprobs") or {}).get("content", [])
            for name in ("content", "reasoning_content"):
                choice[name] += message.get(name) or ""
            for at, given in enumerate(message.get("tool_calls", ())):
                call = choice["calls"].setdefault(given.get("index", at), {"name": "", "arguments": ""})
                call["has_an_id"] = bool(given.get("id")) or call.get("has_an_id")
                call["type"] = given.get("type") or call.get("type")
                for name in ("name", "arguments"):
                    call[name] += given.get("function", {}).get(name, "")
    for call in (call for choice in choices.values() for call in choice["calls"].values()):
        with contextlib.suppress(ValueError):
            call["arguments"] = json.loads(call["arguments"])
    return choices, usage


class Spoiler:
    """It asks the server once for each request, so that every spoiling starts from the same healthy reply."""

    def __init__(self):
        self.spoiling, self.replies, self._answers = None, {"whole": [], "streamed": []}, {}

    def __call__(self, exchange):
        if "/chat/" not in exchange.path:
            return None
        reply, request = "streamed" if exchange.body.get("stream") else "whole", json.dumps(exchange.body)
        is_new = request not in self._answers
        if is_new:
            self._answers[request] = exchange.forward()
        status, text, headers = self._answers[request]
        parts = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.endswith("}")]
        if is_new:
            self.replies[reply].append(parts)
        if not self.spoiling or self.spoiling.reply != reply:
            return status, text, headers
        texts = [json.dumps(self.spoiling.apply(part)) for part in parts]
        return status, texts[0] if reply == "whole" else "".join(f"data: {text}\n\n" for text in texts), headers

    def spoilings(self):
        """All that change what a client reads in some healthy reply."""
        for reply, healthy in self.replies.items():
            fields = dict.fromkeys(field for parts in healthy for part in parts for field in fields_of(part))
            for path, kind in fields:
                for spoiling in (Spoiling(reply, path, kind, change) for change in CHANGES[kind] | MISSING):
                    spoiled = ([spoiling.apply(part) for part in parts] for parts in healthy)
                    if list(map(as_a_client_reads, spoiled)) != list(map(as_a_client_reads, healthy)):
                        yield spoiling


def test_no_spoiled_field_of_a_reply_exits_0(tmp_path):
    spoiler = Spoiler()
    with chat_server(chat_file(tmp_path)) as server, proxy(server.url, spoiler) as url:

        def outcome(spoiling):
            spoiler.spoiling, checks = spoiling, CHECKS[spoiling.reply if spoiling else "whole"]
            session = session_of(url, *checks, reference=str(tmp_path / "chat"), dtype=None, diagnose=0)
            return "stopped" if session.error else session.summary.exit_code

        assert outcome(None) == 0
        spoilings = list(spoiler.spoilings())
        assert len(spoilings) > 100
        drawn = spoilings if os.environ.get("INFERDIFF_SPOIL_ALL") else random.Random(SEED).sample(spoilings, DRAWN)
        # Exit 2 would not do: a check that gets no verdict leads to it only because it is named here.
        outcomes = {str(spoiling): outcome(spoiling) for spoiling in drawn}
        missed = [f"{name}: exit {code}" for name, code in outcomes.items() if code not in (1, "stopped")]
        assert not missed, "\n".join(missed)
