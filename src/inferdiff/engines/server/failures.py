"""Tell a server's refusal from its failure."""

from __future__ import annotations

import re

from inferdiff.core.errors import Crash, NotRun, Refused

CUT, EMPTY, UNREADABLE = "crash:cut", "crash:empty", "crash:unreadable"
"""Kinds of crash that have no status of their own."""
DEVICE_FAILED = "device-failed"
"""The sign of a failure that no request is to blame for."""

LATER = (408, 429, 502, 503, 504)
"""The statuses after which a request is sent again."""
_DEVICE = re.compile(r"(?i)out ?of ?memory|\bOOM\b|failed to allocate|\b(CUDA|HIP|NCCL) error")
_REFUSAL = re.compile(r"(?i)context (size|length)|unsupported param|requires --|\bonly .* is (supported|allowed)")
"""llama-server gives these the status 500."""
_BUSY = re.compile(r"(?i)busy|overload|rate.?limit|too many|queue|capacity|no slot|loading")


def of_status(status: int, words: str, shown: str) -> Crash | NotRun:
    """What an error means that came in place of a completion. ``shown`` is what a result may hold of its ``words``."""
    if not device_failed(words):
        if status < 500 or status == 501 or _REFUSAL.search(words):
            return Refused(f"the server refuses ({status}): {shown}")
        if status in LATER and is_busy(words):
            return NotRun(f"the server gave the request up ({status}): {shown}")
    crash = Crash(f"crash:HTTP{status}", f"The server fails on a valid request with status {status}: {shown}")
    if device_failed(words):
        crash.signs.add(DEVICE_FAILED)
    return crash


def device_failed(words: str) -> bool:
    return bool(_DEVICE.search(words))


def is_busy(words: str) -> bool:
    return bool(_BUSY.search(words))


def cut(how: str) -> Crash:
    return Crash(CUT, f"The server's reply to a valid request was cut off ({how}).")


def empty(lacking: str) -> Crash:
    return Crash(EMPTY, f"The server's reply to a valid request has no {lacking}.")


def unreadable() -> Crash:
    return Crash(UNREADABLE, "The server's reply is not a completion in a shape that inferdiff knows.")
