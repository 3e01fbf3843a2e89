"""A server's part of a standalone script: the requests to send, and what a right server answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferdiff.core.calls import Call
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.probe import PROBE
from inferdiff.core.results import Result
from inferdiff.core.serving import Reply
from inferdiff.engines.expressions import Code, Named, NeedsInferdiff, argument, call
from inferdiff.engines.mixins import StartsServer
from inferdiff.engines.scripts import Facts, Loaded, Part
from inferdiff.engines.server.script import standalone
from inferdiff.engines.server.started import MODEL
from inferdiff.judge.floor import log_softmax
from inferdiff.models.urls import KEY_VARIABLE

_LIKELIEST = 3


class Script(Part):
    tells_its_crash = True
    imports_the_engine = False

    @classmethod
    def gather(cls, result: Result, loaded: Loaded) -> Facts:
        found = {"url": loaded.plugin.served.root, "ours": isinstance(loaded.plugin, StartsServer)}
        if PROBE in result.details:
            return found
        if loaded.plugin.served.without_ids:
            raise NeedsInferdiff("its server names tokens by their text")
        if not result.request or not (result.kind in ("scores", "choice") or result.verdict == "crashed"):
            raise NeedsInferdiff("it is not about the scores of one reply")
        request, row = Call.from_json(result.request), result.request.get("row") or 0
        found["at_once"] = request.method == "crowd"
        if result.verdict == "crashed":
            if "prompts" not in request.arguments:
                raise NeedsInferdiff("its requests build on each other")
            return found | {"bodies": loaded.engine().bodies(**request.arguments, streamed=request.method == "stream")}
        try:
            replies: list[Reply] = request.run(loaded.engine())
        except (NotRun, UsageError) as reason:
            raise NeedsInferdiff(f"asking again failed ({reason})") from reason
        bodies = [each.body for each in (replies if found["at_once"] else replies[: row + 1])]
        return found | {
            "bodies": bodies,
            "pinned": _pinned(loaded, replies[row]) | {"row": row, "source": "a precise pass of the original"},
        }

    @property
    def usage(self) -> str:
        if self.facts.get("ours"):
            own = f"[URL], of a server that runs the same model under the name {MODEL!r}"
            return f"{own}. Without a URL the script needs inferdiff, which starts such a server"
        return f"[URL], with the API key, if any, in {KEY_VARIABLE}"

    @property
    def needs_an_argument(self) -> bool:
        return bool(self.facts.get("ours"))

    @property
    def path(self) -> Named:
        return argument("URL", self.facts["url"])

    def call(self, model: Any, request: Call, arguments: Sequence[Any]) -> Code:
        return call(standalone.answers_in, self._replies)

    def own_verdict(self) -> Code | None:
        if probe := self.result.details.get(PROBE):
            judged = standalone.fails if self.result.verdict == "crashed" else standalone.shows
            return call(judged, self.path, Named("PROBE", probe, "The request, and what to look for in its reply."))
        return call(standalone.has_failed, self._replies) if self.result.verdict == "crashed" else None

    @property
    def _replies(self) -> Named:
        at_once = self.facts["at_once"]
        sent = call(standalone.send, self.path, Named("REQUESTS", self.facts["bodies"]), at_once=at_once)
        return Named("replies", sent.assuming(standalone.send, at_once=at_once))


def _pinned(loaded: Loaded, reply: Reply) -> Facts:
    """The first listed step that is wrong beyond doubt, if a right server would get there too."""
    rescored, floor = loaded.rescore(reply)
    assert reply.logprobs is not None
    ids, scores = reply.top or (np.array(reply.tokens)[:, None], reply.logprobs[:, None])
    limit = floor.limit("token/worst")
    listed: list[int] = []
    for step, truth in enumerate(log_softmax(rescored.truth)):
        allowed = float(f"{limit * floor.logprob[step]:.2g}")
        if step not in reply.asked_apart:
            # llama-server would not list the right token if that left a character open.
            shows = not loaded.text().decode([*reply.tokens[:step], int(truth.argmax())]).endswith("\ufffd")
            if shows and not np.abs(scores[step] - truth[ids[step]]).max() <= allowed:
                named = dict.fromkeys([*np.argsort(-truth)[:_LIKELIEST].tolist(), *ids[step].tolist()])
                expected = [[token, round(float(truth[token]), 6)] for token in named]
                return {"step": len(listed), "before": listed, "expected": expected, "allowed": allowed, "limit": limit}
            listed.append(reply.tokens[step])
        if reply.tokens[step] != truth.argmax():
            break
    raise NeedsInferdiff("no single score of the reply is wrong beyond doubt")
