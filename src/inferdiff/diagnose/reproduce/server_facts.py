"""What the script for a server's finding needs: the requests to send, and what a right server answers."""

from __future__ import annotations

from typing import cast

import numpy as np

from inferdiff.checks.comparison import IN_THE_SCORES
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.requests import Request
from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce.facts import Context, NeedsInferdiff
from inferdiff.engines.server.engine import Reply, ServerEngine
from inferdiff.engines.server.replies import PATH
from inferdiff.judge.floor import log_softmax
from inferdiff.models.urls import KEY_VARIABLE

_LIKELIEST = 3


def server_facts(result: Result, subject: Subject) -> Context:
    assert subject.pairing.served
    if not result.request or not (result.kind in IN_THE_SCORES or result.verdict == "crashed"):
        raise NeedsInferdiff("it is not about the scores of one reply")
    call, row = Request.from_json(result.request), result.request.get("row") or 0
    found = {"url": subject.pairing.served.root, "path": PATH, "key": KEY_VARIABLE, "at_once": call.method == "crowd"}
    if result.verdict == "crashed":
        if "prompts" not in call.arguments:
            raise NeedsInferdiff("its requests build on each other")
        engine = cast(ServerEngine, subject.bare_engine)
        return found | {"bodies": engine.bodies(**call.arguments, streamed=call.method == "stream"), "pinned": None}
    try:
        replies: list[Reply] = call.run(subject.engine)
    except (NotRun, UsageError) as reason:
        raise NeedsInferdiff(f"asking again failed ({reason})") from reason
    sent = replies if call.method == "crowd" else replies[: row + 1]
    return found | {"bodies": [each.body for each in sent], "row": row, "pinned": _pinned(subject, replies[row])}


def _pinned(subject: Subject, reply: Reply) -> Context:
    """The first listed step that is wrong beyond doubt, if a right server would get there too."""
    judge = Judge(subject, Evidence())
    rescored, floor = judge.rescore(judge.comparable(reply))
    assert reply.logprobs is not None
    ids, scores = reply.top or (np.array(reply.tokens)[:, None], reply.logprobs[:, None])
    limit = floor.limit("token/worst")
    listed: list[int] = []
    for step, truth in enumerate(log_softmax(rescored.truth)):
        allowed = float(f"{limit * floor.logprob[step]:.2g}")
        if step not in reply.asked_apart:
            # llama-server would not list the right token if that left a character open.
            shows = not subject.text.decode([*reply.tokens[:step], int(truth.argmax())]).endswith("\ufffd")
            if shows and not np.abs(scores[step] - truth[ids[step]]).max() <= allowed:
                named = dict.fromkeys([*np.argsort(-truth)[:_LIKELIEST].tolist(), *ids[step].tolist()])
                expected = [[token, round(float(truth[token]), 6)] for token in named]
                return {"before": listed, "expected": expected, "allowed": allowed, "limit": limit}
            listed.append(reply.tokens[step])
        if reply.tokens[step] != truth.argmax():
            break
    raise NeedsInferdiff("no single score of the reply is wrong beyond doubt")
