"""A scheduler for pytest-xdist that hands out whole groups, and gives a dead worker's check a second try."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

Node = Any
"""xdist's ``WorkerController``."""


class Checks(Protocol):
    def group_of(self, nodeid: str) -> int | None:
        """None for a test that is no check."""

    def runs_again(self, nodeid: str, node: Node) -> bool | None:
        """Its worker has died in it. None if it has its result all the same."""


_SCOPES: dict[str, Callable[[str, str | None], str]] = {
    "loadfile": lambda nodeid, group: nodeid.partition("::")[0],
    "loadscope": lambda nodeid, group: nodeid.rsplit("::", 1)[0],
    "loadgroup": lambda nodeid, group: group or nodeid,
}


class Scheduler:
    """Follows xdist's protocol ``Scheduling``. Tests that are no checks are grouped as ``--dist`` says.

    A worker starts a test only once it knows the next one, or that there is none. With ``keeps_workers`` none is told
    so before all work is under way, so that the others can take over from a host that is lost.
    """

    def __init__(self, checks: Checks, workers: int, dist: str, *, keeps_workers: bool) -> None:
        self._checks = checks
        self._expected = workers
        self._keeps_workers = keeps_workers
        self._scope = _SCOPES.get(dist, lambda nodeid, group: nodeid)
        self._ids: Sequence[str] = ()
        self._names: Sequence[str | None] = ()
        self._waiting: deque[list[int]] | None = None
        self._given: dict[Node, list[int]] = {}
        self._ready: set[Node] = set()

    @property
    def nodes(self) -> list[Node]:
        return list(self._given)

    @property
    def collection_is_completed(self) -> bool:
        return self._waiting is not None or len(self._ready) >= self._expected

    @property
    def tests_finished(self) -> bool:
        all_given_out = self._waiting is not None and not self._waiting
        return all_given_out and all(len(tests) < 2 for tests in self._given.values())

    @property
    def has_pending(self) -> bool:
        return bool(self._waiting) or any(self._given.values())

    def add_node(self, node: Node) -> None:
        self._given[node] = []

    def add_node_collection(
        self, node: Node, collection: Sequence[str], group_names: Sequence[str | None] | None = None
    ) -> None:
        self._ids = collection
        self._names = group_names or [None] * len(collection)
        self._ready.add(node)

    def schedule(self) -> None:
        if self._waiting is None:
            self._waiting = deque(sorted(self._grouped(range(len(self._ids))), key=len, reverse=True))
        for held in (0, 1):  # each worker gets a group before any gets a second
            for node in self.nodes:
                if len(self._given[node]) == held:
                    self._give(node)
        for node in self.nodes:
            self._fill(node)

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        self._given[node].remove(item_index)
        self._fill(node)

    def mark_test_pending(self, item: str) -> None:
        assert self._waiting is not None
        self._waiting.append([self._ids.index(item)])
        self.schedule()

    def remove_pending_tests_from_node(self, node: Node, indices: Sequence[int]) -> None:
        raise NotImplementedError("this scheduler takes no work back from a living worker")

    def remove_node(self, node: Node) -> str | None:
        """Returns the test that xdist is to report as crashed."""
        self._ready.discard(node)
        left = self._given.pop(node)
        if not left:
            return None
        assert self._waiting is not None
        nodeid = self._ids[left[0]]
        again = self._checks.group_of(nodeid) is not None and self._checks.runs_again(nodeid, node)
        self._waiting.extend(self._grouped(left if again else left[1:]))  # last, in case it ends more workers
        self.schedule()
        return nodeid if again is False else None

    def expect_fewer(self) -> None:
        """Stop waiting for a dead worker that could not be replaced."""
        self._expected -= 1
        if self._ready and self.collection_is_completed:
            self.schedule()

    def _grouped(self, indices: Sequence[int]) -> list[list[int]]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index in indices:
            group = self._checks.group_of(self._ids[index])
            groups[self._scope(self._ids[index], self._names[index]) if group is None else group].append(index)
        return list(groups.values())

    def _fill(self, node: Node) -> None:
        while len(self._given[node]) < 2 and self._give(node):
            pass
        if len(self._given[node]) < 2 and not (self._waiting or self._keeps_workers or node.shutting_down):
            node.shutdown()

    def _give(self, node: Node) -> bool:
        if not self._waiting or node not in self._ready or node.shutting_down:
            return False
        group = self._waiting.popleft()
        self._given[node] += group
        with contextlib.suppress(OSError):  # it has just died, and xdist is about to say so
            node.send_runtest_some(group)
        return True
