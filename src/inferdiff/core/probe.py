"""One HTTP request that shows a server's finding, with the field of its reply that is wrong."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import UNSET

PROBE = "probe"
"""The key of a finding's details that holds ``Probe.to_json()``."""


class Probe(msgspec.Struct, frozen=True, omit_defaults=True):
    """A finding's script sends this request again, and looks at one place of the reply.

    ``field`` or ``keys`` names that place. One of ``right``, ``wrong``, ``least`` and ``starts`` tells whether the
    fault is still there. The probe of a crash has only the request.
    """

    path: str
    body: dict[str, Any]

    field: str | None = None
    """A name that ``ChatResponse.observed`` takes, such as ``content`` or ``finish``. It also serves for a stream."""
    keys: tuple[str | int, ...] = ()
    """A path into the JSON of a whole reply."""

    right: list[Any] | None = None
    """The values that are right."""
    wrong: Any = UNSET
    """The value that shows the fault, where no right one is known. It may be ``None``."""
    least: int | None = None
    """The lowest count that is right. A server that refuses the request is right too."""
    starts: list[Any] | None = None
    """The start of a list, whose last entry is the fault. If an earlier entry differs, the probe cannot tell."""

    given: dict[str, Any] | None = None
    """Values of other fields, by name. If the reply has others, the probe cannot tell."""

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = msgspec.to_builtins(self)
        return stored

    @staticmethod
    def from_json(stored: Any) -> Probe:
        return msgspec.convert(stored, Probe)
