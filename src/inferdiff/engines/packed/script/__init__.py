"""The scripts of GPTQModel and auto-gptq. Once loaded, their models are transformers' own, and so are the templates."""

from __future__ import annotations

from typing import Any

from packaging.version import Version

from inferdiff.core.errors import Finding
from inferdiff.engines.scripts import Loaded, Steps
from inferdiff.engines.transformers import script
from inferdiff.models.packed.layout import quantization_of

_SETTINGS = ("bits", "group_size", "desc_act", "sym")


class Script(script.Script):
    model_argument = "a quantized folder"

    def facts(self, loaded: Loaded, finding: Finding, steps: Steps) -> dict[str, Any]:
        packed = loaded.file.reader.packed
        stored = quantization_of(loaded.file.folder) or {}
        first_file = next(iter(packed.files.values()))
        return super().facts(loaded, finding, steps) | {
            "library": loaded.plugin.name,
            "method": packed.method,
            "quantization": {name: stored[name] for name in _SETTINGS if name in stored},
            "basename": first_file.stem.partition("-0000")[0],
        }

    def _release(self, loaded: Loaded) -> Version | None:
        """auto-gptq runs only with transformers 4. ``loaded.release`` is that of the quantization library."""
        return None if loaded.plugin.name == "gptqmodel" else Version("4")
