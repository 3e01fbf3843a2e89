"""HTTP with a deadline and bounded retries. Nothing that leaves this module as an error holds the API key."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import re
import time
import urllib.request
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import urllib3
from urllib3 import exceptions

from inferdiff.core.errors import DIED, Crash, NotRun, UsageError
from inferdiff.models.urls import KEY_VARIABLE, api_key

_BUSY = (408, 429, 502, 503, 504)
_ATTEMPTS_WHILE_BUSY, _ATTEMPTS = 9, 3
_FIRST_PAUSE = 0.25
_LONGEST_WAIT = 64.0
"""Seconds of pauses for one request, in all."""
_PROMPTLY = 10.0
"""Seconds for a connection, and for a request that runs no model."""
_LARGEST_REPLY = 64 << 20
_CONNECTIONS = 32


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
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(self.body.decode(errors="replace"))
        return None


class Client:
    """A server that is out of reach raises ``UsageError``, which ends the run and keeps its results."""

    def __init__(self, root: str, timeout: float) -> None:
        self.root = root
        self._timeout = timeout
        self._key = api_key()
        self._pool = _pool_for(root)
        self._gone: str | None = None
        self._silent: set[str] = set()

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Answer:
        """Any answer but those that say to come back later, or that the key or the address is wrong."""
        if self._gone:
            raise UsageError(self._gone)
        try:
            answer = self._persist(path, body)
        except UsageError as error:
            self._gone = str(error)
            raise
        if answer.status in (401, 403):  # its body is not shown: some quote a part of the key
            advice = f"It refuses the key in {KEY_VARIABLE}" if self._key else f"Put its API key in {KEY_VARIABLE}"
            raise UsageError(f"{self.root} answers {answer.status}. {advice}.")
        if 300 <= answer.status < 400:
            elsewhere = re.sub(r"(?<=//)[^/]*@|[?#].*", "", self.shown(answer.headers.get("Location", "nowhere")))
            raise UsageError(f"{self.root} redirects to {elsewhere}. No redirect is followed: name the server itself.")
        return answer

    def optional(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """What an endpoint says that a server may lack or a gateway may hide."""
        if path in self._silent:
            return {}
        try:
            answer = self._once(path, body, min(self._timeout, _PROMPTLY))
        except (exceptions.HTTPError, OSError) as error:
            if isinstance(_first_cause(error), TimeoutError):
                self._silent.add(path)
            return {}
        return found if answer.status == 200 and isinstance(found := answer.json(), dict) else {}

    def failure(self, status: int, said: Any) -> Exception:
        """What an error means that came in place of a completion."""
        message = self.message(said)
        if status < 500 or status == 501 or re.search(r"(?i)context (size|length)|out of memory", message):
            return NotRun(f"the server refuses ({status}): {message}")
        if status in _BUSY:
            return NotRun(f"the server gave the request up ({status}): {message}")
        return Crash(f"crash:HTTP{status}", f"The server fails on a valid request with status {status}: {message}")

    def message(self, said: Any) -> str:
        for field in ("error", "detail", "message"):
            said = said.get(field, said) if isinstance(said, dict) else said
        return self.shown(said) if said else "it gives no reason"

    def shown(self, said: object) -> str:
        """Words of the server, fit for a result or a terminal."""
        words = " ".join(self.redacted(str(said)).split())
        return "".join(filter(str.isprintable, words))[:200]

    def redacted(self, text: str) -> str:
        key = self._key
        for form in (key, json.dumps(key)[1:-1], repr(key)[1:-1], quote(key), quote(key, safe="")) if key else ():
            text = text.replace(form, "[key]")
        return text

    def _persist(self, path: str, body: dict[str, Any] | None) -> Answer:
        seconds = self._timeout if body else min(self._timeout, _PROMPTLY)
        waited, attempt, dropped = 0.0, 0, False
        while True:
            pause, attempt, attempts = _FIRST_PAUSE * 2**attempt, attempt + 1, _ATTEMPTS
            try:
                answer = self._once(path, body, seconds)
            except (exceptions.ReadTimeoutError, TimeoutError):
                advice = " See --timeout." if seconds == self._timeout else ""
                raise UsageError(f"{self.root} gave no whole answer within {seconds:g} s.{advice}") from None
            except (exceptions.HTTPError, OSError) as error:
                cause = _first_cause(error)
                refused = isinstance(cause, ConnectionRefusedError) and not isinstance(error, exceptions.ProxyError)
                if attempt >= _ATTEMPTS and dropped and refused and body:
                    self._gone = f"{self.root} has stopped: it refuses connections."
                    reason = "The server broke off during this request, and has refused connections since."
                    raise Crash(DIED, reason) from None
                dropped |= isinstance(error, exceptions.ProtocolError)
                through = " through the proxy" * isinstance(self._pool, urllib3.ProxyManager)
                words = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
                trouble = f"Cannot reach {self.root}{through}: {self.shown(words).rstrip('.')}."
                attempts = 1 if isinstance(cause, TimeoutError) else attempts
            else:
                if answer.status not in _BUSY and (answer.status != 500 or attempt > 1):
                    return answer
                pause, attempts = max(pause, _retry_after(answer)), _ATTEMPTS_WHILE_BUSY
                trouble = (
                    f"{self.root} still answers {answer.status} after {waited:.0f} s, and the next try would be "
                    f"{pause:.0f} s later: {self.message(answer.json()).rstrip('.')}."
                )
            if attempt >= attempts or waited + pause > min(self._timeout, _LONGEST_WAIT):
                raise UsageError(trouble)
            time.sleep(pause)
            waited += pause

    def _once(self, path: str, body: dict[str, Any] | None, seconds: float) -> Answer:
        # A connection of its own, so that a broken one says something about this request.
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        sent, pieces, size = time.monotonic(), [], 0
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
            while piece := response.read1(1 << 16):
                pieces.append((time.monotonic(), piece))
                if pieces[-1][0] > sent + seconds:
                    raise TimeoutError
                if (size := size + len(piece)) > _LARGEST_REPLY:
                    raise UsageError(f"{self.root} sends more than {_LARGEST_REPLY >> 20} MiB for one request.")
        return Answer(response.status, response.headers, pieces, sent)


def _pool_for(root: str) -> urllib3.PoolManager:
    parts, proxies = urlsplit(root), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or _is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return urllib3.PoolManager(maxsize=_CONNECTIONS)
    try:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=unquote(url.auth)) if url.auth else None
        return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=login, maxsize=_CONNECTIONS)
    except ValueError:
        raise UsageError("The proxy in the environment is no HTTP proxy. NO_PROXY can exempt the server.") from None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def _retry_after(answer: Answer) -> float:
    try:
        return urllib3.Retry().parse_retry_after(answer.headers.get("Retry-After", "0"))
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0


def _first_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
