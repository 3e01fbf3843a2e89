"""transformers' part of a standalone script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from inferdiff.core.calls import Call
from inferdiff.core.kernels import HUB
from inferdiff.core.results import Result
from inferdiff.core.trace import Greedy
from inferdiff.engines.expressions import Code, Named, NeedsInferdiff, Symbol, call, later, symbol
from inferdiff.engines.scripts import Facts, Loaded, Part, unguarded
from inferdiff.engines.transformers import calls, constraining, failures, releases
from inferdiff.engines.transformers.kernel_names import BACKENDS, implementation_of
from inferdiff.engines.transformers.script import checkpoints, recipe, standalone

_CHARACTERS = 200
"""The largest vocabulary that a script writes out."""
_OWN_TOKENIZER = "the tokenizer is a part of inferdiff"


class Script(Part):
    functions = standalone.__name__

    @classmethod
    def gather(cls, result: Result, loaded: Loaded) -> Facts:
        if result.suite == "tokenization":
            if not result.check.startswith("auto_tokenizer"):
                raise NeedsInferdiff("it compares the tokenizers of two folders")
            if loaded.original.name.startswith("tiny:"):
                raise NeedsInferdiff(_OWN_TOKENIZER)
            return {}
        is_original, arguments = loaded.file is loaded.original, result.request.get("arguments", {})
        live = is_original and arguments.get("settings", {}).get("cache") != "float8"
        facts: Facts = {"encoder_decoder": loaded.file.encoder_decoder, "live": live}
        if loaded.file.name.startswith("tiny:"):
            if not is_original:
                raise NeedsInferdiff("it compares a tiny model with another")
            facts["tiny"] = tiny = recipe_of(loaded.original)
            facts["file"] = facts["original"] = f"tiny:{tiny['type']}"
            if result.suite == "constrained":
                ordinary = sorted({*range(len(loaded.text().tokenizer))} - loaded.text().control_ids)
                facts["characters"] = "".join(loaded.text().tokenizer.convert_ids_to_tokens(ordinary))
                if len(facts["characters"]) > _CHARACTERS:
                    raise NeedsInferdiff(_OWN_TOKENIZER)
        return facts

    def __init__(self, result: Result, facts: Facts, dtype: str) -> None:
        if result.suite == "tokenization":  # the script reads what it expects from the model's own files
            facts = facts | {"file": facts["original"], "expected": None}
        super().__init__(result, facts, dtype)
        self.takes = what_it_takes(facts)
        self.checkpoint = checkpoint_of(self.path, facts, facts.get("characters"))

    @property
    def stand_ins(self) -> dict[Symbol, Symbol]:
        return super().stand_ins | {symbol(failures.engine_call): symbol(unguarded)}

    def load(self, request: Call | None) -> Any:
        kernel = request and request.chosen.get("attention")
        chosen = {"attn_implementation": implementation_of(kernel)} if kernel else {}
        model = call(standalone.load, self.checkpoint, self.result.device, self.dtype, **chosen)
        return call(standalone.with_hub_kernels, model) if kernel == HUB else model

    def call(self, model: Any, request: Call, arguments: Sequence[Any]) -> Code:
        made, kernel = super().call(model, request, arguments), request.chosen.get("attention")
        if settings := request.arguments.get("settings"):
            made = made.assuming(calls.arguments, settings=settings)
            made = made.assuming(releases.cache_arguments, kind=settings.cache)
        if kernel in BACKENDS:
            made = call(standalone.on_backend, BACKENDS[kernel], later(made))
            return made if self.result.device == "cpu" else call(standalone.fitted_to, kernel, later(made))
        return made

    def session_step(self, model: Any, step: Mapping[str, Any]) -> Code:
        return super().session_step(model, step).assuming(calls.arguments, settings=Greedy(1))

    def reference(self) -> Code:
        return eager(self.checkpoint, self.result.device, self.dtype)

    def constrainer(self, *, compiles: bool) -> Code:
        folder = call(checkpoints.tokenizer_folder, self.checkpoint)
        return call(constraining.Constrainer, Named("model", self.load(None)), folder, compiles=compiles)

    def own_verdict(self) -> Code | None:
        if self.result.suite != "tokenization":
            return None
        if self.result.kind == "text":
            return call(standalone.decodes_unlike_its_file, self.path, Named("IDS", self.facts["given"]))
        return call(standalone.differs_from_its_file, self.path, Named("TEXTS", self.facts["given"]))


def recipe_of(original: Any) -> Facts:
    return recipe.recipe(original.folder, int(original.name.partition("@")[2] or 0))


def what_it_takes(facts: Facts) -> str:
    return "a folder, a hub id or tiny:<model_type>" if "tiny" in facts else "a folder or a hub id"


def checkpoint_of(name: Named, facts: Facts, characters: str | None = None) -> Named:
    """What transformers loads. With ``characters``, a tiny model gets a tokenizer of those."""
    if "tiny" not in facts:
        return name
    pieces = Named("CHARACTERS", characters) if characters else characters
    built = call(checkpoints.built, name, Named("TINY", facts["tiny"]), pieces)
    return Named("checkpoint", built.assuming(checkpoints.built, characters=characters))


def eager(checkpoint: Named, device: str, dtype: str) -> Code:
    return call(standalone.load, checkpoint, device, dtype, attn_implementation="eager", experts_implementation="eager")
