"""A server's script: the requests to send, and what a right server answers. It needs nothing but Python."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from inferdiff.core.calls import Call, Crowd, Generate, Score, Stream, TokenCall
from inferdiff.core.errors import DIED, HANG, Crash, Finding, NotRun, UsageError
from inferdiff.core.launch import Launch
from inferdiff.core.probe import PROBE
from inferdiff.core.results import LAUNCHED, PLAIN_SCORES
from inferdiff.core.serving import Reply
from inferdiff.engines import scripts
from inferdiff.engines.mixins import Replays, TakesCommands
from inferdiff.engines.scripts import Assertion, Loaded, NeedsInferdiff, Steps
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.script import starting
from inferdiff.engines.server.started import Started
from inferdiff.judge.floor import log_softmax
from inferdiff.models.urls import KEY_VARIABLE

_COMPLETIONS = "/v1/completions"
_LIKELIEST = 3


class Script(scripts.Script):
    imports_the_engine = False

    def model_of(self, loaded: Loaded) -> None:
        return None

    def facts(self, loaded: Loaded, finding: Finding, steps: Steps) -> dict[str, Any]:
        launch = finding.details.get(LAUNCHED)
        return {
            "url": loaded.plugin.served.root,
            "launch": launch,
            "model_name": loaded.plugin.served.model,
            "key_variable": KEY_VARIABLE,
        }

    def own_steps(self, loaded: Loaded, finding: Finding) -> Steps | None:
        if not isinstance(loaded.plugin, TakesCommands):
            return self._requests(loaded, finding)
        reason = NeedsInferdiff("no single request shows it beyond doubt")
        plugin = cast(Started, loaded.plugin)
        starts = plugin.launcher.starts
        for shown in starting.plainest_first(finding):
            try:
                steps = self._requests(loaded, shown)
            except NeedsInferdiff as its_reason:
                if plugin.launcher.starts > starts:  # a script is not worth more than one start
                    raise
                reason = its_reason
                continue
            if steps and shown.launch:
                start = starting.start_of(plugin.launcher, shown.launch)
                return replace(steps, arguments=steps.arguments | {"start": start})
        raise reason

    def _requests(self, loaded: Loaded, finding: Finding) -> Steps | None:
        if request := finding.details.get(PLAIN_SCORES):
            return _steps(_COMPLETIONS, [request["body"]], _as_the_plain_run(request, loaded))
        failure = _of_a_crash(finding) if isinstance(finding, Crash) else None
        if probe := finding.details.get(PROBE):
            expected = {name: value for name, value in probe.items() if name not in ("path", "body")}
            return _steps(probe["path"], [probe["body"]], failure or Assertion("probe", expected))
        call = finding.origin and finding.origin.call
        if not isinstance(call, TokenCall):
            return None
        if loaded.plugin.served.without_ids:
            raise NeedsInferdiff("its server names tokens by their text")
        at_once = isinstance(call, Crowd)
        if failure:
            if "prompts" not in call.arguments:
                raise NeedsInferdiff("its requests build on each other")
            bodies = loaded.apply_to_engine("server.script:request_bodies", call)
            return _steps(_COMPLETIONS, bodies, failure, at_once=at_once)
        if finding.kind not in ("scores", "choice"):
            raise NeedsInferdiff("it is not about the scores of one reply")
        row = finding.origin.row or 0
        if isinstance(call, Score):
            raise NeedsInferdiff("it is about the scores of a prompt")
        wrong_reply = finding.origin.trace
        is_hard_to_ask = finding.launch or isinstance(loaded.plugin, Replays)
        if is_hard_to_ask and isinstance(call, Generate | Stream) and isinstance(wrong_reply, Reply):
            # Each of these requests stands alone, and asking again would take another start, or the server itself.
            return _steps(_COMPLETIONS, [wrong_reply.body], _first_wrong_step(wrong_reply, loaded))
        replies = _asked_again(call, loaded, finding.launch)
        bodies = [reply.body for reply in (replies if at_once else replies[: row + 1])]
        return _steps(_COMPLETIONS, bodies, _first_wrong_step(replies[row], loaded), row, at_once=at_once)


def request_bodies(engine: ServerEngine, call: TokenCall) -> list[dict[str, Any]]:
    """The request that this call sends for each of its prompts. A crash leaves no reply that would tell."""
    streams_to_see_an_overlap = isinstance(call, Crowd) and not engine.info.traits.reports_busy_time
    streamed = isinstance(call, Stream) or streams_to_see_an_overlap
    settings = call.arguments["settings"]
    return [engine.completions.body(prompt, settings, streamed=streamed) for prompt in call.arguments["prompts"]]


def _of_a_crash(crash: Crash) -> Assertion:
    """A script sees an error, a death or a hang. It would take a reply that is empty or cut off for a healthy one."""
    if crash.kind in (HANG, DIED):
        return Assertion("server_error", {"hangs": crash.kind == HANG, "status": 500})
    status = re.fullmatch(r"crash:HTTP(5\d\d)", crash.kind)
    if not status:
        raise NeedsInferdiff("the status of the reply does not show it")
    return Assertion("server_error", {"hangs": False, "status": int(status[1])})


def _steps(path: str, bodies: Sequence[Any], assertion: Assertion, row: int = 0, *, at_once: bool = False) -> Steps:
    return Steps("requests", {"path": path, "bodies": bodies, "at_once": at_once}, assertion, row, setup=None)


def _asked_again(call: Call, loaded: Loaded, launch: Launch | None) -> list[Reply]:
    """A finding keeps only the reply that was wrong, and a script also sends the requests around it."""
    try:
        if launch:
            loaded.plugin.commands.start(launch, "writing the script")
        return [reply for [reply] in call.rows(call.run(loaded.engine()))]
    except (NotRun, UsageError) as reason:
        raise NeedsInferdiff(f"asking again failed ({reason})") from reason


def _as_the_plain_run(request: dict[str, Any], loaded: Loaded) -> Assertion:
    expected = {name: request[name] for name in ("before", "logprobs", "tolerance")}
    lists_content = loaded.engine().info.traits.skips_partial_characters
    return Assertion("listed_scores", expected | {"lists_content": lists_content, "lists_top_ids": True, "plain": True})


def _first_wrong_step(reply: Reply, loaded: Loaded) -> Assertion:
    """The first listed step that is wrong beyond doubt, if a right server would get there too."""
    rescored, floor = loaded.rescore(reply)
    assert reply.logprobs is not None
    ids, scores = reply.top or (np.array(reply.tokens)[:, None], reply.logprobs[:, None])
    listed: list[int] = []
    for step, truth in enumerate(log_softmax(rescored.truth)):
        best = int(truth.argmax())
        tolerance = float(f"{floor.limit('token/worst') * floor.logprob[step]:.2g}")
        if step not in reply.asked_apart:
            # llama-server would not list the right token if that left a character open.
            would_be_listed = not loaded.text().decode([*reply.tokens[:step], best]).endswith("\ufffd")
            error = np.abs(scores[step] - truth[ids[step]]).max()
            if would_be_listed and not error <= tolerance:
                tokens = list(dict.fromkeys([*np.argsort(-truth)[:_LIKELIEST].tolist(), *ids[step].tolist()]))
                expected = {
                    "before": listed,
                    "logprobs": [[token, round(float(truth[token]), 6)] for token in tokens],
                    "tolerance": tolerance,
                    "lists_content": loaded.engine().info.traits.skips_partial_characters,
                    "lists_top_ids": reply.top is not None,
                }
                return Assertion("listed_scores", expected)
            listed.append(reply.tokens[step])
        if reply.tokens[step] != best:
            break
    raise NeedsInferdiff("no single score of the reply is wrong beyond doubt")
