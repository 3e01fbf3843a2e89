"""What the controller tells a worker at its start. It is JSON, since hosts can differ in their Python."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from inferdiff.core.options import Default, Options
from inferdiff.runner.earlier import EarlierInputs

# Keys of xdist's ``workerinput``.
ORDERS = "inferdiff_orders"
CHANNEL = "inferdiff_channel"

_PATH = "inferdiff-path"


@dataclass(frozen=True)
class Orders:
    options: Options
    earlier: EarlierInputs

    def encode(self) -> str:
        # A default list is left out, since JSON would lose the type that tells it from a choice.
        values = {field.name: getattr(self.options, field.name) for field in fields(Options)}
        chosen = {name: value for name, value in values.items() if not isinstance(value, Default)}
        return json.dumps([chosen, [*self.earlier.items()]], default=lambda path: {_PATH: str(path)})

    @classmethod
    def decode(cls, text: str) -> Orders:
        chosen, earlier = json.loads(text, object_hook=_with_paths)
        options = Options(**{name: _tuples(value) for name, value in chosen.items()})
        return cls(options, {tuple(key): inputs for key, inputs in earlier})


def _with_paths(stored: dict[str, Any]) -> Any:
    return Path(stored[_PATH]) if _PATH in stored else stored


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
