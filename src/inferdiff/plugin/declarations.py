"""The decorators with which a check says what it needs, costs, sends and reads. No other file lists the checks.

Each can stand above a check, or in a suite's ``pytestmark`` for all of its checks.
"""

from __future__ import annotations

import functools
import runpy
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pytest

from inferdiff.core.traffic import Traffic
from inferdiff.resources import SUITES
from inferdiff.runner.cost import LAST, USUAL_RANK, Cost
from inferdiff.runner.questions import Readers

if TYPE_CHECKING:
    from inferdiff.checks.traffic import Sizes

MARKER = "inferdiff_declares"
_BY_NIGHT = "--profile nightly runs it"


@dataclass(frozen=True)
class Variants:
    argument: str
    plugin_field: str
    one_runs: bool


@dataclass(frozen=True)
class SlowPath:
    name: str
    why: str
    how: str


@dataclass(frozen=True)
class Declaration:
    """All that one check declares. The decorator of the same name explains each field."""

    needs: tuple[str, ...] = ()
    compares_output: bool = False
    weightless: bool = False
    one_dtype: bool = False
    float32_only: str | None = None
    variants: Variants | None = None
    compiles: bool = False
    cost: Cost = field(default_factory=Cost)
    cost_of_pooling: Cost | None = None
    runs_in_overtime: bool = False
    slow_path: SlowPath | None = None
    sends: tuple[Callable[[Sizes], Traffic], ...] = ()
    reads: tuple[str, ...] = ()
    also_reads: tuple[str, ...] = ()


# What a check needs


def needs(capability: str) -> pytest.MarkDecorator:
    """The check does not apply to an engine or a model that lacks this capability."""
    return _declare(needs=(capability,))


def compares_output() -> pytest.MarkDecorator:
    """The check compares the model's output. A run that selects it is not green without such a verdict."""
    return _declare(compares_output=True)


def weightless() -> pytest.MarkDecorator:
    """The check runs no weights, so it has no dtype."""
    return _declare(weightless=True)


def one_dtype() -> pytest.MarkDecorator:
    """The dtype does not matter to the check, so it runs in the first one alone."""
    return _declare(one_dtype=True)


def float32_only(reason: str) -> pytest.MarkDecorator:
    """The check says nothing in 16 bits, for this reason."""
    return _declare(float32_only=reason)


def variants(argument: str, plugin_field: str, *, one_runs: bool = False) -> pytest.MarkDecorator:
    """The check runs once for each value in a field of the engine's plug-in, which it gets as ``argument``.

    ``one_runs`` says that most values need another device, so the estimate of the time left counts only one.
    """
    return _declare(variants=Variants(argument, plugin_field, one_runs))


# What it costs


def costs(units: float, *, rank: int = USUAL_RANK) -> pytest.MarkDecorator:
    """The check takes about as long as ``units`` short generations with their judging. Lower ranks run first.

    The lowest rank of each suite runs before all other checks. Ranks from 100 on follow how many planted faults a
    check catches for its time that no earlier one does. Slow checks have ranks from 900 on.
    """
    return _declare(cost=Cost(units, rank))


def pools(*, sequences: int, units_each: float) -> pytest.MarkDecorator:
    """Outside float32, the check judges many sequences together, and can stop after any of them.

    Only that shows a fault near the noise floor, so under ``--minutes`` the check runs first there.
    """
    return _declare(cost_of_pooling=Cost(units_each, cases=sequences))


def runs_in_overtime() -> pytest.MarkDecorator:
    """The run cannot do without the check's verdict, so ``--minutes`` never leaves it out."""
    return _declare(runs_in_overtime=True)


def compiles(variant: str | None = None) -> pytest.MarkDecorator:
    """The check compiles, always or in this variant. On a GPU, the quick profile runs it for one model and dtype."""
    return _declare(only_in=variant, compiles=True)


def slow_path(name: str, why: str, how: str = _BY_NIGHT) -> pytest.MarkDecorator:
    """An ``Effort`` that postpones ``name`` leaves the check out. Its result says ``why``, and ``how`` to run it."""
    return _declare(slow_path=SlowPath(name, why, how))


def slow_kernel(variant: str, why: str) -> pytest.MarkDecorator:
    """This variant first compiles a kernel. It runs last, and an ``Effort`` can postpone it by its name."""
    return _declare(only_in=variant, cost=Cost(200, LAST), slow_path=SlowPath(variant, why, _BY_NIGHT))


def sends(most: Callable[[Sizes], Traffic]) -> pytest.MarkDecorator:
    """The most that the check sends to a server. Several add up. A run announces the sum before its first request."""
    return _declare(sends=(most,))


# Which of the user's files it reads


def reads(*options: str) -> pytest.MarkDecorator:
    """The files of these options, such as ``prompts``, are meant for this check. A run with one needs its verdict."""
    return _declare(reads=options)


def also_reads(*options: str) -> pytest.MarkDecorator:
    """The check uses these files too. Its verdict will do in a run that lacks the check that they are meant for."""
    return _declare(also_reads=options)


# Reading the declarations


def declaration_of(marks: Iterable[pytest.Mark], variant_values: Collection[object] = ()) -> Declaration:
    """Join the marks of a check, which come before those of its suite. One that is only for a variant overrides all."""
    own = [dict(mark.kwargs) for mark in marks if mark.name == MARKER]
    for_the_variant = [
        fields for fields in own if fields["only_in"] is not None and fields["only_in"] in variant_values
    ]
    for_all = [fields for fields in own if fields["only_in"] is None]
    joined: dict[str, Any] = {}
    for fields in (*for_the_variant, *for_all):
        del fields["only_in"]
        for name, value in fields.items():
            if isinstance(value, tuple):
                joined[name] = joined.get(name, ()) + value
            else:
                joined.setdefault(name, value)
    declaration = Declaration(**joined)
    return replace(declaration, compares_output=False) if declaration.weightless else declaration


@functools.cache
def packaged() -> dict[str, Declaration]:
    """The declaration of every check in the packaged suites, by ``suite/check``, whether a run selects it or not."""
    declarations = {}
    for path in sorted(SUITES.glob("test_*.py")):
        module = runpy.run_path(str(path))
        suite_marks = module.get("pytestmark", [])
        suite_marks = suite_marks if isinstance(suite_marks, Sequence) else [suite_marks]
        for name, function in module.items():
            if name.startswith("test_"):
                marks = [*getattr(function, "pytestmark", ()), *(decorator.mark for decorator in suite_marks)]
                declarations[f"{path.stem.removeprefix('test_')}/{name.removeprefix('test_')}"] = declaration_of(marks)
    return declarations


def readers() -> Readers:
    """Which of the packaged checks read the file of each option."""
    meant: dict[str, list[str]] = {}
    others: dict[str, list[str]] = {}
    for name, declaration in packaged().items():
        for option in declaration.reads:
            meant.setdefault(option, []).append(name)
        for option in declaration.also_reads:
            others.setdefault(option, []).append(name)
    return Readers(meant, others)


def _declare(only_in: str | None = None, **fields: Any) -> pytest.MarkDecorator:
    marker: pytest.MarkDecorator = getattr(pytest.mark, MARKER)
    return marker.with_args(only_in=only_in, **fields)
