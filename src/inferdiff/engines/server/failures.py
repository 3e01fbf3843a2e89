"""Tell a server's refusal from its failure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inferdiff.core.errors import Crash, NotRun, Refused

CUT, EMPTY, UNREADABLE = "crash:cut", "crash:empty", "crash:unreadable"
"""Kinds of crash that have no status of their own."""
DEVICE_FAILED = "device-failed"
"""The tag of a failure that no request is to blame for."""

OF_A_GATEWAY = range(520, 531)
"""By these statuses a gateway says that it cannot reach the server, or is overloaded. No request is to blame."""
LATER = (408, 429, 502, 503, 504, *OF_A_GATEWAY)
"""The statuses after which a request is sent again."""
_FAILED_DEPENDENCY = 424
"""TGI's status for an error while it generates."""
_DEVICE = re.compile(r"(?i)out ?of ?memory|\bOOM\b|failed to allocate|\b(CUDA|HIP|NCCL) error")
_REFUSAL = re.compile(r"(?i)context (size|length)|unsupported param|requires --|\bonly .* is (supported|allowed)")
"""llama-server gives these the status 500."""
_UNCAUGHT = re.compile(
    r"\b(Runtime|Assertion|Attribute|Index|Key|ZeroDivision)Error\b|\bTraceback\b|\bpanicked\b|failed during generation"
)
"""Errors that no server raises to refuse a request. Some servers give them a status of 400 all the same."""
_BUSY = re.compile(r"(?i)busy|overload|rate.?limit|too many|queue|capacity|no slot|loading")
_TOO_LARGE = re.compile(r"(?i)\(413\)|context|length|too (long|large|many)|exceed|tokens|batch size")
_ERROR_IN_A_BODY = re.compile(
    rb'(?m)^error:|(^|data: ?)\{\s*"(error":\s*[{"]|object":\s*"error")'
    rb'|"finish_reason":\s*"(content_filter|abort|error)"'
)


@dataclass(frozen=True)
class Workaround:
    """A fault that would end most checks of a server, and the fields with which a request avoids it."""

    tag: str
    words: re.Pattern[str]
    """Matches the server's error."""
    cause: str
    """The finding's hint."""
    path: str
    fields: Mapping[str, Any]


def of_status(status: int, words: str, shown: str) -> Crash | NotRun:
    """What an error means that came in place of a completion. ``shown`` is what a result may hold of its ``words``."""
    if not (device_failed(words) or _UNCAUGHT.search(words) or status == _FAILED_DEPENDENCY):
        if status < 500 or status == 501 or _REFUSAL.search(words):
            return Refused(f"the server refuses ({status}): {shown}")
        if status in OF_A_GATEWAY or (status in LATER and is_busy(words)):
            return NotRun(f"the server gave the request up ({status}): {shown}")
    crash = Crash(f"crash:HTTP{status}", f"The server fails on a valid request with status {status}: {shown}")
    crash.details["raised"] = {"type": f"Status {status}", "message": shown}
    if device_failed(words):
        crash.tags.add(DEVICE_FAILED)
    return crash


def status_in(error: Any) -> int:
    """The status that an error's own fields give. LiteLLM has it as a string, and TGI under a name of its own."""
    given = (str(error.get(name)) for name in ("code", "http_status_code")) if isinstance(error, dict) else ()
    return next((int(status) for status in given if re.fullmatch("[45][0-9]{2}", status)), 500)


def device_failed(words: str) -> bool:
    return bool(_DEVICE.search(words))


def is_busy(words: str) -> bool:
    return bool(_BUSY.search(words))


def is_for_its_size(refusal: Refused) -> bool:
    return bool(_TOO_LARGE.search(str(refusal)))


def holds_an_error(body: bytes) -> bool:
    """Whether a reply with the status 200, whole or streamed, has an error or was given up."""
    return bool(_ERROR_IN_A_BODY.search(body))


def without_cause(refusal: Refused) -> Crash:
    """For a refused request that needs no feature but those that the server has shown."""
    crash = Crash("crash:refused", f"It has answered requests with the same fields, but now {refusal}")
    crash.details["raised"] = {"type": "Refusal", "message": str(refusal)}
    return crash


def cut(how: str) -> Crash:
    return Crash(CUT, f"The server's reply to a valid request was cut off ({how}).")


def empty(lacking: str) -> Crash:
    return Crash(EMPTY, f"The server's reply to a valid request has no {lacking}.")


def unreadable() -> Crash:
    return Crash(UNREADABLE, "The server's reply is not a completion in a shape that inferdiff knows.")
