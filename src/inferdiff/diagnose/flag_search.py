"""Shrink a launch command like a prompt: find the fewest settings that a fault needs, and the change that mends it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from inferdiff.core import minimise
from inferdiff.core.launch import Change, Launch, Role, Setting

Shows = Callable[[Launch], bool | None]
"""Whether the fault shows under a command. ``None`` if the command does not start, or the check reaches no verdict."""

_BY_SUSPICION = (Role.CHANGES_MODEL, Role.LOSSY, Role.UNKNOWN, Role.OPTIMISATION, Role.PLACEMENT)
_PRIME_SUSPECTS = (Role.CHANGES_MODEL, Role.LOSSY)
_MOST_CAUSES = 3


@dataclass
class Naming:
    """What the search has found. Every command in it has been started, and did what is said of it."""

    culprits: list[Change] = field(default_factory=list)
    """What the fault needs: it shows with these settings alone, and not without any one of them."""
    shortest: Launch | None = None
    mends: list[Change] = field(default_factory=list)
    """With these changes, the command is right."""
    is_in_the_plain_run: bool = False
    comes_back: bool = True
    """Whether the fault shows again when the same command is started anew."""


class FlagSearch:
    """Each try is a start of the server, so the likeliest culprits go first, and the others are halved."""

    def __init__(self, launch: Launch, changes: Sequence[Change], shows: Shows) -> None:
        """``changes`` lead from ``launch``, which has shown the fault, to the plain run."""
        self.naming = Naming()
        self._launch = launch
        self._changes = sorted(changes, key=_suspicion)
        self._shows = shows
        self._outcomes: dict[Launch, bool | None] = {}

    def run(self, *, plain_first: bool) -> None:
        """Fills in ``naming``, which keeps what is known so far if ``shows`` raises an error."""
        naming = self.naming
        if plain_first and self._shows_with([]):
            naming.is_in_the_plain_run = True
            return
        mends: list[Change] = []
        named: list[Change] = []
        for _ in range(_MOST_CAUSES):
            culprits = self._fewest([change for change in self._changes if change not in mends])
            if not culprits:
                break
            shortest, also_needed = (naming.shortest, []) if naming.shortest else self._shortest(culprits)
            mend = next((one for one in culprits if self._try(self._launch.changed([*mends, one])) is False), None)
            if mend is None and self._shows_with([]):
                naming.is_in_the_plain_run = True
                return
            named += [culprit for culprit in (*culprits, *also_needed) if culprit not in named]
            naming.culprits = list(named)
            naming.shortest = shortest
            if mend:
                naming.mends = [*mends, mend]
                return
            mends.append(culprits[0])  # another setting has the fault too, or a second one

    def _fewest(self, suspects: Sequence[Change]) -> list[Change]:
        """Settings with which the plain run shows the fault, and none of which it can do without."""
        needed: list[Change] = []
        may_be_spare = []
        while suspects:
            count = self._shortest_start(suspects, needed)
            if not needed and count == len(suspects) and not self._shows_with(suspects):
                self.naming.comes_back = bool(self.naming.culprits)
                return []
            *suspects, last = suspects[:count]
            if self._outcomes.get(self._with_only([*needed, *suspects]), False) is None:
                may_be_spare.append(last)  # it was only seen to be needed for a start
            needed.append(last)
            if suspects and self._shows_with(needed):
                break
        for change in may_be_spare:
            others = [other for other in needed if other != change]
            if others and self._shows_with(others):
                needed = others
        return sorted(needed, key=_suspicion)

    def _shortest_start(self, suspects: Sequence[Change], needed: Sequence[Change]) -> int:
        """How many of the suspects the fault takes, from the first on, beside those that it is known to need."""

        def shows(count: int) -> bool:
            return bool(self._shows_with([*needed, *suspects[:count]]))

        low = 1
        high = len(suspects)
        prime = sum(change.role in _PRIME_SUSPECTS for change in suspects)
        if 0 < prime < high:
            if shows(prime):
                high = prime
            else:
                low = prime + 1
        return bisect.bisect_left(range(high), True, low, high, key=shows)

    def _shortest(self, culprits: Sequence[Change]) -> tuple[Launch, list[Change]]:
        """The command with only the culprits and what it takes to start, or else the plain run with the culprits.

        A fault may also need a setting that the user has in common with the plain run. Any such are returned too.
        """
        needed = self._launch.having(Role.NEEDED, Role.ACCEPTED)
        needed += [setting for culprit in culprits for setting in culprit.removed]

        def shows_with(more: list[Setting]) -> bool:
            bare = self._launch.keeping([*needed, *more])
            return bare == self._launch or bool(self._try(bare))

        if shows_with([]):
            return self._launch.keeping(needed), []
        changed = {setting for change in self._changes for setting in change.removed}
        in_common = [setting for setting in self._launch.settings if setting not in {*changed, *needed}]
        if not in_common or not shows_with(in_common):
            return self._with_only(culprits), []
        in_common = minimise.thinned(in_common, shows_with)
        also_needed = []
        for setting in in_common:
            without_it = self._launch.keeping({*needed, *in_common} - {setting})
            if not setting.role.is_kept and self._outcomes.get(without_it) is False:  # and not only needed to start
                also_needed.append(Change((setting,)))
        return self._launch.keeping([*needed, *in_common]), also_needed

    def _with_only(self, kept: Sequence[Change]) -> Launch:
        """The plain run, with these of the command's settings and defaults left as they are."""
        return self._launch.changed(change for change in self._changes if change not in kept)

    def _shows_with(self, kept: Sequence[Change]) -> bool | None:
        return self._try(self._with_only(kept))

    def _try(self, launch: Launch) -> bool | None:
        if launch not in self._outcomes:
            self._outcomes[launch] = self._shows(launch)
        return self._outcomes[launch]


def _suspicion(change: Change) -> tuple[int, bool]:
    """Lower comes first. Within a role, what the user typed comes before a default."""
    rank = _BY_SUSPICION.index(change.role) if change.role in _BY_SUSPICION else len(_BY_SUSPICION)
    return rank, not change.removed
