"""Find the cause of a failure in a server's log."""

from __future__ import annotations

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CAUSES = (
    r"Value error, .*?(?= \[type=|$)",
    r"\b(?:\w*Error|\w+Exception|error): .*",
    r"^error while handling .*",
    r"^[\d.]+ E .*",  # llama.cpp's level for errors
    r"^\w+: (?:failed to|invalid magic|insufficient memory|.* requires ).*",  # older builds of it print no level
    r"\bGGML_ASSERT\b.*|\bwhat\(\): .*|.*: (?:command )?not found$|.*: No module named .*",
)
_CAUSE = re.compile("|".join(_CAUSES))
_LEVEL = re.compile(r"^[\d.]+ E +")
_WARNING = re.compile(r"(?i:\bwarn(ing)?\b)|Warning:|\b(INFO|DEBUG)\b|^[\d.]+ [WID] ")
"""Such a line may quote an error that has not happened, as vLLM's about the limit of open files does."""
_SURVIVED = re.compile(r"_params: encountered an error|params_fit: |ggml_\w+_init: failed to initialize")
"""llama.cpp goes on without a GPU, and without having fitted the model to it."""
_LAST_RESORT = re.compile(r"ImportError|ModuleNotFoundError|\d validation errors? for")
"""Servers survive many failed imports, and pydantic counts its errors before it names them."""
_LONGEST = 300


def first_error(log: str) -> str | None:
    """The first error that a log reports. A later one is the front end's, and gives no cause."""
    errors = []
    for line in _lines_of(log):
        error = _CAUSE.search(line)
        if error and not _WARNING.search(line[: error.start()]) and not _SURVIVED.search(line):
            errors.append(_LEVEL.sub("", error[0])[:_LONGEST])
    return min(errors, key=lambda error: bool(_LAST_RESORT.search(error)), default=None)


def last_line(log: str) -> str:
    return next((line[:_LONGEST] for line in reversed(_lines_of(log)) if line.strip()), "")


def _lines_of(log: str) -> list[str]:
    return _COLOUR.sub("", log).splitlines()
