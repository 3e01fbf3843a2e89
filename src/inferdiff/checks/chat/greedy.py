"""A server's choices at temperature 0, against its own scores and the model's generation_config.json."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferdiff.checks.chat.traces import drawn_of
from inferdiff.checks.chat.turn import Turn
from inferdiff.checks.judge import Judge
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.launch import SamplerFlags
from inferdiff.core.sampler import CUTS, PENALTIES, Drawn, Rules, Sampler
from inferdiff.core.serving import FittingPenalties
from inferdiff.judge import calibration, sampler_causes
from inferdiff.judge.picks import Picks
from inferdiff.models.chat_spec import stated_settings

_WITHOUT_PENALTIES = Sampler(temperature=0)
_USUAL_PENALTIES = {
    "repetition_penalty": (1.0, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 1.8, 2.0),
    "presence_penalty": (0.5, 1.0, 1.5, 2.0),
    "frequency_penalty": (0.2, 0.5, 1.0, 2.0),
}


def settings_in_the_api(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Those settings of a generation_config.json that a server's API has."""
    return {name: value for name, value in stated_settings(generation).items() if name in (*CUTS, *PENALTIES)}


def sampler_flags(judge: Judge) -> SamplerFlags:
    """Those of the launch command under test. A server that is named by its URL has none that are known."""
    return judge.subject.commands.sampler_flags if judge.subject.commands else {}


def settings_of_the_flags(judge: Judge) -> dict[str, Any]:
    """The defaults that the user has chosen. They count before those of the model's files."""
    return {name: value for settings in sampler_flags(judge).values() for name, value in settings.items()}


def is_greedy(turn: Turn) -> bool:
    """At temperature 0, each token is the best by the server's own scores, under no penalty but a stated one."""
    steps = turn.choice.logprobs
    may_follow_a_grammar = turn.call.tools and (turn.choice.tool_calls or turn.choice.finish != "stop")
    if not turn.spec or not steps or not all(step.top for step in steps) or may_follow_a_grammar:
        return False
    stated = settings_in_the_api(turn.spec.generation) | settings_of_the_flags(turn.judge)
    own = Sampler(temperature=0, **{name: value for name, value in stated.items() if name in PENALTIES})
    if own == _WITHOUT_PENALTIES:
        count = len(steps)
        wrong = [at for at, step in enumerate(steps) if step.top[0][1] - step.logprob > 2 * calibration.OWN_SCORES]
    else:
        drawn = drawn_of(turn)
        count = len(drawn.tokens)
        wrong_by_rules = [Picks.of([drawn], own, rules).outside(own).tolist() for rules in turn.traits.sampler_rules]
        wrong = min(wrong_by_rules, key=len)
    turn.judge.evidence.record(Aspect.SAMPLER, Against.ORIGINAL, count)
    if wrong:
        finding = _not_greedy(turn, own, wrong[0])
        if all(_best_may_have_come_before(turn, at) for at in wrong):
            _blame_a_penalty(finding, turn, own)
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
    elif own != _WITHOUT_PENALTIES:
        reason += f"The model's own {replace(own, temperature=1.0)} would pass it over."
    else:
        reason += f"Its log-probability is {best_score - step.logprob:.2g} below its own entry in top_logprobs."
    return turn.finding("sampler", reason, turn.probe("names", starts=turn.response.observed("names")[: at + 1]))


def _best_may_have_come_before(turn: Turn, at: int) -> bool:
    """Whether a penalty could have lowered the best token at this position."""
    best, _ = turn.choice.logprobs[at].top[0]
    if best in turn.response.observed("names")[:at]:
        return True
    token = turn.output.id_of(best)
    return token is None or token in (turn.prompt.ids or ())


def _blame_a_penalty(finding: Finding, turn: Turn, own: Sampler) -> None:
    """Tag the finding, and name in its hint the penalties that would explain the tokens."""
    all_rules = turn.traits.sampler_rules
    fitting: FittingPenalties | None = None
    causes = []
    with contextlib.suppress(NotRun):
        drawn = drawn_of(turn)
        if not _follows(drawn, own, all_rules):  # else the wrong choices lie past the tokens that have ids
            fitting = _fitting_penalties(drawn, own, all_rules)
            causes = [_as_if(name, values, own) for name, values in fitting.items()]
            if windows := sampler_causes.fitting_windows([drawn], own, all_rules[0]):
                causes.append(str(windows))
    finding.tags.add("default-penalty")
    if causes:
        finding.hint = f"It behaves as if {', or as if '.join(causes)}."
    else:
        finding.hint = "Each token that was passed over had come before, as under a penalty."
    turn.server.adviser().on_penalty(finding, own, fitting)


def _follows(drawn: Drawn, sampler: Sampler, all_rules: Sequence[Rules]) -> bool:
    return any(Picks.of([drawn], sampler, rules).follow(sampler) for rules in all_rules)


def _fitting_penalties(drawn: Drawn, own: Sampler, all_rules: Sequence[Rules]) -> FittingPenalties:
    for name, values in _USUAL_PENALTIES.items():
        changes: list[dict[str, Any]] = [{name: value} for value in values]
        if fitting := [change[name] for change in changes if _follows(drawn, replace(own, **change), all_rules)]:
            return {name: fitting}
    return {}


def _as_if(name: str, values: Sequence[float], own: Sampler) -> str:
    size = f"{values[0]:g}" if len(values) == 1 else f"{values[0]:g} to {values[-1]:g}"
    return f"its default {name} were {size}, where the model's is {getattr(own, name):g}"
