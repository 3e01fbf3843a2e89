"""Choose a finding's template, and fill it in."""

from __future__ import annotations

import functools
import re

import jinja2

from inferdiff.core.errors import HANG, POISONED
from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce import generation, literals, other_suites
from inferdiff.diagnose.reproduce.facts import Context, NeedsInferdiff, facts_of
from inferdiff.engines.registry import CATALOG

_STANDARD = (
    "contextlib ctypes faulthandler functools hashlib itertools json math os pathlib re signal struct subprocess "
    "tempfile"
)
_NEVER = {
    "loss": "a loss is measured on a corpus, against your budget",
    "packing": "it compares each layer with inferdiff's own rounding of the original",
    "weights": "it compares the weights with a golden's hash",
}
_MODELS = {
    "ctranslate2": "a CTranslate2 folder",
    "llamacpp": "a GGUF file",
    "ctransformers": "a GGML file",
    "gptqmodel": "a GPTQ or AWQ folder",
    "autogptq": "a GPTQ folder",
}


def standalone(result: Result) -> str:
    if reason := _NEVER.get(result.kind or ""):
        raise NeedsInferdiff(reason)
    if result.engine == "exllama":
        raise NeedsInferdiff("exllama is no package, and inferdiff sets it up")
    summary = f"{literals.prose(title(result))}\n\n{literals.prose(result.reason)}"
    if result.engine == "server":
        unset: Context = {"constants": {}, "takes": None, "death": None}
        return _rendered(facts_of(result) | unset | {"template": "server"}, summary)
    context = _common(result) | _crash(result)
    if result.kind == "metadata":
        context |= other_suites.metadata(result, context)
    elif result.suite in other_suites.BY_SUITE:
        context |= other_suites.BY_SUITE[result.suite](result, context)
    else:
        context |= generation.context(result, context)
    context |= _model(context)
    return _rendered(context, summary)


def _rendered(context: Context, summary: str) -> str:
    """A draft shows which constants and standard modules the script uses."""
    template = _environment().get_template(f"{context['template']}.jinja")
    draft = template.render(context, summary="", standard_imports=())
    modules = set(re.findall(r"(?<![\w.])([a-z]+)\.[a-zA-Z]", draft)) & {*_STANDARD.split()}
    used = {name: value for name, value in context["constants"].items() if len(re.findall(rf"\b{name}\b", draft)) > 1}
    imports = sorted({"sys", "traceback", *modules})
    script = template.render(context | {"constants": used}, summary=summary, standard_imports=imports)
    script = re.sub(r"\n{2,}(?=def |class |@)", "\n\n\n", re.sub(r"\n{3,}", "\n\n", script))
    script = re.sub(r"(?m)^((?:def|class) .*\n(?:\n?    .*\n)+)\n+(?=\S)", r"\1\n\n", script)
    compile(script, "<script>", "exec")
    return script


def title(result: Result) -> str:
    engine = CATALOG[result.engine].title if result.engine in CATALOG else result.engine
    outcome = "crashes" if result.verdict == "crashed" else "fails"
    return f"{engine} {outcome} on {result.model}: {result.check.replace('_', ' ')}"


def _common(result: Result) -> Context:
    facts = facts_of(result)
    unset = ("tiny", "pieces", "live", "converts", "pinned", "settings", "method", "searches", "verdict", "chosen_only")
    return (
        dict.fromkeys(unset)
        | {name: getattr(result, name) for name in ("suite", "engine", "device", "dtype")}
        | {
            "auto": "AutoModelForSeq2SeqLM" if facts.get("encoder_decoder") else "AutoModelForCausalLM",
            "on": "" if result.device == "cpu" else f", device={literals.literal(result.device)}",
            "variables": CATALOG[result.engine].environment,
            "variable": "MODEL",
            "constants": {},
            "release": [0],
        }
        | facts
    )


def _crash(result: Result) -> Context:
    """How the script knows this crash from any other failure."""
    found: Context = dict.fromkeys(("death", "timeout", "error", "message"))
    if result.verdict != "crashed":
        return found
    cause = (result.kind or "").removeprefix("crash:")
    if result.kind == HANG:
        found["timeout"] = result.run["timeout"]
    elif re.fullmatch("SIG[A-Z]+", cause):
        found["death"] = f"code == -signal.{cause}"
    elif cause == "exit":
        found["death"] = "code > 0 and code != 2"
    else:  # the longest run of words: names and sizes change from model to model
        if result.kind == POISONED:
            cause = result.reason.partition(" raised ")[2].partition(":")[0]
        said = result.reason.partition(f" raised {cause}: ")[2].partition(" The smallest text")[0]
        found |= {"error": cause, "message": max(re.findall(r"[a-z]+(?: [a-z]+)+", said), key=len, default=None)}
    return found | {"verdict": "crash"}


def _model(context: Context) -> Context:
    """The model that the script names, and what its argument may name instead."""
    engine, dtype = context["engine"], context["dtype"]
    builds = context["converts"] or engine == "transformers"
    found: Context = {"model": context["original"] if context["converts"] else context["file"]}
    if not (builds or context["live"]) or (engine == "transformers" and context["file"] != context["original"]):
        found["tiny"] = None
    takes = "a folder or a hub id" if builds else _MODELS[engine]
    if builds and found.get("tiny", context["tiny"]):
        takes = "a folder, a hub id or tiny:<model_type>"
    has_numbers = context["verdict"] == "pinned" or (context["template"] == "tokenizer" and not builds)
    found["takes"] = takes + " of the same model" * (has_numbers or context["template"] == "metadata")
    if has_numbers and found["model"].startswith("tiny:"):
        found["takes"] = None
    name = "torch_dtype" if context["release"] < [4, 56] else "dtype"
    given = "dtype" if context["verdict"] == "floor" else f"torch.{dtype}"
    return found | {"dtype_argument": f"{name}={given}, "}


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inferdiff.diagnose.reproduce"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "py": literals.literal,
        "doc": literals.prose,
        "assign": literals.assignment,
        "argument": literals.argument,
        "keywords": lambda values: ", ".join(literals.keywords(values)),
    }
    return environment
