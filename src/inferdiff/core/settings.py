"""The settings of a call. Each declares its neutral value and its label once, on its field.

Shrinking, messages, stored calls and scripts all take what they know of a setting from there.
"""

from __future__ import annotations

from dataclasses import Field, dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Setting:
    """What is known of one setting. ``neutral`` is its field's default, and the rest is its field's metadata."""

    neutral: Any
    """The value at which the setting changes nothing."""
    label: str = ""
    """How a diagnosis names it, with ``{}`` for its value. Without one, no experiment asks whether it is needed."""
    builds_on: str | None = None
    """Another setting, without which this one cannot stay."""
    least: int | None = None
    """Makes it a count, which shrinking lowers as far as this."""
    kept: bool = False
    """Shrinking does not drop it on its own, since a check's promise may rest on it."""
    path: bool = False
    """It selects another path through the engine, and one that needs the KV cache."""

    @classmethod
    def of(cls, field: Field[Any]) -> Setting:
        return cls(field.default, **field.metadata)

    def shrinks_to(self, stored: Any) -> bool:
        """Whether shrinking can give this setting the value that a stored input has for it."""
        if self.least:
            return type(stored) is int and stored > 0
        can_be_dropped = not self.kept or bool(self.builds_on)
        stored_neutral = [] if self.neutral == () else self.neutral
        return can_be_dropped and stored == stored_neutral


@dataclass(frozen=True)
class Settings:
    """A group of settings, such as ``Greedy``. Each of its fields is a ``Setting``."""

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        return {field.name: Setting.of(field) for field in fields(cls)}

    def chosen(self) -> dict[str, Any]:
        """The settings that are not at their neutral values."""
        values = {field: getattr(self, field.name) for field in fields(self)}
        return {field.name: value for field, value in values.items() if value != field.default}

    def __str__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.chosen().items())
        return f"{type(self).__name__}({listed})"
