"""Turn each check into one pytest item for each model, engine, device and dtype that can take it."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest

from inferdiff.core.options import Options
from inferdiff.core.target import ANY_DTYPE, Target
from inferdiff.engines.pairing import Pairing
from inferdiff.plugin.declarations import MARKER, Declaration, declaration_of
from inferdiff.runner.cost import FIRST, LAST, Cost

MARKERS = (
    "cpu: an inferdiff check on the CPU",
    "gpu: an inferdiff check on a CUDA device",
    f"{MARKER}: what an inferdiff check needs, costs, sends or reads",
)
TARGET = "inferdiff_target"
"""The parameter of a check that holds its model, engine, device and dtype."""
_DECLARATION = pytest.StashKey[Declaration]()


def parametrize(metafunc: pytest.Metafunc, pairings: Iterable[Pairing], devices: Mapping[str, str]) -> set[str]:
    """Give a check its targets and variants. Returns the engines that can take the check.

    ``devices`` has the name of each device's marker.
    """
    declaration = declaration_of(metafunc.definition.iter_markers())
    variants = declaration.variants
    params = []
    engines = set()
    for pairing in pairings:
        if not pairing.offers.issuperset(declaration.needs):
            continue
        values = [(value,) for value in getattr(pairing.plugin, variants.plugin_field)] if variants else [()]
        for device, dtype, value in itertools.product(devices, _dtypes(declaration, pairing), values):
            target = Target(pairing.model, pairing.engine, device, dtype)
            mark = getattr(pytest.mark, devices[device])
            params.append(pytest.param(target, *value, id="-".join([str(target), *value]), marks=mark))
            engines.add(pairing.engine)
    names = [TARGET, variants.argument] if variants else [TARGET]
    # For no values pytest would make a skipped item. This placeholder is dropped instead.
    placeholder = pytest.param(*[None] * len(names), id="no-engine")
    metafunc.parametrize(names, params or [placeholder])
    return engines


def _dtypes(declaration: Declaration, pairing: Pairing) -> Sequence[str]:
    if declaration.weightless:
        return [ANY_DTYPE]
    dtypes = pairing.dtypes if "weights" in pairing.offers else ()
    if declaration.float32_only and "float32" in dtypes:
        return ["float32"]
    if "quantized" in declaration.needs:
        return [dtype for dtype in dtypes if dtype in pairing.quantized]
    return dtypes[:1] if declaration.one_dtype else dtypes


def is_placeholder(item: pytest.Item) -> bool:
    return TARGET in _params(item) and target_of(item) is None


def target_of(item: pytest.Item) -> Target | None:
    """The check's target, or ``None`` for a test that is no check."""
    target: Target | None = _params(item).get(TARGET)
    return target


def declared(item: pytest.Item) -> Declaration:
    """What the check declares for this item's variant."""
    if _DECLARATION not in item.stash:
        item.stash[_DECLARATION] = declaration_of(item.iter_markers(), _variant_values(item))
    return item.stash[_DECLARATION]


def identity(item: pytest.Item) -> dict[str, Any]:
    """The fields of a result that are known before the check runs."""
    assert isinstance(item, pytest.Function)
    name = item.originalname.removeprefix("test_")
    variant = ",".join(map(str, _variant_values(item)))
    first_paragraph = (inspect.getdoc(item.function) or "").split("\n\n")[0]
    return {
        "suite": item.path.stem.removeprefix("test_"),
        "check": f"{name}[{variant}]" if variant else name,
        "promise": " ".join(first_paragraph.split()),
        **vars(target_of(item)),
    }


def cost_of(item: pytest.Item, options: Options) -> Cost:
    """What the check costs in this item's dtype and variant."""
    assert isinstance(item, pytest.Function)
    declaration = declared(item)
    cost = declaration.cost
    if declaration.cost_of_pooling and _params(item)[TARGET].dtype != "float32":
        return replace(declaration.cost_of_pooling, rank=cost.rank if options.minutes is None else FIRST)
    if declaration.variants and declaration.variants.one_runs:
        return replace(cost, group=item.originalname)
    return cost


def is_selected(item: pytest.Item, options: Options) -> bool:
    check = identity(item)
    if check["suite"] not in options.suites:
        return False
    if options.replay is not None:
        return check["check"] in options.checks
    name = f"{check['suite']}/{check['check']}"
    return not options.checks or any(text in name for text in options.checks)


def in_order(items: Sequence[pytest.Item], options: Options, pairings: Sequence[Pairing]) -> list[pytest.Item]:
    """The checks in the order in which they run.

    They are grouped so that each model loads once in each dtype. A group starts with one check of each suite, and
    goes on by rank. Under ``--minutes``, every model gets those first checks before any model gets its others.
    A check of the last rank is never among them, since it may take all the time that is left.
    """
    groups = {item: _group_of(item, pairings) for item in items}
    ranked = sorted(items, key=lambda item: (groups[item], cost_of(item, options).rank))
    first_of_suite: dict[object, pytest.Item] = {}
    for item in ranked:
        first_of_suite.setdefault((groups[item], identity(item)["suite"]), item)
    leaders = {item for item in first_of_suite.values() if cost_of(item, options).rank != LAST}

    def round_of(item: pytest.Item) -> int:
        dtype_index = groups[item][-1]
        if options.minutes is None or (dtype_index == 1 and item in leaders):
            return 0
        return dtype_index

    return sorted(ranked, key=lambda item: (round_of(item), groups[item], item not in leaders))


def _group_of(item: pytest.Item, pairings: Sequence[Pairing]) -> tuple[int, bool, int]:
    """Its model, then the GPU before the CPU, and then its dtype. Checks without weights have the dtype index 0."""
    target: Target = _params(item)[TARGET]
    pairing = pairing_of(target, pairings)
    return pairings.index(pairing), target.device == "cpu", (ANY_DTYPE, *pairing.dtypes).index(target.dtype)


def pairing_of(target: Target, pairings: Iterable[Pairing]) -> Pairing:
    return next(pairing for pairing in pairings if (pairing.model, pairing.engine) == (target.model, target.engine))


def _variant_values(item: pytest.Item) -> list[object]:
    return [value for name, value in _params(item).items() if name != TARGET]


def _params(item: pytest.Item) -> dict[str, Any]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}
