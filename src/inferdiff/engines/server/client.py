"""A run's client for one server. Nothing that leaves this module as an error holds the API key."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from inferdiff.core.errors import DIED, Crash, NoOutput, NotRun, UsageError
from inferdiff.core.traffic import Traffic
from inferdiff.engines.server import failures
from inferdiff.engines.server.deadline import SHORT_WAIT, Deadline
from inferdiff.engines.server.key import Key
from inferdiff.engines.server.retries import Retries
from inferdiff.engines.server.transport import NETWORK_ERRORS, HttpReply, Transport, root_cause
from inferdiff.models.urls import KEY_VARIABLE, api_key

MODELS = "/v1/models"
_LONGEST_SHOWN = 200
"""Characters of a server's words that a result may hold."""


@dataclass(frozen=True)
class _Request:
    body: dict[str, Any]
    tokens: int


class Client:
    """Sends requests, counts them, and says what a server's error means for the run.

    A server that is out of reach raises ``UsageError``, which ends the run and keeps its results.
    """

    def __init__(self, root: str, timeout: float, workarounds: Sequence[failures.Workaround] = ()) -> None:
        self.root = root
        self.reported: set[str] = set()
        """The tags of the run's findings. A fault that all checks would meet is one finding, and the rest go on."""
        self.sent: list[Traffic] = []
        """Each request counts from the moment that it is sent, so one that is in flight or was given up counts too."""
        secret = api_key()
        self.key = Key(secret or "")
        self.has_a_key = bool(secret)
        self._timeout = timeout
        self._workarounds = workarounds
        self._transport = Transport(root, secret)
        self._retries = Retries(
            self._transport, timeout, self.sanitize, is_up=lambda: bool(self.optional_object(MODELS))
        )
        self._smallest_answered: dict[str, _Request] = {}
        """For each path, the smallest request that the server has answered."""
        self._timed_out_paths: set[str] = set()
        """Optional endpoints that gave no answer in time, and are not asked again."""
        self._why_gone: str | None = None
        """Why no further request is sent, once the server has stopped serving."""

    def stop_at(self, deadline: float | None, *, may_hang_up: bool = True) -> None:
        """From ``deadline`` on, by ``time.time()``, a request raises ``NoTime``. ``None`` lifts the deadline.

        A request that is in flight then is given up too, unless hanging up could harm the server.
        """
        self._transport.deadline = Deadline(math.inf if deadline is None else deadline, may_hang_up)

    def forget_the_outage(self) -> None:
        """Send requests again, after the server was started anew."""
        self._why_gone = None
        self._smallest_answered.clear()

    def send(self, path: str, body: dict[str, Any] | None = None, tokens: int = 0) -> HttpReply:
        """Send a request, with retries. ``tokens`` is its size, for the run's count of its traffic.

        Returns any reply but those that say to come back later, or that the key or the address is wrong.
        """
        if self._why_gone:
            raise UsageError(self._why_gone)
        self._transport.deadline.require_time()
        if body:
            body = body | self.workaround_fields(path)
            self.sent.append(Traffic(1, tokens))
        try:
            reply = self._retries.send(path, body)
        except UsageError as error:
            self._why_gone = str(error)
            raise
        except Crash as crash:
            if crash.kind == DIED:
                self._why_gone = f"{self.root} has stopped: it refuses connections."
            raise
        self._require_access(reply)
        smallest = self._smallest_answered.get(path)
        if body and (smallest is None or tokens < smallest.tokens) and reply.is_a_success:
            self._smallest_answered[path] = _Request(body, tokens)
        return reply

    def optional_object(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The JSON object of an endpoint that a server may lack or a gateway may hide. It is empty if none comes."""
        document = self.optional_json(path, body)
        return document if isinstance(document, dict) else {}

    def optional_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Any JSON of an endpoint that a server may lack, or ``None``. The request is sent once, and not counted."""
        reply = self.optional_reply(path, body)
        return reply.json() if reply else None

    def optional_reply(self, path: str, body: dict[str, Any] | None = None) -> HttpReply | None:
        """The same for a reply of any type."""
        if path in self._timed_out_paths:
            return None
        try:
            reply = self._transport.send(path, body, min(self._timeout, SHORT_WAIT))
        except NETWORK_ERRORS as error:
            if isinstance(root_cause(error), TimeoutError):
                self._timed_out_paths.add(path)
            return None
        return reply if reply.status == 200 else None

    def abandon(self, path: str, body: dict[str, Any], tokens: int, pieces: int) -> None:
        """Hang up after so many pieces of a streamed reply. What this does to the server shows in other requests."""
        self._transport.deadline.require_time()
        self.sent.append(Traffic(1, tokens))
        with contextlib.suppress(*NETWORK_ERRORS):
            self._transport.send(path, body, self._timeout, pieces)

    def failure(self, status: int, message: str) -> Exception:
        """What to raise for an error that came in place of a completion."""
        error = failures.classify(status, message, self.sanitize(message))
        if isinstance(error, NotRun):
            return self._outage() or error
        for workaround in self._workarounds:
            if workaround.pattern.search(message):
                if workaround.tag in self.reported:
                    return NoOutput(f"the server fails again as in an earlier finding ({workaround.tag})")
                error.tags.add(workaround.tag)
                error.hint = workaround.hint
        return error

    def refusal(self, reason: str) -> Exception:
        """What to raise for a reply that declines its request without an error, as a content filter does."""
        return self._outage() or NotRun(reason)

    def workaround_fields(self, path: str) -> dict[str, Any]:
        """The fields with which a request to this path avoids the faults that were reported."""
        fields: dict[str, Any] = {}
        for workaround in self._workarounds:
            if workaround.path == path and workaround.tag in self.reported:
                fields |= workaround.fields
        return fields

    def sanitize(self, words: object) -> str:
        """Words of the server, fit for a result or a terminal: one short, printable line without the API key."""
        without_key = self.key.redact(str(words)[: failures.LONGEST_MESSAGE])
        one_line = " ".join(without_key.split())
        return "".join(filter(str.isprintable, one_line))[:_LONGEST_SHOWN]

    def _require_access(self, reply: HttpReply) -> None:
        """End the run if the reply says that the key, the account or the address is wrong."""
        if reply.status in (401, 403):  # its body is not shown: some quote a part of the key
            advice = "It refuses the key in" if self.has_a_key else "Put its API key in"
            raise UsageError(f"{self.root} answers {reply.status}. {advice} {KEY_VARIABLE}.")
        if reply.status == 402:
            raise UsageError(f"{self.root} asks for payment (402): {self.sanitize(reply.error_message).rstrip('.')}.")
        if 300 <= reply.status < 400:
            location = self.sanitize(reply.headers.get("Location", "nowhere"))
            without_secrets = re.sub(r"(?<=//)[^/]*@|[?#].*", "", location)
            raise UsageError(
                f"{self.root} redirects to {without_secrets}. No redirect is followed: name the server itself."
            )

    def _outage(self) -> UsageError | None:
        """Repeat answered requests. A server that refuses those too lacks no feature: it has stopped serving."""
        for path, request in list(self._smallest_answered.items()):
            reply = self.send(path, request.body, request.tokens)
            if not reply.is_a_success:
                message = self.sanitize(reply.error_message).rstrip(".")
                self._why_gone = (
                    f"{self.root} now refuses a request that it answered before ({reply.status}): {message}."
                )
                return UsageError(self._why_gone)
        return None
