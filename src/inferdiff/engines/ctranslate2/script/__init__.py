"""What the templates of CTranslate2's scripts need to know of a model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from packaging.version import Version

from inferdiff.core.errors import Finding
from inferdiff.engines import scripts
from inferdiff.engines.scripts import Loaded, NeedsInferdiff, Steps
from inferdiff.models import facts
from inferdiff.models.schemes import split_name

_FIELDS = {
    facts.ROPE_BASE: "/rotary_base",
    facts.WINDOW: "/sliding_window",
    facts.HEADS: "decoder/num_heads",
    facts.EPSILON: "layer_norm_epsilon",
}
_VOCABULARIES = (
    ("shared_vocabulary.json", "shared_vocabulary.json"),
    ("source_vocabulary.json", "target_vocabulary.json"),
    ("vocabulary.json", "vocabulary.json"),
)


class Script(scripts.Script):
    model_argument = "a CTranslate2 folder"
    settings = (
        *("new_tokens", "end_tokens", "prefix", "attention", "cache", "scored"),
        *("chunk", "width", "length_penalty", "early_stopping"),
    )

    def model_of(self, loaded: Loaded) -> Any:
        """Where inferdiff converted the model, the script does too: the fault may be the converter's."""
        return loaded.original if loaded.is_made else loaded.file

    def facts(self, loaded: Loaded, finding: Finding, steps: Steps) -> dict[str, Any]:
        _, scheme = split_name(loaded.name)
        conversion = {"converts": loaded.is_made, "quantization": "int8" if scheme else None}
        if steps.method == "metadata":
            return conversion
        source_file, target_file = _vocabulary_files(loaded.file.path)
        return conversion | {
            "translates": loaded.file.encoder_decoder,
            "source_file": source_file,
            "target_file": target_file,
            "gives_logits": Version(loaded.release or "4.4") >= Version("4.4"),
        }

    def field_of(self, fact: str, stated_in: str, file: Any) -> str | None:
        return _FIELDS.get(fact)


def _vocabulary_files(folder: Path) -> tuple[str, str]:
    for source, target in _VOCABULARIES:
        if (folder / source).is_file():
            return source, target
    raise NeedsInferdiff("the folder's vocabulary is in an old format")
