"""Send one HTTP request, once, within limits of time and size. No redirect is followed."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import urllib3
from urllib3 import exceptions

from inferdiff.core.documents import parse
from inferdiff.core.errors import UsageError
from inferdiff.engines.server import failures
from inferdiff.engines.server.background import in_background
from inferdiff.engines.server.deadline import SHORT_WAIT, Deadline, given_up
from inferdiff.engines.server.proxies import pool_for

NETWORK_ERRORS = (exceptions.HTTPError, OSError)
"""What ``Transport.send`` raises if no whole reply comes. Their messages may hold the API key."""
_LARGEST_REPLY = 64 << 20
_LARGEST_PIECE = 1 << 16

# urllib3 logs the headers that it cannot parse. They may echo the key, and pytest prints a failed test's log.
logging.getLogger("urllib3.connection").addFilter(lambda record: not str(record.msg).startswith("Failed to parse"))


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: urllib3.HTTPHeaderDict
    pieces: list[tuple[float, bytes]]
    """The body as it came, with the time of each piece."""
    sent: float
    """When the request was sent. All times are by ``time.monotonic()``."""

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)

    @property
    def received(self) -> float:
        """When the last piece came."""
        return self.pieces[-1][0] if self.pieces else self.sent

    @property
    def content_type(self) -> str:
        return self.headers.get("Content-Type", "")

    def json(self) -> Any:
        """The parsed body, or ``None`` if it is no JSON."""
        with contextlib.suppress(ValueError):
            return parse(self.body.decode(errors="replace"))
        return None

    @property
    def error_message(self) -> str:
        """What the body says, taken as an error. It may hold the API key."""
        return failures.message_of(self.json() or self.body.decode(errors="replace"))

    @property
    def is_a_success(self) -> bool:
        return 200 <= self.status < 300 and not failures.holds_an_error(self.body)


class BrokenOff(exceptions.ProtocolError):
    """The connection ended within the body of a reply."""


class Transport:
    """The connections to one server."""

    def __init__(self, root: str, api_key: str | None) -> None:
        self.root = root
        self.deadline = Deadline()
        self._pool = pool_for(root)
        # Each request has a connection of its own, so that a broken one says something about that request.
        self._headers = {"Connection": "close"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._slowest_reply = 0.0

    @property
    def uses_a_proxy(self) -> bool:
        return isinstance(self._pool, urllib3.ProxyManager)

    def send(self, path: str, body: dict[str, Any] | None, timeout: float, max_pieces: float = math.inf) -> HttpReply:
        """POST the body, or GET without one. Raises ``TimeoutError`` after ``timeout``, or ``NoTime`` at the deadline.

        It hangs up after ``max_pieces`` pieces of the reply.
        """
        seconds_left = self.deadline.require_time()
        ends_at_deadline = self.deadline.may_hang_up and seconds_left < timeout
        if ends_at_deadline:
            timeout = seconds_left
        # A socket's timeout starts anew with each byte, so only another thread can hold headers to a time limit.
        future = in_background(lambda: self._send_and_read(path, body, timeout, max_pieces))
        try:
            reply = future.result(timeout)
        except (exceptions.HTTPError, TimeoutError):
            if ends_at_deadline and self.deadline.has_come:
                raise given_up(timeout, self._slowest_reply) from None
            raise
        self._slowest_reply = max(self._slowest_reply, time.monotonic() - reply.sent)
        return reply

    def _send_and_read(self, path: str, body: dict[str, Any] | None, timeout: float, max_pieces: float) -> HttpReply:
        sent = time.monotonic()
        response = self._pool.request(
            "POST" if body else "GET",
            self.root + path,
            json=body,
            headers=self._headers,
            timeout=urllib3.Timeout(connect=min(timeout, SHORT_WAIT), read=timeout),
            retries=False,
            redirect=False,
            preload_content=False,
        )
        pieces: list[tuple[float, bytes]] = []
        size = 0
        with contextlib.closing(response):
            while len(pieces) < max_pieces:
                piece = _next_piece(response)
                if not piece:
                    break
                arrival = time.monotonic()
                pieces.append((arrival, piece))
                size += len(piece)
                if arrival > sent + timeout:
                    raise TimeoutError
                if size > _LARGEST_REPLY:
                    raise UsageError(f"{self.root} sends more than {_LARGEST_REPLY >> 20} MiB for one request.")
        return HttpReply(response.status, response.headers, pieces, sent)


def root_cause(error: BaseException) -> BaseException:
    """The first error of a chain, which is the socket's own."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _next_piece(response: urllib3.BaseHTTPResponse) -> bytes:
    try:
        return response.read1(_LARGEST_PIECE)
    except (exceptions.ProtocolError, exceptions.SSLError, exceptions.DecodeError) as error:
        raise BrokenOff from error
