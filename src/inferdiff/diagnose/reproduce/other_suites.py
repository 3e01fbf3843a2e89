"""The steps of the scripts for metadata, tokenizers, orders of calls and constraints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from inferdiff.core.calls.base import KINDS
from inferdiff.core.trace import Beam, Constraint, Greedy
from inferdiff.diagnose.reproduce import verdicts
from inferdiff.diagnose.reproduce.assembler import JUDGING
from inferdiff.diagnose.reproduce.generation import loaded
from inferdiff.engines.expressions import Code, Named, NeedsInferdiff, call, code
from inferdiff.engines.mixins import HasTokenizer
from inferdiff.engines.registry import CATALOG
from inferdiff.engines.scripts import Part, absolute
from inferdiff.engines.sessions import NEW_TOKENS

_CONSTRAINTS = "inferdiff.diagnose.reproduce.constraints"
_TOKENIZING = {
    "encode": "[ids.tolist() for ids in {}.encode({})]",
    "decode": "{}.decode({})",
    "stream": "{}.stream({})",
}


def metadata(part: Part) -> list[Any]:
    if not (expected := part.facts.get("expected")):
        raise NeedsInferdiff("the difference is in no single field of the file")
    stated = Named("stated", part.function("fields", part.path))
    meaning = "The values that mean what the original's config says. None is a field that is not set."
    return [stated, JUDGING, call(verdicts.misstates, stated, Named("EXPECTED", expected, meaning))]


def _tokenization(part: Part) -> list[Any]:
    plugin = CATALOG[part.result.engine]
    if not isinstance(plugin, HasTokenizer):
        raise NeedsInferdiff("it compares the tokenizers of two folders")
    if "tools" in (part.result.input or {}):
        raise NeedsInferdiff("it renders tools")
    task, given = part.facts["task"], Named("GIVEN", part.facts["given"])
    expected: Any = Named("EXPECTED", part.facts["expected"], "What the original's own tokenizer gives.")
    tokenizer = Named("tokenizer", call(plugin.tokenizer, call(absolute, part.path)))
    if task == "chat":
        return [call(verdicts.has_another_template, tokenizer, given, expected)]
    if task == "frame":
        made = code("[list({})]", call("inferdiff.models.standard:frame_of", tokenizer))
    else:
        made = code(_TOKENIZING[task], tokenizer, given)
    if part.result.verdict == "crashed":
        return [made]
    actual, spaces = Named("actual", made), part.facts["spaces"]
    verdict = call(verdicts.differs, given, actual, expected, spaces).assuming(verdicts.differs, spaces=spaces)
    return [actual, JUDGING, verdict]


def _state(part: Part) -> list[Any]:
    result = part.result
    if not result.input:
        raise NeedsInferdiff("it came from no order of calls")
    if result.kind != "state" and result.verdict != "crashed":
        raise NeedsInferdiff("it needs inferdiff's pass in higher precision")
    steps, model, fresh = result.input["calls"], loaded(part, None), loaded(part, None, "fresh")
    if model == fresh:
        raise NeedsInferdiff("its engine's script keeps no model between calls")
    made = [_session_step(part, model, step) for step in steps]
    if result.verdict == "crashed":
        return made
    since_reset = max((at + 1 for at, step in enumerate(steps) if step["call"] == "reset"), default=0)
    changes = {step["name"]: step for step in steps[since_reset:] if step["call"] == "set"}
    *changed, last = (_session_step(part, fresh, step) for step in (*changes.values(), steps[-1]))
    after, alone = Named("after_other_calls", code("{}[0]", made[-1])), Named("alone", code("{}[0]", last))
    allowed = Named("ROUNDING", part.facts["allowed"], "How far rounding was measured to move these scores.")
    verdict = verdicts.has_other_beams if steps[-1]["call"] == "search" else verdicts.has_another_answer
    return [*made[:-1], after, *changed, alone, JUDGING, call(verdict, after, alone, allowed)]


def _session_step(part: Part, model: Named, step: Mapping[str, Any]) -> Code:
    if step["call"] not in ("generate", "search"):
        return part.session_step(model, step)
    settings = Beam(NEW_TOKENS, width=step["width"]) if step["call"] == "search" else Greedy(NEW_TOKENS)
    arguments = {"prompts": [step["prompt"]], "settings": settings}
    return part.call(model, KINDS[step["call"]].of(**arguments), list(arguments.values()))


def _constrained(part: Part) -> list[Any]:
    result = part.result
    if not (made := result.request.get("arguments")):
        raise NeedsInferdiff("it came from no call of Outlines")
    constrainer, stored = Named("constrainer", part.constrainer(compiles=made["compiles"])), made["constraint"]
    constraint = stored and Named("constraint", Constraint(stored["kind"], Named("CONSTRAINT", stored["value"])))
    if result.request["method"] == "first_banned":
        return [call(f"{_CONSTRAINTS}:bans_a_choice", constrainer, constraint)]
    prompts, length = Named("PROMPTS", made["prompts"]), Named("NEW_TOKENS", made["new_tokens"])
    if result.kind == "tokens":
        return [call(f"{_CONSTRAINTS}:changes_free_output", constrainer, prompts, length)]
    how = made["no_pad"], made["spare"]
    generated = code("{}.generate({}, {}, {}, no_pad={}, spare={})", constrainer, prompts, constraint, length, *how)
    if result.verdict == "crashed":
        return [generated]
    outputs = Named("outputs", generated)
    if result.kind == "mask":
        return [outputs, JUDGING, call(f"{_CONSTRAINTS}:masks_wrongly", outputs)]
    return [outputs, JUDGING, call(f"{_CONSTRAINTS}:breaks_it", constraint, outputs)]


BY_SUITE: dict[str, Callable[[Part], list[Any]]] = {
    "tokenization": _tokenization,
    "state": _state,
    "constrained": _constrained,
}
