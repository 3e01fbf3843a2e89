"""A server's choices at temperature 0, against its own scores and the model's generation_config.json."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferdiff.checks.chat.turn import Turn
from inferdiff.core.errors import NotRun
from inferdiff.core.sampler import CUTS, Drawn, Rules, Sampler
from inferdiff.judge import calibration
from inferdiff.judge.picks import Picks
from inferdiff.models.chat_spec import stated_settings

_PENALTIES = {
    "repetition_penalty": (1.0, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 1.8, 2.0),
    "presence_penalty": (0.5, 1.0, 1.5, 2.0),
    "frequency_penalty": (0.2, 0.5, 1.0, 2.0),
}


def of_a_server(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the model's settings that a server's API has."""
    return {name: value for name, value in stated_settings(generation).items() if name in (*CUTS, *_PENALTIES)}


def is_greedy(turn: Turn) -> bool:
    """At temperature 0, each token is the best by the server's own scores, under no penalty but the model's."""
    if not turn.spec or not turn.choice.listed or not turn.choice.listed[0].top:
        return False
    stated = {name: value for name, value in of_a_server(turn.spec.generation).items() if name not in CUTS}
    sampler, rules = replace(Sampler(**stated), temperature=0), turn.server.dialect.rules
    if sampler.chosen().keys() == {"temperature"}:
        gaps = [step.top[0][1] - step.logprob if step.top else 0.0 for step in turn.choice.listed]
        wrong = [at for at, gap in enumerate(gaps) if gap > 2 * calibration.OWN_SCORES]
    else:
        wrong = min((Picks.of([turn.drawn()], sampler, each).outside(sampler).tolist() for each in rules), key=len)
    if not wrong:
        return True
    step, names = turn.choice.listed[at := wrong[0]], turn.answered.observed("names")
    chosen, best = (name if isinstance(name, str) else turn.token_text(name) for name in (step.name, step.top[0][0]))
    chosen, best = (repr(name) if isinstance(step.name, str) else name for name in (chosen, best))
    reason = f"At temperature 0, token {at + 1} of the reply is {chosen}. "
    if stated and step.name == step.top[0][0]:
        reason += f"The model's own {Sampler(**stated)} would pass it over."
    else:
        reason += f"The server's own scores prefer {best} by {step.top[0][1] - step.logprob:.2g}."
    finding = turn.finding("sampler", reason, field="names", starts=names[: at + 1])
    if turn.id_of(step.top[0][0]) in (*(turn.prompt or ()), *map(turn.id_of, names[:at])):
        finding.signs.add("default-penalty")
        finding.hint = "That token has come before, so the server probably has a penalty that the model's files do not."
        with contextlib.suppress(NotRun):
            finding.hint = _the_penalty(turn.drawn(), sampler, rules) or finding.hint
        finding.hint += " Set the model's own in the server, or in each request."
    raise finding


def _the_penalty(drawn: Drawn, stated: Sampler, rules: Sequence[Rules]) -> str | None:
    def fits(**changes: Any) -> bool:
        sampler = replace(stated, **changes)
        return any(Picks.of([drawn], sampler, each).follow(sampler) for each in rules)

    for name, values in () if fits() else _PENALTIES.items():
        if fitting := [value for value in values if fits(**{name: value})]:
            size = " to ".join(dict.fromkeys(f"{fitting[at]:g}" for at in (0, -1)))
            return f"It behaves as if its default {name} were {size}; the model's is {getattr(stated, name):g}."
    return None
