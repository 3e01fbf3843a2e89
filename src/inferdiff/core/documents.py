"""JSON and TOML from outside, within limits that the code which walks, prints or computes with them can take."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

DEEPEST = 100
MOST_DIGITS = 100
_TOO_LARGE = 10**MOST_DIGITS
_TOO_DEEP = f"is nested more than {DEEPEST} levels deep"
_TOO_LONG = f"holds an integer of more than {MOST_DIGITS} digits"


class BeyondLimits(ValueError):
    """A document is too deep or has too long an integer. The message follows its name: ``f"{path} {error}."``."""


def parse(text: str | bytes, loads: Callable[[Any], Any] = json.loads) -> Any:
    """The parsed document. Raises ``BeyondLimits`` or the parser's own error, both of which are a ``ValueError``."""
    try:
        document = loads(text)
    except RecursionError:
        raise BeyondLimits(_TOO_DEEP) from None
    except ValueError as error:
        if type(error) is ValueError:  # from int(): a fault of syntax or encoding has a class of its own
            raise BeyondLimits(_TOO_LONG) from None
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
                raise BeyondLimits(_TOO_LONG)
        if not below:
            return
        level = below
    raise BeyondLimits(_TOO_DEEP)
