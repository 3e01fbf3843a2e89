"""Requests to a server that are under way at the same time."""

from __future__ import annotations

import functools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from inferdiff.core.calls import Chat, ChatSettings, ScheduledRequest
from inferdiff.core.errors import Crash, NoOutput, NotRun
from inferdiff.core.serving import Reply, ScheduleReplies
from inferdiff.core.trace import Greedy
from inferdiff.engines.server.background import in_background
from inferdiff.engines.server.completions import Completions
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.overlap import overlapped
from inferdiff.engines.server.replies import Completion

T = TypeVar("T")
_BURSTS = (1, 2, 4, 8)
"""Multiples of the length of the output: a fast server needs a longer one before an overlap shows."""
_FEW_TOKENS = 8
_LONG_ENOUGH = 4.0
"""Seconds. Requests that took so long without an overlap were worked on one by one, so longer ones would be too."""
_OVERLAPPING = "overlapping requests"
_NO_OVERLAP = "the requests were not seen to overlap"


@dataclass(frozen=True)
class _Answered:
    body: dict[str, Any]
    completion: Completion


class ConcurrentRequests:
    """Sends several requests at once, and tells from their replies whether the server worked on them together."""

    def __init__(self, connection: Connection, completions: Completions, context: int | None) -> None:
        self._connection = connection
        self._completions = completions
        self._context = context or 1 << 20
        self._must_stream = not connection.traits.reports_busy_time
        """Without the server's own timing, only the order of streamed tokens can show an overlap."""

    def stagger(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        """As ``crowd``, but the requests are spread over the time that the first one takes alone."""
        started = time.monotonic()
        self._completions.send(self._completions.body(prompts[0], settings))
        return self.crowd(prompts, settings, pause=(time.monotonic() - started) / len(prompts))

    def crowd(self, prompts: Sequence[Sequence[int]], settings: Greedy, pause: float = 0.0) -> list[Reply]:
        """All prompts, each from an empty cache, with longer outputs until they are seen to overlap.

        Each is sent ``pause`` seconds after the one before it.
        """
        if len(prompts) < 2:
            raise NotRun(_NO_OVERLAP)
        for length in self._growing_lengths(prompts, settings.new_tokens):
            longer = replace(settings, new_tokens=max(settings.new_tokens, length))
            bodies = [self._completions.body(prompt, longer, streamed=self._must_stream) for prompt in prompts]
            started = time.monotonic()
            senders = [functools.partial(self._send_after, turn * pause, body) for turn, body in enumerate(bodies)]
            answers = _at_once(senders)
            if overlapped(answers):
                return [
                    self._completions.trace(prompt, longer, body, answer, _OVERLAPPING)
                    for prompt, body, answer in zip(prompts, bodies, answers, strict=True)
                ]
            has_long_replies = sum(len(answer.choice.logprobs) > _FEW_TOKENS for answer in answers) > 1
            if has_long_replies and time.monotonic() - started > _LONG_ENOUGH:
                break
        raise NotRun(_NO_OVERLAP)

    def with_adapters(
        self, prompts: Sequence[Sequence[int]], adapters: Sequence[str | None], settings: Greedy
    ) -> list[Reply]:
        """All prompts at once, each with its LoRA adapter or none. Only a mixture has to be seen to overlap."""
        for length in self._growing_lengths(prompts, settings.new_tokens):
            rows = zip(prompts, adapters, strict=True)
            result = self.schedule([ScheduledRequest(tuple(prompt), length, lora=name) for prompt, name in rows])
            if result.overlapped or None not in adapters:
                return [reply for reply in result.replies if reply]
        raise NotRun(_NO_OVERLAP)

    def schedule(self, requests: Sequence[ScheduledRequest]) -> ScheduleReplies:
        """The requests share a cache."""
        salt = secrets.token_hex(16)
        answers: list[_Answered | None] = []
        any_overlapped = False
        for wave in _waves(requests):
            of_the_wave = _at_once([functools.partial(self._send, request, salt) for request in wave])
            any_overlapped |= overlapped([answer.completion for answer in of_the_wave if answer])
            answers += of_the_wave
        path = _OVERLAPPING if any_overlapped else "alone"
        replies = [self._reply(request, answer, path) for request, answer in zip(requests, answers, strict=True)]
        return ScheduleReplies(replies, any_overlapped)

    def send_alone(self, request: ScheduledRequest) -> Reply:
        """One request of a schedule by itself: whole, greedy and from an empty cache."""
        settings = Greedy(request.new_tokens)
        body = self._completions.body(request.prompt, settings) | self._adapter_fields(request)
        return self._completions.trace(request.prompt, settings, body, self._completions.send(body), "alone")

    def _growing_lengths(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[int]:
        room = self._context - max(map(len, prompts))
        return [min(multiple * new_tokens, room) for multiple in _BURSTS]

    def _send_after(self, seconds: float, body: dict[str, Any]) -> Completion:
        time.sleep(seconds)
        return self._completions.send(body)

    def _send(self, request: ScheduledRequest, salt: str) -> _Answered | None:
        """Returns ``None`` for a request whose reply is not judged."""
        streamed = request.streamed or request.hang_up is not None or self._must_stream
        body = self._completions.body(request.prompt, Greedy(request.new_tokens), streamed=streamed)
        path = self._completions.path
        size = self._completions.size(body)
        if request.sampled:
            settings = ChatSettings(
                request.new_tokens, stream=streamed, temperature=1.0, top_p=0.9, presence_penalty=1.5
            )
            path, body = self._connection.request(Chat.of(body["prompt"], settings))
        body |= self._completions.shared_cache_fields(salt) | self._adapter_fields(request)
        time.sleep(request.delay)
        if request.hang_up is not None:
            self._connection.client.abandon(path, body, size, request.hang_up)
            return None
        if request.sampled:
            self._connection.send_unread(path, body, size)
            return None
        return _Answered(body, self._completions.send(body))

    def _reply(self, request: ScheduledRequest, answer: _Answered | None, path: str) -> Reply | None:
        if answer is None:
            return None
        if request.lora:
            path += ", with a LoRA adapter"
        try:
            settings = Greedy(request.new_tokens)
            return self._completions.trace(request.prompt, settings, answer.body, answer.completion, path)
        except NoOutput:
            return None

    def _adapter_fields(self, request: ScheduledRequest) -> dict[str, Any]:
        return self._connection.adapter_fields(request.lora) if request.lora else {}


def _waves(requests: Sequence[ScheduledRequest]) -> list[list[ScheduledRequest]]:
    """The groups of requests that are sent together. Each request that waits starts a new one."""
    waves: list[list[ScheduledRequest]] = []
    for request in requests:
        if request.waits or not waves:
            waves.append([])
        waves[-1].append(request)
    return waves


def _at_once(senders: Sequence[Callable[[], T]]) -> list[T]:
    """Run each function in a thread of its own, all from the same moment."""
    start = threading.Barrier(len(senders))

    def run(sender: Callable[[], T]) -> T:
        start.wait()
        return sender()

    futures = [in_background(functools.partial(run, sender)) for sender in senders]
    outcomes = [future.exception() for future in futures]
    if errors := [error for error in outcomes if error]:
        # A crash says most, and a request that did not run says least.
        raise min(errors, key=lambda error: (not isinstance(error, Crash), isinstance(error, NotRun)))
    return [future.result() for future in futures]
