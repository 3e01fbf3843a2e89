"""The steps of a standalone script, as data. Any other value in a step becomes a literal, so text stays text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

Function = Callable[..., Any] | str
"""A function or class, or ``module:name`` for one whose module imports what may not be installed."""


class NeedsInferdiff(Exception):
    """The engine alone cannot show this finding. The message says why."""


@dataclass(frozen=True)
class Symbol:
    """A top-level definition. The script gets its source, and that of all that it uses."""

    module: str
    name: str


@dataclass(frozen=True)
class Code:
    """An expression with a ``{}`` for each of its parts. The template is never built from a user's text."""

    template: str
    parts: tuple[Any, ...] = ()
    cases: tuple[tuple[Symbol, Mapping[str, Any]], ...] = ()

    def assuming(self, function: Function, **values: Any) -> Code:
        """Promises that the function's variables have these values, so that branches for others are left out."""
        return replace(self, cases=(*self.cases, (symbol(function), values)))


@dataclass(frozen=True)
class Named:
    """A variable of the script's ``main`` or, with a name in capitals, a constant at the top of the script."""

    name: str
    value: Any
    comment: str = ""


def symbol(function: Function) -> Symbol:
    return Symbol(*function.split(":")) if isinstance(function, str) else Symbol(function.__module__, function.__name__)


def code(template: str, *parts: Any) -> Code:
    return Code(template, parts)


def call(function: Function, /, *arguments: Any, **keywords: Any) -> Code:
    if not all(name.isidentifier() for name in keywords):
        raise ValueError(f"not all of {list(keywords)} are names")
    places = ["{}"] * len(arguments) + [f"{name}={{}}" for name in keywords]
    return code(f"{{}}({', '.join(places)})", symbol(function), *arguments, *keywords.values())


def later(step: Any) -> Code:
    return code("lambda: {}", step)


def argument(name: str, default: str, position: int = 1) -> Named:
    """A constant that the script's command line may replace."""
    return Named(name, code("sys.argv[{0}] if len(sys.argv) > {0} else {1}", position, default))
