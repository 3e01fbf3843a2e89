"""The sampler flags of a launch command, against requests that name the same settings. This needs no model."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from inferdiff.checks.chat.greedy import settings_of_the_flags
from inferdiff.checks.chat.turn import send
from inferdiff.checks.sampling.draws import ServerSource
from inferdiff.checks.sampling.settings import listed, seed_of
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NoOutput, NotRun
from inferdiff.core.launch import SamplerFlags
from inferdiff.core.results import TESTED_FLAGS
from inferdiff.core.sampler import CUTS, PENALTIES, Sampler
from inferdiff.core.words import plural

_ROUNDS = 4
_ENOUGH_TO_BLAME = 2
"""In so many rounds, each side must repeat itself and still differ from the other."""
MOST_REQUESTS = _ROUNDS * (5 + 2 * len((*CUTS, *PENALTIES)))
_USUAL: Mapping[str, float] = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
}
"""What a server might apply if it ignored a flag that switches a setting off."""


def are_applied(source: ServerSource, flags: SamplerFlags) -> None:
    """Under one seed, a request without settings gets the same reply as one that names those of the flags."""
    named = settings_of_the_flags(source.judge)
    tested: list[str] = []
    differences = []
    agreed = 0
    for round_ in range(_ROUNDS):
        with contextlib.suppress(NoOutput):
            replies = _Replies(source, round_)
            actual, expected = replies.without_and_with(named)
            if actual != expected:
                differences.append((actual, expected))
            else:
                agreed += 1
                untested = [flag for flag in flags if flag not in tested]
                tested += [flag for flag in untested if replies.differs(named | _ignored(flags[flag]), actual)]
        if len(differences) == _ENOUGH_TO_BLAME:
            break
    evidence = source.judge.evidence
    if len(differences) == _ENOUGH_TO_BLAME:
        evidence.record(Aspect.REPLIES, Against.REQUEST, agreed + len(differences))
        raise _not_applied(flags, named, *differences[0])
    if differences or not agreed:
        raise NotRun(source.why_seeds_are_ignored() or "one seed does not give one reply, so none could be compared")
    if not tested:
        raise NotRun(f"on this model, the replies would be the same without {' and '.join(flags)}")
    evidence.record(Aspect.REPLIES, Against.REQUEST, agreed)
    evidence.details[TESTED_FLAGS] = sorted(tested)
    evidence.summary = (
        f"Under {plural(agreed, 'seed')}, a request without settings gets the reply of one that names {listed(named)}."
    )


class _Replies:
    """The replies to one prompt under one seed. The cache may change their rounding, so a difference must repeat."""

    def __init__(self, source: ServerSource, round_: int) -> None:
        self._source = source
        self._request = source.request(None, round_, seed=seed_of(source, round_)).changed(top_logprobs=0)

    def without_and_with(self, named: Mapping[str, float]) -> tuple[str, str]:
        """The reply without settings and that with these. Raises ``NoOutput`` if chance may have parted them."""
        unnamed_replies = []
        named_replies = []
        # Each side follows each side once, and the first request only fills the cache.
        for is_named in (False, True, True, False, False):
            if is_named:
                named_replies.append(self._reply(named))
            else:
                unnamed_replies.append(self._reply({}))
            for shared in set(unnamed_replies) & set(named_replies):
                return shared, shared
        if len(set(unnamed_replies[1:])) == len(set(named_replies)) == 1:
            return unnamed_replies[-1], named_replies[-1]
        raise NoOutput("one seed gives several replies")

    def differs(self, named: Mapping[str, float], usual: str) -> bool:
        other = self._reply(named)
        return other != usual and self._reply(named) == other

    def _reply(self, named: Mapping[str, float]) -> str:
        return send(self._source.judge, self._request.changed(**named)).output.parsed_text


def _ignored(settings: Mapping[str, float]) -> dict[str, float]:
    """The settings that a server might apply in place of these."""
    neutral = {name: getattr(Sampler, name) for name in settings}
    return {name: _USUAL[name] if value == neutral[name] else neutral[name] for name, value in settings.items()}


def _not_applied(flags: SamplerFlags, named: Mapping[str, float], actual: str, expected: str) -> Finding:
    finding = Finding(
        "defaults",
        f"By {' and '.join(flags)}, a request without settings should get {listed(named)}. "
        "Under one seed, its reply differs each time from that of a request which names them.",
    )
    finding.details |= {"output": actual, "expected": expected}
    return finding
