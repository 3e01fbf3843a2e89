"""llama.cpp's log. It is the only place where the engine says what it set up, or why it did not."""

from __future__ import annotations

import collections
import re
import sys
from typing import Any

import llama_cpp

_lines: collections.deque[str] = collections.deque(maxlen=20_000)
_TROUBLE = re.compile(r"error|fail|invalid|unknown|requires|not (?:supported|compatible)|does not", re.IGNORECASE)


def _receive(level: int, text: bytes, data: Any) -> None:
    line = text.decode(errors="replace")
    _lines.append(line)
    if _TROUBLE.search(line):
        print(line, end="", file=sys.stderr, flush=True)


_callback = llama_cpp.llama_log_callback(_receive)


def start() -> None:
    _lines.clear()
    llama_cpp.llama_log_set(_callback, None)


def text() -> str:
    return "".join(_lines)


def trouble() -> str:
    """The first line that names a cause."""
    for line in _lines:
        if _TROUBLE.search(line) and not line.startswith(("llama_model_loader", "print_info")):
            return line.strip()
    return "it logs no cause"
