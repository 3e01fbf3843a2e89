"""HTTP with a deadline and bounded retries. Nothing that leaves this module as an error holds the API key."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import urllib3
from urllib3 import exceptions

from inferdiff.core.documents import parse
from inferdiff.core.errors import DIED, Crash, NoOutput, NoTime, NotRun, Undecided, UsageError
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.core.traffic import Traffic
from inferdiff.engines.server import failures
from inferdiff.engines.server.key import Key
from inferdiff.engines.server.proxies import pool_for
from inferdiff.models.urls import KEY_VARIABLE, api_key

T = TypeVar("T")
MODELS = "/v1/models"
_ATTEMPTS_WHILE_BUSY, _ATTEMPTS = 9, 3
_FIRST_PAUSE = 0.25
_LONGEST_WAIT = 64.0
"""Seconds of pauses for one request, in all."""
_PROMPTLY = 10.0
"""Seconds for a connection, and for a request that runs no model."""
_LARGEST_REPLY = 64 << 20
_READ, _SHOWN = 4000, 200
"""Characters of a message of the server."""
_STALLED = 5
"""A request has stalled once it takes this many times as long as the slowest reply, and more than ``_PROMPTLY``."""
_CLOCK_SLACK = 0.05
"""Seconds by which a timeout may come before the deadline that it was computed from."""

# urllib3 logs the headers that it cannot parse. They may echo the key, and pytest prints a failed test's log.
logging.getLogger("urllib3.connection").addFilter(lambda record: not str(record.msg).startswith("Failed to parse"))


@dataclass(frozen=True)
class Answer:
    status: int
    headers: urllib3.HTTPHeaderDict
    pieces: list[tuple[float, bytes]]
    """The body as it came, with the time of each piece."""
    sent: float

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)

    def json(self) -> Any:
        """``None`` for anything else."""
        with contextlib.suppress(ValueError):
            return parse(self.body.decode(errors="replace"))
        return None

    @property
    def words(self) -> str:
        """Of an error."""
        return words_of(self.json() or self.body.decode(errors="replace"))

    @property
    def is_a_success(self) -> bool:
        return 200 <= self.status < 300 and not failures.holds_an_error(self.body)


@dataclass(frozen=True)
class _Request:
    body: dict[str, Any]
    tokens: int


class _BrokenOff(exceptions.ProtocolError):
    """The connection ended within the body of a reply."""


class Client:
    """A server that is out of reach raises ``UsageError``, which ends the run and keeps its results."""

    def __init__(self, root: str, timeout: float, workarounds: Sequence[failures.Workaround] = ()) -> None:
        self.root = root
        self._workarounds = workarounds
        self.reported: set[str] = set()
        """The tags of the run's findings. A fault that all checks would meet is one finding, and the rest go on."""
        self._slowest = 0.0
        """Seconds of the slowest reply so far."""
        self._answered: dict[str, _Request] = {}
        """For each path, the smallest request that the server has answered."""
        self._timeout = timeout
        self._key = api_key()
        self.key = Key(self._key or "")
        self._pool = pool_for(root)
        self._gone: str | None = None
        self._silent: set[str] = set()
        self._failing: set[int] = set()
        """Statuses that waiting did not end, while the server was up."""
        self._deadline = math.inf
        self._may_hang_up = True
        self.sent: list[Traffic] = []
        """Each request counts from the moment that it is sent, so one that is in flight or was given up counts too."""

    def stop_at(self, deadline: float | None, *, may_hang_up: bool = True) -> None:
        """From ``deadline`` on, by ``time.time()``, a request raises ``NoTime``. ``None`` lifts the deadline.

        A request that is in flight then is given up too, unless hanging up could harm the server.
        """
        self._deadline = math.inf if deadline is None else deadline
        self._may_hang_up = may_hang_up

    def ask(self, path: str, body: dict[str, Any] | None = None, tokens: int = 0) -> Answer:
        """Any answer but those that say to come back later, or that the key or the address is wrong."""
        if self._gone:
            raise UsageError(self._gone)
        self._require_time()
        if body:
            body = body | self.workaround_fields(path)
            self.sent.append(Traffic(1, tokens))
        try:
            answer = self._persist(path, body)
        except UsageError as error:
            self._gone = str(error)
            raise
        if answer.status in (401, 403):  # its body is not shown: some quote a part of the key
            advice = f"It refuses the key in {KEY_VARIABLE}" if self._key else f"Put its API key in {KEY_VARIABLE}"
            raise UsageError(f"{self.root} answers {answer.status}. {advice}.")
        if answer.status == 402:
            raise UsageError(f"{self.root} asks for payment (402): {self.shown(answer.words).rstrip('.')}.")
        if 300 <= answer.status < 400:
            elsewhere = re.sub(r"(?<=//)[^/]*@|[?#].*", "", self.shown(answer.headers.get("Location", "nowhere")))
            raise UsageError(f"{self.root} redirects to {elsewhere}. No redirect is followed: name the server itself.")
        smallest = self._answered.get(path)
        if body and (smallest is None or tokens < smallest.tokens) and answer.is_a_success:
            self._answered[path] = _Request(body, tokens)
        return answer

    def optional(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """What an endpoint says that a server may lack or a gateway may hide."""
        return found if isinstance(found := self.optional_value(path, body), dict) else {}

    def optional_value(self, path: str, body: dict[str, Any] | None = None) -> Any:
        if path in self._silent:
            return None
        try:
            answer = self._once(path, body, min(self._timeout, _PROMPTLY))
        except (exceptions.HTTPError, OSError) as error:
            if isinstance(_first_cause(error), TimeoutError):
                self._silent.add(path)
            return None
        return answer.json() if answer.status == 200 else None

    def abandon(self, path: str, body: dict[str, Any], tokens: int, pieces: int) -> None:
        """Hang up after so many pieces of a streamed reply. What this does to the server shows in other requests."""
        self._require_time()
        self.sent.append(Traffic(1, tokens))
        with contextlib.suppress(exceptions.HTTPError, OSError):
            self._once(path, body, self._timeout, pieces)

    def failure(self, status: int, words: str) -> Exception:
        """What to raise for an error that came in place of a completion."""
        error = failures.of_status(status, words, self.shown(words))
        if isinstance(error, NotRun):
            return self._outage() or error
        for workaround in self._workarounds:
            if workaround.words.search(words):
                if workaround.tag in self.reported:
                    return NoOutput(f"the server fails again as in an earlier finding ({workaround.tag})")
                error.tags.add(workaround.tag)
                error.hint = workaround.cause
        return error

    def failure_in_a_body(self, error: Any) -> Exception:
        """The same for an error that came under the status 200, as within a stream."""
        return self.failure(failures.status_in(error), words_of(error))

    def refusal(self, reason: str) -> Exception:
        """What to raise for a reply that declines its request without an error, as a content filter does."""
        return self._outage() or NotRun(reason)

    def workaround_fields(self, path: str) -> dict[str, Any]:
        """The fields that avoid the faults which were reported."""
        fields: dict[str, Any] = {}
        for workaround in self._workarounds:
            if workaround.path == path and workaround.tag in self.reported:
                fields |= workaround.fields
        return fields

    def _outage(self) -> UsageError | None:
        """Repeat answered requests. A server that refuses those too lacks no feature: it has stopped serving."""
        for path, request in list(self._answered.items()):
            answer = self.ask(path, request.body, request.tokens)
            if not answer.is_a_success:
                words = self.shown(answer.words).rstrip(".")
                self._gone = f"{self.root} now refuses a request that it answered before ({answer.status}): {words}."
                return UsageError(self._gone)
        return None

    def shown(self, said: object) -> str:
        """Words of the server, fit for a result or a terminal."""
        words = " ".join(self.key.hidden_in(str(said)[:_READ]).split())
        return "".join(filter(str.isprintable, words))[:_SHOWN]

    def _persist(self, path: str, body: dict[str, Any] | None) -> Answer:
        seconds = self._timeout if body else min(self._timeout, _PROMPTLY)
        waited, attempt, drops, cut = 0.0, 0, 0, False
        while True:
            pause, attempt, attempts = _FIRST_PAUSE * 2**attempt, attempt + 1, _ATTEMPTS
            failed = None
            try:
                answer = self._once(path, body, seconds)
            except (exceptions.ReadTimeoutError, TimeoutError):
                advice = " See --timeout." if seconds == self._timeout else ""
                raise UsageError(f"{self.root} gave no whole answer within {seconds:g} s.{advice}") from None
            except (exceptions.HTTPError, OSError) as error:
                cause = _first_cause(error)
                refused = isinstance(cause, ConnectionRefusedError) and not isinstance(error, exceptions.ProxyError)
                if attempt >= _ATTEMPTS and drops and refused and body:
                    self._gone = f"{self.root} has stopped: it refuses connections."
                    reason = "The server broke off during this request, and has refused connections since."
                    raise Crash(DIED, reason) from None
                drops += isinstance(error, exceptions.ProtocolError)
                cut |= bool(body) and isinstance(error, _BrokenOff)  # further tries only tell whether it has died
                through = " through the proxy" * isinstance(self._pool, urllib3.ProxyManager)
                words = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
                trouble = f"Cannot reach {self.root}{through}: {self.shown(words).rstrip('.')}."
                attempts = 1 if isinstance(cause, TimeoutError) else attempts
            else:
                if cut:
                    break
                if answer.status not in failures.LATER or failures.device_failed(answer.words):
                    return answer
                later = _retry_after(answer)
                is_away = later or answer.status in failures.OF_A_GATEWAY or failures.is_busy(answer.words)
                failed = answer if answer.status >= 500 and not is_away else None
                pause = max(pause, later)
                attempts = _ATTEMPTS if failed and answer.status in self._failing else _ATTEMPTS_WHILE_BUSY
                trouble = (
                    f"{self.root} still answers {answer.status} after {waited:.0f} s, and the next try would be "
                    f"{pause:.0f} s later: {self.shown(answer.words).rstrip('.')}."
                )
            if attempt >= attempts or waited + pause > min(self._timeout, _LONGEST_WAIT):
                # If it lists its models meanwhile, then it is within reach, and fails on this request.
                if not cut and not (body and (failed or drops == attempt) and self.optional(MODELS)):
                    raise UsageError(trouble)
                if cut or not failed:
                    break
                self._failing.add(failed.status)
                return failed
            if time.time() + pause >= self._deadline:
                if waited + pause > _PROMPTLY:  # a server that stays away must not look like a lack of time
                    raise UsageError(trouble)
                raise NoTime(NO_TIME_LEFT)
            time.sleep(pause)
            waited += pause
        raise failures.cut("it closes the connection")

    def _once(self, path: str, body: dict[str, Any] | None, seconds: float, most: float = math.inf) -> Answer:
        """Send one request. It raises ``TimeoutError`` after ``seconds``, or ``NoTime`` at the deadline."""
        time_left = self._require_time()
        ends_at_deadline = self._may_hang_up and time_left < seconds
        if ends_at_deadline:
            seconds = time_left
        # A socket's timeout starts anew with each byte, so only another thread can hold headers to a time limit.
        answer = in_background(lambda: self._exchange(path, body, seconds, most))
        try:
            found = answer.result(seconds)
        except (exceptions.HTTPError, TimeoutError):
            if ends_at_deadline and time.time() >= self._deadline - _CLOCK_SLACK:
                raise self._given_up_after(seconds) from None
            raise
        self._slowest = max(self._slowest, time.monotonic() - found.sent)
        return found

    def _given_up_after(self, seconds: float) -> NotRun:
        """A server that hangs must not look like a lack of time."""
        if seconds <= max(_PROMPTLY, _STALLED * self._slowest):
            return NoTime(NO_TIME_LEFT)
        return Undecided(
            f"the server had not answered a request for {seconds:.0f} s when --minutes ended, "
            f"and its slowest reply took {self._slowest:.1f} s"
        )

    def _require_time(self) -> float:
        """The seconds until the deadline. Raises ``NoTime`` if there are none."""
        time_left = self._deadline - time.time()
        if time_left <= 0:
            raise NoTime(NO_TIME_LEFT)
        return time_left

    def _exchange(self, path: str, body: dict[str, Any] | None, seconds: float, most: float) -> Answer:
        # A connection of its own, so that a broken one says something about this request.
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        sent, pieces, size = time.monotonic(), list[tuple[float, bytes]](), 0
        response = self._pool.request(
            "POST" if body else "GET",
            self.root + path,
            json=body,
            headers=headers,
            timeout=urllib3.Timeout(connect=min(seconds, _PROMPTLY), read=seconds),
            retries=False,
            redirect=False,
            preload_content=False,
        )
        with contextlib.closing(response):
            while len(pieces) < most and (piece := _next_piece(response)):
                pieces.append((time.monotonic(), piece))
                if pieces[-1][0] > sent + seconds:
                    raise TimeoutError
                if (size := size + len(piece)) > _LARGEST_REPLY:
                    raise UsageError(f"{self.root} sends more than {_LARGEST_REPLY >> 20} MiB for one request.")
        return Answer(response.status, response.headers, pieces, sent)


def words_of(error: Any) -> str:
    for field in ("error", "detail", "message"):
        error = error.get(field, error) if isinstance(error, dict) else error
    return str(error)[:_READ] if error else "it gives no reason"


def in_background(ask: Callable[[], T]) -> futures.Future[T]:
    answer: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # Ctrl-C must not wait for the server, as with an executor
    return answer


def _next_piece(response: urllib3.BaseHTTPResponse) -> bytes:
    try:
        return response.read1(1 << 16)
    except (exceptions.ProtocolError, exceptions.SSLError, exceptions.DecodeError) as error:
        raise _BrokenOff from error


def _retry_after(answer: Answer) -> float:
    try:
        return urllib3.Retry().parse_retry_after(answer.headers.get("Retry-After", "0"))
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0


def _first_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
