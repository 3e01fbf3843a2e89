"""CTranslate2's part of a standalone script."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from packaging.version import Version

from inferdiff.core.calls import Call
from inferdiff.core.results import Result
from inferdiff.core.trace import Beam
from inferdiff.engines.expressions import Code, Named, NeedsInferdiff, argument
from inferdiff.engines.scripts import Facts, Loaded, Part
from inferdiff.engines.transformers.script import checkpoint_of, eager, recipe_of, what_it_takes
from inferdiff.models import facts, weights
from inferdiff.models.schemes import split_name

_FIELDS = {
    facts.ROPE_BASE: "/rotary_base",
    facts.WINDOW: "/sliding_window",
    facts.HEADS: "decoder/num_heads",
    facts.EPSILON: "layer_norm_epsilon",
}
_VOCABULARIES = (("shared_vocabulary",) * 2, ("source_vocabulary", "target_vocabulary"), ("vocabulary",) * 2)


class Script(Part):
    functions = f"{__name__}.standalone"
    settings = (
        "new_tokens",
        "end_tokens",
        "prefix",
        "attention",
        "cache",
        "chunk",
        "width",
        "length_penalty",
        "early_stopping",
    )

    @classmethod
    def gather(cls, result: Result, loaded: Loaded) -> Facts:
        folder, original = loaded.file, loaded.original
        names = ([f"{stem}.json" for stem in pair] for pair in _VOCABULARIES)
        found = {
            "encoder_decoder": folder.encoder_decoder,
            "vocabularies": next((pair for pair in names if (folder.path / pair[0]).is_file()), None),
            "converts": loaded.is_made,
            "quantization": "int8" if loaded.is_made and split_name(loaded.name)[1] else None,
            "live": _has_a_plain_reference(result, loaded),
        }
        if original is None:
            return found | {"source": "this folder's plainest path"}
        if original.name.startswith("tiny:") and (loaded.is_made or found["live"]):
            found["tiny"] = tiny = recipe_of(original)
            found["original"] = f"tiny:{tiny['type']}"
        return found

    @classmethod
    def field(cls, name: str, stated: str, file: Any) -> str | None:
        return _FIELDS.get(name)

    def __init__(self, result: Result, facts: Facts, dtype: str) -> None:
        super().__init__(result, facts | {"file": facts["original"]} if facts["converts"] else facts, dtype)
        self.takes = what_it_takes(facts) if facts["converts"] else "a CTranslate2 folder"

    @property
    def usage(self) -> str | None:
        usage, names_both = super().usage, self.facts["live"] and not self.facts["converts"] and not self.has_values
        return usage.replace("[MODEL]", "[MODEL [ORIGINAL]]") if usage and names_both else usage

    @property
    def path(self) -> Named:
        if not self.facts["converts"]:
            return super().path
        return Named("folder", self.function("converted", self._checkpoint, self.facts["quantization"]))

    @property
    def _checkpoint(self) -> Named:
        if self.facts["converts"]:  # the converter takes its vocabulary from a tokenizer, and any will do
            return checkpoint_of(super().path, self.facts, characters="")
        return checkpoint_of(argument("ORIGINAL", self.facts["original"], 2), self.facts)

    def load(self, request: Call | None) -> Any:
        if not self.facts["vocabularies"]:
            raise NeedsInferdiff("the folder's vocabulary is in an old format")
        kind, _, index = self.result.device.partition(":")
        options: dict[str, Any] = {"compute_type": "int8_float32" if self.dtype == "int8" else self.dtype}
        options |= {"device_index": int(index)} if index else {}
        options |= {"flash_attention": True} if request and request.chosen.get("attention") == "flash" else {}
        vocabularies = Named("VOCABULARIES", self.facts["vocabularies"])
        model = self.function("Model", self.path, vocabularies, self.facts["encoder_decoder"], kind, **options)
        return model.assuming(f"{self.functions}:Model", device=kind)

    def searched(self, settings: Beam) -> Beam:
        return replace(settings, early_stopping=True if settings.length_penalty else "top")

    def reference(self) -> Code:
        return eager(self._checkpoint, "cpu", "float32")


def _has_a_plain_reference(result: Result, loaded: Loaded) -> bool:
    """Whether the folder holds the original's weights, computes in float32, and gives logits for this call."""
    if loaded.original is None or not result.request or result.dtype != "float32":
        return False
    floats, integers = loaded.file.storage()
    is_whole = not integers and floats in ("float32", weights.stored_dtype(loaded.original.folder))
    only_scores = loaded.file.encoder_decoder and result.request["method"] == "prefill"
    gives_logits = Version(loaded.release or "4.4") >= Version("4.4") and not only_scores
    return is_whole and gives_logits and loaded.has("transformers")
