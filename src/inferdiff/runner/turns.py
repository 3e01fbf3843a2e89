"""Compiling costs as much as a whole suite, so a check that compiles runs for only some of the models and dtypes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from inferdiff.core.options import Options
from inferdiff.core.target import Target

Item = TypeVar("Item")

NO_TURN = (
    "compiling is slow, so the quick profile runs this check on another model or in another dtype: "
    "--check or --profile nightly runs it here"
)


def are_taken(options: Options, device: str) -> bool:
    """Whether checks that compile take turns. On a CPU the quick profile leaves them out, unless they are named."""
    return options.profile == "quick" and not options.checks and device != "cpu"


def with_a_turn(items: Mapping[Item, tuple[str, str, Target]]) -> set[Item]:
    """The items that run, given the suite, check and target of each. Every check and every model gets a turn."""
    suites: dict[Hashable, dict[tuple[str, str], list[Item]]] = defaultdict(lambda: defaultdict(list))
    for item, (suite, check, target) in items.items():
        suites[suite, target.engine, target.device][target.model, check].append(item)
    chosen = set()
    for dtypes_of in suites.values():
        models, checks = ([*dict.fromkeys(names)] for names in zip(*dtypes_of, strict=True))
        for turn in range(max(len(models), len(checks))):
            if dtypes := dtypes_of.get((models[turn % len(models)], checks[turn % len(checks)])):
                # Each round starts one dtype further, so a check that comes up again has another one.
                chosen.add(dtypes[(turn % len(checks) + turn // len(checks)) % len(dtypes)])
    return chosen
