"""Send a request again while the server is busy or out of reach, and tell an outage from a crash when that ends.

``urllib3.Retry`` cannot do this. It decides by the status alone, before the body is read. Here a 503 that says "out of
memory" is a crash at once, and the series of failures decides between a finding and the end of the run.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import urllib3
from urllib3 import exceptions

from inferdiff.core.errors import DIED, Crash, NoTime, UsageError
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.engines.server import failures
from inferdiff.engines.server.deadline import SHORT_WAIT
from inferdiff.engines.server.transport import NETWORK_ERRORS, BrokenOff, HttpReply, Transport, root_cause

_ATTEMPTS = 3
_ATTEMPTS_WHILE_BUSY = 9
_FIRST_PAUSE = 0.25
"""Seconds. Each further pause is twice as long."""
_LONGEST_WAIT = 64.0
"""Seconds of pauses for one request, in all."""


@dataclass
class _History:
    """What has happened to one request so far."""

    runs_the_model: bool
    attempts: int = 0
    waited: float = 0.0
    dropped: int = 0
    """How many connections the server has closed without a whole reply."""
    was_cut_off: bool = False
    """Whether a reply has ended within its body. That is a crash: further attempts only tell if the server died."""

    @property
    def next_pause(self) -> float:
        return _FIRST_PAUSE * 2.0 ** (self.attempts - 1)


@dataclass(frozen=True)
class _Setback:
    """An attempt that has failed, and what may follow it."""

    message: str
    """For the user, if the run ends with this attempt."""
    pause: float
    max_attempts: int
    server_error: HttpReply | None = None
    """The reply, if it has a status of 500 or more and does not say that the server is busy or away."""


class Retries:
    """Sends requests to one server with bounded retries.

    ``sanitize`` makes the server's words fit for a message. ``is_up`` tells whether the server still lists its models.
    """

    def __init__(
        self, transport: Transport, timeout: float, sanitize: Callable[[object], str], is_up: Callable[[], bool]
    ) -> None:
        self._transport = transport
        self._root = transport.root
        self._timeout = timeout
        self._sanitize = sanitize
        self._is_up = is_up
        self._lasting_statuses: set[int] = set()
        """Statuses that waiting did not end, while the server was up. They get fewer attempts from then on."""

    def send(self, path: str, body: dict[str, Any] | None) -> HttpReply:
        """The first reply that does not say to come back later. Raises ``UsageError`` if the server stays away."""
        timeout = self._timeout if body else min(self._timeout, SHORT_WAIT)
        history = _History(runs_the_model=bool(body))
        while True:
            history.attempts += 1
            try:
                reply = self._transport.send(path, body, timeout)
            except (exceptions.ReadTimeoutError, TimeoutError):
                advice = " See --timeout." if timeout == self._timeout else ""
                raise UsageError(f"{self._root} gave no whole answer within {timeout:g} s.{advice}") from None
            except NETWORK_ERRORS as error:
                setback = self._after_network_error(error, history)
            else:
                if history.was_cut_off:
                    raise _closed_connection()
                if reply.status not in failures.RETRIED_STATUSES or failures.device_failed(reply.error_message):
                    return reply
                setback = self._after_error_status(reply, history)
            has_waited_enough = history.waited + setback.pause > min(self._timeout, _LONGEST_WAIT)
            if history.attempts >= setback.max_attempts or has_waited_enough:
                return self._give_up(setback, history)
            self._pause(setback, history)

    def _after_network_error(self, error: Exception, history: _History) -> _Setback:
        cause = root_cause(error)
        is_refused = isinstance(cause, ConnectionRefusedError) and not isinstance(error, exceptions.ProxyError)
        if history.runs_the_model and history.dropped and is_refused and history.attempts >= _ATTEMPTS:
            raise Crash(DIED, "The server broke off during this request, and has refused connections since.") from None
        if isinstance(error, exceptions.ProtocolError):
            history.dropped += 1
        if history.runs_the_model and isinstance(error, BrokenOff):
            history.was_cut_off = True
        route = " through the proxy" if self._transport.uses_a_proxy else ""
        reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
        message = f"Cannot reach {self._root}{route}: {self._sanitize(reason).rstrip('.')}."
        max_attempts = 1 if isinstance(cause, TimeoutError) else _ATTEMPTS
        return _Setback(message, history.next_pause, max_attempts)

    def _after_error_status(self, reply: HttpReply, history: _History) -> _Setback:
        retry_after = _retry_after(reply)
        pause = max(history.next_pause, retry_after)
        message = (
            f"{self._root} still answers {reply.status} after {history.waited:.0f} s, and the next try would be "
            f"{pause:.0f} s later: {self._sanitize(reply.error_message).rstrip('.')}."
        )
        is_away = retry_after or reply.status in failures.GATEWAY_STATUSES or failures.is_busy(reply.error_message)
        if is_away or reply.status < 500:
            return _Setback(message, pause, _ATTEMPTS_WHILE_BUSY)
        max_attempts = _ATTEMPTS if reply.status in self._lasting_statuses else _ATTEMPTS_WHILE_BUSY
        return _Setback(message, pause, max_attempts, server_error=reply)

    def _give_up(self, setback: _Setback, history: _History) -> HttpReply:
        """A server that lists its models meanwhile is within reach, so it fails on this very request."""
        if history.was_cut_off:
            raise _closed_connection()
        looks_like_a_crash = setback.server_error is not None or history.dropped == history.attempts
        if not (history.runs_the_model and looks_like_a_crash and self._is_up()):
            raise UsageError(setback.message)
        if setback.server_error is None:
            raise _closed_connection()
        self._lasting_statuses.add(setback.server_error.status)
        return setback.server_error

    def _pause(self, setback: _Setback, history: _History) -> None:
        if self._transport.deadline.comes_within(setback.pause):
            if history.waited + setback.pause > SHORT_WAIT:  # a server that stays away is no lack of time
                raise UsageError(setback.message)
            raise NoTime(NO_TIME_LEFT)
        time.sleep(setback.pause)
        history.waited += setback.pause


def _closed_connection() -> Crash:
    return failures.cut("it closes the connection")


def _retry_after(reply: HttpReply) -> float:
    """The seconds that the reply's Retry-After header asks for, or 0."""
    try:
        return urllib3.Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0
