"""Requests to a server, as a script makes them, with Python alone. Scripts include the source of these functions."""

from __future__ import annotations

import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from inferdiff.engines.scripts import Answer
from inferdiff.engines.server.dialects.base import COMPLETIONS as PATH
from inferdiff.engines.server.script.chat_replies import answered_in
from inferdiff.models.urls import KEY_VARIABLE

Reply = tuple[int | None, str]
"""The status, which is ``None`` if the server broke off, and the text."""


def send(url: str, bodies: list[dict[str, Any]], *, at_once: bool) -> list[Reply]:
    fresh = os.urandom(8).hex()  # nothing is cached under a new salt
    bodies = [body | {"cache_salt": body["cache_salt"] + fresh} if "cache_salt" in body else body for body in bodies]
    if at_once:
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(lambda body: _ask(url, body), bodies))
    replies = []
    for body in bodies:
        replies.append(_ask(url, body))
        if replies[-1][0] != 200:
            break
    return replies


def _ask(url: str, body: dict[str, Any], path: str = PATH) -> Reply:
    url = url.rstrip("/").removesuffix("/v1") + path
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        assert re.fullmatch("[ -~]+", key), "a header cannot hold this key"
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    is_local = re.match(r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1\])(:|$)", request.host)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
    try:
        with opener.open(request, timeout=600) as response:
            return 200, response.read().decode(errors="replace")
    except urllib.error.HTTPError as error:  # its words are not shown: they may quote the key
        return error.code, ""
    except ConnectionResetError:
        return None, ""


def answers_in(replies: Sequence[Reply]) -> list[Answer]:
    """Each listed token of each reply, with the log-probabilities that come with it."""
    answers: list[Answer] = []
    for status, text in replies:
        assert status == 200, f"the server answers with status {status}"
        steps: list[Any] = answered_in(text).choices[0].logprobs
        answers.append(
            ([step.token for step in steps], [dict(step.top or [(step.token, step.logprob)]) for step in steps])
        )
    return answers


def has_failed(replies: Sequence[Reply]) -> bool:
    statuses = [500 if re.search(r'(?m)^(error:|data: ?\{ ?"error")', text) else status for status, text in replies]
    print("The server answers with:", *(status or "nothing" for status in statuses))
    failed = 500 in statuses or None in statuses
    assert failed or set(statuses) == {200}, "the server refuses a request"
    return failed


def fails(url: str, probe: dict[str, Any]) -> bool:
    return has_failed([_ask(url, probe["body"], probe["path"])])


def shows(url: str, probe: dict[str, Any]) -> bool:
    """Whether a part of the reply is none of the ``right`` values, is the ``wrong`` one, or is below the ``least``."""
    status, text = _ask(url, probe["body"], probe["path"])
    if "least" in probe and status in (400, 413, 422):
        print("The server refuses the prompt.")
        return False
    assert status == 200, f"the server answers with status {status}"
    if "keys" in probe:
        seen = json.loads(text)
        for key in probe["keys"]:
            seen = seen[key]
    else:
        reply = answered_in(text)
        given = probe.get("given", {})
        assert all(reply.observed(name) == given[name] for name in given), "the model has generated other tokens"
        seen = reply.observed(probe["field"])
    if "starts" in probe:
        seen = seen[: len(probe["starts"])]
        assert seen[: len(probe["starts"]) - 1] == probe["starts"][:-1], "the model has generated other tokens"
    print(f"The server gives {seen!a}.")
    if "right" in probe:
        print(f"It should give {probe['right'][-1]!a}.")
        return seen not in probe["right"]
    return bool(seen < probe["least"] if "least" in probe else seen == probe.get("wrong", probe.get("starts")))
