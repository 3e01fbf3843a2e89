"""The part of GPTQModel and auto-gptq in a standalone script. Once loaded, their models are transformers' own."""

from __future__ import annotations

from typing import Any

from inferdiff.core.calls import Call
from inferdiff.core.results import Result
from inferdiff.engines.expressions import Named, call
from inferdiff.engines.scripts import Facts, Loaded
from inferdiff.engines.transformers import script
from inferdiff.models.packed.layout import quantization_of


class Script(script.Script):
    @classmethod
    def gather(cls, result: Result, loaded: Loaded) -> Facts:
        packed, stored = loaded.file.reader.packed, quantization_of(loaded.file.folder) or {}
        return {
            "method": packed.method,
            "settings": {name: stored[name] for name in ("bits", "group_size", "desc_act", "sym") if name in stored},
            "stem": next(iter(packed.files.values())).stem.partition("-0000")[0],
        }

    def __init__(self, result: Result, facts: Facts, dtype: str) -> None:
        super().__init__(result, facts, dtype)
        self.takes = "a GPTQ or AWQ folder" if result.engine == "gptqmodel" else "a GPTQ folder"

    def load(self, request: Call | None) -> Any:
        where = self.path, self.result.device, self.dtype
        if self.result.engine == "gptqmodel":
            return call(f"{__name__}.standalone:load_gptqmodel", *where, self.facts["method"])
        settings = Named("QUANTIZATION", self.facts["settings"])
        return call(f"{__name__}.standalone:load_autogptq", *where, settings, self.facts["stem"])
