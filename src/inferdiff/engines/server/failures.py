"""Tell a server's refusal from its failure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inferdiff.core.errors import Crash, NotRun, Refused
from inferdiff.core.tags import DEVICE_FAILED

UNREADABLE = "crash:unreadable"
"""The kind of crash whose reply has an unknown shape."""
LONGEST_MESSAGE = 4000
"""Characters of a server's error that are read."""

GATEWAY_STATUSES = range(520, 531)
"""By these statuses a gateway says that it cannot reach the server, or is overloaded. No request is to blame."""
RETRIED_STATUSES = (408, 429, 502, 503, 504, *GATEWAY_STATUSES)
"""The statuses after which a request is sent again."""
_FAILED_DEPENDENCY = 424
"""TGI's status for an error while it generates."""
_DEVICE = re.compile(r"(?i)out ?of ?memory|\bOOM\b|failed to allocate|\b(CUDA|HIP|NCCL) error")
_REFUSAL = re.compile(r"(?i)context (size|length)|unsupported param|requires --|\bonly .* is (supported|allowed)")
"""Refusals to which llama-server gives the status 500."""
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
    pattern: re.Pattern[str]
    """Matches the server's error."""
    hint: str
    """For the finding."""
    path: str
    fields: Mapping[str, Any]


def classify(status: int, message: str, shown: str) -> Crash | NotRun:
    """What an error means that came in place of a completion. ``shown`` is what a result may hold of its message."""
    is_surely_a_crash = device_failed(message) or _UNCAUGHT.search(message) or status == _FAILED_DEPENDENCY
    if not is_surely_a_crash:
        if status < 500 or status == 501 or _REFUSAL.search(message):
            return Refused(f"the server refuses ({status}): {shown}")
        if status in GATEWAY_STATUSES or (status in RETRIED_STATUSES and is_busy(message)):
            return NotRun(f"the server gave the request up ({status}): {shown}")
    crash = Crash(f"crash:HTTP{status}", f"The server fails on a valid request with status {status}: {shown}")
    crash.details["raised"] = {"type": f"Status {status}", "message": shown}
    if device_failed(message):
        crash.tags.add(DEVICE_FAILED)
    return crash


def error_in(document: Mapping[str, Any]) -> Any:
    """The error that a JSON document holds or is, if any. Within a stream, errors come under the status 200."""
    if document.get("error"):
        return document["error"]
    is_an_error = document.get("object") == "error" or ("message" in document and "code" in document)
    return document if is_an_error else None


def message_of(error: Any) -> str:
    """The message of an error, wherever in its JSON the server puts that. It may hold the API key."""
    for field in ("error", "detail", "message"):
        if isinstance(error, dict):
            error = error.get(field, error)
    return str(error)[:LONGEST_MESSAGE] if error else "it gives no reason"


def status_in(error: Any) -> int:
    """The status that an error's own fields give. LiteLLM has it as a string, and TGI under a name of its own."""
    if isinstance(error, dict):
        for field in ("code", "http_status_code"):
            status = str(error.get(field))
            if re.fullmatch("[45][0-9]{2}", status):
                return int(status)
    return 500


def device_failed(message: str) -> bool:
    """Whether an error says that the server ran out of memory, or that its GPU failed."""
    return bool(_DEVICE.search(message))


def is_busy(message: str) -> bool:
    return bool(_BUSY.search(message))


def is_for_its_size(refusal: Refused) -> bool:
    """Whether the server refuses a request because it is too large."""
    return bool(_TOO_LARGE.search(str(refusal)))


def holds_an_error(body: bytes) -> bool:
    """Whether a reply with the status 200, whole or streamed, has an error or was given up."""
    return bool(_ERROR_IN_A_BODY.search(body))


def without_cause(refusal: Refused) -> Crash:
    """The crash for a refused request that needs no feature but those that the server has shown."""
    crash = Crash("crash:refused", f"It has answered requests with the same fields, but now {refusal}")
    crash.details["raised"] = {"type": "Refusal", "message": str(refusal)}
    return crash


def cut(how: str) -> Crash:
    return Crash("crash:cut", f"The server's reply to a valid request was cut off ({how}).")


def empty(lacking: str) -> Crash:
    return Crash("crash:empty", f"The server's reply to a valid request has no {lacking}.")


def unreadable() -> Crash:
    return Crash(UNREADABLE, "The server's reply is not a completion in a shape that inferdiff knows.")
