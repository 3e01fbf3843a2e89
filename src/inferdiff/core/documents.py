"""JSON and TOML from outside, within limits that the code which walks, prints or computes with them can take."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

DEEPEST = 100
MOST_DIGITS = 100
_TOO_LARGE = 10**MOST_DIGITS
_DEEP, _LONG = f"is nested more than {DEEPEST} levels deep", f"holds an integer of more than {MOST_DIGITS} digits"


class BeyondLimits(ValueError):
    """Its message goes on from the name of the document, as in ``f"{path} {error}."``."""


def parse(text: str | bytes, loads: Callable[[Any], Any] = json.loads) -> Any:
    """Raises ``BeyondLimits``, or the parser's own error. Each is a ``ValueError``."""
    try:
        document = loads(text)
    except RecursionError:
        raise BeyondLimits(_DEEP) from None
    except ValueError as error:
        if type(error) is ValueError:  # from int(): a fault of syntax or encoding has a class of its own
            raise BeyondLimits(_LONG) from None
        raise
    require_within_limits(document)
    return document


def require_within_limits(document: object) -> None:
    level = [document]
    for _ in range(DEEPEST + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, dict):
                below += value.values()
            elif isinstance(value, (list, tuple)):
                below += value
            elif type(value) is int and abs(value) >= _TOO_LARGE:
                raise BeyondLimits(_LONG)
        if not (level := below):
            return
    raise BeyondLimits(_DEEP)
