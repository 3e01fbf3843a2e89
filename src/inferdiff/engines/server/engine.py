"""The candidate: ``/v1/completions`` of a running server, on prompts of token ids."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from inferdiff.core.chat import Ask
from inferdiff.core.errors import Crash, NoOutput, NotRun
from inferdiff.core.interfaces import EngineInfo
from inferdiff.core.trace import Greedy, Precision, Tokens
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.background import in_background
from inferdiff.engines.server.completions import Completions, Reply
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.overlap import overlapped
from inferdiff.engines.server.replies import Completion
from inferdiff.engines.server.served import Served
from inferdiff.judge.exact import first_difference

T = TypeVar("T")
ANY_VOCABULARY = 1 << 19
_SAMPLED = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.5}
_BURSTS = (1, 2, 4, 8)
"""Multiples of the length of the output: a fast server needs a longer one before an overlap shows."""
_FROM_THE_CACHE = "prefix from the cache"
MOVED_IN_THE_CACHE = "tokens moved within the cache"
"""The path of a reply for which the server took more from its cache than a prefix."""
_OUTPUT_IN_COMMON = 16
"""Tokens by which a prefix may be longer than an earlier prompt shows, since that one's output is cached too."""


@dataclass(frozen=True)
class Planned:
    """One of several requests that are under way together."""

    prompt: Sequence[int]
    new_tokens: int
    delay: float = 0.0
    hang_up: int | None = None
    """After how many pieces of its stream."""
    lora: str | None = None
    streamed: bool = False
    sampled: bool = False
    """It draws its tokens, with a penalty. Its reply is not judged: what counts is what it does to the others."""
    waits: bool = False
    """Whether it and those after it start only when all before it have ended."""


class ServerEngine:
    """Each request starts cold, unless the call is about the cache."""

    _completions_class = Completions

    def __init__(
        self, served: Served, timeout: float, precision: Precision, vocabulary: int | None, caveat: str | None
    ) -> None:
        self.served, self.precision = served, precision
        self.connection = Connection(served, timeout)
        self.client = self.connection.client
        self.traits = self.connection.traits
        vocabulary = vocabulary or served.vocabulary or ANY_VOCABULARY
        self.completions = self._completions_class(self.connection, precision, vocabulary)
        in_blocks = f"{served.kind} caches blocks that are longer than these prompts: the serving suite has longer ones"
        self.info = EngineInfo(
            version=served.release,
            vocabulary=vocabulary,
            context=served.context,
            encoder_decoder=False,
            end_tokens=(),
            lacks={}
            if self.traits.caches_short_prefixes
            else dict.fromkeys(("prefix_reuse", "conversation"), in_blocks),
            caveat=caveat,
            truncates=assumptions.truncates(served, precision.weights),
        )

    def stop_at(self, deadline: float | None) -> None:
        """From ``deadline`` on, by ``time.time()``, each request raises ``NoTime``. ``None`` lifts the deadline.

        A request in flight is given up at the deadline. If the server does not survive that, its reply is awaited.
        """
        self.client.stop_at(deadline, may_hang_up=self.traits.survives_hanging_up)

    def bodies(self, prompts: Sequence[Sequence[int]], settings: Greedy, *, streamed: bool) -> list[dict[str, Any]]:
        return [self.completions.body(prompt, settings, streamed=streamed) for prompt in prompts]

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        """One request after the other."""
        return [self._alone(prompt, settings, "alone") for prompt in prompts]

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Reply:
        return self.completions.prefill(tokens, scored, attention)

    def prompt_scores(self, tokens: Sequence[int]) -> list[list[tuple[int, float, int]]]:
        return self.completions.prompt_scores(tokens)

    def stream(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        return [self._alone(prompt, settings, "streamed", streamed=True) for prompt in prompts]

    def crowd(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        """All requests at once. They are streamed, where only the order of their tokens can show an overlap."""
        if self.served.slots == 1:
            raise NotRun("the server has one slot, so requests cannot overlap: start it with --parallel 2 or more")
        streamed = not self.traits.reports_busy_time
        least, room = settings.new_tokens, (self.info.context or 1 << 20) - max(map(len, prompts))
        for multiple in _BURSTS if len(prompts) > 1 else ():
            settings = replace(settings, new_tokens=max(least, min(multiple * least, room)))
            bodies = self.bodies(prompts, settings, streamed=streamed)
            found = _at_once([functools.partial(self.completions.send, body) for body in bodies])
            if overlapped(found):
                rows = zip(prompts, bodies, found, strict=True)
                return [
                    self.completions.trace(prompt, settings, body, each, "overlapping requests")
                    for prompt, body, each in rows
                ]
        raise NotRun("the requests were not seen to overlap")

    def schedule(self, planned: Sequence[Planned]) -> tuple[list[Reply | None], bool]:
        """The requests share a cache. Also returns whether any overlapped. Those that are not judged give None."""
        salt = secrets.token_hex(16)
        found: list[tuple[dict[str, Any], Completion] | None] = []
        together = False
        for wave in _waves(planned):
            answered = _at_once([functools.partial(self._send, request, salt) for request in wave])
            together |= overlapped([each[1] for each in answered if each])
            found += answered
        replies: list[Reply | None] = []
        for asked, each in zip(planned, found, strict=True):
            path = ("overlapping requests" if together else "alone") + ", with a LoRA adapter" * bool(asked.lora)
            replies.append(None)
            with contextlib.suppress(NoOutput):
                replies[-1] = each and self.completions.trace(asked.prompt, Greedy(asked.new_tokens), *each, path)
        return replies, together

    def cold(self, request: Planned) -> Reply:
        """One request of a schedule by itself: whole, greedy and from an empty cache."""
        settings = Greedy(request.new_tokens)
        body = self.completions.body(request.prompt, settings)
        body |= self.connection.adapter_fields(request.lora) if request.lora else {}
        return self.completions.trace(request.prompt, settings, body, self.completions.send(body), "alone")

    def _send(self, request: Planned, salt: str) -> tuple[dict[str, Any], Completion] | None:
        streamed = request.streamed or request.hang_up is not None or not self.traits.reports_busy_time
        body = self.completions.body(request.prompt, Greedy(request.new_tokens), streamed=streamed)
        path, size = self.completions.path, self.completions.size(body)
        if request.sampled:
            ask = Ask(body["prompt"], request.new_tokens, _SAMPLED, {"stream": streamed}, top=0)
            path, body = self.connection.request(ask)
        body |= self.completions.shared_cache_fields(salt)
        body |= self.connection.adapter_fields(request.lora) if request.lora else {}
        time.sleep(request.delay)
        if request.hang_up is not None:
            self.client.abandon(path, body, size, request.hang_up)
        elif not request.sampled:
            return body, self.completions.send(body)
        else:
            self.connection.send_unread(path, body, size)
        return None

    def lora_name(self, folder: Path) -> str:
        """The server's name for its copy of this adapter."""
        names = self.served.loras
        if (name := names[0] if len(names) == 1 else folder.resolve().name) not in names:
            loaded = f"{', '.join(map(self.client.shown, names))}, and none has the folder's name" if names else "none"
            raise NotRun(f"of LoRA adapters, the server has loaded {loaded}")
        return name

    def with_lora(
        self, folder: Path, prompts: Sequence[Sequence[int]], adapted: Sequence[bool], settings: Greedy
    ) -> list[Reply]:
        """All at once, and only the ``adapted`` ones with the server's copy of the adapter."""
        name = self.lora_name(folder)
        for multiple in _BURSTS:
            length = min(multiple * settings.new_tokens, (self.info.context or 1 << 20) - max(map(len, prompts)))
            rows = zip(prompts, adapted, strict=True)
            replies, together = self.schedule([Planned(each, length, lora=name if has else None) for each, has in rows])
            if together or all(adapted):
                return [reply for reply in replies if reply]
        raise NotRun("the requests were not seen to overlap")

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        salt = secrets.token_hex(16)
        prompts = [(*shared, *ending) for ending in endings]
        bodies = [self._in_a_row(prompt, settings, salt, first=not at) for at, prompt in enumerate(prompts)]
        found = [self.completions.send(body) for body in bodies]
        if not any(each.cached_tokens for each in found[1:]):
            raise self._without_cache(found[-1])
        paths = ["alone", *(_path_of(found[at], prompts[at], prompts[:at]) for at in range(1, len(prompts)))]
        rows = zip(prompts, bodies, found, paths, strict=True)
        return [self.completions.trace(prompt, settings, body, each, path) for prompt, body, each, path in rows]

    def converse(self, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        salt = secrets.token_hex(16)
        replies: list[Reply] = []
        for turn in turns:
            if replies:
                settings = replace(settings, prefix=(*settings.prefix, *replies[-1].tokens, *turn))
            body = self._in_a_row(turns[0], settings, salt, first=not replies)
            found = self.completions.send(body)
            if replies and not found.cached_tokens:
                raise self._without_cache(found)
            replies.append(
                self.completions.trace(turns[0], settings, body, found, _FROM_THE_CACHE if replies else "alone")
            )
        return replies

    def _alone(self, prompt: Sequence[int], settings: Greedy, path: str, *, streamed: bool = False) -> Reply:
        body = self.completions.body(prompt, settings, streamed=streamed)
        return self.completions.trace(prompt, settings, body, self.completions.send(body), path)

    def _in_a_row(self, prompt: Sequence[int], settings: Greedy, salt: str, *, first: bool) -> dict[str, Any]:
        return self.completions.body(prompt, settings) | self.completions.in_a_row_fields(salt, first=first)

    def _without_cache(self, found: Completion) -> NotRun:
        flag = self.traits.cache_report_flag if found.cached_tokens is None else None
        return NotRun("the server did not report a use of its cache" + (f": it does so with {flag}" if flag else ""))


def _waves(planned: Sequence[Planned]) -> list[list[Planned]]:
    waves: list[list[Planned]] = []
    for request in planned:
        if request.waits or not waves:
            waves.append([])
        waves[-1].append(request)
    return waves


def _path_of(found: Completion, prompt: Tokens, earlier: Sequence[Tokens]) -> str:
    if not found.cached_tokens:
        return "alone"
    differences = [first_difference(prompt, other) for other in earlier]
    has_moved = all(at is not None and found.cached_tokens > at + _OUTPUT_IN_COMMON for at in differences)
    return MOVED_IN_THE_CACHE if has_moved else _FROM_THE_CACHE


def _at_once(requests: Sequence[Callable[[], T]]) -> list[T]:
    start = threading.Barrier(len(requests))

    def ask(request: Callable[[], T]) -> T:
        start.wait()
        return request()

    answers = [in_background(functools.partial(ask, each)) for each in requests]
    if errors := [error for answer in answers if (error := answer.exception())]:
        # A crash says most, and a request that did not run says least.
        raise min(errors, key=lambda error: (not isinstance(error, Crash), isinstance(error, NotRun)))
    return [answer.result() for answer in answers]
