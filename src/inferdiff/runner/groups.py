"""Divide checks among workers or shards, keeping together what shares a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

Check = TypeVar("Check")
Path = tuple[Hashable, ...]
"""What a check shares with others, from the widest to the narrowest. Checks with one path are never parted."""


def split(paths: Mapping[Check, Path], parts: int) -> list[list[Check]]:
    """Groups by the start of the path. While they are fewer than ``parts``, the largest is split further."""
    groups = _parted(paths, paths, 0)
    while len(groups) < parts:
        divisible = [group for group in groups if len({paths[check] for check in group}) > 1]
        if not divisible:
            break
        largest = max(divisible, key=len)
        ways = (_parted(largest, paths, depth) for depth in range(len(paths[largest[0]])))
        place = groups.index(largest)
        groups[place : place + 1] = next(way for way in ways if len(way) > 1)
    return groups


def deal(paths: Mapping[Check, Path], shards: int) -> dict[Check, int]:
    """Each check's shard, from 0. The largest group goes first, to the shard with the fewest checks."""
    groups = sorted(split(paths, shards), key=len, reverse=True)
    sizes = [0] * min(shards, len(groups))
    dealt: dict[Check, int] = {}
    for group in groups:
        shard = sizes.index(min(sizes))
        sizes[shard] += len(group)
        dealt |= dict.fromkeys(group, shard)
    return dealt


def _parted(checks: Iterable[Check], paths: Mapping[Check, Path], depth: int) -> list[list[Check]]:
    groups = defaultdict(list)
    for check in checks:
        groups[paths[check][depth]].append(check)
    return list(groups.values())
