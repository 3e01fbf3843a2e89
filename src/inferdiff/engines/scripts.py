"""An engine's part of a finding's standalone script.

The least that an engine needs is one module, which its plug-in names as ``script``::

    import my_engine

    def generate(path: str, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Answer]:
        model = my_engine.load(path)
        return [model.greedy([*prompt, *settings.prefix], settings.new_tokens) for prompt in prompts]

Each function is named for a method of a request and takes that method's arguments, after the path of the model. It
returns an ``Answer`` for each prompt, turn or ending; ``prefill`` gives one in a list, and ``search`` the ``Beams`` of
each prompt. A finding from a method that has no function gets a script that replays it. inferdiff never imports this
module: it copies the function's source into the script, with all that it uses from its own package or from inferdiff,
and judges the answer against scores that it pins. Such code must run under Python 3.10.

An engine that needs more defines a subclass of ``Part`` named ``Script`` in that module, which is then imported.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferdiff.core.calls import Call
from inferdiff.core.failures import engine_call
from inferdiff.core.results import Result
from inferdiff.core.trace import Beam, Rescored, Trace
from inferdiff.engines.expressions import Code, Named, NeedsInferdiff, Symbol, argument, call, symbol
from inferdiff.judge.floor import Floor

Answer = tuple[Sequence[int], Any]
"""The new tokens, and for each a row of logits, its own log-probability, or a mapping of ids to log-probabilities."""
Beams = list[tuple[Sequence[int], Any, float]]
"""Answers, whose scores may be ``None``, each with its log-probability over its length to the length penalty."""
Facts = dict[str, Any]
"""What a script must know beside its finding. It travels in the result, as JSON."""


@dataclass(frozen=True)
class Loaded:
    """The model of a finding, while it is still loaded."""

    name: str
    plugin: Any
    file: Any
    """The artifact that the engine runs."""
    original: Any
    """The checkpoint that they are compared with, if there is one."""
    is_made: bool
    """Whether inferdiff converted or quantized the files, for an engine in its own interpreter."""
    release: str | None
    text: Callable[[], Any]
    engine: Callable[[], Any]
    rescore: Callable[[Trace], tuple[Rescored, Floor]]
    """For as many of the tokens as one pass of the reference can follow."""
    has: Callable[[str], bool]
    """Whether the engine's interpreter has a package."""


class Part:
    """Says which functions a script calls, and with what. It runs where the engine may not be installed."""

    functions = ""
    """The module of the functions that are copied."""
    takes = "a path"
    settings: tuple[str, ...] | None = None
    """The decoding settings that its functions know, unless they pass on all. Any other needs a replay."""
    tells_its_crash = False
    """Whether ``own_verdict`` itself tells the reported crash from other failures."""
    imports_the_engine = True
    """Whether a script must run under the engine's interpreter."""

    def __init__(self, result: Result, facts: Facts, dtype: str) -> None:
        self.result, self.facts, self.dtype = result, facts, dtype
        self.has_values = bool(facts.get("pinned") or facts.get("expected"))
        """Whether the script holds expected values, which suit only one model."""

    @classmethod
    def gather(cls, result: Result, loaded: Loaded) -> Facts:
        """Adds to ``file`` and ``original``, which are names. ``live`` says that ``reference`` is a fair other side."""
        return {}

    @classmethod
    def field(cls, name: str, stated: str, file: Any) -> str | None:
        """The one field that states a fact of the metadata. The function ``fields(path)`` reads it in the script."""
        return None

    @property
    def usage(self) -> str | None:
        """The script's arguments, if it takes any."""
        if self.has_values and self.facts["file"].startswith("tiny:"):
            return None
        return f"[MODEL], where MODEL is {self.takes}{' of the same model' * self.has_values}"

    @property
    def needs_an_argument(self) -> bool:
        """Whether what the finding ran on is gone with the run. Without an argument, the script then replays it."""
        return False

    @property
    def path(self) -> Named:
        return argument("MODEL", self.facts["file"]) if self.usage else Named("MODEL", self.facts["file"])

    @property
    def stand_ins(self) -> dict[Symbol, Symbol]:
        """Definitions that a script replaces. It shows the engine's own errors, not what inferdiff makes of them."""
        return {symbol(engine_call): symbol(unguarded)}

    def function(self, name: str, /, *arguments: Any, **keywords: Any) -> Code:
        return call(f"{self.functions}:{name}", *arguments, **keywords)

    def load(self, request: Call | None) -> Any:
        """What the functions get as their first argument. There is no request for an order of calls."""
        return self.path

    def call(self, model: Any, request: Call, arguments: Sequence[Any]) -> Code:
        """``arguments`` are those of the request, as the script names them."""
        return self.function(request.method, model, *arguments)

    def session_step(self, model: Any, step: Mapping[str, Any]) -> Code:
        """A call of a session that has no result, by the function ``change``, ``abandon``, ``fail`` or ``reset``."""
        arguments = (value for name, value in step.items() if name != "call")
        return self.function({"set": "change"}.get(step["call"], step["call"]), model, *arguments)

    def searched(self, settings: Beam) -> Beam:
        """The settings, with the rule by which this engine stops a search."""
        return settings

    def reference(self) -> Code:
        """The original as a torch model with eager kernels."""
        raise NeedsInferdiff("only inferdiff's own reference shows it on this path")

    def constrainer(self, *, compiles: bool) -> Code:
        raise NeedsInferdiff("its engine's script does not drive Outlines")

    def own_verdict(self) -> Code | None:
        """Whether the bug is there, for a finding that only this engine can have."""
        return None


def unguarded(*description: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def absolute(path: str) -> Path:
    return Path(path).absolute()
