"""ctransformers as an engine. Only its tokenizer is checked."""

from __future__ import annotations

from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.mixins import Find, HasTokenizer, OwnsFormat
from inferdiff.models.artifact import Artifact
from inferdiff.models.ggml import GgmlFile
from inferdiff.models.kinds import Name


class CTransformers(HasTokenizer, OwnsFormat):
    name = title = module = "ctransformers"
    install = "pip install ctransformers"
    formats = ("ggml",)
    offers = capabilities("tokenizer auto_tokenizer streamed_text chat_template")
    tokenizer = "inferdiff.engines.ctransformers.tokenizer:LegacyTokenizer"
    script = "inferdiff.engines.ctransformers.script"
    packages = ("ctransformers",)

    def owns(self, name: Name) -> bool:
        return (name.start or b"").startswith(b"lmgg")

    def open(self, name: Name, find: Find) -> Artifact:
        return GgmlFile(name.path)
