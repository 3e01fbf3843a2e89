"""What each kind of call promises, whichever check made it.

Replaying a stored call, shrinking it and experimenting with its settings all judge it by this promise.
A new kind of call registers its own with ``@promise_of(Kind)``, beside the assertions of its checks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Call, Search, TokenCall

Kind = TypeVar("Kind", bound=Call)
Promise = Callable[[Judge, Kind, Any], None]
"""Takes a call and its result. It records what it compared, and raises a ``Finding`` if the result is wrong."""

_PROMISES: dict[type[Call], Promise[Any]] = {}


def promise_of(kind: type[Kind]) -> Callable[[Promise[Kind]], Promise[Kind]]:
    """Declare the decorated function as the promise of this kind of call, and of its subclasses."""

    def register(promise: Promise[Kind]) -> Promise[Kind]:
        _PROMISES[kind] = promise
        return promise

    return register


def has_a_promise(call: Call) -> bool:
    return isinstance(call, tuple(_PROMISES))


def judge_call(judge: Judge, call: Call, result: Any) -> None:
    """Hold a result against the promise of its call."""
    promise = next(_PROMISES[kind] for kind in type(call).__mro__ if kind in _PROMISES)
    promise(judge, call, result)


@promise_of(TokenCall)
def _scores_as_the_reference(judge: Judge, call: TokenCall, result: Any) -> None:
    judge.equal_up_to_rounding(trace for traces in call.rows(result) for trace in traces)


@promise_of(Search)
def _beams_score_as_the_reference(judge: Judge, call: Search, result: Any) -> None:
    judge.beams_survive_rescoring(call.rows(result))
