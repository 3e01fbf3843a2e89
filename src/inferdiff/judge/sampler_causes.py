"""Which other sampler explains tokens that do not follow their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from inferdiff.core.sampler import CUTS, PENALTIES, Drawn, Rules, Sampler
from inferdiff.judge.picks import Picks

_RIVALS = 16
"""How many of each position's best tokens the search for a window keeps, beside those of the sequence itself."""
_LONGEST_WINDOW = 256
_HARDLY_ANY = 4
"""A window of so few tokens can seldom be told from no penalty."""
_NEARLY_AS_LIKELY = 4.0
"""By how much a window's log-likelihood may fall short of the best one's."""


@dataclass(frozen=True)
class Windows:
    """The range of sizes of the penalties' window under which the tokens are right."""

    least: int
    most: int | None
    """``None`` if the window may hold all tokens."""
    expected: int | None

    def __str__(self) -> str:
        if self.most is None:
            size = f"{self.least} or more"
        else:
            size = str(self.least) if self.least == self.most else f"{self.least} to {self.most}"
        expected = f"the usual {self.expected}" if self.expected else "all"
        return f"the penalty's window held the last {size} tokens, and not {expected}"


def likeliest_cause(sequences: Sequence[Drawn], sampler: Sampler, picks: Picks) -> str | None:
    """A sentence that names the one change to the sampler under which the tokens are right, if there is one."""
    first, *rest = picks.rules.order
    order = (*rest, first) if first == "temperature" else CUTS
    if replace(picks, rules=replace(picks.rules, order=order)).follow(sampler):
        return f"The tokens are as they would be with the temperature applied {'first' if order == CUTS else 'last'}."
    processors = [name for name in sampler.chosen() if name not in CUTS]
    windows = fitting_windows(sequences, sampler, picks.rules)
    if windows and windows.least > _HARDLY_ANY:
        return f"The tokens are as they would be if {windows}."
    # A wrong penalty or bias lets other tokens past a cut, which looks as if the cut were missing.
    for name in processors or sampler.chosen():
        without = replace(sampler, **{name: getattr(Sampler, name)})
        picks_without = picks if name in CUTS else Picks.of(sequences, without, picks.rules)
        if picks_without.follow(without):
            or_window = f", or if {windows}" if windows and (windows.most or math.inf) > _HARDLY_ANY else ""
            return f"The tokens are as they would be without {name}{or_window}."
    if processors:
        return f"The tokens are as they would be if {windows}." if windows else None
    likeliest = picks.likeliest(sampler, CUTS)
    return f"The tokens are as they would be under {likeliest}." if likeliest else None


def fitting_windows(sequences: Sequence[Drawn], sampler: Sampler, rules: Rules) -> Windows | None:
    """The sizes of the penalties' window that explain the tokens, if there are any and the expected one is not."""
    names = sampler.chosen().keys()
    if not names & set(PENALTIES) or names - {*CUTS, *PENALTIES}:
        return None
    longest = max(len(drawn.prompt) + len(drawn.tokens) for drawn in sequences)
    narrow = [_with_few_tokens(drawn) for drawn in sequences]

    def likelihood(window: int) -> float:
        total = 0.0
        for drawn in narrow:
            total += Picks.of([drawn], sampler, replace(rules, window=window)).likelihood(sampler)
            if math.isinf(total):
                break
        return total

    likelihoods = {size: likelihood(size) for size in (*range(1, min(longest, _LONGEST_WINDOW)), longest)}
    least = max(likelihoods.values()) - _NEARLY_AS_LIKELY
    fitting = [size for size, value in likelihoods.items() if value > least]
    if not fitting or min(rules.window or longest, longest) in fitting:
        return None
    if not Picks.of(sequences, sampler, replace(rules, window=fitting[len(fitting) // 2])).follow(sampler):
        return None
    return Windows(fitting[0], None if fitting[-1] == longest else fitting[-1], rules.window)


def _with_few_tokens(drawn: Drawn) -> Drawn:
    """The sequence in a vocabulary of only the tokens that matter, so that many windows can be tried."""
    count = min(_RIVALS, drawn.logits.shape[-1])
    best = np.argpartition(-drawn.logits, count - 1)[:, :count]
    kept = np.unique([*drawn.prompt, *drawn.tokens, *best.ravel()])
    prompt = tuple(np.searchsorted(kept, drawn.prompt).tolist())
    tokens = tuple(np.searchsorted(kept, drawn.tokens).tolist())
    slack = np.broadcast_to(drawn.slack, drawn.logits.shape)[:, kept]
    return Drawn(prompt, tokens, drawn.logits[:, kept], slack, drawn.shift)
