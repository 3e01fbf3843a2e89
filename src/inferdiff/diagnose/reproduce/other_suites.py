"""The variables of the scripts for tokenizers, metadata, orders of calls and constraints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce import generation
from inferdiff.diagnose.reproduce.facts import Context, NeedsInferdiff
from inferdiff.diagnose.reproduce.literals import literal
from inferdiff.engines.sessions import NEW_TOKENS

_LLAMA_CONTEXT, _LLAMA_BATCH = 256, 128
_CHARACTERS = 200
"""The largest vocabulary that a script writes out."""


def metadata(result: Result, given: Context) -> Context:
    if result.engine not in ("llamacpp", "ctranslate2") or not given.get("expected"):
        raise NeedsInferdiff("the difference is in no single field of the file")
    found = {"template": "metadata", "live": False}
    return found | (generation.ctranslate2_model(given) if result.engine == "ctranslate2" else {})


def _tokenization(result: Result, given: Context) -> Context:
    if result.engine == "transformers" and given["original"].startswith("tiny:"):
        raise NeedsInferdiff("the tokenizer is a part of inferdiff")
    constants = {"TEXTS": given["texts"]} if result.engine == "transformers" else {"CASES": given["cases"]}
    found = {"template": "tokenizer", "constants": constants, "converts": False}
    if result.engine == "transformers":
        found["file"] = given["original"]
    return found | ({"verdict": "overflow"} if result.kind == "crash:overflow" else {})


def _state(result: Result, given: Context) -> Context:
    if not result.input:
        raise NeedsInferdiff("it came from no order of calls")
    if result.kind not in ("state", result.kind if result.verdict == "crashed" else None):
        raise NeedsInferdiff("it needs inferdiff's pass in higher precision")
    steps, engine = result.input["calls"], result.engine
    if engine == "ctranslate2" and given["chosen_only"]:
        raise NeedsInferdiff("this release of CTranslate2 gives no logits")
    since_reset = max((at + 1 for at, step in enumerate(steps) if step["call"] == "reset"), default=0)
    settings = {step["name"]: step for step in steps[since_reset:] if step["call"] == "set"}
    lines = [_line(step, engine) for step in steps]
    found = {
        "template": "state",
        "verdict": given["verdict"] or "state",
        "calls": {step["call"] for step in steps},
        "lines": lines + ["None"] * (steps[-1]["call"] == "set"),
        "fresh_lines": [_line(step, engine) for step in (*settings.values(), steps[-1])],
        "searches": steps[-1]["call"] == "search",
        "constants": {"NEW_TOKENS": NEW_TOKENS} | ({"ROUNDING": given["allowed"]} if "allowed" in given else {}),
        "live": False,
    }
    if engine == "llamacpp":
        sizes = {"n_ctx": _LLAMA_CONTEXT, "n_batch": _LLAMA_BATCH, "n_ubatch": _LLAMA_BATCH}
        found |= {"options": generation.llamacpp_options(result.device, "float32", **sizes), "batch_size": _LLAMA_BATCH}
    return found | (generation.ctranslate2_model(given) if engine == "ctranslate2" else {})


def _line(step: dict[str, Any], engine: str) -> str:
    call, name, value = step["call"], step.get("name", "_"), literal(step.get("value"))
    if not (call.isidentifier() and name.isidentifier()):
        raise ValueError(f"{step} is no call")
    if call != "set":
        return f"{call}({', '.join(['model', *(literal(step[key]) for key in ('prompt', 'width') if key in step)])})"
    if engine == "ctranslate2":
        value = f"[words[token] for token in {value}]" if name == "static_prompt" else value
        return f"settings.setdefault(model, {{}})[{literal(name)}] = {value}"
    if engine == "llamacpp":
        return f"penalties[model] = {value}" if name == "repeat_penalty" else f"model.{name} = {value}"
    return f"model.generation_config.{name} = {value}"


def _constrained(result: Result, given: Context) -> Context:
    call = result.details.get("outlines")
    if not call:
        raise NeedsInferdiff("it came from no call of Outlines")
    task, arguments = call["method"], call["arguments"]
    constraint = arguments[0 if task == "first_banned" else 1]
    if constraint is None:
        raise NeedsInferdiff("it came from a call without a constraint")
    constants = {} if result.kind == "tokens" else {"CONSTRAINT": constraint["value"]}
    if task == "generate":
        constants |= {"PROMPTS": arguments[0], "NEW_TOKENS": arguments[2]}
    found = {
        "template": "outlines",
        "verdict": given["verdict"] or result.kind,
        "task": task,
        "constraint": constraint,
        "constants": constants,
        "compiles": result.run.get("profile") == "nightly" or result.device != "cpu",
        "no_pad": call.get("no_pad"),
        "spare": call.get("spare"),
        "live": False,
    }
    if given["tiny"] and result.engine == "transformers":
        if len(given["characters"]) > _CHARACTERS:
            raise NeedsInferdiff("the tokenizer is a part of inferdiff")
        constants["CHARACTERS"], found["pieces"] = given["characters"], "CHARACTERS"
    return found


BY_SUITE: dict[str, Callable[[Result, Context], Context]] = {
    "tokenization": _tokenization,
    "state": _state,
    "constrained": _constrained,
}
