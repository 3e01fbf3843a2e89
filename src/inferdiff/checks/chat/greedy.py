"""A server's choices at temperature 0, against its own scores and the model's generation_config.json."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.sampler import CUTS, PENALTIES, Drawn, Rules, Sampler
from inferdiff.engines.server.advice import FittingPenalties
from inferdiff.judge import calibration, sampler_causes
from inferdiff.judge.picks import Picks
from inferdiff.models.chat_spec import stated_settings

_USUAL_PENALTIES = {
    "repetition_penalty": (1.0, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 1.8, 2.0),
    "presence_penalty": (0.5, 1.0, 1.5, 2.0),
    "frequency_penalty": (0.2, 0.5, 1.0, 2.0),
}


def of_a_server(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the model's settings that a server's API has."""
    return {name: value for name, value in stated_settings(generation).items() if name in (*CUTS, *PENALTIES)}


def is_greedy(turn: Turn) -> bool:
    """At temperature 0, each token is the best by the server's own scores, under no penalty but the model's."""
    steps = turn.choice.logprobs
    may_follow_a_grammar = "tools" in turn.ask.more and (turn.choice.tool_calls or turn.choice.finish != "stop")
    if not turn.spec or not steps or not all(step.top for step in steps) or may_follow_a_grammar:
        return False
    penalties = {name: value for name, value in of_a_server(turn.spec.generation).items() if name in PENALTIES}
    own = Sampler(temperature=0, **penalties)
    if own == Sampler(temperature=0):
        count = len(steps)
        wrong = [at for at, step in enumerate(steps) if step.top[0][1] - step.logprob > 2 * calibration.OWN_SCORES]
    else:
        drawn = turn.drawn()
        count = len(drawn.tokens)
        wrong = min((Picks.of([drawn], own, rules).outside(own).tolist() for rules in turn.rules), key=len)
    turn.judge.evidence.record(Aspect.SAMPLER, Against.ORIGINAL, count)
    if wrong:
        finding = _not_greedy(turn, own, wrong[0])
        _explain(finding, turn, own, wrong)
        raise finding
    return True


def _not_greedy(turn: Turn, own: Sampler, at: int) -> Finding:
    def shown(name: int | str) -> str:
        return repr(name) if isinstance(name, str) else turn.token_text(name)

    step = turn.choice.logprobs[at]
    best, best_score = step.top[0]
    reason = f"At temperature 0, token {at + 1} of the reply is {shown(step.token)}. "
    if step.token != best:
        reason += f"The server's own scores prefer {shown(best)} by {best_score - step.logprob:.2g}."
    elif own != Sampler(temperature=0):
        reason += f"The model's own {replace(own, temperature=1.0)} would pass it over."
    else:
        reason += f"Its log-probability is {best_score - step.logprob:.2g} below its own entry in top_logprobs."
    return turn.finding("sampler", reason, field="names", starts=turn.response.observed("names")[: at + 1])


def _explain(finding: Finding, turn: Turn, own: Sampler, wrong: Sequence[int]) -> None:
    """Name a penalty only if the best token had come before, wherever the choice was wrong."""
    if not all(_may_have_come_before(turn, at) for at in wrong):
        return
    fitting: FittingPenalties | None = None
    causes = []
    with contextlib.suppress(NotRun):
        drawn = turn.drawn()
        if not _follow(drawn, own, turn.rules):  # else the wrong choices lie past the tokens that have ids
            fitting = _fitting_penalties(drawn, own, turn.rules)
            causes = [_as_if(name, values, own) for name, values in fitting.items()]
            if windows := sampler_causes.fitting_windows([drawn], own, turn.rules[0]):
                causes.append(str(windows))
    finding.tags.add("default-penalty")
    if causes:
        finding.hint = f"It behaves as if {', or as if '.join(causes)}."
    else:
        finding.hint = "Each token that was passed over had come before, as under a penalty."
    turn.adviser.on_penalty(finding, turn.server.client, turn.server.served, own, fitting)


def _may_have_come_before(turn: Turn, at: int) -> bool:
    best = turn.choice.logprobs[at].top[0][0]
    if best in turn.response.observed("names")[:at]:
        return True
    token = turn.id_of(best)
    return token is None or token in (turn.prompt or ())


def _follow(drawn: Drawn, sampler: Sampler, rules: Sequence[Rules]) -> bool:
    return any(Picks.of([drawn], sampler, one).follow(sampler) for one in rules)


def _fitting_penalties(drawn: Drawn, own: Sampler, rules: Sequence[Rules]) -> FittingPenalties:
    for name, values in _USUAL_PENALTIES.items():
        changes: list[dict[str, Any]] = [{name: value} for value in values]
        if fitting := [change[name] for change in changes if _follow(drawn, replace(own, **change), rules)]:
            return {name: fitting}
    return {}


def _as_if(name: str, values: Sequence[float], own: Sampler) -> str:
    size = f"{values[0]:g}" if len(values) == 1 else f"{values[0]:g} to {values[-1]:g}"
    return f"its default {name} were {size}, where the model's is {getattr(own, name):g}"
