"""The steps of the script for a finding that came from one call of the engine."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from inferdiff.core.calls import Call, Generate, TokenCall
from inferdiff.core.trace import Beam, Greedy
from inferdiff.diagnose.reproduce import verdicts
from inferdiff.diagnose.reproduce.assembler import JUDGING
from inferdiff.engines.expressions import Code, Named, NeedsInferdiff, call, code
from inferdiff.engines.scripts import Part
from inferdiff.judge import rounding

_LIVE = "inferdiff.diagnose.reproduce.rescoring"
"""It is named and not imported, since it imports torch."""
_IN_THE_SCORES = ("scores", "routing", "beam-score", "choice", "tokens")


def steps(part: Part) -> list[Any]:
    result, pinned = part.result, part.facts.get("pinned") or {}
    if not result.request or not isinstance(Call.from_json(result.request), TokenCall):
        raise NeedsInferdiff("it came from no single call of the engine")
    row = pinned.get("row", result.request.get("row") or 0)
    request = _shortened(Call.from_json(pinned.get("request", result.request)), row, part)
    if part.settings is not None and (unknown := request.chosen.keys() - {*part.settings, "scored"}):
        raise NeedsInferdiff(f"its engine's script does not know the setting {min(unknown)}")
    named: dict[str, Any] = {
        name: Named(name if name == "settings" else name.upper(), request.arguments[name]) for name in request.arguments
    }
    made = part.call(loaded(part, request), request, list(named.values()))
    if result.verdict == "crashed":
        return [made]
    answers = Named("answers", made)
    if pinned:
        return [answers, JUDGING, *_against_pinned_scores(answers, row, pinned, request)]
    traces = Named("traces", _traces(part, request, named, answers, row))
    if result.kind in ("rule", "ranking"):
        return [answers, JUDGING, call(verdicts.breaks_a_rule if result.kind == "rule" else verdicts.misranks, traces)]
    if not part.facts.get("live") or result.kind == "drift":
        raise NeedsInferdiff("only inferdiff's own reference shows it on this path")
    reference = Named("reference", part.reference())
    if result.kind == "tokens" and request.method in ("generate", "search"):
        greedy = Named("greedy", _plain_greedy(part, request, code("[{}[{}]]", named["prompts"], row)))
        verdict = call(f"{_LIVE}:leaves_greedy", reference, code("{}[0]", traces), code("{}[0][0]", greedy))
        return [answers, greedy, JUDGING, _on_its_device(verdict, part)]
    return [answers, JUDGING, _on_its_device(_live_verdict(result.kind, request, reference, traces), part)]


def loaded(part: Part, request: Call | None, name: str = "model") -> Named:
    model = part.load(request)
    return model if isinstance(model, Named) else Named(name, model)


def _shortened(request: Call, row: int, part: Part) -> Call:
    """Without the turns or endings after the wrong one, and the steps that one pass cannot follow."""
    if new_tokens := part.facts.get("steps"):
        request = request.changed(new_tokens=new_tokens)
    if isinstance(settings := request.arguments.get("settings"), Beam):
        request = request.with_arguments(settings=part.searched(settings))
    in_turn = () if part.result.verdict == "crashed" else request.arguments.keys() & {"turns", "endings"}
    return request.with_arguments(**{key: request.arguments[key][: row + 1] for key in in_turn})


def _against_pinned_scores(answers: Named, row: int, pinned: dict[str, Any], request: Call) -> list[Code]:
    source = f"At that step, these ids have these log-probabilities in {pinned['source']}."
    rounding = f"How far they may be off: {pinned['limit']:g} times the rounding error that was measured for this path."
    verdict = call(
        verdicts.misses,
        code("{}[{}]", answers, row),
        Named("STEP", pinned["step"], "The step of the output at which the scores go wrong."),
        Named("BEFORE", [] if request.method == "prefill" else pinned["before"]),
        Named("EXPECTED", dict(pinned["expected"]), source),
        Named("ROUNDING", pinned["allowed"], rounding),
    )
    earlier = pinned.get("earlier")
    return (
        [call(verdicts.require_answers, answers, Named("EARLIER_ANSWERS", earlier)), verdict] if earlier else [verdict]
    )


def _traces(part: Part, request: Call, named: dict[str, Any], answers: Named, row: int) -> Code:
    answer, settings = code("{}[{}]", answers, row), named.get("settings")
    if request.method == "prefill":
        has_encoder = bool(part.facts.get("encoder_decoder"))
        return call(verdicts.traces_of_pass, answer, named["tokens"], has_encoder, part.dtype)
    if request.method == "converse":
        return call(verdicts.traces_of_turn, answers, named["turns"], settings, part.dtype)
    if request.method == "reuse":
        prompt = code("{} + {}[{}]", named["shared"], named["endings"], row)
    else:
        prompt = code("{}[{}]", named["prompts"], row)
    return call(
        verdicts.traces_of, answer if request.method == "search" else code("[{}]", answer), prompt, settings, part.dtype
    )


def _plain_greedy(part: Part, request: Call, prompts: Code) -> Code:
    given = request.arguments["settings"]
    settings = Greedy(given.new_tokens, given.end_tokens, given.prefix)
    plain = Generate.of(request.arguments["prompts"], settings)
    return part.call(loaded(part, plain, "fresh"), plain, [prompts, settings])


def _live_verdict(kind: str | None, request: Call, reference: Named, traces: Named) -> Code:
    if kind in ("search", "floor"):
        return call(f"{_LIVE}:{'finds_other_beams' if kind == 'search' else 'is_ruined'}", reference, traces)
    if kind not in _IN_THE_SCORES:
        raise NeedsInferdiff(f"no script is written for a finding of the kind {kind}")
    trace = SimpleNamespace(settings=request.arguments.get("settings"), top=None, routes=None)
    if request.method != "search":
        trace.score = trace.logprobs = None  # a script's own traces have one kind of scores
    verdict = call(f"{_LIVE}:has_wrong_scores", reference, traces)
    return verdict.assuming(rounding.measures, trace=trace, rescored=SimpleNamespace(chosen=None))


def _on_its_device(verdict: Code, part: Part) -> Code:
    verdict = verdict.assuming("inferdiff.reference.precise:precise_twin", resident=False)
    if part.result.device != "cpu":
        return verdict
    return verdict.assuming(f"{_LIVE}:plain_logits", model=SimpleNamespace(device=SimpleNamespace(type="cpu")))
